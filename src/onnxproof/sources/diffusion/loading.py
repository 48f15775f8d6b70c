"""Loads one network of a pipeline, as its library does: eval mode, float32, no patch."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError, explained
from onnxproof.core.json_files import read_json_object
from onnxproof.core.options import LoadOptions
from onnxproof.core.text import some_of
from onnxproof.detection.listing import standard_name
from onnxproof.detection.pipelines import INDEX_FILE, PipelinePart, components, parts_of
from onnxproof.sources.diffusion.network import (
    NetworkOriginal,
    Setting,
    TextEncoderOriginal,
    TransformerOriginal,
    UnetOriginal,
    VaeDecoderOriginal,
    VaeEncoderOriginal,
)
from onnxproof.sources.hf.processors import Processors
from onnxproof.sources.pytorch.original import ACCOUNTING, private_copy, unloaded_weights

_ORIGINALS: dict[str, type[NetworkOriginal]] = {
    "unet": UnetOriginal,
    "transformer": TransformerOriginal,
    "vae_encoder": VaeEncoderOriginal,
    "vae_decoder": VaeDecoderOriginal,
}
_MOST_NAMES_SHOWN = 12


def load_checkpoint(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> NetworkOriginal:
    """`checkpoint.weights` are those of the network that `options.part` names."""
    index = read_json_object(folder / INDEX_FILE)
    files = [(name, folder / name / file) for name in components(index) for file in ("config", "scheduler_config")]
    configs = {name: read_json_object(file) for name, stem in files if (file := stem.with_suffix(".json")).is_file()}
    setting = _setting(index, configs, checkpoint, options)
    model = _load(setting.network, checkpoint, folder / setting.network.component)
    if setting.network.kind != "text_encoder":
        return _ORIGINALS[setting.network.kind](model, setting)
    tokenizer = folder / setting.tokenizer_name
    return TextEncoderOriginal(model, setting, Processors(tokenizer if tokenizer.is_dir() else None, False).tokenizer)


def adopt_model(pipeline: Any, checkpoint: Checkpoint, options: LoadOptions) -> NetworkOriginal:
    found = {name: getattr(getattr(pipeline, name), "config", {}) for name in components(pipeline.config)}
    configs = {name: config if isinstance(config, Mapping) else config.to_dict() for name, config in found.items()}
    setting = _setting(pipeline.config, configs, checkpoint, options)
    model = private_copy(getattr(pipeline, setting.network.component))
    if setting.network.kind != "text_encoder":
        return _ORIGINALS[setting.network.kind](model, setting)
    return TextEncoderOriginal(model, setting, getattr(pipeline, setting.tokenizer_name, None))


def _setting(
    index: Mapping[str, Any], configs: Mapping[str, Mapping[str, Any]], checkpoint: Checkpoint, options: LoadOptions
) -> Setting:
    network = next(each for each in parts_of(index, checkpoint.source) if each.name == options.part)
    return Setting(network, checkpoint.source, checkpoint.task, options.shapes, configs)


def _load(network: PipelinePart, checkpoint: Checkpoint, folder: Path) -> Any:
    named = standard_name(Path(checkpoint.weights[0]).name)
    assert named
    where = f"the {network.component} of {checkpoint.source}"
    # diffusers unpickles only tensors of its own accord, and has not always known the shorter keyword.
    own = {"dtype": torch.float32, "weights_only": True}
    settings = own if network.library == "transformers" else {"torch_dtype": torch.float32}
    files = {"variant": named.variant, "use_safetensors": named.format == "safetensors", "local_files_only": True}
    advice = "Check that its config.json matches its weights; --verbose shows the whole error."
    with explained(f"{network.library} cannot load {where}", advice):
        model_class = getattr(import_module(network.library), network.class_name)
        model, outcome = model_class.from_pretrained(folder, **files, **ACCOUNTING, **settings)
    if missing := sorted(unloaded_weights(outcome)):
        raise OnnxproofError(
            f"{checkpoint.source} lacks weights of its {network.component}, or has them in another shape, so they "
            f"would be random: {some_of(missing, _MOST_NAMES_SHOWN)}. Copy or download the whole pipeline again."
        )
    return model.eval().requires_grad_(False)
