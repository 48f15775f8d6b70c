"""A report for programs to read: strict JSON, and JUnit XML."""

from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from onnxproof.core.report import CaseResult, Check, Report, Verdict
from onnxproof.core.text import printable
from onnxproof.views import facts
from onnxproof.views.tables import CaseState, agreement_lines, case_state, number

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
    return Report.model_validate(_encodable(report.model_dump())).model_dump_json(indent=1) + "\n"


def _encodable(value: Any) -> Any:
    """`value` with lone surrogates spelled out. File names that are not UTF-8 have them, and JSON forbids them."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_encodable(key): _encodable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(each) for each in value]
    return value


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
