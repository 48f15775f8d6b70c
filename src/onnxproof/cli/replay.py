"""`onnxproof replay`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from onnxproof.cli import check_flags as flags


def replay(
    cases: Annotated[
        Path, typer.Argument(metavar="CASES", help="A folder that --save-cases wrote, or ONNX test data.")
    ],
    onnx: Annotated[
        str | None, typer.Argument(metavar="[ONNX]", help="A file, a folder or a Hub name. Default: the cases' graph.")
    ] = None,
    name_map: flags.NameMap = None,
    runtime: flags.Runtime = None,
    provider: flags.Provider = None,
    device: flags.Device = None,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    report: flags.Reports = None,
    verbose: flags.Verbose = False,
) -> None:
    """Rerun saved cases under their saved limits, without the original model or PyTorch."""
    from onnxproof.cli.running import report_and_exit
    from onnxproof.comparison.tolerance import Tolerances
    from onnxproof.runtimes.choices import RunOptions
    from onnxproof.verifier.settings import CheckOptions
    from onnxproof.workflows.replay import replay_cases

    check = CheckOptions(Tolerances.parse(atol, rtol), run=RunOptions(runtime or (), provider, device, name_map or ()))
    report_and_exit(partial(replay_cases, cases, onnx, check), report or (), verbose)
