"""The `onnxproof` command. Anything that goes wrong ends here, as one short message and exit code 2."""

import errno
import logging
import os
import signal
import sys
import traceback
import warnings
from importlib.metadata import version
from types import FrameType
from typing import Annotated

import typer

from onnxproof.cli.commands import batch, compare, detect, export, replay, verify
from onnxproof.cli.flags import spread_values
from onnxproof.core.errors import OnnxproofError, SeveralMistakesError, first_line
from onnxproof.core.streams import protect_streams
from onnxproof.core.text import printable

_NOTHING_JUDGED = 2

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (export, verify, detect, compare, replay, batch):
    app.command()(command)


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
            traceback.print_exc()
        further = error.messages[1:] if isinstance(error, SeveralMistakesError) else ()
        for message in (_message(error), *further):
            print(f"error: {printable(message)}", file=sys.stderr)
        sys.exit(_NOTHING_JUDGED)


def _stop(number: int, frame: FrameType | None) -> None:
    """Unwind as for Ctrl-C, so that children are stopped and the staging folder is removed."""
    sys.exit(128 + number)


def _message(error: Exception) -> str:
    if isinstance(error, OnnxproofError):
        return " ".join(str(error).splitlines())
    if isinstance(error, OSError) and error.strerror:
        advice = "Free some space there, and in TMPDIR." if error.errno == errno.ENOSPC else "Check that path."
        return f"{error.strerror}: {error.filename or 'a file that was being written'}. {advice}"
    return f"onnxproof itself failed ({type(error).__name__}: {first_line(error)}). Please report it, with --verbose."
