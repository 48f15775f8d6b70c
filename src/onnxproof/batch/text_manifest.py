"""A manifest with one model a line."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from onnxproof.core.errors import OnnxproofError

# Word processors curl quotes, and web pages add spaces of no width.
_CLOSING = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_MARGINS = re.compile(r"^[\s\u200b\ufeff]+|[\s\u200b\ufeff]+$")
_MISTAKES = {
    r"^\[.*\]$|^[\w-]+\s+=\s": "looks like TOML. End the manifest's name with .toml",
    r"\s--?[a-z]{2}": "has options. They need a TOML manifest; if this is a path, put it in quotes",
    r"[\t,;]": "has several columns. Give one model a line; if this is one path, put it in quotes",
}


def listed_models(text: str, manifest: Path) -> Iterator[tuple[str, str]]:
    """Each model, after the place where it stands."""
    for number, line in enumerate(text.split("\n"), 1):
        place = f"{manifest}, line {number}"
        if model := _model(_MARGINS.sub("", line), manifest.parent, place):
            yield place, model


def _model(line: str, base: Path, place: str) -> str:
    if not line or line.startswith("#"):
        return ""
    if closing := _CLOSING.get(line[0]):
        quoted = re.fullmatch(rf".(.*?){closing}[\s,;]*(#.*)?", line)
        if not quoted:
            raise OnnxproofError(f"{place}: the quote does not close at the end of the line. Give one model a line.")
        return quoted[1]
    if os.path.lexists(base / line):
        return line
    model = re.split(r"\s#", line)[0].rstrip().rstrip(",;").rstrip()  # spreadsheets add empty cells
    if not os.path.lexists(base / model):
        for pattern, mistake in _MISTAKES.items():
            if re.search(pattern, model):
                raise OnnxproofError(f"{place} {mistake}.")
    return model
