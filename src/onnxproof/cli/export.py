"""`onnxproof export`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from onnxproof.cli import check_flags as flags
from onnxproof.cli import hub_flags, precision_flags
from onnxproof.core.options import DEFAULT_OPSET, ExportOptions
from onnxproof.core.precision import plan_variants


def export(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="A checkpoint's folder, a Hub name, file.py:function or a .pt2 file."),
    ] = None,
    output: Annotated[str | None, typer.Argument(metavar="OUTPUT", help="The folder to write.")] = None,
    model_flag: Annotated[
        str | None, typer.Option("--model", "-m", metavar="MODEL", help="MODEL, as Optimum takes it.")
    ] = None,
    opset: Annotated[int, typer.Option("--opset", metavar="N", help="The ONNX opset.")] = DEFAULT_OPSET,
    no_dynamic_axes: Annotated[
        bool, typer.Option("--no-dynamic-axes", help="Fix every size, at the shapes below.")
    ] = False,
    monolith: Annotated[
        bool, typer.Option("--monolith", help="One graph for an encoder-decoder, without a cache.")
    ] = False,
    layout: Annotated[
        Literal["optimum", "hub"], typer.Option("--layout", help="hub: graphs under onnx/, for transformers.js.")
    ] = "optimum",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace files in OUTPUT.")] = False,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Export without checking.")] = False,
    full_trace: Annotated[
        bool, typer.Option("--full-trace", help="Trace every layer, instead of repeating one.")
    ] = False,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Neither read nor write the cache of graphs.")] = False,
    dtype: precision_flags.Dtype = None,
    quantize: precision_flags.Quantize = None,
    optimize: precision_flags.Optimize = None,
    inputs: flags.Inputs = None,
    input_shapes: flags.InputShapes = None,
    val_range: flags.ValRange = None,
    runtime: flags.Runtime = None,
    provider: flags.Provider = None,
    device: flags.Device = None,
    atol: flags.Atol = None,
    rtol: flags.Rtol = None,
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
    point_batch_size: flags.PointBatchSize = None,
    nb_points_per_image: flags.NbPointsPerImage = None,
    visual_seq_length: flags.VisualSeqLength = None,
    verbose: flags.Verbose = False,
) -> None:
    """Export a model to ONNX, and verify the result against the original."""
    given = [argument for argument in (model_flag, model, output) if argument]
    if len(given) != 2:
        context.fail("Give a model and an output folder: MODEL OUTPUT, or -m MODEL OUTPUT.")
    arguments = dict(locals())
    from onnxproof.processes.hosts import head_start, show_child_output

    variants = plan_variants(dtype or (), quantize or (), optimize or (), side_by_side=layout == "hub")
    show_child_output.set(verbose)
    with head_start("onnxproof.sources.head_start"):
        from onnxproof.cli.running import run_and_exit
        from onnxproof.workflows.export import export_model

        options = ExportOptions(
            opset, not no_dynamic_axes, monolith, layout, overwrite, not no_verify, full_trace, not no_cache, variants
        )
        run_and_exit(arguments, partial(export_model, given[0], Path(given[1]), options))
