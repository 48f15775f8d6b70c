"""A SavedModel's serving signature as a network."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from onnxproof.core.errors import OnnxproofError, explained
from onnxproof.sources.tensorflow.network import (
    Change,
    TensorFlowModel,
    TensorFunction,
    changed_variables,
    named_results,
    read_port,
    weight_constants,
    with_changed_constants,
)

_SERVING_TAG, _SERVING_SIGNATURE = "serve", "serving_default"
_REACHING_OUTSIDE = ("PyFunc", "PyFuncStateless", "EagerPyFunc", "ReadFile", "WriteFile", "MatchingFiles")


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
    key = _signature_key(list(loaded.signatures), source)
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


def _signature_key(keys: list[str], source: str) -> str:
    if _SERVING_SIGNATURE in keys:
        return _SERVING_SIGNATURE
    if len(keys) == 1:
        return keys[0]
    found = f"several signatures ({', '.join(keys)}) and no {_SERVING_SIGNATURE}" if keys else "no signature"
    raise OnnxproofError(f"{source} has {found}. Save it again with tf.saved_model.save(..., signatures=function).")
