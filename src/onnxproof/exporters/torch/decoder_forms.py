"""Derives Optimum's three decoders from the one that was traced, which takes a past and computes cross-attention."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxproof.core import graph_names as names
from onnxproof.exporters.torch.editing import computed, constant, prune, renamed_copy, turn_into


def decoder_forms(traced: ir.Model) -> Iterator[ir.Model]:
    """The decoders for the first step, for later steps, and both merged. The last takes the others apart."""
    outputs = [renamed_copy(value, value.name) for value in traced.graph.outputs]
    first, later = traced.clone(), traced
    for model, adapt in ((first, _build_in_empty_past), (later, _take_cross_cache)):
        adapt(model.graph)
        prune(model)
        yield model
    merged = _merged(first.graph, later.graph, outputs)
    yield ir.Model(merged, ir_version=traced.ir_version, functions=[*traced.functions.values()])


def _build_in_empty_past(graph: ir.Graph) -> None:
    inputs = {str(value.name): value for value in graph.inputs}
    add = partial(computed, before=graph[0], name="")
    rows = add("rows", "Gather", add("ids_shape", "Shape", inputs["input_ids"]), constant(graph, [0]))
    for name in (name for name in inputs if name.startswith(names.PAST)):
        past, sizes = inputs[name], _shape(inputs[name])
        shape = add(f"empty_{name}_shape", "Concat", rows, constant(graph, [sizes[1], 0, sizes[3]]), axis=0)
        for node in past.consumers():
            if node.op_type == "Concat" and len(node.inputs) == 2 and node.inputs[0] is past:
                turn_into(node, "Identity", node.inputs[1])
        past.replace_all_uses_with(add(f"empty_{name}", "ConstantOfShape", shape))
    for shape in map(_shape, graph.outputs):
        for index, size in enumerate(map(str, shape)):
            if size.startswith("past_"):  # no input has that axis now, and clients size outputs by name
                shape[index] = size.partition(" + ")[2]


def _take_cross_cache(graph: ir.Graph) -> None:
    """Make the cross-attention cache inputs, so that the encoder's result is not projected again."""
    past_names = {value: str(value.name).replace(names.PRESENT, names.PAST, 1) for value in graph.outputs}
    cross = {value: renamed_copy(value, name) for value, name in past_names.items() if ".encoder." in name}
    for value, past in cross.items():
        # Named even where the encoder's length is fixed, since clients start the merged decoder on an empty cache.
        _shape(past)[2] = "encoder_sequence_length"
        graph.outputs.remove(value)
        graph.inputs.append(past)
        source: Any = value
        while (node := source.producer()) and node.op_type in ("Identity", "Concat") and len(node.inputs) == 1:
            source.replace_all_uses_with(past)
            source = node.inputs[0]
        source.replace_all_uses_with(past)
    if cross:
        _measure_encoder_by_cache(graph, next(iter(cross.values())))
    order = {name: index for index, name in enumerate(past_names.values())}
    inputs = sorted(graph.inputs, key=lambda value: order.get(str(value.name), -1))
    graph.inputs.clear()
    graph.inputs.extend(inputs)


def _measure_encoder_by_cache(graph: ir.Graph, keys: ir.Value) -> None:
    """Where only the shape of the encoder's result is read, take it from the KV cache."""
    states = next(value for value in graph.inputs if value.name == names.ENCODER_STATES)
    add = partial(computed, before=graph[0], name="")
    sizes = add("cross_sizes", "Gather", add("cross_shape", "Shape", keys), constant(graph, [0, 2]))
    shape = add("states_shape", "Concat", sizes, constant(graph, [_shape(states)[2]]), axis=0)
    for node in states.consumers():
        if node.op_type == "Shape":
            start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", 3)
            turn_into(node, "Slice", shape, constant(graph, [start]), constant(graph, [end]))


def _merged(first: ir.Graph, later: ir.Graph, outputs: list[ir.Value]) -> ir.Graph:
    """One If over both, with the weights outside it."""
    outer: dict[str | None, ir.Value] = {}
    for value in (*first.inputs, *later.inputs, *first.initializers.values(), *later.initializers.values()):
        if value.name not in outer:
            outer[value.name] = renamed_copy(value, value.name)
        value.replace_all_uses_with(outer[value.name])
    for value in outputs:
        if ".encoder." in str(value.name):  # with a fixed length, ONNX Runtime warns of each placeholder at each step
            _shape(value)[2] = "encoder_sequence_length"
    name = first.name
    flag = ir.val(names.USE_CACHE_BRANCH, ir.DataType.BOOL, [1])
    branches = {"else_branch": _branch("no_past", first, outputs), "then_branch": _branch("with_past", later, outputs)}
    return ir.Graph(
        [*(value for value in outer.values() if value.const_value is None), flag],
        outputs,
        nodes=[ir.node("If", [flag], branches, outputs=outputs, name="")],
        initializers=[value for value in outer.values() if value.const_value is not None],
        opset_imports=first.opset_imports,
        name=name,
    )


def _branch(label: str, graph: ir.Graph, outputs: list[ir.Value]) -> ir.Graph:
    given = {value.name: value for value in graph.outputs}
    for entries in (graph.inputs, graph.outputs, graph.initializers):
        entries.clear()
    for output in outputs:
        sizes, value = _shape(output), given.get(output.name)
        if value is None:  # clients keep the first step's cross-attention cache, and ignore this
            value, empty = renamed_copy(output, output.name), np.zeros((0, sizes[1], 1, sizes[3]), np.float32)
            graph.append(ir.node("Constant", [], {"value": ir.tensor(empty)}, outputs=[value], name=""))
        value.shape = ir.Shape([None] * len(sizes))
        graph.outputs.append(value)
    for value in (value for node in graph for value in node.outputs if value.name):
        value.name = f"{label}/{value.name}"
    graph.name = label
    return graph


def _shape(value: ir.Value) -> Any:
    """The shape of an input or output, which is never None."""
    return value.shape
