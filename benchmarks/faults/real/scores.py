"""The real-size results as Markdown, and their place in the documentation."""

from collections.abc import Sequence

from benchmarks.publishing import machine, table, write_between_markers, write_csv

from ..scores import share
from .pairs import Kind
from .planted import PAIRS
from .run import Result

MARKERS = "<!-- real-size results: begin -->", "<!-- real-size results: end -->"


def summary(results: Sequence[Result]) -> str:
    groups = {kind: [result for result in results if PAIRS[result.name].kind == kind] for kind in Kind}
    rows = [
        (label, share(group, lambda result: result.caught), share(group, lambda result: result.twin_passed))
        for label, group in (*groups.items(), ("All", results))
        if group
    ]
    return table(("At real size", "Faults caught", "Sound twins passed"), rows)


def publish(results: Sequence[Result], command: str) -> None:
    header = ("fault", "export", "witness_error", "verdict", "twin", "twin_error", "twin_verdict")
    link = write_csv("real-size-faults.csv", header, map(_row, results))
    sections = [f"`{command}`; {machine()}. {link} has each pair.", summary(results)]
    if missed := [(f"`{each.name}`", each.fault.verdict, each.twin.verdict) for each in results if not each.caught]:
        sections.append(table(("Not caught", "Verdict", "Its twin's verdict"), missed))
    write_between_markers(MARKERS, "\n\n".join(sections))


def _row(result: Result) -> tuple[str, ...]:
    pair, errors = PAIRS[result.name], result.errors
    fault_error, twin_error = (f"{errors.fault:.2g}", f"{errors.twin:.2g}") if errors else ("n/a", "n/a")
    twin = pair.twin_name if pair.twin else "the export"
    return pair.name, pair.export.name, fault_error, result.fault.verdict, twin, twin_error, result.twin.verdict
