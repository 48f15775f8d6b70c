"""Embedders and cross-encoders: a network for text, further stages, and a method that takes strings.

They are loaded as sentence-transformers itself does, in float32 and without asking the Hub.
"""

import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import sentence_transformers
import torch
import transformers

from onnxproof.core.case import Array, Arrays, Case, EncoderMemo, RawBatch
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError, explained
from onnxproof.core.json_files import read_json, read_json_object
from onnxproof.core.options import LoadOptions
from onnxproof.core.signature import Output, Signature
from onnxproof.detection.files import side_file_names
from onnxproof.detection.listing import Listing, walk
from onnxproof.sources.hf.inputs import InputMaker, Interface
from onnxproof.sources.hf.original import Loaded, TransformersOriginal
from onnxproof.sources.hf.processors import Processors
from onnxproof.sources.original import Description
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal, private_copy

_HIDDEN, _TOKENS, _SENTENCE = "last_hidden_state", "token_embeddings", "sentence_embedding"
_CLASSES = {"feature-extraction": "SentenceTransformer", "text-classification": "CrossEncoder"}
_BARE_NETWORK = "For its network alone, without the later stages, give --library-name transformers."


class StagedOriginal(TransformersOriginal):
    """What both share. `stages` is the library's model and the root of all names; `model` is its first network."""

    method: str

    def __init__(self, loaded: Loaded) -> None:
        super().__init__(replace(loaded, model=loaded.model[0].auto_model))
        self.module = loaded.model
        self.stages: Any = loaded.model
        self._texts: dict[object, list[Any]] = {}

    @abstractmethod
    def from_texts(self, texts: list[Any]) -> Tensors:
        """Through the method that users call, as one batch."""

    @abstractmethod
    def texts_of(self, batch: RawBatch) -> list[Any]:
        """The rows as that method takes them."""

    @abstractmethod
    def remarks(self) -> Iterator[str]:
        """What that method does that the graph does not."""

    @property
    def default_prompt(self) -> str | None:
        prompt: str | None = self.stages.prompts.get(self.stages.default_prompt_name)
        return prompt or None

    def inspect(self) -> Description:
        description = super().inspect()
        names = ", ".join(type(stage).__name__ for stage in self.stages)
        reference = (
            f"{type(self.stages).__name__}.{self.method} ({names}) of sentence-transformers "
            f"{sentence_transformers.__version__}, in float32"
        )
        notes = (*description.notes, *self._on_tokenizing(description.signature), *self.remarks())
        return replace(description, reference=reference, notes=notes)

    def _on_tokenizing(self, signature: Signature) -> Iterator[str]:
        cut, longest = self.stages.max_seq_length, signature.axes["sequence_length"].maximum
        if cut and cut < (longest or 1 << 20):
            yield f"{self.method} cuts texts at {cut} tokens, and the graph does not. Have your tokenizer cut there."
        if getattr(self.stages[0], "do_lower_case", False):
            yield f"{self.method} puts texts in lower case. Do so before you tokenize."
        if self.default_prompt:
            yield f"{self.method} puts {self.default_prompt!r} before each text. Do so before you tokenize."
        elif named := [name for name, prompt in self.stages.prompts.items() if prompt]:
            yield f"The model has prompts ({', '.join(named)}). To use one, put it before a text and tokenize that."

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        if not (texts := self.texts_of(batch)):
            return None
        features = self.stages.preprocess(texts, prompt=self.default_prompt)
        names = [spec.name for spec in self.describe().signature.inputs]
        arrays = {name: features[name].numpy() for name in names if name in features}
        self._texts[_key(arrays)] = texts
        return arrays

    def forward_steps(self, case: Case, inputs: Tensors, memo: EncoderMemo[object]) -> Iterator[Tensors]:
        """A sample that was cut or padded to fit a graph is no longer its texts, and goes through the stages alone."""
        texts = self._texts.get(_key(case.inputs)) if case.real else None
        yield self.forward(inputs) | (self.from_texts(texts) if texts else {})

    def complete_side_files(self, folder: Path) -> None:
        if self._loaded.checkpoint.folder is None:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:  # a stage saves its settings only with its weights
                saved = Path(scratch)
                self.stages.save(scratch, create_model_card=False)
                for name in side_file_names(Listing(scratch, walk(saved), saved.joinpath, ())):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(saved / name, folder / name)
        super().complete_side_files(folder)


def _key(arrays: Mapping[str, Array]) -> object:
    present = (arrays[name] for name in ("input_ids", "attention_mask") if name in arrays)
    return tuple((array.shape, array.tobytes()) for array in present)


class EmbedderOriginal(StagedOriginal):
    """A SentenceTransformer. Every stage is in the graph, and the reference is `encode()`."""

    method = "encode()"

    def interfaces(self, maker: InputMaker) -> Iterator[Interface]:
        """`encode()` reads single texts, so segment ids are always 0."""
        for interface in super().interfaces(maker):
            inputs = tuple(spec for spec in interface.inputs if spec.name in ("input_ids", "attention_mask"))
            yield replace(interface, inputs=inputs)

    def outputs(self, signature: Signature, results: Tensors) -> tuple[Output, ...]:
        mask = next((spec.name for spec in signature.inputs if spec.role == "mask"), None)
        return tuple(Output(name, None if name == _SENTENCE else mask, suffices=True) for name in results)

    def forward(self, inputs: Tensors) -> Tensors:
        results: Tensors = {}
        prompt = {"prompt_length": self._unpooled_tokens} if self._unpooled_tokens else {}
        # A later stage may replace the network's own result.
        network = self.stages[0]
        with network.register_forward_hook(lambda _, __, first: results.update({_HIDDEN: first[_TOKENS].clone()})):
            features = self.stages({**inputs, **prompt})
        results[_TOKENS] = features[_TOKENS]
        if _SENTENCE in features:
            width = self.stages.truncate_dim
            results[_SENTENCE] = features[_SENTENCE][:, :width] if width else features[_SENTENCE]
        return results

    def texts_of(self, batch: RawBatch) -> list[Any]:
        return [] if batch.text_pairs else list(batch.texts)

    def from_texts(self, texts: list[Any]) -> Tensors:
        rows = self.stages.encode(texts, batch_size=len(texts), output_value=None, show_progress_bar=False)
        return {name: torch.stack([row[name] for row in rows]) for name in (_TOKENS, _SENTENCE) if name in rows[0]}

    def remarks(self) -> Iterator[str]:
        if width := self.stages.truncate_dim:
            yield f"{_SENTENCE} is cut to its first {width} values, as truncate_dim says."
        if self._unpooled_tokens:
            yield f"{_SENTENCE} leaves out a row's first {self._unpooled_tokens} tokens, so it suits only that prompt."
        elif _stages_that_skip_prompts(self.stages):
            yield (
                f"encode() leaves a prompt's tokens out of the pooling, and the graph pools all tokens. So {_SENTENCE} "
                f"is right only for texts without a prompt; with one, pool {_TOKENS} yourself."
            )

    @cached_property
    def _unpooled_tokens(self) -> int:
        """The length of the default prompt, if the pooling leaves it out."""
        if not (self.default_prompt and _stages_that_skip_prompts(self.stages)):
            return 0
        return int(self.stages.preprocess(["a"], prompt=self.default_prompt).get("prompt_length", 0))

    def for_export(self) -> TorchOriginal:
        return self._traceable if self._unpooled_tokens else self

    @cached_property
    def _traceable(self) -> TorchOriginal:
        stages = private_copy(self.stages)
        for stage in _stages_that_skip_prompts(stages):
            stage._exclude_prompt_from_mask = _mask_without_prompt
        original = self.remade(stages, self.missing)
        original._unpooled_tokens = self._unpooled_tokens
        return original


def _stages_that_skip_prompts(stages: Any) -> list[Any]:
    return [stage for stage in stages if not getattr(stage, "include_prompt", True)]


def _mask_without_prompt(mask: torch.Tensor, length: int) -> torch.Tensor:
    """The mask less its first `length` tokens. The library's version branches on the padding, which no trace can."""
    return mask * (mask.cumsum(dim=1) > length)


class CrossEncoderOriginal(StagedOriginal):
    """A CrossEncoder. The graph keeps its head, and the reference is `predict()` before its activation."""

    method = "predict()"

    def forward(self, inputs: Tensors) -> Tensors:
        scores = self.stages(dict(inputs))["scores"]
        return {"logits": scores if scores.ndim > 1 else scores[:, None]}

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        """`predict()` takes only pairs. Single texts still show how the graph treats real words."""
        return super().preprocess(batch) if batch.text_pairs else TransformersOriginal.preprocess(self, batch)

    def texts_of(self, batch: RawBatch) -> list[Any]:
        return list(zip(batch.texts, batch.text_pairs, strict=True))

    def from_texts(self, texts: list[Any]) -> Tensors:
        scores = self.stages.predict(
            texts, batch_size=len(texts), activation_fn=lambda x: x, convert_to_tensor=True, show_progress_bar=False
        )
        return {"logits": scores.reshape(len(texts), -1)}

    def remarks(self) -> Iterator[str]:
        activation = self.stages.activation_fn
        if activation is None or isinstance(activation, torch.nn.Identity):
            yield "predict() applies no activation, so the logits are its scores."
        else:
            name = getattr(activation, "__name__", type(activation).__name__)
            yield f"predict() applies {name} to the logits, and the graph does not. Apply it to get the same scores."


def load_checkpoint(checkpoint: Checkpoint, options: LoadOptions, folder: Path) -> StagedOriginal:
    model = load_model(checkpoint, folder, options.hub.trust_remote_code).requires_grad_(False)
    _require_text_network(model, checkpoint)
    return _original(model, checkpoint, options, _missing_weights(model, checkpoint, folder))


def adopt_model(model: Any, checkpoint: Checkpoint, options: LoadOptions) -> StagedOriginal:
    wanted = _class_name(checkpoint)
    if not isinstance(model, getattr(sentence_transformers, wanted)):
        raise OnnxproofError(
            f"{checkpoint.source} is not a {wanted}, which {checkpoint.task} needs. "
            "Give a SentenceTransformer or a CrossEncoder without task=, or its transformers model."
        )
    _require_text_network(model, checkpoint)
    return _original(private_copy(model), checkpoint, options, frozenset())


def load_model(checkpoint: Checkpoint, folder: Path, trust_remote_code: bool, **model_kwargs: Any) -> Any:
    """`model_kwargs` go to the network's `from_pretrained`."""
    settings = folder / "config_sentence_transformers.json"
    saved_as = read_json_object(settings).get("model_type") if settings.exists() else None
    if saved_as not in (None, *_CLASSES.values()):  # the library would convert it to a model that it never was
        raise OnnxproofError(
            f"{checkpoint.source} is a {saved_as}, and onnxproof handles SentenceTransformer and CrossEncoder. "
            + _BARE_NETWORK
        )
    model_class = getattr(sentence_transformers, _class_name(checkpoint))
    advice = (
        "Check that its tokenizer and every folder in modules.json are there, "
        "and that the configs match the weights; --verbose shows the whole error."
    )
    problem = f"sentence-transformers {sentence_transformers.__version__} cannot load {checkpoint.source}"
    keywords = {"dtype": torch.float32} | _choice_of_weights(checkpoint) | model_kwargs
    with explained(problem, advice):
        return model_class(
            str(folder), device="cpu", local_files_only=True, trust_remote_code=trust_remote_code, model_kwargs=keywords
        ).eval()


def _choice_of_weights(checkpoint: Checkpoint) -> dict[str, object]:
    """Arguments that load the detected weights. transformers would prefer safetensors to a file that the user named."""
    is_pickle = any(name.endswith(".bin") for name in (checkpoint.base or checkpoint).weights[:1])
    return {"variant": checkpoint.variant, "weights_only": True} | ({"use_safetensors": False} if is_pickle else {})


def _class_name(checkpoint: Checkpoint) -> str:
    if checkpoint.task not in _CLASSES:
        raise OnnxproofError(
            f"{checkpoint.source} is a sentence-transformers model, whose tasks are {' and '.join(_CLASSES)}, "
            f"not {checkpoint.task}. Give one of those with --task. {_BARE_NETWORK}"
        )
    return _CLASSES[checkpoint.task]


def _require_text_network(model: Any, checkpoint: Checkpoint) -> None:
    first = model[0]
    network = getattr(first, "auto_model", None)
    reads_text = isinstance(network, transformers.PreTrainedModel) and network.main_input_name == "input_ids"
    if not reads_text or hasattr(network, "get_image_features"):
        raise OnnxproofError(
            f"{checkpoint.source} begins with a {type(network or first).__name__}, and onnxproof handles "
            "sentence-transformers models that begin with one transformers network for text. "
            "If it holds a transformers model, give that one's folder with --library-name transformers."
        )


def _missing_weights(model: Any, checkpoint: Checkpoint, folder: Path) -> frozenset[str]:
    """The weights that the checkpoint lacks, which takes a second load, since the library drops that list."""
    network = model[0].auto_model
    stages = read_json(folder / "modules.json") if (folder / "modules.json").exists() else []
    stage = next((each["path"] for each in stages), "")
    config = type(network.config).from_dict(network.config.to_dict() | {"dtype": None})
    _, outcome = type(network).from_pretrained(
        folder / stage, config=config, dtype="auto", output_loading_info=True, **_choice_of_weights(checkpoint)
    )
    prefix = next(name for name, module in model.named_modules() if module is network)
    return frozenset(f"{prefix}.{name}" for name in outcome["missing_keys"])


def _original(model: Any, checkpoint: Checkpoint, options: LoadOptions, missing: frozenset[str]) -> StagedOriginal:
    processors = Processors(None, options.hub.trust_remote_code)
    processors.tokenizer = model.tokenizer
    kind = CrossEncoderOriginal if checkpoint.task == "text-classification" else EmbedderOriginal
    return kind(Loaded(model, checkpoint, options, processors, missing))
