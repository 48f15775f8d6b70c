"""Which framework a model's weights are stored for, from file names alone."""

from importlib.util import find_spec

from onnxproof.core.checkpoint import Framework
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.text import some_of
from onnxproof.detection.listing import (
    Listing,
    framework_of_file,
    holds_checkpoint,
    names_in,
    onnx_graphs,
    pytorch_markers,
    subfolders,
    tensorflow_markers,
)

_SPELLINGS: dict[str, Framework] = {
    "pt": "pt",
    "pytorch": "pt",
    "torch": "pt",
    "tf": "tf",
    "tensorflow": "tf",
    "onnx": "onnx",
}
_TITLES: dict[Framework, str] = {"pt": "PyTorch", "tf": "TensorFlow", "onnx": "ONNX"}


class WeightsNotFoundError(OnnxproofError, FileNotFoundError):
    """No usable weights. It is a FileNotFoundError too, which is what code written for Optimum catches."""


def canonical_framework(name: str) -> Framework:
    if framework := _SPELLINGS.get(name.strip().lower()):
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
    if "model_index.json" in names and anywhere:
        return "pt", f"model_index.json, with PyTorch weights such as {anywhere[0]}"
    # The marker also travels with exports, and a folder that holds nothing else is ONNX.
    if "config_sentence_transformers.json" in names and not pytorch and (tensorflow or anywhere or not graphs):
        return "pt", "config_sentence_transformers.json, and sentence-transformers runs on PyTorch"
    if pytorch and tensorflow and "config_sentence_transformers.json" not in names:
        return _break_tie(f"both {pytorch[0]} and {tensorflow[0]}")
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
    nested = [
        folder
        for folder in subfolders(files)
        if holds_checkpoint(inside := names_in(files, folder)) or onnx_graphs(tuple(inside))
    ]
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
        problem = "has no weights in the cache, and the Hub was not reached. Go online to download them."
    else:
        problem = (
            "has no weights (model.safetensors, pytorch_model.bin, tf_model.h5 or the like). Give the model's own "
            "folder, or download it in full; for weights under another name, specify --framework pt or tf."
        )
    return WeightsNotFoundError(f"{listing.name} {problem}")


def _break_tie(found: str) -> tuple[Framework, str]:
    if find_spec("torch") is None and find_spec("tensorflow") is not None:
        return "tf", f"{found}; only TensorFlow is installed"
    return "pt", f"{found}; PyTorch comes first"
