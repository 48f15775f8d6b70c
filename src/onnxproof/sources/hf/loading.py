"""Loads a checkpoint as transformers itself does: eval mode, float32, no patch."""

import pickle
from pathlib import Path
from typing import Any

import torch
import transformers

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import MissingExtraError, OnnxproofError, first_line
from onnxproof.core.options import LoadOptions
from onnxproof.sources.hf.classes import class_for_task
from onnxproof.sources.hf.generation import DecoderOriginal, EncoderDecoderOriginal
from onnxproof.sources.hf.original import Loaded, TransformersOriginal
from onnxproof.sources.hf.processors import Processors
from onnxproof.sources.pytorch.module_state import private_copy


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
            model, outcome = model_class.from_pretrained(
                folder,
                dtype=torch.float32,
                variant=checkpoint.variant,
                use_safetensors=checkpoint.weights[0].endswith(".safetensors"),
                weights_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **({"trust_remote_code": trust} if model_class.__name__.startswith("Auto") else {}),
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
    missing = {*outcome["missing_keys"], *(entry[0] for entry in outcome["mismatched_keys"])}
    processors = Processors(folder, trust)
    return _original(Loaded(model.eval().requires_grad_(False), checkpoint, options, processors, frozenset(missing)))


def adopt_model(model: Any, checkpoint: Checkpoint, options: LoadOptions) -> TransformersOriginal:
    processors = Processors(_folder_of(model.name_or_path, options), options.hub.trust_remote_code)
    return _original(Loaded(private_copy(model), checkpoint, options, processors))


def _original(loaded: Loaded) -> TransformersOriginal:
    task, config = loaded.checkpoint.task, loaded.model.config
    if task == "text-generation":
        return DecoderOriginal(loaded)
    if task in ("text2text-generation", "image-to-text", "automatic-speech-recognition") and config.is_encoder_decoder:
        return EncoderDecoderOriginal(loaded)
    if task in ("text2text-generation", "image-to-text"):
        raise OnnxproofError(
            f"{loaded.checkpoint.source} ({config.model_type}) feeds its other inputs to a language model as tokens. "
            f"onnxproof handles {task} for encoder-decoders. Try --task text-generation for the language model alone."
        )
    return TransformersOriginal(loaded)


def _folder_of(name_or_path: str, options: LoadOptions) -> Path | None:
    """Where a loaded model came from, if that is on this machine."""
    from huggingface_hub import try_to_load_from_cache

    if not name_or_path:
        return None
    if Path(name_or_path).is_dir():
        return Path(name_or_path)
    try:
        config = try_to_load_from_cache(name_or_path, "config.json", options.hub.cache_dir, options.hub.revision)
    except ValueError:
        return None
    return Path(config).parent if isinstance(config, str) else None
