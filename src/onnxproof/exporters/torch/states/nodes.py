"""Writes the nodes of `operators.py` in standard operators, or in ONNX Runtime's own.

It comes after the layers are repeated, so that no subgraph need be copied. A `Scan` reads nothing outside its body,
and so can have a precision of its own. A state is read whole before the next is written: a client may keep both in
one buffer.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import onnx_ir as ir

from onnxproof.exporters.torch.editing import constant
from onnxproof.exporters.torch.states.operators import DOMAIN

_RUNTIME_DOMAIN = "com.microsoft"
_END = 1 << 30
_Values = Sequence[ir.Value]


def write_recurrences(model: ir.Model, *, fused: bool) -> None:
    for node in [node for node in model.graph if node.domain == DOMAIN]:
        sizes = {name: attribute.value for name, attribute in node.attributes.items()}
        writer = _Writer(model.graph, node)
        writer.finish(_FORMS[node.op_type][fused](writer, *node.inputs, **sizes))
        if fused:
            model.opset_imports[_RUNTIME_DOMAIN] = 1
    model.opset_imports.pop(DOMAIN, None)


class _Writer:
    """Adds the nodes that replace one, under its name."""

    def __init__(self, graph: ir.Graph, replaced: ir.Node) -> None:
        self._graph, self._replaced = graph, replaced
        self._add: Callable[[ir.Node], None] = replaced.prepend
        self._names = (f"{replaced.outputs[0].name}_part_{index}" for index in count())

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self._node(op_type, inputs, attributes, 1)[0]

    def fused(self, op_type: str, *inputs: Any, **attributes: Any) -> _Values:
        return self._node(op_type, inputs, attributes, 2, _RUNTIME_DOMAIN)

    def scan(self, step: Callable[..., _Values], carried: _Values, sequences: _Values) -> _Values:
        """`step` takes what is carried and one token of each sequence, and gives what is carried and a result."""
        inputs = [ir.Value(name=next(self._names)) for _ in (*carried, *sequences)]
        nodes: list[ir.Node] = []
        self._add = nodes.append
        outputs = step(*inputs)
        self._add = self._replaced.prepend
        for value in (*inputs, *outputs):
            value.dtype = ir.DataType.FLOAT
        body = ir.Graph(inputs, outputs, nodes=nodes, name=next(self._names))
        attributes = {"body": body, "num_scan_inputs": len(sequences)}
        return self._node("Scan", [*carried, *sequences], attributes, len(outputs))

    def finish(self, results: _Values) -> None:
        for old, new in zip(self._replaced.outputs, results, strict=False):
            new.name, new.type, new.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._graph.remove(self._replaced, safe=True)

    def _node(self, op_type: str, inputs: Sequence[Any], attributes: Any, outputs: int, domain: str = "") -> _Values:
        operands = [constant(self._graph, each) if isinstance(each, list) else each for each in inputs]
        while operands[-1] is None:
            operands.pop()
        values = [ir.Value(name=next(self._names)) for _ in range(outputs)]
        self._add(ir.node(op_type, operands, attributes, domain=domain, outputs=values, name=self._replaced.name))
        return values


def _conv(
    add: _Writer, x: Any, weight: Any, bias: Any, state: Any, *, channels: int, kernel: int, silu: int
) -> _Values:
    whole = add("Concat", state, x, axis=2)
    result = add("Conv", whole, weight, bias, group=channels)
    result = add("Mul", result, add("Sigmoid", result)) if silu else result
    return result, add("Slice", whole, [1 - kernel or _END], [_END], [2])


def _fused_conv(add: _Writer, *inputs: Any, silu: int, **sizes: int) -> _Values:
    return add.fused("CausalConvWithState", *inputs, activation="silu" if silu else "none")


def _attention(
    add: _Writer, query: Any, key: Any, value: Any, state: Any, decay: Any, beta: Any = None, **sizes: int
) -> _Values:
    groups, heads, matrix = sizes["groups"], sizes["heads"], [sizes["key_size"], sizes["value_size"]]
    each = heads // groups  # an axis of its own, along which a group's query and key are broadcast

    def by_time(tokens: ir.Value, *shape: int) -> ir.Value:
        return add("Reshape", add("Transpose", tokens, perm=[1, 0, 2, 3]), [0, 0, groups, *shape])

    def step(state: Any, query: Any, key: Any, value: Any, kept: Any, *delta: Any) -> _Values:
        state = add("Mul", state, kept)
        if delta:
            key_as_row, rate = delta
            value = add("Mul", add("Sub", value, add("MatMul", key_as_row, state)), rate)
        state = add("Add", state, add("Mul", key, value))
        return state, add("MatMul", query, state)

    sequences = [by_time(query, 1, 1, -1), by_time(key, 1, -1, 1), by_time(value, each, 1, -1)]
    sequences.append(by_time(add("Exp", decay), each, -1, 1))
    sequences += [] if beta is None else [by_time(key, 1, 1, -1), by_time(beta, each, 1, 1)]
    state, result = add.scan(step, [add("Reshape", state, [0, groups, each, *matrix])], sequences)
    result = add("Transpose", add("Reshape", result, [0, 0, heads, -1]), perm=[1, 0, 2, 3])
    return result, add("Reshape", state, [0, heads, *matrix])


def _fused_attention(
    add: _Writer, query: Any, key: Any, value: Any, state: Any, decay: Any, beta: Any = None, **sizes: int
) -> _Values:
    packed = [each and add("Reshape", each, [0, 0, -1]) for each in (query, key, value, decay, beta)]
    settings = {"q_num_heads": sizes["groups"], "kv_num_heads": sizes["heads"], "scale": 1.0}
    rule = "gated" if beta is None else "gated_delta"
    result, state = add.fused("LinearAttention", *packed[:3], state, *packed[3:], update_rule=rule, **settings)
    return add("Reshape", result, [0, 0, sizes["heads"], -1]), state


def _selective(
    add: _Writer, query: Any, key: Any, value: Any, state: Any, steps: Any, rates: Any, *, channels: int
) -> _Values:
    def by_time(tokens: ir.Value, axis: int = 3) -> ir.Value:
        return add("Unsqueeze", add("Transpose", tokens, perm=[1, 0, 2]), [axis])

    def step(state: Any, rates: Any, query: Any, key: Any, value: Any, step: Any) -> _Values:
        state = add("Add", add("Mul", state, add("Exp", add("Mul", step, rates))), add("Mul", value, key))
        return state, add("Identity", rates), add("MatMul", state, query)

    sequences = by_time(query), by_time(key, 2), by_time(value), by_time(steps)
    state, _, result = add.scan(step, [add("Squeeze", state, [3]), rates], sequences)
    return add("Transpose", add("Squeeze", result, [3]), perm=[1, 0, 2]), add("Unsqueeze", state, [3])


def _fused_selective(
    add: _Writer, query: Any, key: Any, value: Any, state: Any, steps: Any, rates: Any, *, channels: int
) -> _Values:
    decay = add("Reshape", add("Mul", add("Unsqueeze", steps, [3]), rates), [0, 0, -1])
    settings = {"q_num_heads": 1, "kv_num_heads": channels, "scale": 1.0}
    return add.fused("LinearAttention", query, key, value, state, decay, update_rule="gated", **settings)


_FORMS: dict[str, tuple[Callable[..., _Values], Callable[..., _Values]]] = {
    "CausalConv": (_conv, _fused_conv),
    "LinearAttention": (_attention, _fused_attention),
    "SelectiveScan": (_selective, _fused_selective),
}
