"""The `onnxproof` command. Anything that goes wrong ends here, as one short message and exit code 2.

Each subcommand imports its work when it runs, so that `--help` stays quick.
"""

import errno
import logging
import os
import signal
import sys
import traceback
import warnings
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import FrameType
from typing import Annotated, Any, Unpack

import typer

from onnxproof.cli.flags import spread_values, with_flags
from onnxproof.cli.help import SectionedCommand
from onnxproof.core.errors import ExampleError, OnnxproofError, SeveralMistakesError, first_line, not_installed
from onnxproof.core.options import declared_in
from onnxproof.core.text import printable, printable_lines, protect_streams
from onnxproof.keywords import (
    CompressKeywords,
    DetectKeywords,
    ExportKeywords,
    ReplayKeywords,
    VerifyKeywords,
    load_options,
)

COMMANDS: dict[str, type] = {"export": ExportKeywords, "verify": VerifyKeywords}
_NOTHING_JUDGED = 2
_COMPARE_EXIT_CODES = {"fail": 1, "inconclusive": 3}
_TOLERANCE = "tolerance, as VALUE or OUTPUT:VALUE. Repeatable."

Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show libraries' messages and tracebacks.")]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _argument(metavar: str, text: str) -> Any:
    return typer.Argument(metavar=metavar, help=text)


def _option(metavar: str, text: str, *spellings: str) -> Any:
    return typer.Option(*spellings, metavar=metavar, help=text)


@with_flags(ExportKeywords)
def export(
    context: typer.Context,
    model: Annotated[
        str | None, _argument("MODEL", "A checkpoint's folder, a Hub name, file.py:function or a .pt2 file.")
    ] = None,
    output: Annotated[str | None, _argument("OUTPUT", "The folder to write.")] = None,
    *,
    model_flag: Annotated[str | None, _option("MODEL", "MODEL, as Optimum takes it.", "--model", "-m")] = None,
    verbose: Verbose = False,
    **options: Unpack[ExportKeywords],
) -> None:
    """Export a model to ONNX, and verify the result against the original."""
    given = [argument for argument in (model_flag, model, output) if argument]
    if len(given) != 2:
        context.fail("Give a model and an output folder: MODEL OUTPUT, or -m MODEL OUTPUT.")
    from onnxproof.processes.hosts import head_start, show_child_output

    show_child_output.set(verbose)
    with head_start("onnxproof.sources.head_start"):
        from onnxproof.cli.running import run_and_exit
        from onnxproof.views.command import command_from_arguments
        from onnxproof.views.report_files import check_report_paths
        from onnxproof.workflows.export import export_model
        from onnxproof.workflows.option_records import option_records
        from onnxproof.workflows.publishing import require_apart

        require_apart(check_report_paths(options.get("report", ())), Path(given[1]))
        making, load, check = option_records(options)
        making = replace(making, command=command_from_arguments(sys.argv[1:]))
        workflow = partial(export_model, given[0], Path(given[1]), making, load, check)
        run_and_exit(workflow, options.get("report", ()), verbose=verbose)


@with_flags(CompressKeywords)
def compress(
    onnx: Annotated[str, _argument("ONNX", "Float32 graphs from any exporter: a file, a folder or a Hub name.")],
    output: Annotated[Path, _argument("OUTPUT", "The folder to write.")],
    *,
    verbose: Verbose = False,
    **options: Unpack[CompressKeywords],
) -> None:
    """Quantise, halve or optimise an existing export, and verify the result."""
    from onnxproof.cli.running import run_and_exit
    from onnxproof.views.report_files import check_report_paths
    from onnxproof.workflows.compress import compress_graphs
    from onnxproof.workflows.option_records import option_records
    from onnxproof.workflows.publishing import require_apart

    require_apart(check_report_paths(options.get("report", ())), output)
    workflow = partial(compress_graphs, onnx, output, options.get("original"), *option_records(options))
    run_and_exit(workflow, options.get("report", ()), verbose=verbose)


@with_flags(VerifyKeywords)
def verify(
    model: Annotated[str, _argument("MODEL", "The original: a checkpoint's folder, a Hub name or an ONNX file.")],
    onnx: Annotated[str, _argument("ONNX", "A file, a folder or a Hub name, from any exporter.")],
    *,
    verbose: Verbose = False,
    **options: Unpack[VerifyKeywords],
) -> None:
    """Check that an ONNX model behaves like the original."""
    from onnxproof.cli.running import run_and_exit
    from onnxproof.workflows.option_records import option_records
    from onnxproof.workflows.verify import verify_model

    _, load, check = option_records(options)
    run_and_exit(partial(verify_model, model, onnx, load, check), options.get("report", ()), verbose=verbose)


@with_flags(ReplayKeywords)
def replay(
    cases: Annotated[Path, _argument("CASES", "A folder that --save-cases wrote, or ONNX test data.")],
    onnx: Annotated[
        str | None, _argument("[ONNX]", "A file, a folder or a Hub name. Default: the cases' graph.")
    ] = None,
    *,
    verbose: Verbose = False,
    **options: Unpack[ReplayKeywords],
) -> None:
    """Rerun saved cases under their saved limits, without the original model or PyTorch."""
    from onnxproof.cli.running import run_and_exit
    from onnxproof.workflows.option_records import option_records
    from onnxproof.workflows.replay import replay_cases

    _, _, check = option_records(options)
    run_and_exit(partial(replay_cases, cases, onnx, check), options.get("report", ()), verbose=verbose)


@with_flags(DetectKeywords)
def detect(
    model: Annotated[str, _argument("MODEL", "A folder, a weights file, a Hub name or a Hub URL.")],
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    **options: Unpack[DetectKeywords],
) -> None:
    """Show a model's framework, library and task, and the evidence for each."""
    from onnxproof.detection.detect import detect_checkpoint
    from onnxproof.views.checkpoint import checkpoint_json, checkpoint_text
    from onnxproof.views.console import shown_progress

    load = load_options(options)
    with shown_progress(plain=True) as progress:
        checkpoint = detect_checkpoint(
            model, load.hub, framework=load.framework, library=load.library, task=load.task, progress=progress
        )
    typer.echo(checkpoint_json(checkpoint) if as_json else checkpoint_text(checkpoint))


def compare(
    actual: Annotated[Path, _argument("ACTUAL", "A .npy, .npz, .safetensors or ONNX .pb file.")],
    desired: Annotated[Path, _argument("DESIRED", "The reference, in any of those formats.")],
    atol: Annotated[list[str] | None, _option("VALUE", f"Absolute {_TOLERANCE}")] = None,
    rtol: Annotated[list[str] | None, _option("VALUE", f"Relative {_TOLERANCE}")] = None,
) -> None:
    """Compare two files of saved arrays.

    Giving one tolerance makes the other 0. With neither, both are 1e-5 and integers must be equal.
    """
    from onnxproof.comparison.compare import compare as compare_arrays
    from onnxproof.views.comparison import print_comparison

    comparison = compare_arrays(actual, desired, atol=atol, rtol=rtol)
    print_comparison(comparison)
    if not comparison:
        raise typer.Exit(_COMPARE_EXIT_CODES[comparison.verdict])


def batch(
    manifest: Annotated[Path, _argument("MANIFEST", "A text file with one model a line, or a .toml file.")],
    output: Annotated[Path, _argument("OUTPUT", "The folder to write, or to bring up to date.")],
    *,
    jobs: Annotated[int | None, _option("N", "The most jobs at once. Default: one a core.", "--jobs", "-j")] = None,
    timeout: Annotated[float | None, _option("SECONDS", "Stop any job that runs longer.", "--timeout")] = None,
    ray: Annotated[str | None, _option("ADDRESS", "Run on this Ray cluster; local starts one here.", "--ray")] = None,
    token: Annotated[str | None, _option("TOKEN", declared_in(DetectKeywords)["token"].help, "--token")] = None,
    verbose: Verbose = False,
) -> None:
    """Export or verify many models, on this machine or on a Ray cluster."""
    from onnxproof.batch.manifest import read_manifest
    from onnxproof.batch.output_folder import SUMMARY_HTML
    from onnxproof.batch.run import BatchOptions, run_batch
    from onnxproof.core.report import EXIT_CODES
    from onnxproof.views.console import shown_progress, stdout_console
    from onnxproof.views.terminal import print_summary

    manifest, output = manifest.expanduser(), output.expanduser()
    options = BatchOptions(jobs, timeout, ray, token)
    entries = read_manifest(manifest, COMMANDS)
    with shown_progress(plain=verbose) as progress:
        summary = run_batch(manifest, entries, output, options, progress)
    print_summary(summary, output / SUMMARY_HTML, stdout_console())
    raise typer.Exit(EXIT_CODES[summary.verdict])


for command in (export, verify, compress, detect, compare, replay, batch):
    app.command(cls=SectionedCommand, short_help=(command.__doc__ or "").partition("\n")[0])(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"onnxproof {version('onnxproof')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Export a model to ONNX and show, with evidence, that the export behaves like the original."""


def main() -> None:
    protect_streams()
    verbose = not {"--verbose", "-v"}.isdisjoint(sys.argv[1:])
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if not verbose:
        warnings.simplefilter("ignore")
        logging.disable(logging.CRITICAL)
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), _stop)
    try:
        app(spread_values(sys.argv[1:]), prog_name="onnxproof")
    except Exception as error:
        if verbose:
            print(printable_lines(traceback.format_exc()), end="", file=sys.stderr)
        for message in error.messages if isinstance(error, SeveralMistakesError) else [_message(error)]:
            print(f"error: {printable(message)}", file=sys.stderr)
        for line in error.lines[1:] if isinstance(error, ExampleError) else ():
            print(printable(line), file=sys.stderr)
        sys.exit(_NOTHING_JUDGED)


def _stop(number: int, frame: FrameType | None) -> None:
    """Unwind as for Ctrl-C, so that children are stopped and the staging folder is removed."""
    sys.exit(128 + number)


def _message(error: Exception) -> str:
    if isinstance(error, ExampleError):
        return error.lines[0]
    if isinstance(error, OnnxproofError):
        return " ".join(str(error).splitlines())
    if isinstance(error, ModuleNotFoundError) and (error.name or "").isidentifier():
        return str(not_installed(str(error.name)))
    if isinstance(error, OSError) and error.strerror:
        advice = "Free some space there, and in TMPDIR." if error.errno == errno.ENOSPC else "Check that path."
        return f"{error.strerror}: {error.filename or 'a file that was being written'}. {advice}"
    return f"onnxproof itself failed ({type(error).__name__}: {first_line(error)}). Please report it, with --verbose."
