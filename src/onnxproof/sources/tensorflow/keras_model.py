"""A Keras 2 or Keras 3 model as a network."""

from collections.abc import Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import tensorflow as tf

from onnxproof.core.errors import MissingExtraError, OnnxproofError, explained
from onnxproof.sources.tensorflow.keras_file import KerasFile
from onnxproof.sources.tensorflow.network import (
    FLOAT32_EPSILON,
    TensorFlowModel,
    changed_variables,
    named_results,
    read_port,
)

_EPSILONS = {"bfloat16": 2.0**-7, "float16": 2.0**-10}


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
    structure = _input_structure(model, source)
    declared = tf.nest.flatten(structure)
    is_flat_dictionary = isinstance(structure, Mapping) and len(structure) == len(declared)
    names = sorted(structure) if is_flat_dictionary else [each.name for each in declared]
    ports = tuple(read_port(source, name, each.dtype, each.shape) for name, each in zip(names, declared, strict=True))
    output_names = getattr(model, "output_names", None) or ()

    def call(tensors: Sequence[Any]) -> dict[str, Any]:
        result = model(tf.nest.pack_sequence_as(structure, list(tensors)), training=False)
        return named_results(source, result, output_names, ports)

    layers = list(model._flatten_layers())
    types = {layer.compute_dtype for layer in layers}
    return TensorFlowModel(
        f"{type(model).__name__} of Keras {keras.__version__} on TensorFlow {tf.__version__}, run eagerly",
        ports,
        call,
        model.weights,
        partial(changed_variables, call, model.weights),
        has_one_batch_axis=True,
        epsilon=max(_EPSILONS.get(name, FLOAT32_EPSILON) for name in types),
        eager_loops=sum(isinstance(layer, keras.layers.RNN) for layer in layers),
    )


def _input_structure(model: Any, source: str) -> Any:
    """The model's symbolic inputs, nested as it wants to be called."""
    inputs = getattr(model, "inputs", None)
    if not inputs:
        raise OnnxproofError(
            f"{source} does not declare its inputs. Wrap it, as in x = keras.Input(shape); keras.Model(x, model(x)), "
            "and give that model."
        )
    return getattr(model, "input", inputs[0])
