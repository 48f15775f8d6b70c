"""What an original takes and gives: all that is needed to make inputs for it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Literal

from onnxproof.core.case import Array, Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.tasks import MediaKind, asks_for_cache

Role = Literal["tokens", "mask", "segments", "positions", "boxes", "pixels", "waveform", "values"]
OutputKind = Literal["scores", "pixel_scores", "embeddings", "boxes", "values"]
AxisKind = Literal["batch", "length", "side"]
LandmarkKind = Literal["window", "rotary", "limit"]

_WORK_PER_CACHED_BYTE = 30


@dataclass(frozen=True)
class Landmark:
    """A size at which the model may behave differently, and the config field that names it."""

    size: int
    kind: LandmarkKind
    origin: str


@dataclass(frozen=True)
class Axis:
    """A named axis of the inputs. `size` is the usual size, and the only one if the axis is not dynamic."""

    kind: AxisKind
    size: int
    dynamic: bool = True
    minimum: int = 1
    maximum: int | None = None
    multiple: int = 1
    per: str | None = None  # another axis, whose size must divide this one's
    native: int | None = None  # the size that the model was made for, if the usual size is another
    landmarks: tuple[Landmark, ...] = ()
    work_share: float = 1.0  # the part of a run's work that grows with this axis
    pair_work: float = 0.0  # attention's operations for each pair of positions
    pair_bytes: float = 0  # and the memory that one layer's scores take for each pair
    cache_bytes: int = 0  # what a KV cache holds for each position, in all layers
    first_layers_share: float | None = None  # the part of the layers after which a run can be ended, if it can
    asked_dynamic: bool = False  # the user named it as dynamic, so a graph may not fix it

    def admits(self, size: int) -> bool:
        return self.nearest(size) == size

    def nearest(self, size: int) -> int:
        """The closest size that the axis can have, rounding up."""
        if not self.dynamic:
            return self.size
        rounded = -(-max(size, self.minimum) // self.multiple) * self.multiple
        return rounded if self.maximum is None else min(rounded, self.maximum // self.multiple * self.multiple)


@dataclass(frozen=True)
class Vocabulary:
    """The token ids of one input, and how its tokenizer frames and pads a row."""

    size: int
    pad: int = 0
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    special: tuple[int, ...] = ()
    pads_left: bool = False
    padding_position: int | None = None  # if padding has a position of its own, after which those of tokens start
    reserved: tuple[int, ...] = ()  # ids that stand for an image or the like, and never come without one


@dataclass(frozen=True)
class Input:
    """One input. `low` and `high` bound its values, both included. A mask pads with `low` and keeps with `high`."""

    name: str
    dtype: str
    role: Role
    shape: tuple[int | str, ...]
    low: float = 0
    high: float = 1
    vocabulary: Vocabulary | None = None
    optional: bool = False  # users commonly leave it out, so a graph may lack it
    words: tuple[str, ...] = ()  # what an input of strings is drawn from
    descending: bool = False  # the original takes its values in no other order, as the lengths of rows to pack


@dataclass(frozen=True)
class Output:
    """One output of the original."""

    name: str
    mask: str | None = None  # the input that says which of its rows are padding
    optional: bool = False  # not part of the task, so a graph may lack it
    suffices: bool = False  # another exporter's graph may give this one alone


@dataclass(frozen=True)
class Decoding:
    """How a generative model is stepped: `tokens` names the input that grows."""

    tokens: str
    cached: bool
    has_encoder: bool
    takes_left_padding: bool = True
    asked_cached: bool = False  # the user's task ends in -with-past, so graphs without a cache are wrong
    steps_batches_singly: bool = False


@dataclass(frozen=True)
class Media:
    """The images or audio of a language model. Their features, `width` wide, replace its `placeholder` tokens.

    A case may lack these `inputs`, whose named axes follow from the images. `work` is for each value of the first.
    With `position_rows`, a token's position has that many parts, such as a patch's row and column. Attention is
    `two_way` within each image, or within the whole prompt. Images are padded to one size, and `cropped_by` an input.
    """

    kind: MediaKind
    inputs: tuple[Input, ...]
    placeholder: int
    width: int
    work: float = 0.0
    position_rows: int = 0
    two_way: Literal["media", "prompt"] | None = None
    cropped_by: str | None = None

    @property
    def features(self) -> str:
        return f"{self.kind}_features"

    @property
    def noun(self) -> str:
        return "images" if self.kind == "image" else "audio"

    def is_in(self, inputs: Collection[str]) -> bool:
        return self.inputs[0].name in inputs

    def work_of(self, inputs: Mapping[str, Array]) -> float:
        return self.work * inputs[self.inputs[0].name].size if self.is_in(inputs) else 0.0


@dataclass(frozen=True)
class Signature:
    """`work` estimates the operations of one run at the usual sizes; `call_work` is what any call costs."""

    task: str | None
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    axes: Mapping[str, Axis] = field(default_factory=dict)
    decoding: Decoding | None = None
    work: float = 0.0
    call_work: float = 0.0
    media: Media | None = None

    def input(self, name: str) -> Input:
        return next(spec for spec in self.inputs if spec.name == name)

    def has_media(self, case: Case) -> bool:
        return self.media is not None and self.media.is_in(case.inputs)

    def outputs_of(self, inputs: Collection[str]) -> tuple[Output, ...]:
        """Those that a case with these inputs has: without an image, there are no features of one."""
        absent = self.media.features if self.media and not self.media.is_in(inputs) else None
        return tuple(output for output in self.outputs if output.name != absent)

    @property
    def usual_sizes(self) -> dict[str, int]:
        return {name: axis.size for name, axis in self.axes.items()}

    @property
    def dynamic_axes(self) -> dict[str, Axis]:
        return {name: axis for name, axis in self.axes.items() if axis.dynamic}

    @property
    def decoded_axis(self) -> str | None:
        """The axis along which a generative model is stepped."""
        return str(self.input(self.decoding.tokens).shape[-1]) if self.decoding else None

    def is_stepped(self, spec: Input) -> bool:
        """Whether an input has a column for each token that is decoded, as a decoder's mask has."""
        return self.decoding is not None and spec.shape[-1:] == self.input(self.decoding.tokens).shape[-1:]

    def kind_of(self, output: Output) -> OutputKind:
        if "logits" in output.name:
            return "pixel_scores" if "segmentation" in str(self.task) else "scores"
        if "embed" in output.name or output.name in ("last_hidden_state", self.media and self.media.features):
            return "embeddings"
        return "boxes" if output.name == "pred_boxes" else "values"

    def sizes_of(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
        """The size of each named axis in inputs of these shapes."""
        return {
            axis: size
            for spec in self.inputs
            if spec.name in shapes
            for axis, size in zip(spec.shape, shapes[spec.name], strict=False)
            if isinstance(axis, str)
        }

    def estimate_work(self, sizes: Mapping[str, int], calls: int = 1, made_up: int = 0) -> float:
        """`made_up` positions of the decoded axis cost only the reading of their cache, which each step copies."""
        full = self.usual_sizes | dict(sizes)
        if made_up and (name := self.decoded_axis):
            copying = max(calls - 1, 1) * _WORK_PER_CACHED_BYTE * self.estimate_cache_bytes(sizes)
            return self.estimate_work(full | {name: full[name] - made_up}, calls) + copying
        growth = prod(1 + axis.work_share * (full[name] / axis.size - 1) for name, axis in self.axes.items())
        pairs = sum(axis.pair_work * full[name] ** 2 for name, axis in self.axes.items())
        return self.work * growth + self._rows(full) * pairs + calls * self.call_work

    def work_of(self, case: Case, *, with_calls: bool = True) -> float:
        """The estimated operations of a case, with or without the fixed cost of each of its calls."""
        calls = max(len(case.steps), 1) if with_calls else 0
        of_media = self.media.work_of(case.inputs) if self.media else 0
        return self.estimate_work(self.sizes_of(case.shapes), calls, case.made_up) + of_media

    def estimate_cache_bytes(self, sizes: Mapping[str, int]) -> int:
        full, name = self.usual_sizes | dict(sizes), self.decoded_axis
        return self._rows(full) * full[name] * self.axes[name].cache_bytes if name else 0

    def estimate_attention_bytes(self, sizes: Mapping[str, int]) -> float:
        full = self.usual_sizes | dict(sizes)
        return self._rows(full) * max((a.pair_bytes * full[name] ** 2 for name, a in self.axes.items()), default=0)

    def _rows(self, sizes: Mapping[str, int]) -> int:
        return prod(sizes[name] for name, axis in self.axes.items() if axis.kind == "batch")

    @property
    def native_sizes(self) -> dict[str, int]:
        return {name: axis.native or axis.size for name, axis in self.axes.items()}

    def for_task(self, spelled: str | None) -> "Signature":
        """With the cache that a task asks for, if the user spelled it with `-with-past`."""
        if not asks_for_cache(spelled):
            return self
        if self.decoding is None:
            advice = f"Use --task {self.task}." if self.task else "Leave out --task."
            raise OnnxproofError(f"This {self.task or 'kind of'} model generates nothing, so it has no cache. {advice}")
        return replace(self, decoding=replace(self.decoding, asked_cached=True))

    def padded_on_the_right(self) -> "Signature":
        return replace(self, decoding=self.decoding and replace(self.decoding, takes_left_padding=False))

    def with_fixed(self, sizes: Mapping[str, int]) -> "Signature":
        fixed = {name: replace(self.axes[name], size=size, dynamic=False) for name, size in sizes.items()}
        return replace(self, axes={**self.axes, **fixed}, work=self.estimate_work(sizes, calls=0))

    def without(self, inputs: Collection[str] = (), outputs: Collection[str] = ()) -> "Signature":
        return replace(
            self,
            inputs=tuple(spec for spec in self.inputs if spec.name not in inputs),
            outputs=tuple(spec for spec in self.outputs if spec.name not in outputs),
        )
