"""A pipeline's index, and the files that go beside its graphs."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.json_files import read_json_object
from onnxproof.detection.pipelines import INDEX_FILE, SAFETY_CHECKER, Network, components
from onnxproof.detection.side_files import copy_side_files


def read_index(model: Any, checkpoint: Checkpoint) -> Mapping[str, Any]:
    return read_json_object(checkpoint.folder / INDEX_FILE) if checkpoint.folder else dict(model.config)


def write_side_files(model: Any, checkpoint: Checkpoint, networks: Sequence[Network], folder: Path) -> None:
    """Each network's folder gets the config of its component, so both halves of an autoencoder have it."""
    if checkpoint.folder:
        copy_side_files(checkpoint, folder)
    else:
        _save_configs(model, networks, folder)
    halves = [network for network in networks if network.name != network.component]
    for network in halves:
        shutil.copytree(folder / network.component, folder / network.name)
    for component in {network.component for network in halves}:
        shutil.rmtree(folder / component)


def _save_configs(pipeline: Any, networks: Sequence[Network], folder: Path) -> None:
    pipeline.save_config(folder)
    with_weights = {network.component for network in networks}
    for name in components(pipeline.config).keys() - {SAFETY_CHECKER}:
        component = getattr(pipeline, name)
        if name not in with_weights:
            component.save_pretrained(folder / name)
            continue
        # The networks are exported in float32, and where they were loaded from is the user's own affair.
        described = component if hasattr(component, "to_json_string") else component.config
        config = json.loads(described.to_json_string())
        kept = {key: value for key, value in config.items() if key not in ("_name_or_path", "dtype")}
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(kept, indent=2) + "\n", encoding="utf-8")
