"""Every option, declared once. The flags, the Python keywords and the keys of a batch manifest follow from these.

`--help` imports this module, so nothing here may import NumPy.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, cast

from onnxproof.comparison.tolerance import ToleranceOption
from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.options import (
    DEFAULT_OPSET,
    PRECISIONS,
    SHAPES,
    TRACERS,
    Keyword,
    LoadOptions,
    Precision,
    declared_in,
)

if TYPE_CHECKING:
    from onnxproof.compat.configs import ExporterConfig

PathLike = str | os.PathLike[str]
DynamicAxes = Mapping[str, Mapping[int, str]]
Names = str | Sequence[str]
LAYOUTS = ("optimum", "hub", "genai")  # as in `targets.table`, which imports onnx

_model = partial(Keyword, panel="Model")
_check = partial(Keyword, panel="Verification")
_each = partial(_check, takes=list[str])
_precision = partial(Keyword, panel="Precision")
_variants = partial(_precision, default=(), takes=list[str])
_switch = partial(Keyword, default=False)
_AXES = 'The dynamic axes of a plain PyTorch module, as in `{"x": {0: "batch_size"}}`.'


def _tolerance(kind: str) -> Keyword:
    text = f"{kind} tolerance in place of the calibrated one"
    python = f"{text}: a number, or a dict by output."
    return _each(f"{text}, for all outputs or one.", "[OUTPUT:]VALUE", python=python)


class DetectKeywords(TypedDict, total=False):
    """The options of `detect`: which model is meant."""

    task: Annotated[str | None, _model("Such as text-classification. Inferred if not given.", "NAME")]
    framework: Annotated[str | None, _model("pt, tf or onnx. Detected if not given.", "NAME")]
    library_name: Annotated[
        str | None,
        _model(
            "Such as transformers or timm. Detected if not given.", "NAME", spellings=("--library-name", "--library")
        ),
    ]
    revision: Annotated[str | None, _model("A branch, tag or commit on the Hub.", "NAME")]
    subfolder: Annotated[str, _model("Where the model is in the repository or folder.", "PATH", default="")]
    cache_dir: Annotated[
        str | Path | None,
        _model("Where to keep Hub downloads.", "PATH", spellings=("--cache_dir", "--cache-dir"), takes=Path),
    ]
    token: Annotated[str | bool | None, _model("A Hub token. Else HF_TOKEN or the stored login.", "TOKEN")]
    trust_remote_code: Annotated[bool, _model("Allow the checkpoint's own Python code to run.", default=False)]


class _RunKeywords(TypedDict, total=False):
    """What every command that runs graphs takes."""

    runtime: Annotated[
        Names, _each("onnxruntime (default), wasm, webgpu, reference, openvino or genai.", "NAME", default=())
    ]
    provider: Annotated[
        str | None, _check("ONNX Runtime's execution provider.", "NAME", spellings=("--provider", "--providers"))
    ]
    device: Annotated[str | None, _check("cpu, cuda or cuda:N, for ONNX Runtime.", "NAME")]
    provider_option: Annotated[Mapping[str, object] | None, _each("An option of the execution provider.", "KEY=VALUE")]
    custom_ops: Annotated[
        PathLike | Sequence[PathLike],
        _check("A shared library of custom operators, for ONNX Runtime.", "LIBRARY", default=(), takes=list[Path]),
    ]
    ort_web: Annotated[
        PathLike | None,
        _check("The folder of onnxruntime-web. Default: the nearest in node_modules.", "DIR", takes=Path),
    ]
    atol: Annotated[ToleranceOption, _tolerance("An absolute")]
    rtol: Annotated[ToleranceOption, _tolerance("A relative")]
    timeout: Annotated[
        float | None,
        _check("The seconds allowed for one step of a child process. Default: from the estimated work.", "SECONDS"),
    ]
    report: Annotated[
        PathLike | Sequence[PathLike],
        _check("Write the report as .html, .xml (JUnit), .md or .json.", "PATH", default=(), takes=list[Path]),
    ]


class _CheckKeywords(DetectKeywords, _RunKeywords, total=False):
    """What `export` and `verify` share."""

    config: Annotated[
        "ExporterConfig | None",
        Keyword("Adds its generators' cases, its tolerances and its minimum versions.", spellings=()),
    ]
    inputs: Annotated[
        object,
        _check(
            "Your own samples or arrays: a file or a folder.",
            "PATH",
            takes=list[Path],
            python="Samples that become cases: paths, or mappings of input name to array. A plain module needs them.",
        ),
    ]
    column: Annotated[
        Names, _each("The column or key that holds a file's texts; a second is for pairs.", "NAME", default=())
    ]
    input_shapes: Annotated[
        Mapping[str, Sequence[int]] | None, _each("Add a case with these shapes of the inputs.", "NAME:[D0,D1,...]")
    ]
    val_range: Annotated[
        Mapping[str, tuple[float, float]] | None, _each("The range of an input's generated values.", "[NAME:][MIN,MAX]")
    ]
    seed: Annotated[int, _check("Makes the generated cases.", "N", default=0)]
    budget: Annotated[float | None, _check("The work allowed for long cases, in GFLOP.", "GFLOP")]
    thorough: Annotated[bool, _check("Also run what the budget leaves out.", default=False)]
    diagnose: Annotated[
        bool,
        _check(
            "On a failure, do not look for its place and cause.",
            default=True,
            python="On a failure, look for its place and cause.",
        ),
    ]
    save_cases: Annotated[
        PathLike | None, _check("A folder for the cases and their limits, for onnxproof replay.", "DIR", takes=Path)
    ]
    min_top1: Annotated[float | None, _precision("Quantised graphs: the least top-1 agreement.", "SHARE")]
    min_cosine: Annotated[float | None, _precision("Quantised graphs: the least mean cosine.", "VALUE")]
    max_kl: Annotated[float | None, _precision("Quantised graphs: the most mean KL divergence.", "NATS")]
    max_error: Annotated[float | None, _precision("Quantised graphs: the most relative error.", "VALUE")]
    pad_token_id: Annotated[
        int | None,
        _model("For a classifier whose config has none.", "N", spellings=("--pad_token_id", "--pad-token-id")),
    ]
    output_names: Annotated[
        Names,
        _model("Names for a plain module's outputs, in order and with commas.", "NAMES", default=(), takes=list[str]),
    ]
    shapes: Annotated[
        Mapping[str, int] | None,
        Keyword(
            'The usual shape, from which the cases vary, as in `{"sequence_length": 32}`.',
            "N",
            spellings=(),
            panel="Shapes",
            sizes=SHAPES,
        ),
    ]


class _WritingKeywords(_CheckKeywords, total=False):
    """What `export` and `compress` share."""

    layout: Annotated[
        str,
        Keyword("hub is for transformers.js, and genai for onnxruntime-genai.", default="optimum", choices=LAYOUTS),
    ]
    overwrite: Annotated[bool, _switch("Replace files in the output folder.")]
    dtype: Annotated[Names, _variants("fp32, fp16 or bf16.", "TYPE")]
    quantize: Annotated[Names, _variants("int8, int8-static, w8 (weights only), q4 or q4f16.", "KIND")]
    optimize: Annotated[Names, _variants("O1, O2 (fusions) or O3 (approximate GELU).", "LEVEL")]
    calibration: Annotated[
        object,
        _precision(
            "Samples for the quantiser to learn from, in any form that --inputs takes.",
            "PATH",
            takes=list[Path],
            python="Samples for the quantiser to learn from: paths, or mappings of input name to array.",
        ),
    ]
    keep_float: Annotated[Names, _variants("Modules to leave in float32, as in lm_head or layers.*.mlp.", "PATTERN")]
    max_size: Annotated[float | None, _precision("The most that a quantised variant's files may take.", "MB")]
    search: Annotated[
        bool,
        _precision(
            "Keep to the plain recipe, even if it misses the limits.",
            default=True,
            python="If the plain recipe misses the limits, give more bits to the layers that do the harm.",
        ),
    ]


class ExportKeywords(_WritingKeywords, total=False):
    """The options of `export`."""

    opset: Annotated[int, Keyword("The ONNX opset. If not given, it rises where need be.", "N", default=DEFAULT_OPSET)]
    tracer: Annotated[
        str, Keyword("PyTorch's tracer. auto tries export, and then torchscript.", default="auto", choices=TRACERS)
    ]
    dynamic_axes: Annotated[
        bool | DynamicAxes,
        Keyword(
            "Make every size static, at the shapes below.",
            default=True,
            python=f"{_AXES} For any model, False makes every size static.",
        ),
    ]
    fuse: Annotated[bool, _switch("Write a decoder with fused attention, rotary embedding and norms.")]
    cross_attentions: Annotated[bool, _switch("Also output a decoder's cross-attention weights, for word timestamps.")]
    monolith: Annotated[bool, _switch("One graph for an encoder-decoder, without a KV cache.")]
    verify: Annotated[bool, Keyword("Export without checking.", default=True, python="False exports without checking.")]
    full_trace: Annotated[bool, _switch("Trace every layer, instead of repeating one.")]
    cache: Annotated[
        bool, Keyword("Neither read nor write the graph cache.", default=True, python="Read and write the graph cache.")
    ]


class ReplayKeywords(_RunKeywords, total=False):
    """The options of `replay`."""

    name_map: Annotated[
        Mapping[str, str] | None,
        _each("Bind a tensor's name in the graph to its name in the original.", "ONNX_NAME=NAME", spellings=("--map",)),
    ]


class _GivenGraphKeywords(ReplayKeywords, total=False):
    """How graphs from elsewhere are bound and judged."""

    precision: Annotated[
        Precision | None,
        _precision(
            f"The rule to judge by: {', '.join(PRECISIONS)}. Default: as the weights are stored.",
            "RULE",
            takes=str,
            choices=PRECISIONS,
        ),
    ]


class VerifyKeywords(_CheckKeywords, _GivenGraphKeywords, total=False):
    """The options of `verify`."""

    dynamic_axes: Annotated[DynamicAxes | None, Keyword(_AXES, spellings=())]


class CompressKeywords(_WritingKeywords, ReplayKeywords, total=False):
    """The options of `compress`."""

    original: Annotated[
        object, _model("What the graphs were exported from. Default: they are their own original.", "MODEL", takes=str)
    ]


class AllKeywords(ExportKeywords, CompressKeywords, _GivenGraphKeywords):
    """The options of every command."""


def with_defaults(given: Mapping[str, object]) -> AllKeywords:
    """A value for every option: the given one, else its default."""
    return cast(AllKeywords, {name: given.get(name, each.default) for name, each in declared_in(AllKeywords).items()})


def load_options(given: Mapping[str, object]) -> LoadOptions:
    """The record of the options that find and load the original. Unlike the other records, it needs no NumPy."""
    values = with_defaults(given)
    hub = HubOptions(**{each.name: cast(Any, values)[each.name] for each in fields(HubOptions)})
    shapes = values["shapes"] or {}
    found_by = (hub, values["framework"], values["library_name"], values["task"])
    lists = [values["output_names"]] if isinstance(values["output_names"], str) else values["output_names"] or ()
    names = tuple(name.strip() for each in lists for name in each.split(","))
    return LoadOptions(
        *found_by, shapes, values["pad_token_id"], cross_attentions=values["cross_attentions"], output_names=names
    )
