"""Keeps the files of the most useful attempt so far, while later ones use their folder."""

import shutil
import tempfile
from pathlib import Path

from onnxproof.graphs.bundle import Bundle


class SetAside:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._places: dict[Path, Path] = {}

    def keep(self, bundle: Bundle) -> None:
        """Move its files away, in place of those that were kept before."""
        for kept in self._places.values():
            kept.unlink()
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        self._places = {path: folder / str(index) for index, path in enumerate(bundle.files)}
        for path, kept in self._places.items():
            shutil.move(path, kept)

    def put_back(self) -> None:
        for path, kept in self._places.items():
            shutil.move(kept, path)
        self._places = {}


def discard(bundle: Bundle) -> None:
    for path in bundle.files:
        path.unlink(missing_ok=True)
