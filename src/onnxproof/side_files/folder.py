"""The side files of one folder, as their clients read them."""

import filecmp
import re
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import as_plain_utf8, read_json_object

if TYPE_CHECKING:
    from onnxproof.sources.hf.processors import Processors

CONFIG = "config.json"


@dataclass(frozen=True)
class SideFolder:
    """Files by their names in the folder. Their code runs only if it is `trusted`."""

    paths: Mapping[str, Path]
    scratch: Path
    trusted: bool = False

    def __contains__(self, name: str) -> bool:
        return name in self.paths

    def named(self, pattern: re.Pattern[str]) -> list[str]:
        return sorted(filter(pattern.fullmatch, self.paths))

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        return read_json_object(self.paths[name]) if name in self else {}

    def has_same(self, name: str, other: "SideFolder") -> bool:
        """Whether both hold these very bytes, or neither holds the file."""
        if name not in self or name not in other:
            return name not in self and name not in other
        one, another = self.paths[name], other.paths[name]
        filecmp.clear_cache()
        return one.is_file() and another.is_file() and filecmp.cmp(one, another, shallow=False)

    def with_files_of(self, other: "SideFolder", *names: str) -> "SideFolder":
        """With the other's version of these files, and without those that it lacks."""
        taken = {name: other.paths[name] for name in names if name in other}
        return replace(self, paths={**self.without(*names).paths, **taken})

    def without(self, *names: str) -> "SideFolder":
        return replace(self, paths={name: path for name, path in self.paths.items() if name not in names})

    def under(self, folder: str) -> "SideFolder":
        inner = {name: path for name, path in self.paths.items() if name.startswith(f"{folder}/")}
        return replace(self, paths={name.removeprefix(f"{folder}/"): path for name, path in inner.items()})

    @cached_property
    def view(self) -> Path:
        """A private copy for a library to load, with nothing else in it and its JSON in plain UTF-8."""
        view = Path(tempfile.mkdtemp(dir=self.scratch))
        for name, path in self.paths.items():
            (view / name).parent.mkdir(parents=True, exist_ok=True)
            if (recoded := as_plain_utf8(path)) is None:
                shutil.copyfile(path, view / name)
            else:
                (view / name).write_bytes(recoded)
        return view

    @cached_property
    def processors(self) -> "Processors":
        from onnxproof.sources.hf.processors import Processors

        return Processors(self.view, self.trusted)

    def loaded(self, part: str) -> Any:
        """The `tokenizer`, `images` or `audio` of its processors. Raises with the cause if that cannot be loaded."""
        if (found := getattr(self.processors, part)) is None:
            raise OnnxproofError(self.processors.problems[-1] if self.processors.problems else "its files are missing")
        return found
