"""A fetched checkpoint as its own library's object, for the caller to keep."""

import tempfile
from pathlib import Path
from typing import Any

from onnxproof.core.checkpoint import Checkpoint, HubOptions
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import LoadOptions
from onnxproof.sources.readable_folder import readable_folder


def load_for_caller(checkpoint: Checkpoint, hub: HubOptions, dtype: Any, model_kwargs: dict[str, Any]) -> Any:
    assert checkpoint.folder
    if checkpoint.is_adapter:
        return _cast(_with_adapter(checkpoint, hub, model_kwargs), dtype)
    if checkpoint.library == "sentence_transformers":
        from onnxproof.sources.sentence import loading as sentence

        settings = {"dtype": dtype or "float32"} | model_kwargs
        return sentence.load_model(checkpoint, checkpoint.folder, hub.trust_remote_code, **settings)
    if checkpoint.library == "timm":
        from onnxproof.sources.timm_models import loading as timm

        return _cast(timm.load_model(checkpoint, checkpoint.folder, **model_kwargs), dtype)
    if (checkpoint.library, checkpoint.framework) != ("transformers", "pt"):
        raise OnnxproofError(
            f"get_model_from_task does not load {checkpoint.library} models from {checkpoint.framework} weights. "
            f"Load {checkpoint.source} with that library, or give its name to onnxproof.export."
        )
    return _from_transformers(checkpoint, hub.trust_remote_code, dtype, model_kwargs)


def _from_transformers(checkpoint: Checkpoint, trust: bool, dtype: Any, model_kwargs: dict[str, Any]) -> Any:
    import transformers

    from onnxproof.sources.hf.classes import class_for_task

    config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=trust)
    model_class = class_for_task(config, str(checkpoint.task), trust)
    usual = {
        "dtype": dtype or "float32",
        "variant": checkpoint.variant,
        "use_safetensors": checkpoint.weights[0].endswith(".safetensors"),
        **({"trust_remote_code": trust} if model_class.__name__.startswith("Auto") else {}),
    }
    return model_class.from_pretrained(checkpoint.folder, **usual | model_kwargs)


def _with_adapter(checkpoint: Checkpoint, hub: HubOptions, model_kwargs: dict[str, Any]) -> Any:
    from onnxproof.sources.adapters.loading import load_checkpoint

    if model_kwargs:
        raise OnnxproofError(f"{checkpoint.source} is an adapter, which takes no {', '.join(model_kwargs)}. Drop that.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        original = load_checkpoint(checkpoint, LoadOptions(hub), readable_folder(checkpoint, Path(scratch)))
        original.describe()  # refuses weights that neither the base nor the adapter has
    return original.module if checkpoint.library == "sentence_transformers" else original.adapted


def _cast(model: Any, dtype: Any) -> Any:
    import torch

    return (
        model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype) if dtype not in (None, "auto") else model
    )
