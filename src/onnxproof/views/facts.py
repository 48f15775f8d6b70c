"""A report's facts as labelled lines, worded once for every format."""

from collections.abc import Mapping

from onnxproof.core.report import FaultStage, Finding, Report
from onnxproof.core.text import some_of

Facts = dict[str, str]

_STAGES: dict[FaultStage, str] = {
    "capture": "tracing the original",
    "translation": "writing it as ONNX",
    "optimization": "the runtime's rewriting of the graph",
    "runtime": "the runtime's execution of the graph",
}
_NAMES_SHOWN = 4
_LONGEST_TEXT = 100


def diagnosis(finding: Finding) -> Facts:
    """Where the fault is, and why. Empty for a finding that was not diagnosed."""
    facts = {
        "Where": finding.module,
        "Nodes": some_of(finding.nodes, _NAMES_SHOWN),
        "Stage": finding.stage and f"{finding.stage} ({_STAGES[finding.stage]})",
        "Cause": finding.cause,
        "When": finding.condition,
        "Smallest case": finding.smallest_case,
    }
    return _known(facts)


def details(finding: Finding) -> Facts:
    """The diagnosis, and where the fault showed."""
    place = {"Output": finding.output, "Graph": finding.route, "Runtime": finding.runtime, "Step": finding.step}
    cases = some_of(finding.cases, _NAMES_SHOWN) or finding.case
    return diagnosis(finding) | _known({**place, "Cases": cases})


def subject(report: Report) -> Facts:
    model, export = report.model, report.export
    facts = {"Original": model.reference, "Commit": model.commit, "Folder": report.folder}
    if export:
        facts |= {
            "Export": f"opset {export.opset}, {export.route.replace('_', ' ')}",
            "Repeated": "; ".join(export.repeated),
            "Dynamic axes": ", ".join(export.dynamic_axes),
        }
    return _known(facts)


def settings(values: Mapping[str, object]) -> Facts:
    """A report's `options` or `environment`, with nested values on one line."""
    return _known({name: _flat(value) for name, value in values.items() if value is not None})


def kind_of_model(report: Report) -> str:
    return f"{report.model.library}, {report.model.task or report.model.framework}"


def shortened(text: str) -> str:
    """`text`, cut at a space if it is long."""
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT].rsplit(" ", 1)[0] + " ..."


def first_entries(entries: list[str], limit: int) -> list[str]:
    """The head of a list, and an entry that counts the rest."""
    return [*entries[:limit], f"and {len(entries) - limit} more"] if len(entries) > limit else entries


def _flat(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_flat(each)}" for name, each in value.items() if each is not None)
    if isinstance(value, list | tuple):
        return ("; " if any(isinstance(each, Mapping) for each in value) else ", ").join(map(_flat, value))
    return str(value)


def _known(facts: Mapping[str, object]) -> Facts:
    return {label: str(value) for label, value in facts.items() if value not in (None, "")}
