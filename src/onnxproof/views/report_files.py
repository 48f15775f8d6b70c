"""Writes a report to the files that the user named, each in the format of its extension."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import is_writable, nearest_existing, real_path, write_whole
from onnxproof.core.report import REPORT_NAME, Report
from onnxproof.views.html_report import html_text
from onnxproof.views.machine_readable import json_text, junit_text
from onnxproof.views.markdown import markdown_text


class _ReportFormat(NamedTuple):
    """`mark` matches the start of every report that any release has written in this format."""

    render: Callable[[Report], str]
    mark: str


_FORMATS = {
    ".json": _ReportFormat(json_text, r'\{\s*"format_version": \d+,\s*"verdict": "\w+",\s*"reason": '),
    ".html": _ReportFormat(html_text, r"(?s)<!doctype html>.*?<title>[^<]* · onnxproof</title>"),
    ".xml": _ReportFormat(junit_text, r'<\?xml [^>]*>\s*<testsuites name="onnxproof"'),
    ".md": _ReportFormat(markdown_text, r"## ONNX verification: [A-Z]+\s"),
}
_MARK_WITHIN = 2**16


def check_report_paths(given: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> list[Path]:
    """The paths of the reports, checked before the slow work so that no result is lost for want of a place."""
    paths = [Path(each).expanduser() for each in ([given] if isinstance(given, str | os.PathLike) else given)]
    for path in paths:
        if path.suffix.lower() not in _FORMATS:
            raise OnnxproofError(
                f"Cannot tell the format of the report {path}. End its name with one of {', '.join(_FORMATS)}."
            )
        _require_free(path)
    return paths


def write_reports(report: Report, paths: Sequence[Path]) -> None:
    """Write each file whole or not at all. One that cannot be written does not stop the others."""
    problems = []
    for path in paths:
        try:
            _require_free(path)
            real_path(path).parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, _FORMATS[path.suffix.lower()].render(report))
        except OnnxproofError as error:
            problems.append(str(error))
        except OSError as error:
            problems.append(f"Cannot write the report {path}: {error.strerror}. Check that folder and its disk.")
    if problems:
        place = f", and the graphs are in {report.folder}" if report.export and report.folder else ""
        failure = OnnxproofError(f"{' '.join(problems)} The verdict is {report.verdict}{place}.")
        failure.report = report
        raise failure


def is_report(path: Path) -> bool:
    """Whether the file is empty, or is a report of ours in the format of its extension."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            start = file.read(_MARK_WITHIN)
    except OSError:
        return False
    return not start or re.match(_FORMATS[path.suffix.lower()].mark, start) is not None


def _require_free(path: Path) -> None:
    real = real_path(path)
    exists = os.path.lexists(real)
    if not is_writable(nearest_existing(real.parent)) or (exists and not (real.is_file() and os.access(real, os.W_OK))):
        raise OnnxproofError(
            f"The report {path} cannot be written there. Give the path of a file in a writable folder."
        )
    if exists and not is_report(path):
        raise OnnxproofError(
            f"{path} exists, and is not an onnxproof report. Remove it, or give --report another name."
        )
    old = Report.load(real) if real.name == REPORT_NAME and exists and real.stat().st_size else None
    if old is not None and old.export and not old.folder:
        raise OnnxproofError(f"{path} is an export's own record of its files. Give --report another name.")
