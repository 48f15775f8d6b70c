"""Loads a Keras file or a SavedModel. TensorFlow is imported only once its environment has been set."""

import os
from pathlib import Path
from typing import Any

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import LoadOptions
from onnxproof.sources.original import Original

_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "KERAS_BACKEND": "tensorflow",
    "KERAS_HOME": os.devnull,  # Keras would write its settings into the user's home, and read them from there
    "CUDA_VISIBLE_DEVICES": "-1",  # a GPU multiplies in TensorFloat-32, which is no reference
    "TF_ENABLE_ONEDNN_OPTS": "0",  # its convolution answers too small an input with uninitialised memory
}


def load_checkpoint(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> Original:
    """Runs in a process of its own, whose environment it may change."""
    os.environ.update(_ENVIRONMENT)
    source, trusted = checkpoint.source, options.hub.trust_remote_code
    if checkpoint.library == "keras":
        from onnxproof.sources.tensorflow.keras_file import read_keras_file

        file = read_keras_file(folder / checkpoint.weights[0])
        _refuse_unless_trusted(source, file.own_code(), trusted)
        from onnxproof.sources.tensorflow.network import load_keras

        network = load_keras(file, source, trusted)
    else:
        from onnxproof.sources.tensorflow.network import load_saved_model, operator_reaching_outside

        _refuse_unless_trusted(source, operator_reaching_outside(folder), trusted)
        network = load_saved_model(folder, source)
    from onnxproof.sources.tensorflow.original import TensorFlowOriginal

    return TensorFlowOriginal(network, checkpoint, options.shapes)


def adopt_model(model: Any, checkpoint: Checkpoint, options: LoadOptions) -> Original:
    from onnxproof.sources.tensorflow.network import keras_network
    from onnxproof.sources.tensorflow.original import TensorFlowOriginal

    return TensorFlowOriginal(keras_network(model, checkpoint.source), checkpoint, options.shapes)


def _refuse_unless_trusted(source: str, code: str | None, trusted: bool) -> None:
    if code and not trusted:
        raise OnnxproofError(
            f"{source} runs code of its own: it has {code}. If you trust the file, run again with --trust-remote-code."
        )
