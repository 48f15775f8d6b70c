"""The summary of a batch, as a page and as a table for the terminal."""

from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from onnxproof.core.batch_summary import EXIT_CODES, JobResult, Summary
from onnxproof.core.text import printable
from onnxproof.views.html_report import render_page
from onnxproof.views.terminal import verdict_colour

PAGE_MARK = "onnxproof-batch"  # tells our page from a user's file of the same name
_MOST_ROWS = 30


def summary_html(summary: Summary) -> str:
    return render_page("batch.html", summary=summary, jobs=_worst_first(summary), tally=_tally(summary), mark=PAGE_MARK)


def print_summary(summary: Summary, page: Path, console: Console) -> None:
    """Print a table of the jobs, and the verdict. Of a long batch, only the jobs that need attention get a row."""
    jobs = [job for job in _worst_first(summary) if len(summary.jobs) <= _MOST_ROWS or EXIT_CODES[job.verdict]]
    table = Table(box=None, pad_edge=False, header_style="bold")
    table.add_column("job", overflow="fold")
    table.add_column("verdict", no_wrap=True)
    table.add_column("why", overflow="fold")
    for job in jobs[:_MOST_ROWS]:
        verdict = Text.assemble((job.verdict, verdict_colour(job.verdict)), " (reused)" if job.reused else "")
        reason = printable(job.reason) if EXIT_CODES[job.verdict] else ""
        table.add_row(Text(printable(job.name)), verdict, Text(reason))
    if jobs:
        console.print(table)
        console.print(f"and {len(jobs) - _MOST_ROWS} more\n" if len(jobs) > _MOST_ROWS else "")
    verdict = Text(summary.verdict.upper(), f"bold {verdict_colour(summary.verdict)}")
    console.print(Text.assemble(verdict, ": ", _tally(summary)), soft_wrap=True)
    console.print(Text(printable(f"The summary is {page}")), soft_wrap=True)


def _worst_first(summary: Summary) -> list[JobResult]:
    return sorted(summary.jobs, key=lambda job: list(EXIT_CODES).index(job.verdict))


def _tally(summary: Summary) -> str:
    counts = ", ".join(f"{count} {verdict}" for verdict, count in summary.counts.items())
    reused = sum(job.reused for job in summary.jobs)
    return f"{counts} ({reused} reused from an earlier run)." if reused else f"{counts}."
