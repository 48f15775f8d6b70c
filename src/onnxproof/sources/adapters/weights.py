"""Puts an adapter's weights on a network, with every one of them accounted for."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import peft
import torch

from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.text import some_of

_NAME = "default"
_PREFIX = "base_model.model."
_HEAD = re.compile(r"\.(classifier|score|qa_outputs|classification_head)(\.out_proj)?\.weight$")


def label_count(weights: Mapping[str, torch.Tensor]) -> int | None:
    """An adapter does not record it, but for the shape of the head that it saved."""
    return next((len(tensor) for name, tensor in weights.items() if _HEAD.search(name)), None)


def fit_vocabulary(network: Any, weights: Mapping[str, torch.Tensor]) -> None:
    """An adapter that was trained with added tokens has a table of its own. New rows are NaN until it is loaded."""
    table = network.get_input_embeddings() if hasattr(network.config.get_text_config(), "vocab_size") else None
    if not isinstance(table, torch.nn.Embedding):
        return
    path = next(name for name, module in network.named_modules() if module is table)
    saved = next(
        (weights[key] for end in ("", ".base_layer") if (key := f"{_PREFIX}{path}{end}.weight") in weights), None
    )
    known = table.num_embeddings
    if saved is not None and len(saved) != known:
        network.resize_token_embeddings(len(saved), mean_resizing=False)
        for module in filter(None, (network.get_input_embeddings(), network.get_output_embeddings())):
            module.weight.data[known:] = torch.nan


def attach(network: Any, folder: Path, weights: Mapping[str, torch.Tensor], source: str) -> Any:
    """Changes `network` in place, and returns the PeftModel around it."""
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        config.inference_mode, config.base_model_name_or_path = True, network.name_or_path
        model = peft.get_peft_model(network, config, _NAME)
        renamed = getattr(network, "_checkpoint_conversion_mapping", None)
        outcome = model.load_adapter(str(folder), _NAME, torch_device="cpu", key_mapping=renamed)
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, KeyError) and _PREFIX in str(error):  # a module of modules_to_save
            raise _unaccounted(source, "lacks weights that its config calls for", error.args) from error
        if misfits := re.findall(r"size mismatch for (\S+):", str(error)):
            raise _unaccounted(source, "has weights of another shape than its base needs", misfits) from error
        raise OnnxproofError(
            f"peft {peft.__version__} cannot put {source} on its base: {first_line(error)} "
            "Check base_model_name_or_path in its adapter_config.json, and the task."
        ) from error
    if outcome.unexpected_keys:
        raise _unaccounted(source, "has weights that nothing in its base would use", outcome.unexpected_keys)
    if missing := [*outcome.missing_keys, *_missing_biases(model, weights)]:
        raise _unaccounted(source, "lacks weights that its config calls for", missing)
    return model.eval().requires_grad_(False)


def _missing_biases(model: Any, weights: Mapping[str, torch.Tensor]) -> list[str]:
    """With the `bias` setting an adapter trains the base's own biases, and peft does not miss those."""
    expected = peft.get_peft_model_state_dict(model, adapter_name=_NAME, save_embedding_layers=False)
    trains_biases = getattr(model.peft_config[_NAME], "bias", "none") != "none"
    return [name for name in expected if trains_biases and name.endswith(".bias") and name not in weights]


def _unaccounted(source: str, problem: str, names: Iterable[str]) -> OnnxproofError:
    plain = sorted(name.removeprefix(_PREFIX).replace(f".{_NAME}", "") for name in names)
    return OnnxproofError(
        f"The adapter {source} {problem}: {some_of(plain, 6)}. "
        "Check that its adapter_config.json, its base and the task are those that it was trained with."
    )
