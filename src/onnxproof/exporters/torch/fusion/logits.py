"""Lets a client have the logits of the last tokens alone, which spares a prompt its largest product."""

from functools import partial

import numpy as np
import onnx_ir as ir

from onnxproof.core.graph_names import LOGITS_TO_KEEP
from onnxproof.exporters.torch.editing import computed, constant, renamed_copy

_TOKEN_BY_TOKEN = ("Add", "Cast", "Div", "Identity", "Mul", "Tanh")


def keep_asked_logits(graph: ir.Graph, *, by_default: bool) -> None:
    """Add the input that says for how many tokens, where 0 is all.

    `by_default` it is 1, the length is declared so, and each row's tokens end where its padding begins.
    """
    reader, index = _start_of_head(graph.outputs[0]) or (_identity_after(graph), 0)
    logits, hidden = graph.outputs[0], reader.inputs[index]
    keep = ir.val(LOGITS_TO_KEEP, ir.DataType.INT64, [])
    graph.inputs.append(keep)

    def add(name: str, operator: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
        return computed(f"kept_{name}", operator, *inputs, before=reader, name="", **attributes)

    number = partial(constant, graph)
    length = add("length", "Gather", add("shape", "Shape", hidden), number(1))
    is_all = add("is_all", "Equal", keep, number(0))
    first = add("first", "Sub", length, add("count", "Where", is_all, length, add("asked", "Min", keep, length)))
    columns = add("columns", "Range", first, length, number(1))
    mask = next((value for value in graph.inputs if value.name == "attention_mask"), None)
    if by_default and mask:
        total = add("total", "Gather", add("mask_shape", "Shape", mask), number(1))
        last = add("last", "ArgMax", add("mask", "Cast", mask, to=ir.DataType.INT32), axis=1, select_last_index=1)
        padding = add("padding", "Sub", add("last_column", "Sub", total, number(1)), last)
        places = add("places", "Sub", columns, add("shift", "Min", padding, first))
        kept = add("tokens", "GatherND", hidden, add("indices", "Unsqueeze", places, number([2])), batch_dims=1)
    else:
        kept = add("tokens", "Gather", hidden, columns, axis=1)
    reader.replace_input_with(index, kept)
    assert logits.shape is not None
    logits.shape = ir.Shape([logits.shape[0], 1 if by_default else LOGITS_TO_KEEP, logits.shape[2]])
    if by_default:
        keep.const_value = ir.tensor(np.array(1), name=LOGITS_TO_KEEP)
        graph.register_initializer(keep)


def _start_of_head(value: ir.Value) -> tuple[ir.Node, int] | None:
    """The last product and the place of its input, if nothing after it looks at other tokens."""
    node = value.producer()
    if node is None or node.op_type == "MatMul":
        return None if node is None else (node, 0)
    varying = [each for each in node.inputs if each and not each.is_initializer()]
    is_plain = node.op_type in _TOKEN_BY_TOKEN and len(varying) == 1 and len(varying[0].uses()) == 1
    return _start_of_head(varying[0]) if is_plain else None


def _identity_after(graph: ir.Graph) -> ir.Node:
    """A node that gives the logits in place of the one that computes them."""
    logits = graph.outputs[0]
    result, logits.name = renamed_copy(logits, logits.name), f"{logits.name}_of_all_tokens"
    graph.append(node := ir.node("Identity", [logits], outputs=[result], name=""))
    graph.outputs[0] = result
    return node
