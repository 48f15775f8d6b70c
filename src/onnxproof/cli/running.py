"""What the commands that judge do around their workflow: read the shared options, show progress, print, and exit."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import typer

from onnxproof.core.options import SHAPE_NAMES, LoadOptions
from onnxproof.core.progress import Progress
from onnxproof.core.report import EXIT_CODES, Report
from onnxproof.processes.hosts import show_child_output
from onnxproof.verifier.settings import CheckOptions
from onnxproof.views.command import command_from_arguments
from onnxproof.views.console import stdout_console
from onnxproof.views.progress import shown_progress
from onnxproof.views.report_files import check_report_paths, write_reports
from onnxproof.views.terminal import print_report
from onnxproof.workflows.option_records import option_records

_PIPED_WIDTH = 160


def run_and_exit(
    flags: Mapping[str, Any], workflow: Callable[[LoadOptions, CheckOptions, Progress], Report]
) -> NoReturn:
    """`flags` are the command's arguments, by name."""
    shapes = {name: flags[name] for name in SHAPE_NAMES if flags.get(name) is not None}
    load, check = option_records({**flags, "shapes": shapes, "diagnose": not flags["no_diagnose"]})
    report_and_exit(partial(workflow, load, check), flags["report"] or (), flags["verbose"])


def report_and_exit(workflow: Callable[[Progress], Report], reports: Sequence[Path], verbose: bool) -> NoReturn:
    paths = check_report_paths(reports)
    show_child_output.set(verbose)
    with shown_progress(plain=verbose) as progress:
        report = workflow(progress)
    print_report(report, stdout_console(_PIPED_WIDTH))
    write_reports(report.model_copy(update={"command": command_from_arguments(sys.argv[1:])}), paths)
    raise typer.Exit(EXIT_CODES[report.verdict])
