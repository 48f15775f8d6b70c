"""Which library saved a model."""

from difflib import get_close_matches
from typing import get_args

from onnxproof.core.checkpoint import Framework, Library
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import read_json
from onnxproof.detection.listing import Listing, clean_subfolder, names_in, subfolders
from onnxproof.detection.pipelines import SAFETY_CHECKER

LIBRARIES: tuple[Library, ...] = get_args(Library)
# The libraries that leave no doubt about the framework.
FRAMEWORK_OF_LIBRARY: dict[Library, Framework] = {"keras": "tf", "tensorflow": "tf", "onnx": "onnx"}
SENTENCE_MARKERS = ("config_sentence_transformers.json", "sentence_bert_config.json")
_CONFIG_KEYS: dict[str, Library] = {
    "_diffusers_version": "diffusers",
    "sentence_transformers": "sentence_transformers",
    "sbert_ce_default_activation_function": "sentence_transformers",
}


def canonical_library(name: str) -> Library:
    spelled = name.strip().lower().replace("-", "_")
    for library in LIBRARIES:
        if library == spelled:
            return library
    nearest = get_close_matches(spelled, LIBRARIES, n=1)
    advice = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose one of: {', '.join(LIBRARIES)}."
    raise OnnxproofError(f"Unknown library '{name}'. {advice}")


def library_of(listing: Listing, framework: Framework) -> tuple[Library, str]:
    """The library, and the reason."""
    if framework == "onnx":
        return "onnx", "the model is already ONNX"
    if framework == "tf":
        return _tensorflow_library(listing)
    if "model_index.json" in listing.files:
        return "diffusers", "model_index.json describes a pipeline"
    if marker := sentence_marker(listing):
        return "sentence_transformers", f"{marker} is present"
    config = listing.config()
    for key, library in _CONFIG_KEYS.items():
        if key in config:
            return library, f"config.json has '{key}'"
    # transformers' wrapper of a timm model keeps timm's keys, and adds a model type.
    timm_keys = [key for key in ("pretrained_cfg", "architecture") if key in config]
    if timm_keys and "model_type" not in config:
        return "timm", f"config.json has '{timm_keys[0]}'"
    if "model_type" in config:
        return "transformers", f"config.json has the model type '{config['model_type']}'"
    if "config.json" in listing.files:
        return "transformers", "config.json has no mark of another library"
    if "adapter_config.json" in listing.files:
        return "transformers", "adapter_config.json describes a PEFT adapter"
    return "torch", "there is no config.json to name a library"


def sentence_marker(listing: Listing) -> str | None:
    """The file that shows a sentence-transformers model. `modules.json` is a common name, so its content decides."""
    marker = next((name for name in SENTENCE_MARKERS if name in listing.files), None)
    return marker or ("modules.json" if sentence_modules(listing) else None)


def part_folders(listing: Listing, library: Library) -> list[str]:
    """The folders that a library loads a model from; "" is the model's own."""
    present = subfolders(listing.files)
    if library == "diffusers" and "model_index.json" in listing.files:
        index = listing.config("model_index.json")
        named_parts = [folder for folder in present if isinstance(index.get(folder), list)] or present
        return [folder for folder in named_parts if folder != SAFETY_CHECKER]
    if library == "sentence_transformers":
        named = {clean_subfolder(str(module.get("path", ""))) for module in sentence_modules(listing)}
        return ["", *(folder for folder in present if folder.partition("/")[0] in named)]
    return [""]


def sentence_modules(listing: Listing) -> list[dict[str, object]]:
    modules = read_json(listing.path_of("modules.json")) if "modules.json" in listing.files else None
    if not isinstance(modules, list):
        return []
    return [module for module in modules if isinstance(module, dict) and {"path", "type"} <= module.keys()]


def _tensorflow_library(listing: Listing) -> tuple[Library, str]:
    names = [listing.chosen] if listing.chosen else names_in(listing.files)
    if "config.json" in listing.files and any(name.startswith("tf_model") for name in names):
        return "transformers", "tf_model weights beside config.json"
    if "saved_model.pb" in names:
        return "tensorflow", "saved_model.pb marks a SavedModel"
    if keras := [name for name in names if name.lower().endswith((".keras", ".h5", ".hdf5"))]:
        return "keras", f"{keras[0]} is a Keras file"
    if "config.json" in listing.files:
        return "transformers", "config.json is present"
    return "tensorflow", "no file names another library"
