"""A TensorFlow model of any format as a function of named tensors, and the means to perturb its weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from onnxproof.core.case import Array
from onnxproof.core.errors import OnnxproofError

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)

TensorFunction = Callable[[Sequence[Any]], dict[str, Any]]
Change = Callable[[Array], Array]
# A weight's error stands in for that of the long sum which it is part of.
_LAST_PLACES = 2


@dataclass(frozen=True)
class DeclaredInput:
    name: str
    dtype: str
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class TensorFlowModel:
    """A model whose `call` takes one tensor for each port. `epsilon` is that of its narrowest type.

    `with_changed_weights` gives such a call for as long as each weight is replaced by a function of it.
    """

    description: str
    ports: tuple[DeclaredInput, ...]
    call: TensorFunction
    weights: Sequence[Any]
    with_changed_weights: Callable[[Change], AbstractContextManager[TensorFunction]]
    has_one_batch_axis: bool
    epsilon: float = FLOAT32_EPSILON
    eager_loops: int = 0  # recurrent layers, each of whose steps is a call from Python

    def traced(self, shapes: Iterable[Sequence[int | None]] | None = None) -> Any:
        """A concrete function from one tensor for each port to a list of the outputs."""
        shapes = (port.shape for port in self.ports) if shapes is None else shapes
        specs = [tf.TensorSpec(shape, port.dtype) for port, shape in zip(self.ports, shapes, strict=True)]

        def flat(*tensors: Any) -> list[Any]:
            return list(self.call(tensors).values())

        # AutoGraph is slow and leaves files behind, and only a layer that branches on a tensor needs it.
        try:
            return tf.function(flat, autograph=False).get_concrete_function(*specs)
        except tf.errors.OperatorNotAllowedInGraphError:
            return tf.function(flat).get_concrete_function(*specs)


def read_port(source: str, name: str, dtype: Any, shape: Any) -> DeclaredInput:
    dtype, shape = tf.as_dtype(dtype), tf.TensorShape(shape)
    if not _is_number(dtype):
        raise OnnxproofError(
            f"{source} takes {name} as {dtype.name}, and onnxproof can make only booleans, integers and floats. "
            "Save the model without its text or file preprocessing."
        )
    if shape.rank is None:
        raise OnnxproofError(f"{source} does not say how many axes {name} has. Save it with a shape for each input.")
    return DeclaredInput(name.removesuffix(":0"), dtype.name, tuple(shape.as_list()))


def named_results(source: str, result: Any, names: Sequence[str], ports: Sequence[DeclaredInput]) -> dict[str, Any]:
    """A dictionary's keys name its tensors, and `names` any others. No name is used twice, or for an input."""
    leaves = list(_leaves(result, ()))
    in_order = len(names) == len(leaves) and not isinstance(result, Mapping)
    named: dict[str, Any] = {}
    for index, (path, value) in enumerate(leaves):
        words = path if path and isinstance(path[0], str) else ("output", *path)
        name = names[index] if in_order else "_".join(map(str, words))
        while name in named or any(name == port.name for port in ports):
            name += f"_{index}" if name in named else "_output"
        if not isinstance(value, tf.Tensor) or not _is_number(value.dtype):
            raise OnnxproofError(
                f"{source} gives {name}, which is not a dense tensor of numbers and cannot be compared. "
                "Save the model with plain tensors as outputs."
            )
        named[name] = value
    return named


def _leaves(value: Any, path: tuple[int | str, ...]) -> Iterator[tuple[tuple[int | str, ...], Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(inner, (*path, key))
    elif value is not None:
        yield path, tf.convert_to_tensor(value) if hasattr(value, "assign") else value


def _is_number(dtype: Any) -> bool:
    return bool(dtype.is_bool or dtype.is_integer or dtype in (tf.float16, tf.float32, tf.float64))


def jittered(values: Array, epsilon: float, generator: np.random.Generator) -> Array:
    """The values with their last bits changed at random. Whole numbers stay: ids, masks and sizes are exact."""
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
