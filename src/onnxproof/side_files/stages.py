"""The stages of a sentence-transformers model, and its settings. Its clients apply them around the graph."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxproof.core.json_files import read_json
from onnxproof.detection.listing import clean_subfolder
from onnxproof.side_files.comparison import Comparison, Subject, attempt
from onnxproof.side_files.folder import CONFIG, SideFolder

TOKENIZER_CONFIG = "tokenizer_config.json"
_INDEX, _MODEL_CONFIG = "modules.json", "config_sentence_transformers.json"
_NETWORK_CONFIG = re.compile(r"sentence_[\w-]+_config\.json")
_OWN_FILES = re.compile(rf"modules\.json|config_sentence_transformers\.json|{_NETWORK_CONFIG.pattern}|\d+_\w+/.*")
_FILES = re.compile(rf"{_OWN_FILES.pattern}|(tokenizer_)?config\.json")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
UNLIMITED = 1 << 30  # a length of this or more stands for none
# Older configs have a switch for each mode. Several modes' results are joined in this order.
_POOLING_SWITCHES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_SENTENCE = "sentence_embedding"
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Dense": {"bias": True, "activation_function": "Tanh", "use_residual": False},
    "Pooling": {"include_prompt": True},
}


def network_stage_settings(folder: SideFolder) -> dict[str, Any]:
    return next(map(folder.json, folder.named(_NETWORK_CONFIG)), {})


def longest_text(folder: SideFolder) -> int | None:
    """The number of tokens at which the folder's own library cuts a text, if its files say."""
    config = folder.json(CONFIG)
    limits = (folder.json(TOKENIZER_CONFIG).get("model_max_length"), config.get("max_position_embeddings"))
    stated = [int(each) for each in limits if isinstance(each, int | float) and 0 < each < UNLIMITED]
    return network_stage_settings(folder).get("max_seq_length") or min(stated, default=None)


def _stages(folder: SideFolder) -> list[tuple[str, str]]:
    """Each stage's class and folder. The library's classes have moved between its modules."""
    return [(_class_name(each["type"]), clean_subfolder(each["path"])) for each in read_json(folder.paths[_INDEX])]


def _class_name(path: str) -> str:
    return path.rpartition(".")[2] if path.startswith(("sentence_transformers.", "torch.")) else path


def _stage_settings(folder: SideFolder, kind: str) -> dict[str, Any]:
    stated = folder.json(CONFIG)
    source = stated.get("module_input_name") or _SENTENCE
    names = {"module_input_name": source, "module_output_name": stated.get("module_output_name") or source}
    settings: dict[str, Any] = _DEFAULTS.get(kind, {}) | stated | names
    if "activation_function" in settings:
        settings["activation_function"] = _class_name(settings["activation_function"])
    if "word_embedding_dimension" in settings:
        settings["embedding_dimension"] = settings.pop("word_embedding_dimension")
    if kind == "Pooling":
        switched = [mode for key, mode in _POOLING_SWITCHES.items() if settings.pop(f"pooling_mode_{key}", False)]
        modes = settings.get("pooling_mode") or switched or "mean"
        settings["pooling_mode"] = modes if isinstance(modes, str) else "+".join(modes)
    return settings


def _weights(path: Path) -> dict[str, Any]:
    import torch
    from safetensors.torch import load_file

    tensors = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    return {name: tensor.float() for name, tensor in tensors.items()}


def _compare_stage(comparison: Comparison, kind: str, own_folder: str, folder: str) -> None:
    comparison = replace(comparison.under(folder), original=comparison.original.under(own_folder))
    if CONFIG in comparison.copy:
        comparison.require_settings(CONFIG, *comparison.both(CONFIG, lambda each: _stage_settings(each, kind)))
    elif CONFIG in comparison.original and kind != "Normalize":
        comparison.leave_out(f"the {kind} stage", "the folder has no config for it")

    def weights_file(side: SideFolder) -> str | None:
        return next((name for name in _WEIGHTS if name in side), None)

    if (file := weights_file(comparison.copy)) is None or comparison.copy.has_same(file, comparison.original):
        return
    expected, actual = comparison.both(file, lambda side: _weights(side.paths[weights_file(side) or file]))
    for name, wanted in expected.items():
        if name not in actual or actual[name].shape != wanted.shape or not actual[name].allclose(wanted):
            comparison.fault(file, f"has another {name} than the original", f"Copy the original's {own_folder} there.")


def _compare_stages(comparison: Comparison) -> None:
    expected = actual = comparison.expected(_stages)
    if _INDEX in comparison.copy:
        expected, actual = comparison.both(_INDEX, _stages)
    else:  # some clients read the pooling's config alone
        comparison.leave_out(_INDEX, "the folder has none")
    kinds = [[kind for kind, _ in each] for each in (expected, actual)]
    comparison.require_settings(_INDEX, {"the stages": kinds[0]}, {"the stages": kinds[1]})
    if kinds[0] == kinds[1]:
        for (kind, own_folder), (_, folder) in zip(expected[1:], actual[1:], strict=True):
            _compare_stage(comparison, kind, own_folder, folder)


def _model_settings(folder: SideFolder) -> dict[str, Any]:
    stated = folder.json(_MODEL_CONFIG)
    prompts = {name: prompt for name, prompt in (stated.get("prompts") or {}).items() if prompt}
    default = stated.get("default_prompt_name")
    return {
        "prompts": prompts,
        "default_prompt_name": default if default in prompts else None,
        "similarity_fn_name": stated.get("similarity_fn_name") or "cosine",
        "truncate_dim": stated.get("truncate_dim"),
    }


def _activation(folder: SideFolder) -> tuple[str, str | None]:
    """What a cross-encoder applies to its logits, and the file that says so: each release has used another place."""
    if stated := folder.json(_MODEL_CONFIG).get("activation_fn"):
        return _MODEL_CONFIG, _class_name(stated)
    config = folder.json(CONFIG)
    stated = config.get("sentence_transformers", {}).get("activation_fn")
    stated = stated or config.get("sbert_ce_default_activation_function")
    return CONFIG, stated and _class_name(stated)


def _reading(folder: SideFolder) -> dict[str, Any]:
    lowers = network_stage_settings(folder).get("do_lower_case") or folder.json(TOKENIZER_CONFIG).get("do_lower_case")
    return {"max_seq_length": longest_text(folder), "do_lower_case": bool(lowers)}


def _compare_reading(comparison: Comparison, file: str) -> None:
    expected, actual = comparison.both(file, _reading)
    # Where neither stage asks for lower case, that is the tokenizer's affair.
    if not any(network_stage_settings(each).get("do_lower_case") for each in (comparison.original, comparison.copy)):
        del expected["do_lower_case"]
    if actual["max_seq_length"] is None or expected["max_seq_length"] is None:
        del expected["max_seq_length"]
    comparison.require_settings(file, expected, actual)


def _compare(comparison: Comparison) -> str:
    original, copy = comparison.original, comparison.copy
    if _INDEX in original:
        _compare_stages(comparison)
    if files := copy.named(_NETWORK_CONFIG):
        _compare_reading(comparison, files[0])
    elif files := original.named(_NETWORK_CONFIG):
        comparison.leave_out(files[0], "the folder has none")
    if _MODEL_CONFIG in copy:
        comparison.require_settings(_MODEL_CONFIG, *comparison.both(_MODEL_CONFIG, _model_settings))
    elif _MODEL_CONFIG in original:
        comparison.leave_out(_MODEL_CONFIG, "the folder has none")
    (_, expected), (file, actual) = comparison.both(CONFIG, _activation)
    if actual and (expected or actual != "Sigmoid"):
        comparison.require_settings(file, {"activation_fn": expected}, {"activation_fn": actual})
    return "their order and settings, prompts and length"


def _is_held(folder: SideFolder) -> bool:
    return bool(folder.named(_OWN_FILES) or attempt(_activation, folder) != (CONFIG, None))


STAGES = Subject("the sentence-transformers stages", _FILES, _is_held, _compare)
