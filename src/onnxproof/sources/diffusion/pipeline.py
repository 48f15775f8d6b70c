"""A diffusion pipeline as a source: its networks, whose samples are whose, and the files beside its graphs."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from onnxproof.core.case import ArraySample, ImageSample, Sample, TextSample
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import read_json_object
from onnxproof.core.report import Untested
from onnxproof.core.tasks import PIPELINE_TASKS, asks_for_cache
from onnxproof.detection.pipelines import INDEX_FILE, SAFETY_CHECKER, PipelinePart, components, parts_of
from onnxproof.sources.network import Network, Source

# Without this input, arrays are not meant for a network of that kind.
_KEY_INPUTS = {
    "unet": "timestep",
    "transformer": "timestep",
    "text_encoder": "input_ids",
    "vae_decoder": "latent_sample",
}


@dataclass(frozen=True)
class _PipelineNetwork(Network):
    kind: str = ""

    def takes(self, sample: Sample) -> bool:
        if isinstance(sample, ArraySample):
            key = _KEY_INPUTS.get(self.kind)
            return key in sample.arrays if key else set(sample.arrays) == {"sample"}
        return {TextSample: "text_encoder", ImageSample: "vae_encoder"}.get(type(sample)) == self.kind


class PipelineSource(Source):
    has_several_networks = True

    def __init__(self, whole: Network) -> None:
        super().__init__(whole)
        checkpoint, options = whole.checkpoint, whole.options
        if checkpoint.task not in (None, *PIPELINE_TASKS) or asks_for_cache(options.task):
            raise OnnxproofError(
                f"{checkpoint.source} is a diffusion pipeline, which does not serve {options.task}. Leave out --task."
            )
        self._pipeline = cast(Any, whole.model)
        folder = checkpoint.folder
        index: Mapping[str, Any] = read_json_object(folder / INDEX_FILE) if folder else dict(self._pipeline.config)
        self._parts = parts_of(index, checkpoint.source)
        self.networks = [_network(whole, part) for part in self._parts]
        if SAFETY_CHECKER in components(index):
            self.untested = [Untested(what=SAFETY_CHECKER, why="it is not exported, so nothing filters the images")]

    def write_side_files(self, folder: Path) -> None:
        """Each network's folder gets the config of its component, so both halves of an autoencoder have it."""
        if self.checkpoint.folder:
            super().write_side_files(folder)
        else:
            self._save_configs(folder)
        halves = [part for part in self._parts if part.name != part.component]
        for part in halves:
            shutil.copytree(folder / part.component, folder / part.name)
        for component in {part.component for part in halves}:
            shutil.rmtree(folder / component)

    def remarks_on(self, folder: Path) -> list[str]:
        wanted = [INDEX_FILE, *(f"{part.name}/config.json" for part in self._parts)]
        return [f"{file} is missing, and Optimum needs it." for file in wanted if not (folder / file).is_file()]

    def _save_configs(self, folder: Path) -> None:
        self._pipeline.save_config(folder)
        with_weights = {part.component for part in self._parts}
        for name in components(self._pipeline.config).keys() - {SAFETY_CHECKER}:
            component = getattr(self._pipeline, name)
            if name not in with_weights:
                component.save_pretrained(folder / name)
                continue
            # The networks are traced in float32, and where they were loaded from is the user's own affair.
            described = component if hasattr(component, "to_json_string") else component.config
            config = json.loads(described.to_json_string())
            kept = {key: value for key, value in config.items() if key not in ("_name_or_path", "dtype")}
            (folder / name).mkdir()
            (folder / name / "config.json").write_text(json.dumps(kept, indent=2) + "\n", encoding="utf-8")


def _network(whole: Network, part: PipelinePart) -> Network:
    weights = tuple(file for file in whole.checkpoint.weights if file.startswith(f"{part.component}/"))
    checkpoint, options = replace(whole.checkpoint, weights=weights), replace(whole.options, part=part.name)
    may_repeat = not part.gives_hidden_states  # a graph that gives every layer's state has no two alike
    network = _PipelineNetwork(whole.model, checkpoint, options, whole.backend, part.name, kind=part.kind)
    return replace(network, layers_may_repeat=may_repeat, component=part.component)
