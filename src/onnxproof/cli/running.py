"""What the commands that judge do around their workflow: show progress, print, write the reports, and exit."""

import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

import typer

from onnxproof.core.report import EXIT_CODES, Report
from onnxproof.core.text import Progress
from onnxproof.keywords import PathLike
from onnxproof.processes.hosts import show_child_output
from onnxproof.views.command import command_from_arguments
from onnxproof.views.console import shown_progress, stdout_console
from onnxproof.views.report_files import check_report_paths, write_reports
from onnxproof.views.terminal import print_report


def run_and_exit(
    workflow: Callable[[Progress], Report], reports: PathLike | Sequence[PathLike], *, verbose: bool
) -> NoReturn:
    paths = check_report_paths(reports)
    show_child_output.set(verbose)
    with shown_progress(plain=verbose) as progress:
        report = workflow(progress)
    print_report(report, stdout_console())
    write_reports(report.model_copy(update={"command": command_from_arguments(sys.argv[1:])}), paths)
    raise typer.Exit(EXIT_CODES[report.verdict])
