"""A model with an adapter. The reference keeps the two apart, and only what is exported is merged."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from onnxproof.core.case import Array, Arrays, Case, EncoderMemo
from onnxproof.core.errors import explained
from onnxproof.core.json_files import read_json_object
from onnxproof.core.samples import RawBatch
from onnxproof.sources.hf.original import TransformersOriginal
from onnxproof.sources.original import Description
from onnxproof.sources.pytorch.module_state import private_copy
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal

_CHANGED_BY_ADAPTERS = ("id2label", "label2id", "vocab_size", "num_hidden_layers", "pad_token_id")


class AdaptedOriginal(TorchOriginal):
    """`adapted` is the PeftModel around the network of `unmerged`."""

    def __init__(self, unmerged: TransformersOriginal, adapted: Any, source: str, base_name: str) -> None:
        super().__init__(unmerged.module)
        self.adapted = adapted
        self._unmerged, self._source, self._base_name = unmerged, source, base_name

    def forward(self, inputs: Tensors) -> Tensors:
        return self._unmerged.forward(inputs)

    def forward_steps(self, case: Case, inputs: Tensors, memo: EncoderMemo[object]) -> Iterator[Tensors]:
        return self._unmerged.forward_steps(case, inputs, memo)

    def inspect(self) -> Description:
        description = self._unmerged.describe()
        kind = self.adapted.peft_config[self.adapted.active_adapters[0]].peft_type.value
        reference = f"{description.reference}, with the {kind} adapter unmerged, by peft {peft.__version__}"
        notes = (*description.notes, f"The adapter's base is {self._base_name}.")
        return replace(description, reference=reference, notes=notes)

    def match_cache_mode(self, cached: bool) -> None:
        self._unmerged.match_cache_mode(cached)

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        return self._unmerged.preprocess(batch)

    def token_tables(self) -> Mapping[str, Array]:
        return self._unmerged.token_tables()

    def complete_side_files(self, folder: Path) -> None:
        """The base's config.json would describe another head or vocabulary than the graph has."""
        self._unmerged.complete_side_files(folder)
        network, path = self._unmerged.model, folder / "config.json"
        saved, actual = read_json_object(path), json.loads(network.config.to_json_string())
        config = saved | {key: actual[key] for key in _CHANGED_BY_ADAPTERS if actual.get(key) is not None}
        config["architectures"] = [type(network).__name__]
        if "id2label" in actual or len(saved.get("id2label", "01")) != network.config.num_labels:
            config |= {"id2label": network.config.id2label, "label2id": network.config.label2id}
            config.pop("num_labels", None)
        if json.loads(json.dumps(config)) != saved:
            path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

    def for_export(self) -> TorchOriginal:
        return self._merged

    @cached_property
    def _merged(self) -> TorchOriginal:
        root, adapted = private_copy(torch.nn.ModuleList([self.module, self.adapted]))
        # A merge writes in place, into weights that the copy shares with the reference, and perhaps with a tied layer.
        for layer in (module.get_base_layer() for module in root.modules() if isinstance(module, BaseTunerLayer)):
            for name, weight in list(layer.named_parameters(recurse=False)):
                setattr(layer, name, torch.nn.Parameter(weight.clone(), requires_grad=False))
        advice = "Export the base alone, or train a plain LoRA adapter."
        with explained(f"peft cannot merge the adapter {self._source} into its base", advice):
            peft_model: Any = adapted
            peft_model.merge_and_unload()
        return self._unmerged.remade(root.eval().requires_grad_(False), frozenset()).for_export()
