"""What the user can ask for: how an option is declared, and the records in which the values reach the workflows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from types import UnionType
from typing import TYPE_CHECKING, Any, Union, get_args, get_origin

from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.precision import Variant

if TYPE_CHECKING:  # `--help` imports this module, and should not wait for NumPy
    from onnxproof.core.case import ArraySample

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
DEFAULT_OPSET = 18
_OLDEST_OPSET, _NEWEST_OPSET = 14, 25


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

    def __post_init__(self) -> None:
        for name, size in self.shapes.items():
            if name not in SHAPES:
                raise OnnxproofError(f"Unknown shape '{name}'. Choose from: {', '.join(SHAPES)}.")
            if size < 1:
                raise OnnxproofError(f"--{name} is {size}. Give a size of at least 1.")
            if name.endswith("batch_size") and size > _MOST_ROWS:
                raise OnnxproofError(f"--{name} is {size}, which is too large to run. Give at most {_MOST_ROWS}.")


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """How the graphs are made and published."""

    opset: int = DEFAULT_OPSET
    dynamic_axes: bool = True
    monolith: bool = False
    layout: str = "optimum"
    overwrite: bool = False
    verify: bool = True
    full_trace: bool = False
    cache: bool = True
    variants: tuple[Variant, ...] = ()

    def __post_init__(self) -> None:
        if not _OLDEST_OPSET <= self.opset <= _NEWEST_OPSET:
            raise OnnxproofError(f"--opset is {self.opset}. Choose from {_OLDEST_OPSET} to {_NEWEST_OPSET}.")
