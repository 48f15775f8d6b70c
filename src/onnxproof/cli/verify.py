"""`onnxproof verify`."""

from functools import partial
from typing import Annotated

import typer

from onnxproof.cli import check_flags as flags
from onnxproof.cli import hub_flags, precision_flags


def verify(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="The original: a checkpoint's folder, a Hub name or an ONNX file.")
    ],
    onnx: Annotated[str, typer.Argument(metavar="ONNX", help="A file, a folder or a Hub name, from any exporter.")],
    name_map: flags.NameMap = None,
    inputs: flags.Inputs = None,
    input_shapes: flags.InputShapes = None,
    val_range: flags.ValRange = None,
    runtime: flags.Runtime = None,
    provider: flags.Provider = None,
    device: flags.Device = None,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
    precision: precision_flags.Rule = None,
    min_top1: precision_flags.MinTop1 = None,
    min_cosine: precision_flags.MinCosine = None,
    max_kl: precision_flags.MaxKl = None,
    max_error: precision_flags.MaxError = None,
    seed: flags.Seed = 0,
    budget: flags.Budget = None,
    thorough: flags.Thorough = False,
    no_diagnose: flags.NoDiagnose = False,
    report: flags.Reports = None,
    save_cases: flags.SaveCases = None,
    task: hub_flags.Task = None,
    framework: hub_flags.Framework = None,
    library_name: hub_flags.LibraryName = None,
    revision: hub_flags.Revision = None,
    subfolder: hub_flags.Subfolder = "",
    cache_dir: hub_flags.CacheDir = None,
    token: hub_flags.Token = None,
    trust_remote_code: hub_flags.TrustRemoteCode = False,
    pad_token_id: flags.PadTokenId = None,
    batch_size: flags.BatchSize = None,
    sequence_length: flags.SequenceLength = None,
    num_choices: flags.NumChoices = None,
    width: flags.Width = None,
    height: flags.Height = None,
    num_channels: flags.NumChannels = None,
    feature_size: flags.FeatureSize = None,
    nb_max_frames: flags.NbMaxFrames = None,
    audio_sequence_length: flags.AudioSequenceLength = None,
    verbose: flags.Verbose = False,
) -> None:
    """Check that an ONNX model behaves like the original."""
    arguments = dict(locals())
    from onnxproof.cli.running import run_and_exit
    from onnxproof.workflows.verify import verify_model

    run_and_exit(arguments, partial(verify_model, model, onnx))
