"""A report's facts as labelled lines, worded once for every format."""

import re
from collections.abc import Mapping, Sequence

from onnxproof.core.report import FaultStage, Finding, Report

Facts = dict[str, str]

_STAGES: dict[FaultStage, str] = {
    "capture": "tracing the original",
    "translation": "writing it as ONNX",
    "optimization": "the runtime's rewriting of the graph",
    "runtime": "the runtime's execution of the graph",
}
_NAMES_SHOWN = 4
_BETWEEN_NAMES = re.compile(r", (?![^\[]*\])")  # not the commas of a shape


def diagnosis(finding: Finding) -> Facts:
    """Where and why. Empty for a finding that was not diagnosed."""
    return _known(
        {
            "Where": finding.module,
            "Nodes": first_few(finding.nodes),
            "Stage": finding.stage and f"{finding.stage} ({_STAGES[finding.stage]})",
            "Cause": finding.cause,
            "When": finding.condition,
            "Smallest case": finding.smallest_case,
        }
    )


def sighting(finding: Finding) -> Facts:
    """Where the fault showed."""
    return _known(
        {
            "Output": finding.output,
            "Graph": finding.route,
            "Runtime": finding.runtime,
            "Step": finding.step,
            "Cases": first_few(finding.cases) or finding.case,
        }
    )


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
    """For `options` and `environment`, whose values nest."""
    return _known({name: _flat(value) for name, value in values.items() if value is not None})


def kind_of_model(report: Report) -> str:
    return f"{report.model.library}, {report.model.task or report.model.framework}"


def first_few(names: Sequence[str]) -> str:
    hidden = len(names) - _NAMES_SHOWN
    return f"{', '.join(names[:_NAMES_SHOWN])} and {hidden} more" if hidden > 1 else ", ".join(names)


def shortened(names: str) -> str:
    """`first_few` for names that are joined already."""
    return names if names.endswith(" more") else first_few(_BETWEEN_NAMES.split(names))


def _flat(value: object) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_flat(each)}" for name, each in value.items() if each is not None)
    if isinstance(value, list | tuple):
        return ("; " if any(isinstance(each, Mapping) for each in value) else ", ").join(map(_flat, value))
    return str(value)


def _known(facts: Mapping[str, object]) -> Facts:
    return {label: str(value) for label, value in facts.items() if value not in (None, "")}
