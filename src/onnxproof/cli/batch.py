"""`onnxproof batch`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from onnxproof.cli import check_flags as flags
from onnxproof.cli import hub_flags
from onnxproof.cli.export import export
from onnxproof.cli.verify import verify

COMMANDS: dict[str, Callable[..., None]] = {"export": export, "verify": verify}
_PIPED_WIDTH = 160


def batch(
    manifest: Annotated[
        Path, typer.Argument(metavar="MANIFEST", help="A text file with one model a line, or a .toml file.")
    ],
    output: Annotated[Path, typer.Argument(metavar="OUTPUT", help="The folder to write, or to bring up to date.")],
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", metavar="N", help="The most jobs at once. Default: one a core.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option("--timeout", metavar="SECONDS", help="Stop any job that runs longer.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option("--ray", metavar="ADDRESS", help="Run on this Ray cluster; local starts one here.")
    ] = None,
    token: hub_flags.Token = None,
    verbose: flags.Verbose = False,
) -> None:
    """Export or verify many models, on this machine or on a Ray cluster."""
    from onnxproof.batch.manifest import read_manifest
    from onnxproof.batch.output_folder import SUMMARY_HTML
    from onnxproof.batch.run import BatchOptions, run_batch
    from onnxproof.core.batch_summary import EXIT_CODES
    from onnxproof.views.batch_summary import print_summary
    from onnxproof.views.console import stdout_console
    from onnxproof.views.progress import shown_progress

    manifest, output = manifest.expanduser(), output.expanduser()
    options = BatchOptions(jobs, timeout, ray, token)
    entries = read_manifest(manifest, COMMANDS)
    with shown_progress(plain=verbose) as progress:
        summary = run_batch(manifest, entries, output, options, progress)
    print_summary(summary, output / SUMMARY_HTML, stdout_console(_PIPED_WIDTH))
    raise typer.Exit(EXIT_CODES[summary.verdict])
