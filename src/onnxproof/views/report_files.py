"""Writes a report to the files that the user named, by their extension. Strict JSON and JUnit XML are made here."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import is_writable, nearest_existing, real_path, write_whole
from onnxproof.core.report import REPORT_NAME, CaseResult, Check, Report, Verdict
from onnxproof.core.text import encodable, printable
from onnxproof.views import facts
from onnxproof.views.facts import CaseState, agreement_lines, case_state, number
from onnxproof.views.html_report import html_text
from onnxproof.views.markdown import markdown_text

_TAGS: dict[str, str] = {
    "inconclusive": "error",
    **dict.fromkeys(("fail", "differed", "crashed"), "failure"),
    **dict.fromkeys(("unverified", "rejected", "no_evidence", "shapes_only", "pooled"), "skipped"),
}
_MESSAGES: dict[CaseState, str] = {
    "shapes_only": "only shapes and finiteness were checked",
    "pooled": "the samples together miss a limit",
}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_NOT_IN_XML = {0xFFFE: r"\ufffe", 0xFFFF: r"\uffff"}  # `printable` escapes the others


def json_text(report: Report) -> str:
    return Report.model_validate(encodable(report.model_dump())).model_dump_json(indent=1) + "\n"


def junit_text(report: Report) -> str:
    """A test for the verdict, for each case, and for each untested thing. Several checks get a suite each."""
    root = Element("testsuites", name="onnxproof")
    main = SubElement(root, "testsuite", name=_clean(report.model.source))
    properties = SubElement(main, "properties")
    for name, value in facts.settings({"command": report.command, **report.environment}).items():
        SubElement(properties, "property", name=_clean(name), value=_clean(value))
    # The cases alone can be green where the verdict is not: an invalid graph runs none.
    repeat = [f"To repeat: {report.command}"] if report.command else []
    _add_test(main, "", "verdict", report.verdict, report.reason, [*_verdict_lines(report), *repeat])
    for check in report.checks:
        suite = main
        if len(report.checks) > 1:
            suite = SubElement(root, "testsuite", name=_clean(f"{report.model.source}.{check.name}"))
            lines = [*_verdict_lines(check), *agreement_lines(check)]
            _add_test(suite, "", "verdict", check.verdict, check.reason, lines)
        for case in check.cases:
            state = case_state(check, case)
            result = "differed" if state == "pooled" and check.verdict == "fail" else state
            _add_test(suite, ".cases", case.name, result, case.detail or _MESSAGES.get(state, state), _case_lines(case))
    for each in report.untested:
        _add_test(main, ".untested", facts.shortened(each.what), "no_evidence", each.why, [each.what])
    for element in (root, *root):
        element.set("tests", str(len(element.findall(".//testcase"))))
        element.attrib.update({name: str(len(element.findall(f".//{tag}"))) for name, tag in _COUNTS.items()})
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _add_test(
    suite: Element, group: str, name: str, result: Verdict | CaseState, message: str, lines: list[str]
) -> None:
    test = SubElement(suite, "testcase", classname=suite.attrib["name"] + group, name=_clean(name))
    tag = _TAGS.get(result)
    body = SubElement(test, tag, message=_clean(message)) if tag else SubElement(test, "system-out")
    body.text = "\n".join(map(_clean, lines))


def _verdict_lines(result: Report | Check) -> list[str]:
    lines = [] if result.findings else [result.reason]
    for finding in result.findings:
        lines.append(f"{finding.kind}: {finding.message}")
        lines += [f"  {label}: {text}" for label, text in facts.details(finding).items()]
    return [*lines, *(f"Note: {note}" for note in result.notes)]


def _case_lines(case: CaseResult) -> list[str]:
    lines = [f"{name}: {list(shape)}" for name, shape in case.shapes.items()]
    for each in case.measurements:
        place = ", ".join(filter(None, (each.route, each.runtime)))
        lines.append(f"{each.output} ({place}): error {number(each.error)}, limit {number(each.limit)}")
    return lines


def _clean(text: str) -> str:
    return printable(text).translate(_NOT_IN_XML)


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
            advice = f"End its name with one of {', '.join(_FORMATS)}."
            raise OnnxproofError(f"Cannot tell the format of the report {path}. {advice}")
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
        advice = "Give the path of a file in a writable folder."
        raise OnnxproofError(f"The report {path} cannot be written there. {advice}")
    if exists and not is_report(path):
        advice = "Remove it, or give --report another name."
        raise OnnxproofError(f"{path} exists, and is not an onnxproof report. {advice}")
    old = Report.load(real) if real.name == REPORT_NAME and exists and real.stat().st_size else None
    if old is not None and old.export and not old.folder:
        raise OnnxproofError(f"{path} is an export's own record of its files. Give --report another name.")
