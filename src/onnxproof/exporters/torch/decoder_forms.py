"""Derives Optimum's three decoders from the one that was traced, which takes a past and computes cross-attention."""

import numpy as np
import onnx
from onnx.helper import get_attribute_value, make_node, make_tensor_value_info

from onnxproof.core import graph_names as names
from onnxproof.core.graph_walk import all_graphs
from onnxproof.exporters.torch.weightless import prune, rename_reads, replace_nodes


def first_step(traced: onnx.ModelProto) -> onnx.ModelProto:
    """With an empty past built in."""
    model = _copy(traced)
    graph = model.graph
    past = {value.name: value for value in graph.input if value.name.startswith(names.PAST)}
    nodes = [
        make_node("Shape", ["input_ids"], ["ids_shape"]),
        make_node("Gather", ["ids_shape", _integers(graph, 0)], ["rows"]),
    ]
    for name, value in past.items():
        dims = value.type.tensor_type.shape.dim
        rest = _integers(graph, dims[1].dim_value, 0, dims[3].dim_value)
        nodes.append(make_node("Concat", ["rows", rest], [f"empty_{name}_shape"], axis=0))
        nodes.append(make_node("ConstantOfShape", [f"empty_{name}_shape"], [f"empty_{name}"]))
    for node in graph.node:
        appends = node.op_type == "Concat" and len(node.input) == 2 and node.input[0] in past
        nodes.append(make_node("Identity", node.input[1:], node.output, node.name) if appends else node)
    replace_nodes(graph, nodes)
    rename_reads(graph, {name: f"empty_{name}" for name in past})
    prune(graph)
    for dimension in (dimension for value in graph.output for dimension in value.type.tensor_type.shape.dim):
        if dimension.dim_param.startswith("past_"):  # no input has that axis now, and clients size outputs by name
            dimension.dim_param = dimension.dim_param.partition(" + ")[2]
    return model


def later_steps(traced: onnx.ModelProto) -> onnx.ModelProto:
    """With the cross-attention cache as inputs, so that the encoder's result is not projected again."""
    model = _copy(traced)
    graph = model.graph
    producers = {name: node for node in graph.node for name in node.output}
    order = [value.name.replace(names.PRESENT, names.PAST, 1) for value in graph.output]
    cut = {}
    for value in [value for value in graph.output if ".encoder." in value.name]:
        past = graph.input.add()
        past.CopyFrom(value)
        past.name = value.name.replace(names.PRESENT, names.PAST, 1)
        # Named even where the encoder's length is fixed, since clients start the merged decoder on an empty cache.
        _name_cross_length(past)
        name = value.name
        cut[name] = past.name
        while producers[name].op_type in ("Identity", "Concat") and len(producers[name].input) == 1:
            name = producers[name].input[0]
            cut[name] = past.name
        graph.output.remove(value)
    rename_reads(graph, cut)
    if cut:
        _measure_encoder_by_cache(graph, next(iter(cut.values())))
    graph.input.sort(key=lambda value: order.index(value.name) if value.name in order else -1)
    prune(graph)
    return model


def _measure_encoder_by_cache(graph: onnx.GraphProto, keys: str) -> None:
    """Where only the shape of the encoder's result is read, the cache can tell it."""
    states = next(value for value in graph.input if value.name == names.ENCODER_STATES)
    width = _integers(graph, states.type.tensor_type.shape.dim[2].dim_value)
    nodes = [
        make_node("Shape", [keys], ["cross_shape"]),
        make_node("Gather", ["cross_shape", _integers(graph, 0, 2)], ["cross_sizes"]),
        make_node("Concat", ["cross_sizes", width], ["states_shape"], axis=0),
    ]
    for node in graph.node:
        if node.op_type == "Shape" and node.input[0] == names.ENCODER_STATES:
            given = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
            ends = _integers(graph, given.get("start", 0)), _integers(graph, given.get("end", 3))
            node = make_node("Slice", ["states_shape", *ends], node.output, node.name)
        nodes.append(node)
    replace_nodes(graph, nodes)


def merged(traced: onnx.ModelProto, first: onnx.ModelProto, later: onnx.ModelProto) -> onnx.ModelProto:
    """One If over both, with the weights outside it."""
    model = _copy(traced)
    graph = model.graph
    for field in ("node", "input", "initializer"):
        graph.ClearField(field)
    inputs = {value.name: value for part in (first, later) for value in part.graph.input}
    graph.input.extend([*inputs.values(), make_tensor_value_info(names.USE_CACHE_BRANCH, onnx.TensorProto.BOOL, [1])])
    graph.initializer.extend(
        {tensor.name: tensor for part in (first, later) for tensor in part.graph.initializer}.values()
    )
    outputs = list(graph.output)
    for value in outputs:
        if ".encoder." in value.name:  # with a fixed length, ONNX Runtime warns of each placeholder at each step
            _name_cross_length(value)
    branches = {"then_branch": _branch("with_past", later, outputs), "else_branch": _branch("no_past", first, outputs)}
    graph.node.append(make_node("If", [names.USE_CACHE_BRANCH], [value.name for value in outputs], **branches))
    return model


def _branch(label: str, part: onnx.ModelProto, outputs: list[onnx.ValueInfoProto]) -> onnx.GraphProto:
    branch = onnx.GraphProto(name=label, node=part.graph.node)
    given = {value.name for value in part.graph.output}
    for value in outputs:
        dims = value.type.tensor_type.shape.dim
        if value.name not in given:  # clients keep the first step's cross-attention cache, and ignore this
            empty = onnx.numpy_helper.from_array(np.zeros((0, dims[1].dim_value, 1, dims[3].dim_value), np.float32))
            branch.node.append(make_node("Constant", [], [value.name], value=empty))
        branch.output.append(
            make_tensor_value_info(f"{label}/{value.name}", value.type.tensor_type.elem_type, [None] * len(dims))
        )
    own = {name: f"{label}/{name}" for node in branch.node for name in node.output if name}
    rename_reads(branch, own)
    for node in (node for each in all_graphs(branch) for node in each.node):
        node.output[:] = [own.get(name, name) for name in node.output]
    return branch


def _name_cross_length(cache: onnx.ValueInfoProto) -> None:
    cache.type.tensor_type.shape.dim[2].dim_param = "encoder_sequence_length"


def _integers(graph: onnx.GraphProto, *values: int) -> str:
    name = "integers_" + "_".join(map(str, values))
    if all(tensor.name != name for tensor in graph.initializer):
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(values, np.int64), name))
    return name


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy
