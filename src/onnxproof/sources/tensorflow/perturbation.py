"""Changes the last bits of inputs and weights at random, to see how far rounding moves a result."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from onnxproof.core.case import Array
from onnxproof.sources.tensorflow.network import Change, TensorFunction

# A weight's error stands in for that of the long sum which it is part of.
_LAST_PLACES = 2


def jittered(values: Array, epsilon: float, generator: np.random.Generator) -> Array:
    """Whole numbers stay as they are: ids, masks and sizes are exact, and must remain so."""
    if values.dtype.kind != "f":
        return values
    reach = _LAST_PLACES * max(epsilon, float(np.finfo(values.dtype).eps))
    factors = generator.uniform(1 - reach, 1 + reach, values.shape)
    return np.where(np.floor(values) == values, values, values * factors).astype(values.dtype)


@contextmanager
def changed_variables(call: TensorFunction, variables: Sequence[Any], change: Change) -> Iterator[TensorFunction]:
    saved = [np.array(variable.numpy()) for variable in variables]
    try:
        for variable, values in zip(variables, saved, strict=True):
            variable.assign(change(values))
        yield call
    finally:
        for variable, values in zip(variables, saved, strict=True):
            variable.assign(values)


def with_changed_constants(function: Any, change: Change) -> Any:
    """For a frozen model: a copy of a concrete function, which takes and gives flat lists of tensors."""
    flat = convert_variables_to_constants_v2(function, lower_control_flow=False)
    graph_def = flat.graph.as_graph_def()
    for tensor in weight_constants(graph_def.node):
        tensor.CopyFrom(tf.make_tensor_proto(change(tf.make_ndarray(tensor))))
    copy = tf.compat.v1.wrap_function(lambda: tf.graph_util.import_graph_def(graph_def, name=""), [])
    return copy.prune(*([tensor.name for tensor in tensors] for tensors in (flat.inputs, flat.outputs)))


def weight_constants(nodes: Iterable[Any]) -> list[Any]:
    tensors = (node.attr["value"].tensor for node in nodes if node.op == "Const")
    return [tensor for tensor in tensors if tensor.tensor_shape.dim and tf.as_dtype(tensor.dtype).is_floating]
