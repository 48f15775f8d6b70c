"""A folder in onnxruntime-genai, on the CPU. That runtime takes tokens, and makes every other input itself."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from onnxproof.core.case import Array
from onnxproof.core.graph_names import GENAI_CONFIG
from onnxproof.core.json_files import read_json_object
from onnxproof.runtimes.linked_model import without_links

_SPARE_POSITIONS = 16  # so that a shared buffer is longer than its content, as it is in use
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "min_length": 0, "repetition_penalty": 1.0}


def config_beside(graph: Path) -> Path | None:
    """The config that a graph would be loaded by. mobius may put the graph one folder further down."""
    return next((path for folder in graph.absolute().parents[:2] if (path := folder / GENAI_CONFIG).is_file()), None)


class GenaiModel:
    def __init__(self, graph: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        self._genai, path = import_module("onnxruntime_genai"), config_beside(graph)
        assert path
        filename = graph.absolute().relative_to(path.parent).as_posix()
        settings = read_json_object(path)["model"]
        named = (settings.get(key, {}).get("filename") for key in ("vision", "speech", "embedding"))
        others = [path.parent / name for name in named if name and (path.parent / name).is_file()]
        with without_links(graph, path, *others) as (_, loadable, *_):
            config = self._genai.Config(str(loadable.parent))
            config.clear_providers()
            config.overlay(json.dumps({"model": {"decoder": {"filename": filename}}}))
            self._model = self._genai.Model(config)
        self._logits = settings["decoder"].get("outputs", {}).get("logits", "logits")
        self._features = settings.get("embedding", {}).get("inputs", {}).get("image_features", "image_features")
        self.features: Array = np.zeros(0)  # of the latest images
        self.context_length: int = settings["context_length"]
        self.pad: int = settings.get("pad_token_id", 0)
        self.stops: Array = np.ravel(settings.get("eos_token_id", self.pad))

    def appending(self, pieces: Sequence[Array], images: Mapping[str, Array] | None = None) -> Iterator[Array]:
        """The logits after each piece of one row, as a chat adds its turns. `images` are the first one's tensors."""
        generator = self._generator(1, sum(map(len, pieces)))
        for index, piece in enumerate(pieces):
            if images and not index:
                generator.set_inputs(self._named({**images, "input_ids": piece[None].astype(np.int32)}))
                self.features = np.array(generator.get_input(self._features), np.float32)
            else:
                generator.append_tokens(piece.astype(np.int32))
            yield np.array(generator.get_output(self._logits), np.float32)[0]

    def _named(self, arrays: Mapping[str, Array]) -> Any:
        tensors = self._genai.NamedTensors()
        self._held = {name: np.ascontiguousarray(array) for name, array in arrays.items()}  # it copies none of them
        for name, array in self._held.items():
            tensors[name] = array
        return tensors

    def generating(self, prompts: Array, replies: Array) -> Iterator[Array]:
        """The logits of padded prompts, and then of each token of the replies, which the search is made to choose."""
        rows = len(prompts)
        generator = self._generator(rows, prompts.shape[1] + replies.shape[1])
        generator.append_tokens(np.ascontiguousarray(prompts, np.int32))
        yield np.array(generator.get_output(self._logits), np.float32)
        for tokens in replies.T:
            scores = np.zeros_like(generator.get_logits())
            scores[np.arange(rows), 0, tokens] = 1
            generator.set_logits(scores)
            generator.generate_next_token()
            yield np.array(generator.get_logits(), np.float32)

    def _generator(self, rows: int, length: int) -> Any:
        options = self._genai.GeneratorParams(self._model)
        longest = min(length + _SPARE_POSITIONS, self.context_length)
        options.set_search_options(batch_size=rows, max_length=longest, no_repeat_ngram_size=0, **_GREEDY)
        return self._genai.Generator(self._model, options)
