"""The options of a verification and the shapes that it starts from, shared by `export` and `verify`."""

from pathlib import Path
from typing import Annotated, Any

import typer

_CHECK, _SHAPES = "Verification", "Shapes"


def _tolerance(flag: str, what: str) -> Any:
    text = f"{what} tolerance in place of the calibrated one, for all outputs or one. Repeatable."
    return typer.Option(flag, metavar="[OUTPUT:]VALUE", help=text, rich_help_panel=_CHECK)


def _checking(metavar: str, text: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=text, rich_help_panel=_CHECK)


def _size(name: str, text: str, hidden: bool = False) -> Any:
    flags = dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}"))
    return typer.Option(*flags, metavar="N", help=text, hidden=hidden, rich_help_panel=_SHAPES)


Atol = Annotated[list[str] | None, _tolerance("--atol", "An absolute")]
Rtol = Annotated[list[str] | None, _tolerance("--rtol", "A relative")]
Seed = Annotated[int, typer.Option("--seed", metavar="N", help="Makes the generated cases.", rich_help_panel=_CHECK)]
Budget = Annotated[
    float | None,
    typer.Option("--budget", metavar="GFLOP", help="The work allowed for long cases.", rich_help_panel=_CHECK),
]
Thorough = Annotated[
    bool, typer.Option("--thorough", help="Also run what the budget leaves out.", rich_help_panel=_CHECK)
]
Reports = Annotated[
    list[Path] | None,
    _checking("PATH", "Write the report as .html, .xml (JUnit), .md or .json. Repeatable.", "--report"),
]
PadTokenId = Annotated[
    int | None,
    typer.Option(
        "--pad_token_id",
        "--pad-token-id",
        metavar="N",
        help="For a classifier whose config has none.",
        rich_help_panel="Model",
    ),
]
Inputs = Annotated[
    list[Path] | None, _checking("PATH", "Your own samples or arrays: a file or a folder. Repeatable.", "--inputs")
]
InputShapes = Annotated[
    list[str] | None, _checking("NAME:[D0,D1,...]", "Add a case of these shapes.", "--input-shapes")
]
ValRange = Annotated[list[str] | None, _checking("[NAME:][MIN,MAX]", "The range of generated values.", "--val-range")]
Runtime = Annotated[
    list[str] | None, _checking("NAME", "onnxruntime (default), reference or openvino. Repeatable.", "--runtime")
]
Provider = Annotated[str | None, _checking("NAME", "ONNX Runtime's execution provider.", "--provider", "--providers")]
Device = Annotated[str | None, _checking("NAME", "cpu, cuda or cuda:N, for ONNX Runtime.", "--device")]
NameMap = Annotated[
    list[str] | None, _checking("ONNX_NAME=NAME", "Bind a tensor to the original's. Repeatable.", "--map")
]
SaveCases = Annotated[
    Path | None, _checking("DIR", "Save the cases and their limits, for onnxproof replay.", "--save-cases")
]
NoDiagnose = Annotated[
    bool,
    typer.Option("--no-diagnose", help="On a failure, do not look for its place and cause.", rich_help_panel=_CHECK),
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show libraries' messages and tracebacks.")]

BatchSize = Annotated[int | None, _size("batch_size", "Rows. Default: 2.")]
SequenceLength = Annotated[int | None, _size("sequence_length", "Tokens. Default: 16.")]
NumChoices = Annotated[int | None, _size("num_choices", "For multiple choice. Default: 4.")]
Width = Annotated[int | None, _size("width", "Of images, if the model takes any size.")]
Height = Annotated[int | None, _size("height", "Of images, if the model takes any size.")]
NumChannels = Annotated[int | None, _size("num_channels", "If the config does not say. Default: 3.")]
FeatureSize = Annotated[int | None, _size("feature_size", "Mel bins, if the config does not say. Default: 80.")]
NbMaxFrames = Annotated[int | None, _size("nb_max_frames", "Audio frames, if the model takes any number.")]
AudioSequenceLength = Annotated[int | None, _size("audio_sequence_length", "Audio samples. Default: 16000.")]
PointBatchSize = Annotated[int | None, _size("point_batch_size", "Masks asked of each image. Default: 3.")]
NbPointsPerImage = Annotated[int | None, _size("nb_points_per_image", "Points that prompt each mask. Default: 2.")]
# Optimum's, for an input that no supported task has. It is accepted so that its command lines run unchanged.
VisualSeqLength = Annotated[int | None, _size("visual_seq_length", "", hidden=True)]
