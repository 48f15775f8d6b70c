"""What the user can ask for: how an option is declared, precisions and variants, and the records of the values."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from types import UnionType
from typing import TYPE_CHECKING, Any, Literal, Union, get_args, get_origin

from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.errors import OnnxproofError

if TYPE_CHECKING:  # `--help` imports this module, and should not wait for NumPy
    from onnxproof.cases.given import GivenInputs
    from onnxproof.core.case import ArraySample

Precision = Literal["fp32", "fp16", "bf16", "int8", "q4", "approximate"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
FLOAT32_BITS = 23  # of the mantissa
MANTISSA_BITS: dict[Precision, int] = {"fp16": 10, "bf16": 7}

Storage = Literal["q4", "q8", "int8", "int8-static", "w8", "float32"]  # of one layer
_QUANTISATIONS: dict[str, Storage] = {
    "int8": "int8",
    "int8-static": "int8-static",
    "w8": "w8",
    "q4": "q4",
    "q4f16": "q4",
}
_CHOICES = {"--dtype": ("fp32", "fp16", "bf16"), "--quantize": tuple(_QUANTISATIONS), "--optimize": ("O1", "O2", "O3")}

_MOST_ROWS = 100_000
SHAPES = {
    "batch_size": "Rows. Default: 2.",
    "sequence_length": "Tokens. Default: 16.",
    "num_choices": "For multiple choice. Default: 4.",
    "width": "Of images, if the model takes any size.",
    "height": "Of images, if the model takes any size.",
    "num_channels": "If the config does not say. Default: 3.",
    "feature_size": "Mel bins, if the config does not say. Default: 80.",
    "nb_max_frames": "Audio frames, if the model takes any number.",
    "audio_sequence_length": "Audio samples. Default: 16000.",
    "point_batch_size": "Masks asked of each image. Default: 3.",
    "nb_points_per_image": "Points that prompt each mask. Default: 2.",
    "visual_seq_length": "",  # no supported task has it; accepted so that Optimum's command lines run unchanged
}
TRACERS = ("auto", "export", "torchscript")
DEFAULT_OPSET = 18
_OLDEST_OPSET, _NEWEST_OPSET = 14, 25


@dataclass(frozen=True)
class AgreementLimits:
    """What a quantised or approximate graph must keep to on real samples. None stands for the default."""

    min_top1: float | None = None
    min_cosine: float | None = None
    max_kl: float | None = None
    max_error: float | None = None

    def __post_init__(self) -> None:
        for name, value in self.given.items():
            is_share = name.startswith("min_")
            if not (0 <= value <= 1 if is_share else 0 <= value < float("inf")):
                wanted = "from 0 to 1" if is_share else "of 0 or more"
                raise OnnxproofError(f"--{name.replace('_', '-')} is {value}. Give a number {wanted}.")

    @property
    def given(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def require_use(self, precisions: Sequence[Precision]) -> None:
        """A limit that is silently ignored would let the user believe that it held."""
        if self.given and not any(map(is_judged_by_agreement, precisions)):
            flag = "--" + next(iter(self.given)).replace("_", "-")
            advice = "Drop it, or use --atol and --rtol."
            raise OnnxproofError(f"{flag} is for quantised and approximate graphs, and this run checks none. {advice}")


def is_judged_by_agreement(precision: Precision) -> bool:
    return precision in ("int8", "q4", "approximate")


@dataclass(frozen=True)
class Variant:
    """What is done to the float32 graphs, in this order."""

    optimize: str | None = None
    quantize: str | None = None
    dtype: str | None = None

    @property
    def name(self) -> str:
        return "+".join(filter(None, (self.optimize, self.quantize, self.dtype)))

    @property
    def storage(self) -> Storage | None:
        """How the plain recipe stores a matrix, if it quantises."""
        return _QUANTISATIONS[self.quantize] if self.quantize else None

    @property
    def half(self) -> str | None:
        return "fp16" if self.quantize == "q4f16" else self.dtype

    @property
    def passes(self) -> list[str]:
        """Those beside the quantiser."""
        return [name for name in (self.optimize, self.half) if name]

    @property
    def precision(self) -> Precision:
        """The coarsest step decides. Half precision rounds about as coarsely as O3 approximates."""
        if self.storage:
            return "q4" if self.storage == "q4" else "int8"
        coarsest = self.dtype or ("approximate" if self.optimize == "O3" else "fp32")
        return next(each for each in PRECISIONS if each == coarsest)


def plan_variants(
    dtype: Sequence[str], quantize: Sequence[str], optimize: Sequence[str], *, side_by_side: bool
) -> tuple[Variant, ...]:
    """Side by side, each value makes a variant of its own. Otherwise all go into the one that takes the file names."""
    if "O4" in optimize:
        raise OnnxproofError(
            "--optimize O4 is O3 in float16 with fusions that only CUDA runs, and onnxproof does not make it. "
            "Use --optimize O3 --dtype fp16."
        )
    asked = {"--dtype": dtype, "--quantize": quantize, "--optimize": optimize}
    for flag, values in asked.items():
        if unknown := [value for value in values if value not in _CHOICES[flag]]:
            raise OnnxproofError(f"{flag} is '{unknown[0]}'. Choose from: {', '.join(_CHOICES[flag])}.")
    halves = [each for each in dict.fromkeys(dtype) if each != "fp32"]
    if side_by_side:
        return (
            *(Variant(dtype=each) for each in halves),
            *(Variant(quantize=each) for each in dict.fromkeys(quantize)),
            *(Variant(optimize=each) for each in dict.fromkeys(optimize)),
        )
    advice = "Give one, or add --layout hub to get each as a file of its own."
    if repeated := [flag for flag, values in asked.items() if len(set(values)) > 1]:
        raise OnnxproofError(f"{repeated[0]} has several values, and only one can take the file names. {advice}")
    variant = Variant(*(next(iter(values), None) for values in (optimize, quantize, halves)))
    if variant.storage in ("int8", "int8-static") and variant.dtype:
        raise OnnxproofError(
            f"--quantize {variant.quantize} computes its scales in float32, so not in {variant.dtype}. {advice}"
        )
    if variant.dtype not in (None, variant.half):
        raise OnnxproofError(f"--quantize q4f16 computes in fp16, so not in {variant.dtype}. {advice}")
    return (variant,) if variant.name else ()


@dataclass(frozen=True)
class Keyword:
    """The declaration of one option, as the `Annotated` part of its type in a TypedDict.

    The flag is the keyword with hyphens, after `--no-` where the default is True, and takes the first type of the
    keyword's union. `spellings` and `takes` say otherwise, and with no spellings there is no flag.
    """

    help: str
    metavar: str = ""
    _: KW_ONLY
    default: object = None
    spellings: tuple[str, ...] | None = None
    takes: Any = None  # a list makes the flag repeatable
    choices: tuple[str, ...] = ()
    panel: str | None = None  # its heading in --help
    python: str = ""  # the docstring's text, where `help` does not fit Python
    sizes: Mapping[str, str] = field(default_factory=dict)  # keys of a mapping that each have a flag, with their help


@dataclass(frozen=True)
class Flag:
    """One flag of a command. It sets `keyword`, or with another `name` that key in the keyword's mapping."""

    keyword: str
    name: str
    spellings: tuple[str, ...]
    kind: type
    repeatable: bool
    declared: Keyword

    @property
    def turns_off(self) -> bool:
        return self.declared.default is True

    @property
    def separator(self) -> str | None:
        """What stands between name and value, if the flag takes such pairs."""
        return next((each for each in "=:" if each in self.declared.metavar), None)


def declared_in(keywords: type) -> dict[str, Keyword]:
    """The declarations of a TypedDict of options, by keyword."""
    return {name: get_args(hint)[1] for name, hint in keywords.__annotations__.items()}


def flags_of(keywords: type) -> list[Flag]:
    """The flags that a TypedDict of options declares."""
    flags = []
    for keyword, annotation in keywords.__annotations__.items():
        hint, declared = get_args(annotation)
        for name, text in declared.sizes.items():
            both = tuple(dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}")))
            flags.append(Flag(keyword, name, both, int, repeatable=False, declared=replace(declared, help=text)))
        if declared.spellings != ():
            prefix = "--no-" if declared.default is True else "--"
            spellings = declared.spellings or (prefix + keyword.replace("_", "-"),)
            takes = declared.takes or (get_args(hint)[0] if get_origin(hint) in (Union, UnionType) else hint)
            repeatable = get_origin(takes) is list
            kind = get_args(takes)[0] if repeatable else takes
            flags.append(Flag(keyword, keyword, spellings, kind, repeatable, declared))
    return flags


def keywords_from(values: Iterable[tuple[Flag, object]]) -> dict[str, Any]:
    """The keyword arguments that flags with these values stand for. None means that the flag was not given."""
    given: dict[str, Any] = {}
    for flag, value in values:
        if value is None:
            continue
        if flag.name != flag.keyword:
            given.setdefault(flag.keyword, {})[flag.name] = value
        else:
            given[flag.keyword] = not value if flag.turns_off else value
    return given


@dataclass(frozen=True)
class ModuleOptions:
    """What a plain PyTorch module does not say about itself. The first two are as the caller gave them."""

    inputs: object = None
    dynamic_axes: object = None
    file_samples: Sequence["ArraySample"] = ()
    graph_shapes: Mapping[str, tuple[int | str | None, ...]] = field(default_factory=dict)  # when verifying


@dataclass(frozen=True)
class LoadOptions:
    """How the original is found and loaded. `task` is as the user spelled it, with any `-with-past`."""

    hub: HubOptions = field(default_factory=HubOptions)
    framework: str | None = None
    library: str | None = None
    task: str | None = None
    shapes: Mapping[str, int] = field(default_factory=dict)
    pad_token_id: int | None = None
    module: ModuleOptions = field(default_factory=ModuleOptions)
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # for a graph that takes no guessed one
    part: str | None = None  # which network of a pipeline
    cross_attentions: bool = False
    output_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not all(self.output_names) or len(set(self.output_names)) < len(self.output_names):
            raise OnnxproofError(f"--output-names is '{','.join(self.output_names)}'. Give each output its own name.")
        for name, size in self.shapes.items():
            if name not in SHAPES:
                raise OnnxproofError(f"Unknown shape '{name}'. Choose from: {', '.join(SHAPES)}.")
            if size < 1:
                raise OnnxproofError(f"--{name} is {size}. Give a size of at least 1.")
            if name.endswith("batch_size") and size > _MOST_ROWS:
                raise OnnxproofError(f"--{name} is {size}, which is too large to run. Give at most {_MOST_ROWS}.")


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """How the graphs are made and published. `command` repeats the run, for advice that adds a flag to it."""

    opset: int = DEFAULT_OPSET
    opset_is_named: bool = False
    tracer: str = "auto"
    command: str | None = None
    dynamic_axes: bool = True
    monolith: bool = False
    fuse: bool = False
    layout: str = "optimum"
    overwrite: bool = False
    verify: bool = True
    full_trace: bool = False
    cache: bool = True
    variants: tuple[Variant, ...] = ()
    search: bool = True
    calibration: "GivenInputs | None" = None
    keep_float: tuple[str, ...] = ()
    max_size: float | None = None  # MB

    def __post_init__(self) -> None:
        if not _OLDEST_OPSET <= self.opset <= _NEWEST_OPSET:
            raise OnnxproofError(f"--opset is {self.opset}. Choose from {_OLDEST_OPSET} to {_NEWEST_OPSET}.")
        if self.tracer not in TRACERS:
            raise OnnxproofError(f"--tracer is '{self.tracer}'. Choose from: {', '.join(TRACERS)}.")
        if self.max_size is not None and not self.max_size > 0:
            raise OnnxproofError(f"--max-size is {self.max_size}. Give a number of MB above 0.")
        given = {
            "--calibration": self.calibration is not None,
            "--keep-float": self.keep_float,
            "--max-size": self.max_size,
        }
        storages = {each.storage for each in self.variants if each.storage}
        if not storages and (flag := next((flag for flag, value in given.items() if value), None)):
            raise OnnxproofError(f"{flag} is for quantising. Add --quantize, or drop it.")
        if self.calibration is not None and not (self.search and self.verify) and "int8-static" not in storages:
            raise OnnxproofError(
                "--calibration is for the search, which --no-search and --no-verify turn off. Drop either."
            )
