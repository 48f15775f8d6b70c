"""A Keras model or a SavedModel as a function of named tensors, and the means to perturb its weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from onnxproof.core.case import Array
from onnxproof.core.errors import MissingExtraError, OnnxproofError, explained
from onnxproof.sources.tensorflow.keras_file import KerasFile

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)

TensorFunction = Callable[[Sequence[Any]], dict[str, Any]]
Change = Callable[[Array], Array]
# A weight's error stands in for that of the long sum which it is part of.
_LAST_PLACES = 2
_EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10}
_SERVING_TAG, _SERVING_SIGNATURE = "serve", "serving_default"
_REACHING_OUTSIDE = ("PyFunc", "PyFuncStateless", "EagerPyFunc", "ReadFile", "WriteFile", "MatchingFiles")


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


def load_keras(file: KerasFile, source: str, trust_remote_code: bool) -> TensorFlowModel:
    """Keras 3 cannot read many of Keras 2's layers, so each file goes to the Keras that wrote it."""
    if file.is_keras_2 and not find_spec("tf_keras"):
        raise MissingExtraError.of("tensorflow", f"{source}, a Keras 2 model,")
    keras = import_module("tf_keras" if file.is_keras_2 else "keras")
    advice = "If it has layers of its own, load it in Python and give the model to onnxproof.export()."
    with explained(f"Keras {keras.__version__} cannot load {source}", advice, 200):
        model = keras.models.load_model(str(file.path), compile=False, safe_mode=not trust_remote_code)
    return keras_network(model, source)


def keras_network(model: Any, source: str) -> TensorFlowModel:
    package = next(base.__module__ for base in type(model).__mro__ if base.__name__ == "Model").partition(".")[0]
    keras = import_module(package)
    if (backend := keras.backend.backend()) != "tensorflow":
        raise OnnxproofError(f"{source} runs on Keras's {backend} backend. Save it as a .keras file, and give that.")
    if not getattr(model, "inputs", None):
        raise OnnxproofError(
            f"{source} does not declare its inputs. Wrap it, as in x = keras.Input(shape); keras.Model(x, model(x)), "
            "and give that model."
        )
    structure = getattr(model, "input", model.inputs[0])  # the symbolic inputs, nested as it wants to be called
    declared = tf.nest.flatten(structure)
    is_flat_dictionary = isinstance(structure, Mapping) and len(structure) == len(declared)
    names = sorted(structure) if is_flat_dictionary else [each.name for each in declared]
    ports = tuple(read_port(source, name, each.dtype, each.shape) for name, each in zip(names, declared, strict=True))
    output_names = getattr(model, "output_names", None) or ()

    def call(tensors: Sequence[Any]) -> dict[str, Any]:
        result = model(tf.nest.pack_sequence_as(structure, list(tensors)), training=False)
        return named_results(source, result, output_names, ports)

    layers = list(model._flatten_layers())
    epsilon = max(_EPSILONS.get(layer.compute_dtype, FLOAT32_EPSILON) for layer in layers)
    loops = sum(isinstance(layer, keras.layers.RNN) for layer in layers)
    description = f"{type(model).__name__} of Keras {keras.__version__} on TensorFlow {tf.__version__}, run eagerly"
    changing = partial(changed_variables, call, model.weights)
    return TensorFlowModel(
        description, ports, call, model.weights, changing, has_one_batch_axis=True, epsilon=epsilon, eager_loops=loops
    )


def operator_reaching_outside(folder: Path) -> str | None:
    """An operator that calls Python or touches files, which loading alone could run."""
    path = folder / "saved_model.pb"
    try:
        saved = SavedModel.FromString(path.read_bytes())
    except DecodeError as error:
        raise OnnxproofError(f"{path} is damaged, or is not a SavedModel. Copy or download it again.") from error
    nodes = (node for each in saved.meta_graphs for node in all_nodes(each.graph_def))
    return next((f"the operator {node.op}" for node in nodes if node.op in _REACHING_OUTSIDE), None)


def all_nodes(graph_def: Any) -> list[Any]:
    return [*graph_def.node, *(node for function in graph_def.library.function for node in function.node_def)]


def load_saved_model(folder: Path, source: str) -> TensorFlowModel:
    advice = "Check that saved_model.pb and its variables folder are complete."
    with explained(f"TensorFlow {tf.__version__} cannot load {source}", advice, 200):
        loaded = tf.saved_model.load(str(folder), tags=[_SERVING_TAG])
    keys = list(loaded.signatures)
    if _SERVING_SIGNATURE not in keys and len(keys) != 1:
        found = f"several signatures ({', '.join(keys)}) and no {_SERVING_SIGNATURE}" if keys else "no signature"
        raise OnnxproofError(f"{source} has {found}. Save it again with tf.saved_model.save(..., signatures=function).")
    key = _SERVING_SIGNATURE if _SERVING_SIGNATURE in keys else keys[0]
    signature = loaded.signatures[key]
    specs = sorted(signature.structured_input_signature[1].items())
    ports = tuple(read_port(source, name, spec.dtype, spec.shape) for name, spec in specs)

    def call(tensors: Sequence[Any]) -> dict[str, Any]:
        # Through `loaded`, which must stay alive: a signature holds its variables only weakly.
        result = loaded.signatures[key](**{name: tensor for (name, _), tensor in zip(specs, tensors, strict=True)})
        return named_results(source, dict(sorted(result.items())), (), ports)

    @contextmanager
    def changed_constants(change: Change) -> Iterator[TensorFunction]:
        changed, names = with_changed_constants(network.traced(), change), sorted(signature.structured_outputs)
        yield lambda tensors: named_results(source, dict(zip(names, changed(*tensors), strict=True)), (), ports)

    description = f"the signature {key} on TensorFlow {tf.__version__}"
    weights = list(signature.variables)
    changing: Callable[[Change], AbstractContextManager[TensorFunction]] = partial(changed_variables, call, weights)
    if not weights:
        constants = weight_constants(all_nodes(signature.graph.as_graph_def()))
        captured = [tensor for tensor in signature.captured_inputs if tensor.dtype.is_floating]
        weights, changing = [*captured, *(tf.constant(tf.make_ndarray(each)) for each in constants)], changed_constants
    network = TensorFlowModel(description, ports, call, weights, changing, has_one_batch_axis=False)
    return network
