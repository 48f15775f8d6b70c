"""Reads the tf_model.h5 of transformers 4 into the PyTorch model, with h5py alone."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

from onnxproof.core.case import Array
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.text import some_of
from onnxproof.detection.listing import is_shard
from onnxproof.sources.pytorch.original import ACCOUNTING

_MODEL_SCOPE = re.compile(r"tf\w+")  # the class's name, such as tf_bert_model_1 or tfgpt2lm_head_model
_PYTORCH_NAMES = {
    **dict.fromkeys(("kernel", "depthwise_kernel", "pointwise_kernel", "gamma", "embeddings"), "weight"),
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_MOST_NAMES_SHOWN = 12


def load_from_h5(model_class: Any, config: Any, checkpoint: Checkpoint, folder: Path, trust: bool) -> tuple[Any, Any]:
    """The model and transformers' account of the loading, which names the weights that are missing."""
    if model_class.__name__.startswith("Auto"):  # these find a class only by way of a folder
        with torch.device("meta"):
            model_class = type(model_class.from_config(config, trust_remote_code=trust))
    state = _read_state([folder / name for name in checkpoint.weights])
    model, outcome = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, **ACCOUNTING
    )
    if unused := _outside_spare_heads(model, outcome["unexpected_keys"]):
        raise OnnxproofError(
            f"{checkpoint.source} has weights for which {type(model).__name__} has no place: "
            f"{some_of(unused, _MOST_NAMES_SHOWN)}. Check that its config.json belongs to {checkpoint.weights[0]}, "
            "or convert it to PyTorch with transformers 4."
        )
    return model, outcome


def _read_state(paths: list[Path]) -> dict[str, torch.Tensor]:
    state: dict[str, Array] = {}
    for path in paths:
        for stored, array in _datasets(path):
            name, values = _as_in_pytorch(stored, array, grouped=not is_shard(path.name))
            # Each layer that uses a tied weight stores it again.
            if name in state and not np.array_equal(state[name], values, equal_nan=True):
                raise OnnxproofError(
                    f"{path} has two different weights that would both be {name}. "
                    "Convert it to PyTorch with transformers 4."
                )
            state[name] = values
    return {name: torch.from_numpy(np.array(values, order="C")) for name, values in state.items()}


def _datasets(path: Path) -> Iterator[tuple[str, Array]]:
    try:
        with h5py.File(path) as file:
            names: list[str] = []
            file.visit(names.append)
            yield from ((name, file[name][()]) for name in names if isinstance(file[name], h5py.Dataset))
    except OSError as error:
        raise OnnxproofError(f"{path} is damaged: {first_line(error)}. Copy or download it again.") from error


def _as_in_pytorch(stored: str, array: Array, grouped: bool) -> tuple[str, Array]:
    """A weight's name and layout in PyTorch. A single file is `grouped` by layer, under the model's scope."""
    scopes = stored.removesuffix(":0").split("/")[1 if grouped else 0 :]
    if len(scopes) > 1 and (_MODEL_SCOPE.fullmatch(scopes[0]) or scopes[0] == scopes[1]):
        del scopes[0]
    # `a___b` is a layer that TensorFlow needs to call a, and `_._` stands for the dot before a list's index.
    *parts, last = ".".join(scope.rpartition("___")[2].replace("_._", ".") for scope in scopes).split(".")
    if last == "depthwise_kernel" and array.ndim == 4:
        array = array.reshape(*array.shape[:2], 1, -1)
    if last.endswith("kernel") and array.ndim > 1:  # by name, since a square matrix would fit either way
        array = array.transpose(array.ndim - 1, array.ndim - 2, *range(array.ndim - 2))
    elif last == "bias" and array.ndim == 2 and len(array) == 1:
        array = array[0]
    return ".".join([*parts, _PYTORCH_NAMES.get(last, last)]), array


def _outside_spare_heads(model: Any, unexpected: Collection[str]) -> list[str]:
    """The unexpected weights that matter: all but those of other tasks' heads, the pooler among them."""
    prefix, modules = f"{model.base_model_prefix}.", dict(model.named_modules())
    body = {name for name, _ in model.base_model.named_children()}

    def is_spare(name: str) -> bool:
        top = name.removeprefix(prefix).partition(".")[0]
        if name.startswith(prefix):
            return top == "pooler" and top not in body
        return top not in body and name.rpartition(".")[0] not in modules.keys() - {""}

    return sorted(name for name in unexpected if not is_spare(name))
