"""Questions that both the original and a folder can answer without onnxproof."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import transformers

from .. import witness as noise
from ..witness import Arrays, open_graph, run_graph
from .texts import SENTENCES


@dataclass(frozen=True)
class Checkpoint:
    files: Path
    loader: str

    def load(self) -> Any:
        return getattr(transformers, self.loader).from_pretrained(self.files, dtype=torch.float32).eval()


class Witness(Protocol):
    """An answer is an array of floats, which is measured, or anything else, which must be equal."""

    def of_original(self, original: Checkpoint) -> Any: ...

    def of_folder(self, original: Checkpoint, folder: Path, graph: str) -> Any: ...


@dataclass(frozen=True)
class Text:
    """Sentences as a padded batch, or run together to one row of `length` tokens, with `token` in the middle.

    `past` tokens come before them in a made-up cache, whose first token has large values, as in a real one.
    The answer is the logits or else the hidden states, of the `last` tokens if that is given.
    """

    length: int | None = None
    token: int | None = None
    past: int = 0
    last: int = 0

    def of_original(self, original: Checkpoint) -> Any:
        model, inputs = original.load(), self._inputs(original)
        keywords: dict[str, Any] = {name: torch.from_numpy(value) for name, value in inputs.items()}
        if self.past:
            keywords["past_key_values"] = transformers.DynamicCache()
            for layer, tensors in enumerate(self._cache(original)):
                keywords["past_key_values"].update(*map(torch.from_numpy, tensors), layer)
        with torch.no_grad():
            return self._answer(model(**keywords)[0].numpy(), inputs)

    def of_folder(self, original: Checkpoint, folder: Path, graph: str) -> Any:
        inputs = self._inputs(original)
        cache = {
            f"past_key_values.{layer}.{part}": tensor
            for layer, tensors in enumerate(self._cache(original))
            for part, tensor in zip(("key", "value"), tensors, strict=True)
        }
        results = run_graph(open_graph(folder / graph), inputs | cache)
        return self._answer(results["logits" if "logits" in results else "last_hidden_state"], inputs)

    def _inputs(self, original: Checkpoint) -> Arrays:
        tokenizer = transformers.AutoTokenizer.from_pretrained(original.files)
        if not self.length:
            return dict(tokenizer(list(SENTENCES), padding=True, return_tensors="np"))
        text = " ".join(SENTENCES * 10)
        inputs = dict(tokenizer([text], truncation=True, max_length=self.length, return_tensors="np"))
        if self.token is not None:
            inputs["input_ids"][0, self.length // 2] = self.token
        if original.loader == "AutoModelForCausalLM":
            inputs["attention_mask"] = np.ones((1, self.past + self.length), np.int64)
            inputs["position_ids"] = self.past + np.arange(self.length)[None]
        return inputs

    def _cache(self, original: Checkpoint) -> Any:
        """Keys and values for each layer."""
        if original.loader != "AutoModelForCausalLM":
            return ()
        config = transformers.AutoConfig.from_pretrained(original.files)
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        shape = (config.num_hidden_layers, 2, 1, heads, self.past, config.hidden_size // config.num_attention_heads)
        cache = np.random.default_rng(0).standard_normal(shape, np.float32)
        cache[:, 1, :, :, :1] *= 10
        return cache

    def _answer(self, values: Any, inputs: Arrays) -> Any:
        if values.ndim == 3:
            values = values[inputs["attention_mask"][:, self.past :].astype(bool)]
        return values[-self.last :]


@dataclass(frozen=True)
class Noise:
    """The logits for one of the toy benchmark's witnesses, which cover images and encoder-decoders."""

    witness: noise.Witness

    def of_original(self, original: Checkpoint) -> Any:
        return noise.run_original(original.load(), self.witness)["logits"]

    def of_folder(self, original: Checkpoint, folder: Path, graph: str) -> Any:
        return noise.run_export(folder, original.load(), self.witness)["logits"]


@dataclass(frozen=True, repr=False)
class Use:
    """A library's public call on a checkpoint. A folder answers with its own side files and the original's weights."""

    call: Callable[[Path], Any]

    def __repr__(self) -> str:
        return f"Use({self.call.__name__})"

    def of_original(self, original: Checkpoint) -> Any:
        return self.call(original.files)

    def of_folder(self, original: Checkpoint, folder: Path, graph: str) -> Any:
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copytree(folder, scratch, ignore=shutil.ignore_patterns("*.onnx*"), dirs_exist_ok=True)
            Path(scratch, "model.safetensors").symlink_to((original.files / "model.safetensors").absolute())
            return self.call(Path(scratch))
