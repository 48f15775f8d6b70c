"""The variants of an export, and agreement on real samples, worded once for every format."""

from onnxproof.core.report import Agreement, Report, VariantResult
from onnxproof.views.summary import number

# Each title, and whether its column holds numbers.
VARIANT_COLUMNS = {
    "Variant": False,
    "Verdict": False,
    "Rule": False,
    "Worst error": True,
    "Limit": True,
    "Size": True,
    "Latency": True,
}


def variant_rows(report: Report) -> list[tuple[str, ...]]:
    return [_row(variant) for variant in report.variants]


def agreement_lines(report: Report) -> list[str]:
    groups: dict[str, list[Agreement]] = {}
    for label, entries in (("", report.agreement), *((f"{x.name}: ", x.agreement) for x in report.variants)):
        has_routes = len({each.route for each in entries}) > 1
        for each in entries:
            route = f" from {each.route}" if has_routes else ""
            groups.setdefault(f"{label}{each.output}{route}, {each.rows} rows", []).append(each)
    return [f"{title}: {', '.join(map(_figure, entries))}" for title, entries in groups.items()]


def _row(variant: VariantResult) -> tuple[str, ...]:
    measurements = (each for case in variant.cases for each in case.measurements)
    worst = max(measurements, key=lambda each: (not each.agrees, each.ratio), default=None)
    error, limit = (worst.error, worst.limit) if worst else (None, None)
    if limit is None and (pooled := [each for each in variant.agreement if each.metric == "error"]):
        error, limit = max((each.value, each.limit) for each in pooled)
    return (
        variant.name,
        variant.verdict,
        "task agreement" if variant.rule == "agreement" else f"{variant.precision} noise",
        number(error),
        number(limit),
        f"{variant.bytes / 1e6:.1f} MB",
        "-" if variant.latency_ms is None else f"{variant.latency_ms:.1f} ms",
    )


def _figure(agreement: Agreement) -> str:
    name = {"top1": "top-1", "kl": "KL"}.get(agreement.metric, agreement.metric)
    side = "most" if agreement.metric in ("kl", "error") else "least"
    return f"{name} {agreement.value:.5g} (at {side} {agreement.limit:g})"
