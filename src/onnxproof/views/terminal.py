"""Reports and batches in the terminal: short tables, what is untested, and the verdict last, where the eye lands."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from onnxproof.core.report import EXIT_CODES, FAILING_CASES, Report, Summary, Untested
from onnxproof.core.text import printable, some_of
from onnxproof.views import facts
from onnxproof.views.browser import browser_lines
from onnxproof.views.compression import compression_lines
from onnxproof.views.facts import Row, agreement_lines, columns, output_rows, overview_rows

_COLOURS = {"pass": "green", "fail": "red"}
_MOST_FINDINGS, _MOST_ROWS = 5, 30
_MOST_CHECKS_IN_FULL = 4  # of more, one that passed has only its row in the overview
_SHORT_TITLES = {"Cases that agree": "cases"}


def _colour(verdict: str) -> str:
    return _COLOURS.get(verdict, "yellow")


def print_report(report: Report, console: Console) -> None:
    def line(text: str, style: str = "") -> None:
        console.print(Text(printable(text), style), soft_wrap=True)

    def section(title: str, entries: Sequence[str], marker: str = "- ") -> None:
        if entries:
            console.print()
            line(f"{title}:", "bold")
        for entry in entries:
            line(f"  {marker}{entry}")

    line(f"{report.model.source} ({facts.kind_of_model(report)})", "bold")
    several = len(report.checks) > 1
    if several:
        console.print()
        console.print(_overview(overview_rows(report.checks), console), crop=False)
        for text in facts.timing_lines(report.checks):
            line(text, "dim")
    for check in report.checks:
        if len(report.checks) > _MOST_CHECKS_IN_FULL and check.verdict == "pass":
            continue
        rows = output_rows(check)
        if several and check.verdict != "unverified":
            console.print()
            line(f"{check.name}: {check.verdict}", f"bold {_colour(check.verdict)}")
            if check.verdict != "pass":
                line(check.reason)
        elif rows:
            console.print()
        if rows:
            console.print(_table(rows), crop=False)
        section(f"{check.name} on the real samples" if several else "On the real samples", agreement_lines(check))
        section(f"Compression of {check.name}", compression_lines(check))
        section(f"Weights of {check.name}" if several else "Weights", facts.audit_lines(check))
        section(f"{check.name} in the browser" if several else "In the browser", browser_lines(check))
    section("Not tested", _untested_lines(report.untested))
    section("Notes", report.notes)
    section("Other findings", facts.first_entries([each.message for each in report.findings[1:]], _MOST_FINDINGS))
    for check in report.checks:
        if check.findings and (diagnosis := facts.diagnosis(check.findings[0])):
            width = max(map(len, diagnosis))
            entries = [f"{label:<{width}}  {text}" for label, text in diagnosis.items()]
            section(f"Diagnosis of {check.name}" if several else "Diagnosis", entries, marker="")
    console.print()
    _print_verdict(report.verdict, printable(report.reason), console)
    if report.export and report.folder:
        line(f"The files and the report are in {report.folder}")
        if any(Path(record.path).is_relative_to(FAILING_CASES) for record in report.files):
            line(f"To rerun the failing cases: onnxproof replay {shlex.quote(str(Path(report.folder, FAILING_CASES)))}")


def print_summary(summary: Summary, page: Path, console: Console) -> None:
    """Print a table of the jobs, and the verdict. Of a long batch, only the jobs that need attention get a row."""
    jobs = [
        job for job in facts.jobs_worst_first(summary) if len(summary.jobs) <= _MOST_ROWS or EXIT_CODES[job.verdict]
    ]
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("job", overflow="fold")
    table.add_column("verdict", no_wrap=True)
    table.add_column("why", overflow="fold")
    for job in jobs[:_MOST_ROWS]:
        verdict = Text.assemble((job.verdict, _colour(job.verdict)), " (reused)" if job.reused else "")
        reason = printable(job.reason) if EXIT_CODES[job.verdict] else ""
        table.add_row(Text(printable(job.name)), verdict, Text(reason))
    if jobs:
        console.print(table)
        console.print(f"and {len(jobs) - _MOST_ROWS} more\n" if len(jobs) > _MOST_ROWS else "")
    _print_verdict(summary.verdict, facts.tally(summary), console)
    console.print(Text(printable(f"The summary is {page}")), soft_wrap=True)


def _print_verdict(verdict: str, reason: str, console: Console) -> None:
    console.print(Text.assemble((verdict.upper(), f"bold {_colour(verdict)}"), ": ", reason), soft_wrap=True)


def _untested_lines(untested: Sequence[Untested]) -> list[str]:
    """A line for each reason: the networks of a pipeline share most of theirs."""
    by_reason: dict[str, list[str]] = {}
    for each in untested:
        by_reason.setdefault(each.why, []).append(facts.shortened(each.what))
    return [f"{some_of(things)}: {why}" for why, things in by_reason.items()]


def _overview(rows: list[Row], console: Console) -> Table:
    """The table of checks. In a narrow terminal it gives up its spacing, and then the rule, which the name implies."""
    for table in (_table(rows), _table(rows, gap=1)):
        if console.measure(table, options=console.options.update_width(sys.maxsize)).maximum <= console.width:
            return table
    for row in rows:
        del row.cells["Rule"]
    return _table(rows, gap=1)


def _table(rows: list[Row], gap: int = 2) -> Table:
    table = Table(box=None, padding=(0, 1, 0, gap - 1), pad_edge=False, header_style="bold")
    for title, is_numeric in columns(rows).items():
        heading = _SHORT_TITLES.get(title, title.lower())
        table.add_column(heading, justify="right" if is_numeric else "left", no_wrap=is_numeric, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row.cells.values()), style="red" if row.failed else None)
    return table
