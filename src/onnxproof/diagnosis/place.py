"""What the search for a fault's place comes back with."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from onnxproof.core.report import ModuleError

_MOST_NODES = 12


@dataclass(frozen=True)
class Place:
    """With no module and no nodes, `cause` says why none could be named."""

    cause: str
    module: str | None = None
    nodes: tuple[str, ...] = ()
    depth: tuple[ModuleError, ...] = ()


def node_names(nodes: Sequence[onnx.NodeProto]) -> tuple[str, ...]:
    telling = [node for node in nodes if node.op_type != "Constant"]
    return tuple(node.name or f"{node.op_type} -> {node.output[0]}" for node in telling[-_MOST_NODES:])
