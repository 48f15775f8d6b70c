"""A report as JUnit XML: one test for the verdict, one for each case, and a skipped one for each untested thing."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from onnxproof.core.report import CaseResult, Report, Status, Verdict
from onnxproof.core.text import printable
from onnxproof.views import facts
from onnxproof.views.summary import number

_TAGS: dict[Verdict | Status, str] = {
    "fail": "failure",
    "inconclusive": "error",
    "unverified": "skipped",
    "differed": "failure",
    "crashed": "failure",
    "rejected": "skipped",
    "no_evidence": "skipped",
}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_NOT_IN_XML = {0xFFFE: r"\ufffe", 0xFFFF: r"\uffff"}  # `printable` escapes the others


def junit_text(report: Report) -> str:
    source = _clean(report.model.source)
    root = Element("testsuites", name="onnxproof")
    suite = SubElement(root, "testsuite", name=source)
    properties = SubElement(suite, "properties")
    for name, value in facts.settings({"command": report.command, **report.environment}).items():
        SubElement(properties, "property", name=_clean(name), value=_clean(value))

    def add_test(group: str, name: str, result: Verdict | Status, message: str, lines: list[str]) -> None:
        test = SubElement(suite, "testcase", classname=f"{source}{group}", name=_clean(name))
        tag = _TAGS.get(result)
        body = SubElement(test, tag, message=_clean(message)) if tag else SubElement(test, "system-out")
        body.text = "\n".join(map(_clean, lines))

    # The cases alone can be green where the verdict is not: an invalid graph runs none.
    add_test("", "verdict", report.verdict, report.reason, _verdict_lines(report))
    for case in report.cases:
        add_test(".cases", case.name, case.status, case.detail or case.status, _case_lines(case))
    for each in report.untested:
        add_test(".untested", facts.shortened(each.what), "no_evidence", each.why, [each.what])

    counts = {name: str(len(suite.findall(f"testcase/{tag}"))) for name, tag in _COUNTS.items()}
    for element in (root, suite):
        element.attrib.update(tests=str(len(suite.findall("testcase"))), **counts)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _verdict_lines(report: Report) -> list[str]:
    lines = [] if report.findings else [report.reason]
    for finding in report.findings:
        details = facts.diagnosis(finding) | facts.sighting(finding)
        lines += [f"{finding.kind}: {finding.message}", *(f"  {label}: {text}" for label, text in details.items())]
    lines += [f"Note: {note}" for note in report.notes]
    return [*lines, f"To repeat: {report.command}"] if report.command else lines


def _case_lines(case: CaseResult) -> list[str]:
    lines = [f"{name}: {list(shape)}" for name, shape in case.shapes.items()]
    for each in case.measurements:
        place = ", ".join(filter(None, (each.route, each.runtime)))
        lines.append(f"{each.output} ({place}): error {number(each.error)}, limit {number(each.limit)}")
    return lines


def _clean(text: str) -> str:
    return printable(text).translate(_NOT_IN_XML)
