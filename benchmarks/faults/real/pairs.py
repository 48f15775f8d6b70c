"""What the real-size benchmark judges: a faulty folder, and a sound twin that is made from the same export."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from ..workspace import completed
from .exports import Export
from .folder import Folder
from .witnesses import Witness

Edit = Callable[[Folder], None]


class Kind(StrEnum):
    LENGTH = "Windows, rotary switches and length limits"
    WEIGHTS = "Weights"
    QUANTISED = "Quantised graphs"
    SIDE_FILES = "Files beside the graph"


@dataclass(frozen=True)
class Pair:
    """`fault` and `twin` each edit a copy of `export`. With no `twin`, the export itself is the twin."""

    kind: Kind
    export: Export
    witness: Witness
    fault: Edit
    twin: Edit | None = None

    @property
    def name(self) -> str:
        return self.fault.__name__

    @property
    def twin_name(self) -> str:
        return self.twin.__name__ if self.twin else self.export.name

    def build(self, cache: Path) -> tuple[Path, Path]:
        """The faulty folder and its twin. They are made again each time, so that they follow their definitions."""
        fault, twin = (cache / "pairs" / self.name / side for side in ("fault", "twin"))
        for path, edit in ((fault, self.fault), (twin, self.twin)):
            with completed(path) as staging:
                self.export.copy(cache, staging)
                if edit:
                    folder = Folder(staging, self.export.graph)
                    edit(folder)
                    folder.save()
        return fault, twin


def pair(kind: Kind, export: Export, witness: Witness, twin: Edit | None = None) -> Callable[[Edit], Pair]:
    """Makes a Pair of a function that damages a folder."""
    return lambda fault: Pair(kind, export, witness, fault, twin)
