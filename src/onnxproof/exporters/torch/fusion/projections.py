"""Packs a module's projections of one input, such as its queries, keys and values, into one product."""

from collections import defaultdict

import onnx_ir as ir

from onnxproof.core.graph_names import JOINED
from onnxproof.exporters.recipe import TRANSPOSED
from onnxproof.exporters.torch.editing import computed, constant, make_placeholder, placeholders

# A narrow projection, such as a gate, saves nothing, and may need more bits than its neighbours.
_NARROWEST_SHARE = 1 / 16


def pack_projections(graph: ir.Graph) -> None:
    """For a graph whose weights are laid out."""
    groups: dict[tuple[ir.Value | None, str], dict[ir.Node, tuple[ir.Value, int]]] = defaultdict(dict)
    weights = placeholders(graph)
    for node in graph:
        weight = node.inputs[1] if node.op_type == "MatMul" else None
        if weight and weight in weights and str(weight.name).endswith(TRANSPOSED) and len(weight.uses()) == 1:
            groups[node.inputs[0], str(node.name).rpartition(".")[0]][node] = weight, weights[weight][1]
    for (source, module), group in groups.items():
        least = _NARROWEST_SHARE * max(width for _, width in group.values())
        wide = {node: entry for node, entry in group.items() if entry[1] >= least}
        if len(wide) > 1 and module:
            _pack(graph, source, module, wide)


def _pack(graph: ir.Graph, source: ir.Value | None, module: str, group: dict[ir.Node, tuple[ir.Value, int]]) -> None:
    nodes, (weights, widths) = list(group), zip(*group.values(), strict=True)
    name = JOINED.join(each.name.removesuffix(TRANSPOSED) for each in weights) + TRANSPOSED
    packed = ir.val(name, weights[0].dtype, [weights[0].shape[0], sum(widths)])
    make_placeholder(packed)
    graph.register_initializer(packed)
    product = computed(f"{nodes[0].outputs[0].name}_packed", "MatMul", source, packed, before=nodes[0], name=module)
    split = ir.node("Split", [product, constant(graph, widths)], {"axis": -1}, num_outputs=len(nodes), name=module)
    results = [node.outputs[0] for node in nodes]
    ir.convenience.replace_nodes_and_values(graph, nodes[0], nodes, [split], results, split.outputs)
    for weight in weights:
        del graph.initializers[weight.name]
