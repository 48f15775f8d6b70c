"""Loads a checkpoint as transformers itself does: eval mode, float32, no patch."""

import pickle
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
import transformers

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import MissingExtraError, OnnxproofError, first_line
from onnxproof.core.options import LoadOptions
from onnxproof.core.tasks import TASKS
from onnxproof.sources.hf.multimodal.original import MultimodalOriginal
from onnxproof.sources.hf.original import DecoderOriginal, EncoderDecoderOriginal, Loaded, TransformersOriginal
from onnxproof.sources.hf.processors import Processors
from onnxproof.sources.hf.towers import TowerOriginal
from onnxproof.sources.network import folder_of_origin
from onnxproof.sources.pytorch.original import ACCOUNTING, private_copy, unloaded_weights


def load_checkpoint(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> TransformersOriginal:
    assert checkpoint.task
    trust = options.hub.trust_remote_code
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        model_class = class_for_task(config, checkpoint.task, trust)
        if checkpoint.framework == "tf":
            from onnxproof.sources.hf.tf_weights import load_from_h5

            model, outcome = load_from_h5(model_class, config, checkpoint, folder, trust)
        else:
            settings = weights_settings(checkpoint, model_class, trust)
            model, outcome = model_class.from_pretrained(
                folder, dtype=torch.float32, weights_only=True, **ACCOUNTING, **settings
            )
    except (OnnxproofError, MemoryError):
        raise
    except pickle.UnpicklingError as error:
        raise OnnxproofError(
            f"{checkpoint.weights[0]} of {checkpoint.source} is damaged, or holds more than tensors and may run code. "
            "If you trust it, load it yourself and save it with save_pretrained()."
        ) from error
    except Exception as error:
        if isinstance(error, ImportError) and "timm" in str(error):
            raise MissingExtraError.of("timm", f"The backbone of {checkpoint.source}") from error
        raise OnnxproofError(
            f"transformers {transformers.__version__} cannot load {checkpoint.source}: {first_line(error)} "
            f"Check that {checkpoint.weights[0]} is whole and matches config.json; --verbose shows the whole error."
        ) from error
    processors, missing = Processors(folder, trust), unloaded_weights(outcome)
    return _original(Loaded(model.eval().requires_grad_(False), checkpoint, options, processors, missing))


def adopt_model(model: Any, checkpoint: Checkpoint, options: LoadOptions) -> TransformersOriginal:
    processors = Processors(folder_of_origin(model.name_or_path, options), options.hub.trust_remote_code)
    return _original(Loaded(private_copy(model), checkpoint, options, processors))


def _original(loaded: Loaded) -> TransformersOriginal:
    task, config = str(loaded.checkpoint.task), loaded.model.config
    generator = TASKS[task].generator
    kind = TASKS[task].media or ("image" if task == "image-to-text" else None)
    if kind and not config.is_encoder_decoder:
        return MultimodalOriginal(loaded)
    if generator == "decoder" and not kind:
        return DecoderOriginal(loaded)
    if generator and config.is_encoder_decoder:
        return EncoderDecoderOriginal(loaded)
    if generator == "encoder-decoder":
        raise OnnxproofError(
            f"{loaded.checkpoint.source} ({config.model_type}) is no encoder-decoder, which {task} is for. "
            "Try --task audio-text-to-text, or --task text-generation for the language model alone."
        )
    if (tower := TASKS[task].tower) and not hasattr(loaded.model, f"get_{tower}_features"):
        raise OnnxproofError(f"{loaded.checkpoint.source} has no {tower} tower to run by itself. Leave out --task.")
    return TowerOriginal(loaded) if tower else TransformersOriginal(loaded)


def class_for_task(config: Any, task: str, trust_remote_code: bool) -> Any:
    """The transformers class that serves a task for a config."""
    spec, remote = TASKS[task], getattr(config, "auto_map", None) or {}
    named = (config.architectures or [""])[0]
    # A checkpoint of one half, such as T5EncoderModel, lacks the weights of the whole.
    is_half = named.endswith(("EncoderModel", "VisionModel", "TextModel", "WithProjection"))
    if not spec.heads and is_half and hasattr(transformers, named) and "AutoModel" not in remote:
        return getattr(transformers, named)
    for name in spec.auto_classes:
        if (trust_remote_code and name in remote) or _serves(name, config):
            return getattr(transformers, name)
    if task == "text-generation":  # a multimodal model's language model is the whole, given only text
        for name in (*TASKS["image-text-to-text"].auto_classes, *TASKS["audio-text-to-text"].auto_classes):
            if _serves(name, config) and not config.is_encoder_decoder:
                return getattr(transformers, name)
    by_name = f"{type(config).__name__.removesuffix('Config')}For{spec.unlisted_head}"
    if spec.unlisted_head and hasattr(transformers, by_name):
        return getattr(transformers, by_name)
    possible = [other for other, each in TASKS.items() if any(_serves(name, config) for name in each.auto_classes)]
    nearest = get_close_matches(task, possible, n=len(possible), cutoff=0) if possible else []
    advice = f"Give --task with one of: {', '.join(nearest)}." if nearest else "It has none for any other task either."
    raise OnnxproofError(f"transformers has no {config.model_type} model for the task {task}. {advice}")


def weights_settings(checkpoint: Checkpoint, model_class: Any, trust: bool) -> dict[str, Any]:
    """The arguments with which `from_pretrained` loads the weights that were detected."""
    settings = {"variant": checkpoint.variant, "use_safetensors": checkpoint.weights[0].endswith(".safetensors")}
    return settings | {"trust_remote_code": trust} if model_class.__name__.startswith("Auto") else settings


def _serves(auto_class: str, config: Any) -> bool:
    """Whether an auto class lists the model type. Its table of names is asked, since the mapping imports models."""
    found = getattr(transformers, auto_class, None)  # some came with a later release
    return found is not None and config.model_type in found._model_mapping._model_mapping
