"""Which framework a model's weights are stored for, from file names alone, and which library saved it."""

from difflib import get_close_matches
from importlib.util import find_spec
from typing import get_args

from onnxproof.core.checkpoint import Framework, Library
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import read_json
from onnxproof.core.text import some_of
from onnxproof.detection.listing import (
    Listing,
    clean_subfolder,
    framework_of_file,
    holds_checkpoint,
    is_of_later_stage,
    names_in,
    onnx_graphs,
    pytorch_markers,
    subfolders,
    tensorflow_markers,
)
from onnxproof.detection.pipelines import SAFETY_CHECKER

_SPELLINGS: dict[Framework, set[str]] = {"pt": {"pt", "pytorch", "torch"}, "tf": {"tf", "tensorflow"}, "onnx": {"onnx"}}
_TITLES: dict[Framework, str] = {"pt": "PyTorch", "tf": "TensorFlow", "onnx": "ONNX"}
LIBRARIES: tuple[Library, ...] = get_args(Library)
# The libraries that leave no doubt about the framework.
FRAMEWORK_OF_LIBRARY: dict[Library, Framework] = {"keras": "tf", "tensorflow": "tf", "onnx": "onnx"}
SENTENCE_MARKERS = ("config_sentence_transformers.json", "sentence_bert_config.json")
_CONFIG_KEYS: dict[str, Library] = {
    "_diffusers_version": "diffusers",
    "sentence_transformers": "sentence_transformers",
    "sbert_ce_default_activation_function": "sentence_transformers",
}


class WeightsNotFoundError(OnnxproofError, FileNotFoundError):
    """No usable weights. It is a FileNotFoundError too, which is what code written for Optimum catches."""


def canonical_framework(name: str) -> Framework:
    for framework, spellings in _SPELLINGS.items():
        if name.strip().lower() in spellings:
            return framework
    raise OnnxproofError(f"Unknown framework '{name}'. Choose pt (PyTorch), tf (TensorFlow) or onnx.")


def framework_of(listing: Listing) -> tuple[Framework, str]:
    """The framework, and the reason."""
    if listing.chosen:
        if framework := framework_of_file(listing.chosen.rpartition("/")[2]):
            return framework, f"the file given, {listing.chosen}, is in a format of {_TITLES[framework]}"
        raise no_weights_error(listing)
    names = names_in(listing.files)
    pytorch, tensorflow, graphs = pytorch_markers(names), tensorflow_markers(names), onnx_graphs(listing.files)
    anywhere = [file for file in listing.files if file.endswith((".bin", ".safetensors"))]
    anywhere = [file for file in anywhere if not (graphs and is_of_later_stage(file))]  # an export has those too
    if "model_index.json" in names and anywhere:
        return "pt", f"model_index.json, with PyTorch weights such as {anywhere[0]}"
    # The marker also travels with exports, and a folder that holds nothing else is ONNX.
    if "config_sentence_transformers.json" in names and not pytorch and (tensorflow or anywhere or not graphs):
        return "pt", "config_sentence_transformers.json, and sentence-transformers runs on PyTorch"
    if pytorch and tensorflow and "config_sentence_transformers.json" not in names:
        if find_spec("torch") is None and find_spec("tensorflow") is not None:
            return "tf", f"both {pytorch[0]} and {tensorflow[0]}; only TensorFlow is installed"
        return "pt", f"both {pytorch[0]} and {tensorflow[0]}; PyTorch comes first"
    if pytorch:
        return "pt", f"PyTorch weights: {some_of(pytorch)}"
    if "modules.json" in names and anywhere:
        return "pt", f"modules.json, with PyTorch weights such as {anywhere[0]}"
    if tensorflow:
        return "tf", f"TensorFlow weights: {some_of(tensorflow)}"
    if graphs:
        return "onnx", f"only ONNX graphs: {some_of(graphs)}"
    raise no_weights_error(listing)


def no_weights_error(listing: Listing, wanted: Framework | None = None) -> WeightsNotFoundError:
    """Say what is there in place of usable weights, and what to do about it."""
    files = listing.files
    names = [listing.chosen] if listing.chosen else names_in(files)
    others = [file for file in names if framework_of_file(file) not in (None, wanted)]
    inside = {folder: tuple(names_in(files, folder)) for folder in subfolders(files)}
    nested = [folder for folder, own in inside.items() if holds_checkpoint(own) or onnx_graphs(own)]
    if others and wanted:
        problem = f"has no {_TITLES[wanted]} weights, only {some_of(others)}. Leave out --framework, or correct it."
    elif quantised := [file for file in names if file.lower().endswith((".gguf", ".ggml"))]:
        problem = (
            f"has only GGUF weights ({some_of(quantised)}), which cannot be exported. "
            "Give the checkpoint that they were converted from."
        )
    elif flax := [file for file in names if file.endswith(".msgpack")]:
        problem = (
            f"has only Flax weights ({some_of(flax)}), which cannot be exported. Convert them to PyTorch with "
            "transformers 4: from_pretrained(..., from_flax=True), then save_pretrained(...)."
        )
    elif others:
        problem = (
            f"has no weights under a standard name, so its framework is unknown. If they are in {some_of(others)}, "
            "specify it with --framework pt (framework='pt' in Python)."
        )
    elif nested:
        problem = f"has no weights of its own, but there are some in {some_of(nested)}. Choose one with --subfolder."
    elif listing.location and listing.location.offline:
        problem = "has no weights in the cache, and the Hub was not reached. Run again when it answers."
    else:
        problem = (
            "has no weights (model.safetensors, pytorch_model.bin, tf_model.h5 or the like). Give the model's own "
            "folder, or download it in full; for weights under another name, specify --framework pt or tf."
        )
    return WeightsNotFoundError(f"{listing.name} {problem}")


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
