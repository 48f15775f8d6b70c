"""A report for the terminal: a short table, what was not tested, and the verdict last, where the eye lands."""

import shlex
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from onnxproof.core.report import MANIFEST_NAME, Report
from onnxproof.core.text import printable
from onnxproof.views import facts
from onnxproof.views.summary import output_rows
from onnxproof.views.variants import VARIANT_COLUMNS, agreement_lines, variant_rows

_COLOURS = {"pass": "green", "unverified": "yellow", "fail": "red", "inconclusive": "yellow"}
_MOST_FINDINGS = 5


def print_report(report: Report, console: Console) -> None:
    def line(text: str, style: str = "") -> None:
        console.print(Text(printable(text), style), soft_wrap=True)

    line(f"{report.model.source} ({facts.kind_of_model(report)})", "bold")
    if table := _table(report):
        console.print()
        console.print(table, crop=False)
    if report.variants:
        console.print()
        console.print(_variants_table(report), crop=False)
    findings = [finding.message for finding in report.findings[1 : _MOST_FINDINGS + 1]]
    sections = {
        "On the real samples": agreement_lines(report),
        "Not tested": [f"{facts.shortened(each.what)}: {each.why}" for each in report.untested],
        "Notes": list(report.notes),
        "Other findings": findings,
    }
    for title, entries in sections.items():
        if entries:
            console.print()
            line(f"{title}:", "bold")
        for entry in entries:
            line(f"  - {entry}")
    if diagnosis := facts.diagnosis(report.findings[0]) if report.findings else {}:
        console.print()
        line("Diagnosis:", "bold")
        width = max(map(len, diagnosis))
        for label, text in diagnosis.items():
            line(f"  {label:<{width}}  {text}")
    console.print()
    verdict = Text(report.verdict.upper(), f"bold {_COLOURS[report.verdict]}")
    console.print(Text.assemble(verdict, ": ", printable(report.reason)), soft_wrap=True)
    if report.export and report.folder:
        line(f"The files and the report are in {report.folder}")
        for path in (Path(report.folder, record.path) for record in report.files):
            if path.name == MANIFEST_NAME:
                line(f"To rerun the failing cases: onnxproof replay {shlex.quote(str(path.parent))}")


def _variants_table(report: Report) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for title, is_number in VARIANT_COLUMNS.items():
        table.add_column(title.lower(), justify="right" if is_number else "left")
    for variant, cells in zip(report.variants, variant_rows(report), strict=True):
        table.add_row(*(Text(printable(cell)) for cell in cells), style="red" if variant.verdict == "fail" else None)
    return table


def _table(report: Report) -> Table | None:
    rows = output_rows(report)
    if not rows:
        return None
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("output", overflow="fold")
    for title in ("worst error", "limit", "cases"):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("agreement")
    for row in rows:
        cells = (row.output, row.error, row.limit, row.cases, row.agreement)
        table.add_row(*(Text(printable(cell)) for cell in cells), style=None if row.agrees else "red")
    return table
