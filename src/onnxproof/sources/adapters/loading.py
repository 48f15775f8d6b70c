"""Loads an adapter's base like any checkpoint, and puts the adapter on it unmerged."""

import json
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError, explained
from onnxproof.core.json_files import read_json_object
from onnxproof.core.options import LoadOptions
from onnxproof.detection.adapter import require_mergeable
from onnxproof.sources.adapters.original import AdaptedOriginal
from onnxproof.sources.adapters.weights import attach, fit_vocabulary, label_count
from onnxproof.sources.hf import loading as hf_loading
from onnxproof.sources.hf.original import TransformersOriginal
from onnxproof.sources.pytorch.module_state import private_copy
from onnxproof.sources.readable_folder import ADAPTER_FOLDER


def load_checkpoint(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> AdaptedOriginal:
    """`folder` is the private one that `readable_folder` makes: the base, with the adapter in a folder inside."""
    assert checkpoint.base
    weights = _read_weights(folder / ADAPTER_FOLDER, checkpoint)
    _set_labels(folder, label_count(weights))
    as_base = replace(checkpoint, weights=checkpoint.base.weights, variant=checkpoint.base.variant, base=None)
    staged = checkpoint.library == "sentence_transformers"
    loading = import_module("onnxproof.sources.sentence.loading") if staged else hf_loading
    base: TransformersOriginal = loading.load_checkpoint(as_base, options, folder)
    # What the base lacks is NaN until the adapter supplies it, whatever names peft gives it meanwhile.
    for name, weight in base.module.named_parameters():
        if name in base.missing:
            weight.data.fill_(torch.nan)
    fit_vocabulary(base.model, weights)
    adapted = attach(base.model, folder / ADAPTER_FOLDER, weights, checkpoint.source)
    unmerged = base.remade(base.module, _still_missing(base.module))
    return AdaptedOriginal(unmerged, adapted, checkpoint.source, checkpoint.base.source)


def adopt_model(model: Any, checkpoint: Checkpoint, options: LoadOptions) -> AdaptedOriginal:
    for name in model.active_adapters:
        require_mergeable(checkpoint.source, model.peft_config[name].to_dict())
    if not isinstance(network := model.get_base_model(), transformers.PreTrainedModel):
        raise OnnxproofError(
            f"The base of {checkpoint.source}, a {type(network).__name__}, is no transformers model. "
            "Export what merge_and_unload() returns."
        )
    adapted = private_copy(model)
    unmerged = hf_loading.adopt_model(network, checkpoint, options).remade(adapted.get_base_model(), frozenset())
    return AdaptedOriginal(unmerged, adapted, checkpoint.source, network.name_or_path or type(network).__name__)


def _read_weights(folder: Path, checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    problem = f"{checkpoint.weights[0]} of {checkpoint.source} cannot be read as plain tensors"
    with explained(problem, "Save the adapter again with save_pretrained().", 80):
        weights: dict[str, torch.Tensor] = peft.load_peft_weights(str(folder), device="cpu")
    return weights


def _set_labels(folder: Path, count: int | None) -> None:
    """The names come from a config beside the adapter, or else from the base's, where their number fits."""
    if count is None:
        return
    path, own = folder / "config.json", folder / ADAPTER_FOLDER / "config.json"
    config = read_json_object(path)
    named = [each.get("id2label") or {} for each in (read_json_object(own) if own.exists() else {}, config)]
    labels = next((each for each in named if len(each) == count), {str(n): f"LABEL_{n}" for n in range(count)})
    config.pop("num_labels", None)
    config |= {"id2label": labels, "label2id": {label: int(index) for index, label in labels.items()}}
    path.unlink()  # it is a link to the base's own file
    path.write_text(json.dumps(config), encoding="utf-8")


def _still_missing(root: torch.nn.Module) -> frozenset[str]:
    """Under the names that they have now, and those that they have once merged."""
    weights = root.named_parameters(remove_duplicate=False)
    missing = {name: weight for name, weight in weights if weight.isnan().any()}
    return frozenset({*missing, *(name.replace(".base_layer", "") for name in missing)})
