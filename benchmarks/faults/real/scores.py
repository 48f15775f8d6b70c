"""The real-size results as Markdown."""

from collections.abc import Sequence

from ..scores import machine, share, table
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


def page(results: Sequence[Result], command: str) -> str:
    header = ("Fault", "Export", "Error on the witness", "Verdict", "Twin", "Its error", "Its verdict")
    return "\n\n".join([f"`{command}`; {machine()}.", summary(results), table(header, map(_row, results))])


def _row(result: Result) -> tuple[str, ...]:
    pair, errors = PAIRS[result.name], result.errors
    fault_error, twin_error = (f"{errors.fault:.2g}", f"{errors.twin:.2g}") if errors else ("n/a", "n/a")
    twin = f"`{pair.twin_name}`" if pair.twin else "the export"
    return f"`{pair.name}`", pair.export.name, fault_error, result.fault.verdict, twin, twin_error, result.twin.verdict
