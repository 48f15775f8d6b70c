"""What the fusions share: steps along a graph's edges, and new nodes that take the place of old ones."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

MICROSOFT = "com.microsoft"


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def either_way(node: ir.Node | None) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The two operands of a commutative node, in both orders."""
    if node is not None:
        first, second = operands(node)
        yield from ((first, second), (second, first))


def maker(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    """The node that makes the value, if it is of one of these kinds."""
    node = value.producer() if value else None
    return node if node is not None and node.op_type in kinds else None


def only_reader(value: ir.Value, *kinds: str) -> ir.Node | None:
    """The node that reads the value, if it is of one of these kinds, and nothing else needs the value."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or readers[0].graph is not value.graph:
        return None
    return readers[0] if readers[0].op_type in kinds else None


class Replacement:
    """Writes nodes before `place`. They get the name and metadata of `origin`, which tell their module."""

    def __init__(self, graph: ir.Graph, place: ir.Node, origin: ir.Node) -> None:
        self._graph, self._place, self._origin, self._count = graph, place, origin, 0

    def node(
        self, kind: str, inputs: Sequence[ir.Value | None], *, domain: str = "", outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        node = ir.node(kind, inputs, attributes, domain=domain, num_outputs=outputs)
        node.name = f"{self._origin.name or self._origin.outputs[0].name}_{kind}_{self._count}"
        node.metadata_props.update(self._origin.metadata_props)
        for value in node.outputs:
            value.name, value.dtype = self._name(), ir.DataType.FLOAT
        self._graph.insert_before(self._place, node)
        self._graph.opset_imports.setdefault(domain, 1)
        return node

    def value(
        self, kind: str, *inputs: ir.Value | None, dtype: ir.DataType = ir.DataType.FLOAT, **attributes: Any
    ) -> ir.Value:
        result = self.node(kind, inputs, **attributes).outputs[0]
        result.dtype = dtype
        return result

    def constant(self, elements: Any, dtype: type = np.int64) -> ir.Value:
        tensor = ir.tensor(np.asarray(elements, dtype))
        value = ir.val(self._name(), tensor.dtype, np.shape(elements), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def _name(self) -> str:
        self._count += 1
        return f"{self._origin.outputs[0].name}/fused_{self._count}"


def hand_over(old: ir.Value, new: ir.Value) -> None:
    """Let `new` take the name, the type and the readers of `old`."""
    name, old.name = old.name, f"{old.name}/unfused"
    new.name, new.type, new.shape = name, old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
