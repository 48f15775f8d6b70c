"""What a vision-language model adds to genai_config.json, and the config of onnxruntime-genai's image processor."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import read_json_object_if_present, write_json
from onnxproof.graphs.bundle import Part
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.targets.genai_families import Steps, require_family

_PROCESSOR_FILE = "genai_image_processor.json"  # by default genai would read transformers' processor_config.json
_FEATURES = "image_features"


def require_known_family(folder: Path) -> None:
    """A model object has no config there until it has been opened."""
    if config := read_json_object_if_present(folder / "config.json"):
        require_family(config)


def complete_vision(folder: Path, graphs: Mapping[Part, GraphFile], config: Mapping[str, Any]) -> dict[str, Any]:
    """Writes the image processor's config, if the checkpoint has a processor. Gives the entries for `model`."""
    family = require_family(config)
    if "image" not in graphs or _FEATURES not in {port.name for port in graphs["embedding"].inputs}:
        raise OnnxproofError(
            f"onnxruntime-genai needs an {names.EMBEDDING_FILE} that takes {_FEATURES}, and these graphs leave the "
            "merging to their client. Export the model again, with --layout genai."
        )
    vision = _section(graphs["image"], folder) | family.patch_sizes(config)
    if processor := _image_processor(folder):
        write_json(folder / _PROCESSOR_FILE, _as_config(family.steps(processor, config)))
    return {
        "type": family.types[config["model_type"]],
        **family.token_ids(config),
        "embedding": _section(graphs["embedding"], folder),
        "vision": vision | {"config_filename": _PROCESSOR_FILE},
    }


def _section(graph: GraphFile, folder: Path) -> dict[str, Any]:
    inputs, outputs = ({port.name: port.name for port in ports} for ports in (graph.inputs, graph.outputs))
    return {"filename": graph.path.relative_to(folder).as_posix(), "inputs": inputs, "outputs": outputs}


def _image_processor(folder: Path) -> dict[str, Any]:
    nested = read_json_object_if_present(folder / "processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else read_json_object_if_present(folder / "preprocessor_config.json")


def _as_config(steps: Steps) -> dict[str, Any]:
    transforms = [{"operation": {"name": kind, "type": kind, "attrs": each}} for kind, each in steps.items()]
    return {"processor": {"name": "image_processor", "transforms": transforms}}
