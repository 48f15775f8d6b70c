"""Writes a report to the files that the user named, each in the format of its extension."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import Report
from onnxproof.views.html_report import html_text
from onnxproof.views.machine_readable import json_text, junit_text
from onnxproof.views.markdown import markdown_text

_FORMATS: dict[str, Callable[[Report], str]] = {
    ".json": json_text,
    ".html": html_text,
    ".xml": junit_text,
    ".md": markdown_text,
}


def check_report_paths(given: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> list[Path]:
    """Before the slow work, so that no result is lost for want of a place to put it."""
    paths = [Path(each).expanduser() for each in ([given] if isinstance(given, str | os.PathLike) else given)]
    for path in paths:
        if path.suffix.lower() not in _FORMATS:
            raise OnnxproofError(
                f"Cannot tell the format of the report {path}. End its name with one of {', '.join(_FORMATS)}."
            )
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
            raise OnnxproofError(
                f"The report {path} cannot be written there. Give the path of a file in a writable folder."
            )
    return paths


def write_reports(report: Report, paths: Sequence[Path]) -> None:
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_FORMATS[path.suffix.lower()](report), encoding="utf-8")
