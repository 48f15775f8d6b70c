"""What the user asked for, as small records that travel between the stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.precision import Variant

if TYPE_CHECKING:  # `--help` imports this module, and should not wait for NumPy
    from onnxproof.core.samples import ArraySample

SHAPE_NAMES = (
    "batch_size",
    "sequence_length",
    "num_choices",
    "width",
    "height",
    "num_channels",
    "feature_size",
    "nb_max_frames",
    "audio_sequence_length",
    "point_batch_size",
    "nb_points_per_image",
    "visual_seq_length",
)
DEFAULT_OPSET = 18
_OLDEST_OPSET, _NEWEST_OPSET = 14, 25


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
    part: str | None = None  # which network of a pipeline

    def __post_init__(self) -> None:
        for name, size in self.shapes.items():
            if name not in SHAPE_NAMES:
                raise OnnxproofError(f"Unknown shape '{name}'. Choose from: {', '.join(SHAPE_NAMES)}.")
            if size < 1:
                raise OnnxproofError(f"--{name} is {size}. Give a size of at least 1.")


@dataclass(frozen=True)
class ExportOptions:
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
        if self.layout not in ("optimum", "hub"):
            raise OnnxproofError(f"Unknown layout '{self.layout}'. Choose optimum or hub.")
        if not _OLDEST_OPSET <= self.opset <= _NEWEST_OPSET:
            raise OnnxproofError(f"--opset is {self.opset}. Choose from {_OLDEST_OPSET} to {_NEWEST_OPSET}.")
