"""The product of groups of rows, each with its own matrix, as experts need it.

It is one node while the graph is traced and its layers are repeated. Then it becomes a Split, a MatMul for each group
and a Concat. A MatMul of no rows costs next to nothing, so no control flow is needed, and each matrix is an ordinary
weight, which a runtime can pack and a quantiser can round.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx.defs import OpSchema
from onnxscript import INT64
from onnxscript.function_libs.torch_lib.tensor_typing import TTensor
from onnxscript.values import Op, Opset
from torch import Tensor

from onnxproof.exporters.torch.editing import computed, constant, make_placeholder, placeholders, turn_into

_DOMAIN, _OPERATOR = "onnxproof_experts", "GroupedMatMul"


@torch.library.custom_op(f"{_DOMAIN}::grouped_product", mutates_args=())
def grouped_product(rows: Tensor, counts: Tensor, weights: list[Tensor], transposed: bool) -> Tensor:
    """Group i is the next `counts[i]` rows. `weights` are the groups' matrices, or one tensor with all in turn."""
    matrices = weights if len(weights) > 1 else weights[0].flatten(0, -2).chunk(len(counts))
    groups = zip(rows.split(counts.tolist()), matrices, strict=True)
    return torch.cat([group @ (matrix.t() if transposed else matrix) for group, matrix in groups])


@grouped_product.register_fake
def _(rows: Tensor, counts: Tensor, weights: list[Tensor], transposed: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], _matrix_shape(counts, weights)[not transposed])


def _matrix_shape(counts: Any, weights: Sequence[Any]) -> list[int]:
    *leading, width = weights[0].shape
    return [leading[1] if len(leading) > 1 else leading[0] * len(weights) // counts.shape[0], width]


def _as_one_node(rows: TTensor, counts: INT64, weights: Sequence[TTensor], transposed: bool) -> Any:
    parameter, attribute, kinds = OpSchema.FormalParameter, OpSchema.Attribute, OpSchema.AttrType
    # One parameter for all, since the translator gives a variadic one the inputs before it too.
    operands = parameter("operands", "T", param_option=OpSchema.FormalParameterOption.Variadic, is_homogeneous=False)
    schema = OpSchema(
        _OPERATOR,
        _DOMAIN,
        1,
        inputs=[operands],
        outputs=[parameter("product", "T")],
        type_constraints=[("T", ["tensor(float)", "tensor(int64)"], "")],
        attributes=[attribute("sizes", kinds.INTS), attribute("transposed", kinds.INT)],
    )
    groups: Any = counts
    sizes = [groups.shape[0], *_matrix_shape(counts, weights)]
    return Op(Opset(_DOMAIN, 1), _OPERATOR, schema)(rows, counts, *weights, sizes=sizes, transposed=int(transposed))


GROUPED_PRODUCT = {torch.ops.onnxproof_experts.grouped_product.default: _as_one_node}


def spell_out_grouped_products(graph: ir.Graph) -> None:
    """Put standard operators in the place of each such node, before the weights are laid out."""
    stored = placeholders(graph)
    for node in [node for node in graph if node.domain == _DOMAIN]:
        _claim_readers(node)
        rows, counts, *weights = filter(None, node.inputs)
        result, (groups, *shape) = node.outputs[0].name, node.attributes["sizes"].as_ints()
        matrices = weights
        if len(weights) == 1 and weights[0] in stored:
            matrices = [_part(graph, weights[0], index, shape) for index in range(groups)]
        elif len(weights) == 1:  # the model computes it, and a runtime does so once
            joined = computed(f"{result}_joined", "Reshape", *weights, constant(graph, [-1, shape[1]]), before=node)
            matrices = _split(node, f"{result}_matrix", joined, constant(graph, shape[:1] * groups), groups)
        products = []
        for group, matrix in zip(_split(node, f"{result}_rows", rows, counts, groups), matrices, strict=True):
            if node.attributes.get_int("transposed"):
                matrix = computed(f"{group.name}_matrix", "Transpose", matrix, before=node)
            products.append(computed(f"{group.name}_product", "MatMul", group, matrix, before=node))
        turn_into(node, "Concat", *products, axis=0)
        node.domain = ""
    for weight in (weight for weight in stored if not (weight.uses() or weight.is_graph_output())):
        del graph.initializers[str(weight.name)]
    graph.opset_imports.pop(_DOMAIN, None)


def _claim_readers(product: ir.Node) -> None:
    """Name what follows a product in its module's children after that module.

    An activation gets the rows in an order of our own, so diagnosis must not compare it with the original's.
    """
    waiting, seen = [product], set()
    while waiting:
        for reader in waiting.pop().successors():
            if reader not in seen and product.name and f"{reader.name}.".startswith(f"{product.name}."):
                reader.name = product.name
                seen.add(reader)
                waiting.append(reader)


def _part(graph: ir.Graph, whole: ir.Value, index: int, shape: Sequence[int]) -> ir.Value:
    """The placeholder of one matrix. Layers that share their experts share it."""
    name = f"{whole.name}.{index}"
    if name not in graph.initializers:
        make_placeholder(part := ir.val(name, whole.dtype, shape))
        graph.register_initializer(part)
    return graph.initializers[name]


def _split(before: ir.Node, name: str, whole: ir.Value, sizes: ir.Value, count: int) -> list[ir.Value]:
    parts = [ir.Value(name=f"{name}_{index}") for index in range(count)]
    before.prepend(ir.node("Split", [whole, sizes], outputs=parts, name=before.name))
    return parts
