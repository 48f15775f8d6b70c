"""A model with a PEFT adapter. The reference keeps the two apart, and only what is exported is merged.

The base is loaded like any checkpoint, and the adapter is put on it with every weight accounted for.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer

from onnxproof.cases.media_probes import MediaProbe
from onnxproof.core.case import Array, Arrays, Case, EncoderMemo, RawBatch
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError, explained, first_line
from onnxproof.core.json_files import read_json_object
from onnxproof.core.options import LoadOptions
from onnxproof.core.text import some_of
from onnxproof.detection.fetch import require_mergeable
from onnxproof.sources.hf import loading as hf_loading
from onnxproof.sources.hf.original import TransformersOriginal
from onnxproof.sources.original import Description
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal, private_copy
from onnxproof.sources.readable_folder import ADAPTER_FOLDER
from onnxproof.sources.weights import Weight

_CHANGED_BY_ADAPTERS = ("id2label", "label2id", "vocab_size", "num_hidden_layers", "pad_token_id")
_NAME = "default"
_PREFIX = "base_model.model."
_HEAD = re.compile(r"\.(classifier|score|qa_outputs|classification_head)(\.out_proj)?\.weight$")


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

    def media_inputs(self, probe: MediaProbe, seed: int, most_work: float) -> Arrays | None:
        return self._unmerged.media_inputs(probe, seed, most_work)

    def weights(self) -> list[Weight]:
        return self._merged.weights()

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


def load_checkpoint(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> AdaptedOriginal:
    """`folder` is the private one that `readable_folder` makes: the base, with the adapter in a folder inside."""
    assert checkpoint.base
    problem = f"{checkpoint.weights[0]} of {checkpoint.source} cannot be read as plain tensors"
    with explained(problem, "Save the adapter again with save_pretrained().", 80):
        weights: Tensors = peft.load_peft_weights(str(folder / ADAPTER_FOLDER), device="cpu")
    # An adapter records the number of labels only as the shape of the head that it saved.
    if heads := [tensor for name, tensor in weights.items() if _HEAD.search(name)]:
        _set_labels(folder, len(heads[0]))
    as_base = replace(checkpoint, weights=checkpoint.base.weights, variant=checkpoint.base.variant, base=None)
    staged = checkpoint.library == "sentence_transformers"
    loading = import_module("onnxproof.sources.sentence") if staged else hf_loading
    base: TransformersOriginal = loading.load_checkpoint(as_base, options, folder)
    # What the base lacks is NaN until the adapter supplies it, whatever names peft gives it meanwhile.
    for name, weight in base.module.named_parameters():
        if name in base.missing:
            weight.data.fill_(torch.nan)
    _fit_vocabulary(base.model, weights)
    adapted = _attach(base.model, folder / ADAPTER_FOLDER, weights, checkpoint.source)
    # What is still NaN is missing, under its name now and once merged.
    missing = [name for name, each in base.module.named_parameters(remove_duplicate=False) if each.isnan().any()]
    unmerged = base.remade(base.module, frozenset({*missing, *(name.replace(".base_layer", "") for name in missing)}))
    return AdaptedOriginal(unmerged, adapted, checkpoint.source, checkpoint.base.source)


def adopt_model(model: Any, checkpoint: Checkpoint, options: LoadOptions) -> AdaptedOriginal:
    for name in model.active_adapters:
        require_mergeable(checkpoint.source, model.peft_config[name].to_dict())
    if not isinstance(network := model.get_base_model(), transformers.PreTrainedModel):
        raise OnnxproofError(
            f"The base of {checkpoint.source}, a {type(network).__name__}, is no transformers model. "
            "Export what merge_and_unload() returns."
        )
    adapted = private_copy(model)
    unmerged = hf_loading.adopt_model(network, checkpoint, options).remade(adapted.get_base_model(), frozenset())
    return AdaptedOriginal(unmerged, adapted, checkpoint.source, network.name_or_path or type(network).__name__)


def _set_labels(folder: Path, count: int) -> None:
    """Writes `count` labels into the config. Their names come from the adapter's config or the base's, if they fit."""
    path, own = folder / "config.json", folder / ADAPTER_FOLDER / "config.json"
    config = read_json_object(path)
    named = [each.get("id2label") or {} for each in (read_json_object(own) if own.exists() else {}, config)]
    labels = next((each for each in named if len(each) == count), {str(n): f"LABEL_{n}" for n in range(count)})
    config.pop("num_labels", None)
    config |= {"id2label": labels, "label2id": {label: int(index) for index, label in labels.items()}}
    path.unlink()  # it is a link to the base's own file
    path.write_text(json.dumps(config), encoding="utf-8")


def _fit_vocabulary(network: Any, weights: Tensors) -> None:
    """Resizes the embedding table to the adapter's, if that has added tokens. New rows are NaN until it is loaded."""
    table = network.get_input_embeddings() if hasattr(network.config.get_text_config(), "vocab_size") else None
    if not isinstance(table, torch.nn.Embedding):
        return
    path = next(name for name, module in network.named_modules() if module is table)
    keys = (f"{_PREFIX}{path}{end}.weight" for end in ("", ".base_layer"))
    saved = next((weights[key] for key in keys if key in weights), None)
    known = table.num_embeddings
    if saved is not None and len(saved) != known:
        network.resize_token_embeddings(len(saved), mean_resizing=False)
        for module in filter(None, (network.get_input_embeddings(), network.get_output_embeddings())):
            module.weight.data[known:] = torch.nan


def _attach(network: Any, folder: Path, weights: Tensors, source: str) -> Any:
    """Changes `network` in place, and returns the PeftModel around it."""
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        config.inference_mode, config.base_model_name_or_path = True, network.name_or_path
        model = peft.get_peft_model(network, config, _NAME)
        renamed = getattr(network, "_checkpoint_conversion_mapping", None)
        outcome = model.load_adapter(str(folder), _NAME, torch_device="cpu", key_mapping=renamed)
    except MemoryError:
        raise
    except Exception as error:
        if isinstance(error, KeyError) and _PREFIX in str(error):  # a module of modules_to_save
            raise _unaccounted(source, "lacks weights that its config calls for", error.args) from error
        if misfits := re.findall(r"size mismatch for (\S+):", str(error)):
            raise _unaccounted(source, "has weights of another shape than its base needs", misfits) from error
        raise OnnxproofError(
            f"peft {peft.__version__} cannot put {source} on its base: {first_line(error)} "
            "Check base_model_name_or_path in its adapter_config.json, and the task."
        ) from error
    if outcome.unexpected_keys:
        raise _unaccounted(source, "has weights that nothing in its base would use", outcome.unexpected_keys)
    # An adapter with the `bias` setting should have saved the base's biases. peft does not miss them.
    expected = peft.get_peft_model_state_dict(model, adapter_name=_NAME, save_embedding_layers=False)
    trains_biases = getattr(model.peft_config[_NAME], "bias", "none") != "none"
    biases = [name for name in expected if trains_biases and name.endswith(".bias") and name not in weights]
    if missing := [*outcome.missing_keys, *biases]:
        raise _unaccounted(source, "lacks weights that its config calls for", missing)
    return model.eval().requires_grad_(False)


def _unaccounted(source: str, problem: str, names: Iterable[str]) -> OnnxproofError:
    plain = sorted(name.removeprefix(_PREFIX).replace(f".{_NAME}", "") for name in names)
    return OnnxproofError(
        f"The adapter {source} {problem}: {some_of(plain, 6)}. "
        "Check that its adapter_config.json, its base and the task are those that it was trained with."
    )
