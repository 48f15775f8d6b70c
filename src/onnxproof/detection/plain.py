"""PyTorch models that are one file: `file.py:function`, or a program saved as `.pt2`."""

import os
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

from onnxproof.core.checkpoint import Checkpoint, Evidence
from onnxproof.core.errors import OnnxproofError
from onnxproof.detection.integrity import check_weights_file
from onnxproof.detection.local import suggest_path

_NAME = re.compile(r"(?P<script>.+\.py)(?::(?P<function>\w*))?|.+\.pt2", re.IGNORECASE)


@dataclass(frozen=True)
class PlainFile:
    path: Path
    function: str | None  # None for a program


def plain_file(model: str | os.PathLike[str]) -> PlainFile | None:
    text = os.fspath(model)
    match = _NAME.fullmatch(text)
    if match is None or "://" in text or "\0" in text:
        return None
    # Path.expanduser raises for an unknown user.
    path = Path(os.path.expanduser(match["script"] or text)).absolute()  # noqa: PTH111
    return None if path.is_dir() else PlainFile(path, (match["function"] or "") if match["script"] else None)


def detect_plain(source: str, named: PlainFile) -> Checkpoint:
    """Nothing is imported or unpickled."""
    path, is_program = named.path, named.function is None
    if not path.is_file():
        raise OnnxproofError(f"{path} does not exist. {suggest_path(path) or 'Check the path.'}")
    if named.function == "":
        raise OnnxproofError(f"{path} is Python code. Name the function that returns the module: {path.name}:FUNCTION")
    if is_program:
        check_weights_file(path)
        if not zipfile.is_zipfile(path):
            raise OnnxproofError(f"{path} is not an archive of torch.export.save. Save the program again.")
    reason = "a .pt2 file holds a program of torch.export" if is_program else f"{named.function} gives a PyTorch module"
    evidence = (
        Evidence("source", f"the local file {path}"),
        Evidence("framework", reason),
        Evidence("library", "no other library describes it"),
        Evidence("task", "a plain module needs none"),
    )
    weights = (path.name,) if is_program else ()
    return Checkpoint(source, "pt", "torch", None, weights, evidence, (path.name,), path.parent)
