"""Graphs as a pipeline sees them. A runtime's process imports this, so it needs neither onnx nor pydantic."""

from dataclasses import dataclass
from pathlib import Path

from onnxproof.core import graph_names as names


@dataclass(frozen=True)
class Port:
    """An input or output. A dimension is a size, a name, or None where the graph does not say."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class BoundGraph:
    """The graph's ports, under the names that the original and the pipelines use.

    The inputs in `channels_last` have the original's order of axes here, and must be transposed when they are fed.
    """

    path: Path
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    is_ours: bool = False
    channels_last: tuple[str, ...] = ()

    @property
    def cache_inputs(self) -> list[str]:
        return [name for name in self.inputs if name.startswith(names.PAST + ".")]

    @property
    def cache_outputs(self) -> list[str]:
        return [name for name in self.outputs if name.startswith(names.PRESENT + ".")]


@dataclass(frozen=True)
class Route:
    """One way through the delivered graphs. A folder with split and merged decoders has two."""

    name: str
    first: BoundGraph
    later: BoundGraph | None = None
    encoder: BoundGraph | None = None

    @property
    def graphs(self) -> list[BoundGraph]:
        return [graph for graph in (self.encoder, self.first, self.later) if graph]

    @property
    def takes_prompt_singly(self) -> bool:
        """Whether even the first graph takes just one token, so that a prompt has to go through the cache."""
        return self.later is not None and self.prompt_length == 1

    @property
    def prompt_length(self) -> int | None:
        """The number of tokens that the first graph takes, if it is fixed."""
        port = self.first.inputs.get(names.DECODER_TOKENS) or self.first.inputs.get("input_ids")
        length = port.shape[-1] if port and port.shape else None
        return length if isinstance(length, int) else None

    @property
    def takes_one_token_a_step(self) -> bool:
        """Optimum's graphs for later steps declare a length of 1, and merging them hides that."""
        if self.later is None:
            return False
        if names.USE_CACHE_BRANCH in self.later.inputs and not self.later.is_ours:
            return True
        shapes = (
            ports[name].shape
            for ports, name in ((self.later.inputs, "input_ids"), (self.later.outputs, "logits"))
            if name in ports
        )
        return any(shape and len(shape) > 1 and shape[1] == 1 for shape in shapes)

    def port_for(self, name: str) -> Port | None:
        """Where one of the original's inputs goes."""
        if self.encoder is None:
            return self.first.inputs.get(name)
        return self.first.inputs.get("input_ids") if name == names.DECODER_TOKENS else self.encoder.inputs.get(name)

    def gives(self, output: str) -> bool:
        return output in self.first.outputs or (output == names.ENCODER_RESULT and self.encoder is not None)
