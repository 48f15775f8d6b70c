"""Loads a timm checkpoint from its folder alone, with every weight accounted for."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError, explained
from onnxproof.core.options import LoadOptions
from onnxproof.core.text import some_of
from onnxproof.sources.original import random_weights_error
from onnxproof.sources.pytorch.module_state import private_copy
from onnxproof.sources.timm_models.original import TimmOriginal

_TASKS = ("image-classification", "feature-extraction")


def load_checkpoint(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> TimmOriginal:
    return TimmOriginal(load_model(checkpoint, folder).requires_grad_(False), checkpoint, options)


def adopt_model(model: Any, checkpoint: Checkpoint, options: LoadOptions) -> TimmOriginal:
    _require_own_task(checkpoint)
    return TimmOriginal(private_copy(model), checkpoint, options)


def load_model(checkpoint: Checkpoint, folder: Path, **model_kwargs: Any) -> Any:
    """`model_kwargs` go to `timm.create_model`."""
    _require_own_task(checkpoint)
    advice = (
        f"Check the architecture in its config.json, and that {checkpoint.weights[0]} holds only tensors; "
        "--verbose shows the whole error."
    )
    with explained(f"timm {timm.__version__} cannot load {checkpoint.source}", advice):
        model = timm.create_model(f"local-dir:{folder}", pretrained=False, **model_kwargs)
        weights = {
            name: tensor
            for file in checkpoint.weights
            for name, tensor in timm.models.load_state_dict(str(folder / file), weights_only=True).items()
        }
    own = model.state_dict()
    fitting = {name: tensor for name, tensor in weights.items() if name in own and tensor.shape == own[name].shape}
    missing, unused = model.load_state_dict(fitting, strict=False).missing_keys, weights.keys() - own.keys()
    if (missing or unused) and (converted := _from_older_format(model, folder, weights, model_kwargs)):
        return converted.eval()
    if missing:
        raise random_weights_error(checkpoint.source, checkpoint.task, missing)
    if unused:
        raise OnnxproofError(
            f"{checkpoint.source} has weights that its architecture lacks: {some_of(sorted(unused), 6)}. "
            "Correct the architecture or model_args in its config.json."
        )
    return model.eval()


def _from_older_format(blank: Any, folder: Path, weights: dict[str, torch.Tensor], model_kwargs: dict[str, Any]) -> Any:
    """timm converts the weights of older checkpoints as it loads them. None if they still do not fit."""
    settings = blank.pretrained_cfg
    # Where the classes or channels differ from the checkpoint's, timm makes up the weights and stops checking.
    if settings.get("num_classes") != blank.num_classes or "in_chans" in model_kwargs or settings["input_size"][0] != 3:
        return None
    overlay = {"source": "", "file": None, "state_dict": weights, "custom_load": False}
    with suppress(RuntimeError, LookupError, ValueError):
        first, second = (
            timm.create_model(f"local-dir:{folder}", pretrained=True, pretrained_cfg_overlay=overlay, **model_kwargs)
            for _ in range(2)
        )
        # Some architectures load without checking. What is left random differs between two loads.
        if all(map(torch.equal, first.parameters(), second.parameters())):
            return first
    return None


def _require_own_task(checkpoint: Checkpoint) -> None:
    if checkpoint.task not in _TASKS:
        raise OnnxproofError(
            f"{checkpoint.source} is a timm model, which has no {checkpoint.task}. Give --task {' or '.join(_TASKS)}."
        )
