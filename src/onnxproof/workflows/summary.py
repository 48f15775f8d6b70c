"""Sums up a run's checks as the flat fields of a report: one verdict, and lists whose entries name their check."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from onnxproof.core.report import (
    ERRORS,
    CaseResult,
    Check,
    ExportRecord,
    Finding,
    Record,
    VariantResult,
    Verdict,
    worst_first,
)

Entry = TypeVar("Entry")
AnyRecord = TypeVar("AnyRecord", bound=Record)

_WORST_FIRST: tuple[Verdict, ...] = ("fail", "inconclusive", "unverified", "pass")
_SLOWEST_FIRST = ("full_trace", "repeated_layers", "cached_graph")


def worst_check(checks: Sequence[Check]) -> Check:
    """The one whose verdict is the run's."""
    return min(
        checks,
        key=lambda each: (_WORST_FIRST.index(each.verdict), [list(ERRORS).index(x.kind) for x in each.findings[:1]]),
    )


def summed_up(checks: Sequence[Check]) -> dict[str, Any]:
    """The cases are those of the graphs as they were traced or given. A variant's are under `variants`."""
    worst, plain = worst_check(checks), [each for each in checks if not each.variant]
    plain = plain or list(checks[:1])
    as_variants = (VariantResult(name=each.name, **_fields_of_a_variant(each)) for each in checks)
    return {
        "verdict": worst.verdict,
        "reason": _reason(worst, checks),
        "findings": worst_first(_finding(check, each) for check in checks for each in check.findings),
        "depth": worst.depth,
        "precision": next((each.precision for each in plain if each.precision != "fp32"), "fp32"),
        "cases": tuple(_case(check, case) for check in plain for case in check.cases),
        "agreement": tuple(_placed(check, each, "output", "route") for check in plain for each in check.agreement),
        "variants": tuple(as_variants) if any(each.variant for each in checks) else (),
        "untested": tuple(
            each.model_copy(update={"what": label + each.what})
            for label, each in _labelled(checks, lambda check: check.untested, lambda each: (each.what, each.why))
        ),
        "notes": tuple(label + note for label, note in _labelled(checks, lambda check: check.notes, str)),
        "export": _export([each for each in checks if each.export]),
    }


def _fields_of_a_variant(check: Check) -> dict[str, Any]:
    return {name: getattr(check, name) for name in VariantResult.model_fields if name != "name"}


def _label(check: Check) -> str:
    return "/".join(filter(None, (check.network, check.variant)))


def _reason(worst: Check, checks: Sequence[Check]) -> str:
    variants = ", ".join(dict.fromkeys(each.variant for each in checks if each.variant))
    networks = ", ".join(dict.fromkeys(each.network for each in checks if each.network))
    where = f", in {networks}" if networks else ""
    if worst.verdict == "unverified" or not (variants or networks):
        return worst.reason
    if worst.verdict == "pass" and variants and not checks[0].variant:
        return f"The float32 graph and each variant ({variants}) agree with the original{where}."
    if worst.verdict == "pass":
        agreed = sum(case.status == "agreed" for each in checks for case in each.cases)
        return f"All {agreed} cases that count agree with the original{where}."
    if worst.variant and any(each.network == worst.network and _is_passing_float32(each) for each in checks):
        return f"The float32 graph passes, and {_label(worst)} does not. {worst.reason}"
    return f"{_label(worst)}: {worst.reason}" if _label(worst) else worst.reason


def _is_passing_float32(check: Check) -> bool:
    return not check.variant and check.verdict == "pass"


def _labelled(
    checks: Sequence[Check], entries_of: Callable[[Check], Iterable[Entry]], key: Callable[[Entry], Hashable]
) -> list[tuple[str, Entry]]:
    """Each entry once, after the names of the checks that have it. A variant does not repeat its network's."""
    holders: dict[Hashable, tuple[Entry, list[Check]]] = {}
    for check in checks:
        for entry in entries_of(check):
            earlier = holders.setdefault(key(entry), (entry, []))[1]
            if not any(each.network == check.network and each.variant in ("", check.variant) for each in earlier):
                earlier.append(check)
    labels = ((", ".join(map(_label, held_by)), entry) for entry, held_by in holders.values())
    return [(label and f"{label}: ", entry) for label, entry in labels]


def _placed(check: Check, record: AnyRecord, *fields: str) -> AnyRecord:
    """With the network before each of those names, as in `unet/out_sample`."""
    names = {field: name for field in fields if check.network and (name := getattr(record, field))}
    return record.model_copy(update={field: f"{check.network}/{name}" for field, name in names.items()})


def _finding(check: Check, finding: Finding) -> Finding:
    message = f"{_label(check)}: {finding.message}" if _label(check) else finding.message
    cases = tuple(f"{check.network}/{case}" if check.network else case for case in finding.cases)
    return _placed(check, finding, "case", "output", "route").model_copy(update={"message": message, "cases": cases})


def _case(check: Check, case: CaseResult) -> CaseResult:
    measurements = tuple(_placed(check, each, "output", "route") for each in case.measurements)
    return _placed(check, case, "name").model_copy(update={"measurements": measurements})


def _export(checks: Sequence[Check]) -> ExportRecord | None:
    records = {each.network: each.export for each in checks if each.export}
    if not records or "" in records:
        return records.get("")
    routes = {record.route for record in records.values()}
    return ExportRecord(
        route=next((route for route in _SLOWEST_FIRST if route in routes), min(routes)),
        repeated=tuple(f"{name}/{stack}" for name, record in records.items() for stack in record.repeated),
        opset=max(record.opset for record in records.values()),
        dynamic_axes=tuple(f"{name}/{axis}" for name, record in records.items() for axis in record.dynamic_axes),
    )
