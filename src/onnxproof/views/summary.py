"""A report reduced to one row per output."""

from dataclasses import dataclass

from onnxproof.core.report import Measurement, Report


@dataclass(frozen=True)
class OutputRow:
    """`error` and `limit` are those of the case that came closest to its limit, or went furthest beyond."""

    output: str
    error: str
    limit: str
    cases: str
    agreement: str
    agrees: bool


def output_rows(report: Report) -> list[OutputRow]:
    by_output: dict[str, list[tuple[str, Measurement]]] = {}
    for case in report.cases:
        for measurement in case.measurements:
            by_output.setdefault(measurement.output, []).append((case.name, measurement))
    generates = any(case.steps for case in report.cases)
    rows = []
    for output, entries in by_output.items():
        measurements = [measurement for _, measurement in entries]
        worst = max(measurements, key=lambda each: (not each.agrees, each.ratio))
        names, differing = {name for name, _ in entries}, {name for name, each in entries if not each.agrees}
        cases = f"{len(names) - len(differing)}/{len(names)}"
        agreement = _agreement(measurements, "greedy tokens" if generates else "top choices")
        rows.append(OutputRow(output, number(worst.error), number(worst.limit), cases, agreement, not differing))
    return rows


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}" if value % 1 else f"{value:g}"


def _agreement(measurements: list[Measurement], choices: str) -> str:
    def values(name: str) -> list[float]:
        return [each.task_metrics[name] for each in measurements if name in each.task_metrics]

    if total := int(sum(values("boxes"))):
        return f"matched boxes {int(sum(values('boxes_matched')))}/{total}"
    if total := int(sum(values("choices"))):
        ties = int(sum(values("near_ties")))
        return f"{choices} {total - int(sum(values('choices_differing')))}/{total}" + (
            f" (near ties: {ties})" if ties else ""
        )
    return f"cosine >= {min(cosines):.6f}" if (cosines := values("least_cosine")) else ""
