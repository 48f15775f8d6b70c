"""transformers models as originals: of one graph, or generative and stepped on their KV cache as `generate` does."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers

from onnxproof.cases.build import build_case
from onnxproof.cases.input_search import last_accepted
from onnxproof.cases.probes import Probe, one_row
from onnxproof.core.case import Array, Arrays, Case, EncoderMemo, RawBatch
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.graph_names import CROSS_ATTENTIONS, DECODER_LENGTH, DECODER_TOKENS, ENCODER_RESULT
from onnxproof.core.options import LoadOptions
from onnxproof.core.report import Untested
from onnxproof.core.signature import Decoding, Output, Signature
from onnxproof.core.tasks import TASKS
from onnxproof.sources.hf.caches import (
    cache_keyword,
    cache_of,
    has_recurrent_layers,
    holds_only_states,
    lengthen,
    spoil_recurrent_states,
)
from onnxproof.sources.hf.first_layers import FirstLayers, find_first_layers
from onnxproof.sources.hf.inputs import (
    AUDIO_INPUTS,
    POINT_AXES,
    InputMaker,
    Interface,
    forward_parameters,
    language_model_of,
)
from onnxproof.sources.hf.processors import Processors, complete_side_files
from onnxproof.sources.original import Description, random_weights_error
from onnxproof.sources.pytorch.arithmetic import call_work, counted_work
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal, needed_weights

_TWO_TOWER_OUTPUTS = TASKS["zero-shot-image-classification"].outputs
_SAMPLE_REPLY = "It was late, and nobody on the platform had the heart to say so aloud."
_STEPPED_SINGLY = (
    "The original forgets its recurrent state when several tokens come on a filled cache, so there it got them singly."
)


@dataclass(frozen=True)
class Loaded:
    """A model with what it was loaded from. `missing` names the weights that the checkpoint lacks."""

    model: Any
    checkpoint: Checkpoint
    options: LoadOptions
    processors: Processors
    missing: frozenset[str] = frozenset()


class TransformersOriginal(TorchOriginal):
    decoding: Decoding | None = None

    def __init__(self, loaded: Loaded) -> None:
        super().__init__(loaded.model)
        self.model, self._loaded, self._processors = loaded.model, loaded, loaded.processors
        self._task, self._source, self.missing = str(loaded.checkpoint.task), loaded.checkpoint.source, loaded.missing
        self._notes = self._settle_padding_token()

    def remade(self, module: torch.nn.Module, missing: frozenset[str]) -> Self:
        """An original of the same kind around another root module."""
        original = type(self)(replace(self._loaded, model=module, missing=missing))
        original._notes = self._notes
        return original

    def forward(self, inputs: Tensors) -> Tensors:
        uncached = {"use_cache": False} if getattr(self.model.config, "use_cache", False) else {}
        result = self.model(**inputs, **uncached, return_dict=True)
        if not isinstance(result, Mapping):
            values = result if isinstance(result, tuple | list) else (result,)
            result = dict(zip(TASKS[self._task].outputs, values, strict=False))
        return {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}

    def interfaces(self, maker: InputMaker) -> Iterator[Interface]:
        return maker.for_one_graph()

    def forward_first_layers(self, case: Case, inputs: Tensors) -> Iterator[torch.Tensor]:
        yield self._first_layers(case).output(partial(self.forward, inputs))

    def _first_layers(self, case: Case) -> FirstLayers:
        network = self._reader_of(case.first_layers_of)
        layers = find_first_layers(network, getattr(network, "config", self.model.config).get_text_config())
        assert layers, "the signature says that it has them"
        return layers

    def _reader_of(self, axis: str | None) -> Any:
        return self.model.get_decoder() if axis == DECODER_LENGTH else self.model

    def inspect(self) -> Description:
        signature, results, work = self._first_accepted()
        signature = replace(signature, outputs=self.outputs(signature, results))
        inputs = _trial(signature, {}).inputs

        def task_outputs() -> Tensors:
            results = self.try_inputs(inputs)
            return {output.name: results[output.name] for output in signature.outputs}

        if needed := needed_weights(self.module, self.missing, task_outputs):
            raise random_weights_error(self._source, self._task, needed)
        signature = self._with_work(self._with_least_sizes(signature), work)
        reference = f"{type(self.model).__name__} of transformers {transformers.__version__}, in float32"
        notes = (*self._notes, *self._processors.problems)
        taken = {spec.name for spec in signature.inputs}
        masks = sorted({"attention_mask", "pixel_mask"} & forward_parameters(self.model) - taken)
        untested: tuple[Untested, ...] = ()
        if any(axis.kind != "batch" and not axis.pair_work for axis in signature.dynamic_axes.values()):
            untested = tuple(Untested(what="padded batches", why=f"the usual interface has no {x}") for x in masks)
        return Description(signature, reference, notes, tuple(sorted(self.missing)), untested=untested)

    def outputs(self, signature: Signature, results: Tensors) -> tuple[Output, ...]:
        task = TASKS[self._task]
        names = next((each for each in (task.outputs, _TWO_TOWER_OUTPUTS) if set(each) <= set(results)), None)
        names = names or tuple(name for name in results if "hidden_state" not in name) or tuple(results)
        if not names:
            raise OnnxproofError(f"{self._source} gives no tensor for {self._task}. Try another --task.")
        # Where an image's patches follow the tokens, the mask no longer says which rows are padding.
        rows = tuple(results[names[0]].shape)
        trial = _trial(signature, {}).inputs
        masks = [spec for spec in signature.inputs if spec.role == "mask" and trial[spec.name].shape == rows[:2]]
        decodes_other_tokens = any(spec.name == "decoder_input_ids" for spec in signature.inputs)
        is_per_token = task.per_token and not decodes_other_tokens and names == task.outputs
        mask = masks[0].name if masks and is_per_token else None
        extra = [name for name in task.companions if name in results and name not in names]
        companions = (Output(name, optional=name not in task.vital_companions) for name in extra)
        return (*(Output(name, mask) for name in names), *companions)

    def _first_accepted(self) -> tuple[Signature, Tensors, Counter[str]]:
        """The first interface that the model runs on, with the results and the work of that run."""
        maker = InputMaker(self.model, self._task, self._processors, self._loaded.options.shapes)
        refusal: Exception | None = None
        tried = "no input that onnxproof knows"
        for interface in self.interfaces(maker):
            signature = Signature(self._task, interface.inputs, (), interface.axes, self.decoding)
            try:
                with counted_work(self.module) as work:
                    return signature, self.try_inputs(_trial(signature, {}).inputs), work
            except MemoryError:
                raise
            except Exception as error:
                names = ", ".join(spec.name for spec in signature.inputs)
                refusal, tried = error, f"not the usual inputs ({names}): {first_line(error)}"
        raise OnnxproofError(
            f"{self._source} ({type(self.model).__name__}) takes {tried}. "
            f"Check that {self._task} is its task, and any shape flags."
        ) from refusal

    def _with_least_sizes(self, signature: Signature) -> Signature:
        """The signature with a minimum for its audio axes, since convolutions over audio need some hundred samples."""
        audio = {axis for spec in signature.inputs if spec.name in AUDIO_INPUTS for axis in spec.shape}
        axes = dict(signature.axes)
        for name, axis in signature.dynamic_axes.items():
            if name in audio and axis.kind == "length":
                least = last_accepted(partial(self._accepts, signature, name), axis.size, 0, _geometric_middle)
                axes[name] = replace(axis, minimum=least)
        return replace(signature, axes=axes)

    def _accepts(self, signature: Signature, axis: str, size: int) -> bool:
        try:
            results = self.try_inputs(_trial(signature, {axis: size}).inputs)
        except (RuntimeError, ValueError, IndexError):
            return False
        return not any(result.isnan().any() for result in results.values())  # such as the deviation of one frame

    def _with_work(self, signature: Signature, work: Counter[str]) -> Signature:
        """The signature with its work, from that of one row. Where a model has two parts, each axis drives its own."""
        total = max(sum(work.values()), 1)
        decoder = sum(count for name, count in work.items() if "encoder" not in name.split(".")[:2]) / total
        text = sum(count for name, count in work.items() if "text" in name) / total
        shares: dict[str, float] = {}
        if "decoder_sequence_length" in signature.axes:
            shares = {name: 1 - decoder for name, axis in signature.axes.items() if axis.kind != "batch"}
            shares["decoder_sequence_length"] = decoder
        elif "text_batch_size" in signature.axes:
            shares = dict.fromkeys(signature.axes, 1 - text) | {"text_batch_size": text, "sequence_length": text}
        elif POINT_AXES[0] in signature.axes:
            shares = dict.fromkeys(POINT_AXES, sum(count for name, count in work.items() if "decoder" in name) / total)
        axes = {name: replace(axis, work_share=shares.get(name, 1.0)) for name, axis in signature.axes.items()}
        shared = replace(signature, axes=axes, work=1.0)
        of_one_row = replace(shared, axes={name: replace(axis, pair_work=0) for name, axis in axes.items()})
        usual = total / of_one_row.estimate_work(one_row(signature), calls=0)
        return replace(shared, work=usual, call_work=call_work(self.module))

    def _settle_padding_token(self) -> tuple[str, ...]:
        """Gives the config a padding id if the task needs one to find each row's last token. Returns notes."""
        config = self.model.config.get_text_config()
        if not TASKS[self._task].pools_last_token or getattr(config, "pad_token_id", 0) is not None:
            return ()
        token = self._loaded.options.pad_token_id
        token = getattr(self._processors.tokenizer, "pad_token_id", None) if token is None else token
        if token is None:
            raise OnnxproofError(
                f"{self._source} has no pad_token_id in its config.json or its tokenizer, "
                "and cannot classify a batch without one. Give it with --pad_token_id."
            )
        config.pad_token_id = self.model.config.pad_token_id = token
        return (f"The config has no pad_token_id, so {token} is used.",)

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        signature, processors = self.describe().signature, self._processors
        if batch.chat:
            return processors.encode_chat(batch.chat, is_multimodal=signature.media is not None)
        arrays: Arrays = {}
        for spec in signature.inputs:
            encoded: Arrays | None = {}
            if spec.name == "input_ids":
                encoded = self._encode_texts(signature, batch)
            elif spec.role == "pixels":
                encoded = processors.encode_images(batch.images) if batch.images and processors.images else None
            elif spec.name in AUDIO_INPUTS:
                encoded = processors.encode_audio(batch.audio) if batch.audio and processors.audio else None
            if encoded is None:
                return None
            arrays = encoded | arrays
        return {spec.name: arrays[spec.name] for spec in signature.inputs if spec.name in arrays}

    def _encode_texts(self, signature: Signature, batch: RawBatch) -> Arrays | None:
        takes_pairs = self.decoding is None and "text_batch_size" not in signature.axes
        if not batch.texts or self._processors.tokenizer is None or (batch.text_pairs and not takes_pairs):
            return None
        spec = signature.input("input_ids")
        assert spec.vocabulary
        left = spec.vocabulary.pads_left or (self.decoding is not None and not self.decoding.has_encoder)
        limit = signature.axes[str(spec.shape[-1])].maximum
        arrays = self._processors.encode_texts(batch.texts, batch.text_pairs, limit, left)
        return {name: np.expand_dims(rows, 0) for name, rows in arrays.items()} if len(spec.shape) == 3 else arrays

    def token_tables(self) -> Mapping[str, Array]:
        sizes = {spec.vocabulary.size for spec in self.describe().signature.inputs if spec.vocabulary}
        distinct = {
            module.weight.data_ptr(): (name, module.weight.detach().numpy())
            for name, module in self.module.named_modules()
            if isinstance(module, torch.nn.Embedding) and module.num_embeddings in sizes
        }
        return dict(distinct.values())

    def complete_side_files(self, folder: Path) -> None:
        complete_side_files(self.model, self._processors, self.describe().signature, folder)


def _trial(signature: Signature, sizes: Mapping[str, int]) -> Case:
    return build_case(signature, Probe("trial", one_row(signature) | dict(sizes)), seed=0)


def _geometric_middle(accepted: int, refused: int) -> int:
    """A split that tries small sizes, which are cheap, and stops within a quarter of the least."""
    if accepted - refused <= max(1, accepted // 4):
        return accepted
    return max(int((max(refused, 1) * accepted) ** 0.5), refused + 1)


class DecoderOriginal(TransformersOriginal):
    decoding = Decoding("input_ids", cached=True, has_encoder=False)

    def interfaces(self, maker: InputMaker) -> Iterator[Interface]:
        return maker.for_decoder()

    def inspect(self) -> Description:
        description = super().inspect()
        return replace(description, notes=(*description.notes, *[_STEPPED_SINGLY] * self._forgets_state))

    @cached_property
    def _forgets_state(self) -> bool:
        """Whether several tokens on a filled cache ignore its recurrent state, as Mamba's do."""
        if not has_recurrent_layers(self.model.config):
            return False
        inputs = {"input_ids": torch.zeros(1, 4, dtype=torch.long)}
        # A model that cannot run on its own cache can still be exported without one.
        with torch.no_grad(), suppress(RuntimeError, ValueError, IndexError):
            cache = cache_of(self._step(inputs, slice(0, 2), None))
            return spoil_recurrent_states(cache) and not self._step(inputs, slice(2, 4), cache).logits.isnan().any()
        return False

    def _reader_of(self, axis: str | None) -> Any:
        return language_model_of(self.model)

    def _calls(self, span: slice) -> list[slice]:
        if span.start and self._forgets_state:
            return [slice(start, start + 1) for start in range(span.start, span.stop)]
        return [span]

    def forward_steps(self, case: Case, inputs: Tensors, memo: EncoderMemo[object]) -> Iterator[Tensors]:
        if not case.steps:
            yield self.forward(inputs)
            return
        cache = None
        for span in case.spans("input_ids"):
            logits = []
            for call in self._calls(span):
                result = self._step(inputs, call, cache)
                cache = cache_of(result)
                logits.append(result.logits)
            if case.made_up and not span.start:
                lengthen(cache, case)
            yield {"logits": torch.cat(logits, 1) if logits[1:] else logits[0]}

    def forward_first_layers(self, case: Case, inputs: Tensors) -> Iterator[torch.Tensor]:
        if not case.made_up:
            yield from super().forward_first_layers(case, inputs)
            return
        layers, (prompt, *steps) = self._first_layers(case), case.spans("input_ids")
        yield layers.output(partial(self._step, inputs, prompt, None))
        cache = cache_of(self._step(inputs, prompt, None))  # only a whole run hands its cache out
        lengthen(cache, case, layers.count)
        for span in steps:
            yield torch.cat([layers.output(partial(self._step, inputs, call, cache)) for call in self._calls(span)], 1)

    def _step(self, inputs: Tensors, span: slice, cache: Any) -> Any:
        given = self._arguments(inputs, span, cache)
        return self.model(**given, **{cache_keyword(self.model): cache}, use_cache=True, return_dict=True)

    def _arguments(self, inputs: Tensors, span: slice, cache: Any) -> Tensors:
        step = {name: value[:, span] for name, value in inputs.items()}
        if "attention_mask" in inputs and not holds_only_states(cache):
            step["attention_mask"] = inputs["attention_mask"][:, : span.stop]
        return step


def _without_cache_flag(encoder: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """As `generate` calls an encoder. Some models hand `use_cache` on to theirs, which refuses it."""
    return args, {name: value for name, value in kwargs.items() if name != "use_cache"}


def _with_attentions(result: Any) -> Tensors:
    """The logits, and each layer's cross-attention weights if they were asked for."""
    layers = enumerate(result.get(CROSS_ATTENTIONS) or ())
    return {"logits": result.logits} | {f"{CROSS_ATTENTIONS}.{index}": weights for index, weights in layers}


class EncoderDecoderOriginal(TransformersOriginal):
    decoding = Decoding(DECODER_TOKENS, cached=True, has_encoder=True)
    _keeps_cache = False

    def __init__(self, loaded: Loaded) -> None:
        super().__init__(loaded)
        self.gives_attentions = loaded.options.cross_attentions
        if self.gives_attentions:  # PyTorch's fused attention keeps its weights to itself
            self.model.set_attn_implementation("eager")

    def forward(self, inputs: Tensors) -> Tensors:
        if not self.gives_attentions:
            return super().forward(inputs)
        with self._asking_for_attentions():
            return _with_attentions(self.model(**inputs, use_cache=False, return_dict=True))

    def _asking_for_attentions(self) -> AbstractContextManager[object]:
        """Of the decoder alone: an encoder's take gigabytes."""

        def ask(module: object, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return arguments, keywords | {"output_attentions": True}

        decoder = self.model.get_decoder()
        return decoder.register_forward_pre_hook(ask, with_kwargs=True) if self.gives_attentions else nullcontext()

    def interfaces(self, maker: InputMaker) -> Iterator[Interface]:
        return maker.for_encoder_decoder()

    def outputs(self, signature: Signature, results: Tensors) -> tuple[Output, ...]:
        mask = next((spec.name for spec in signature.inputs if spec.role == "mask"), None)
        attentions = (Output(name, optional=True) for name in results if name.startswith(CROSS_ATTENTIONS))
        return Output("logits"), Output(ENCODER_RESULT, mask, optional=True), *attentions

    def match_cache_mode(self, cached: bool) -> None:
        self._keeps_cache = cached

    def forward_steps(self, case: Case, inputs: Tensors, memo: EncoderMemo[object]) -> Iterator[Tensors]:
        """The whole model is called, and later calls get what its encoder gave then, as they do in `generate`."""
        source = {name: value for name, value in inputs.items() if name != DECODER_TOKENS}
        mask = {name: value for name, value in source.items() if name == "attention_mask"}
        cached, (prompt, *steps) = self._keeps_cache or bool(case.steps), case.spans(DECODER_TOKENS)
        result = None

        def call(span: slice, cache: Any, **given: Any) -> Any:
            given |= {DECODER_TOKENS: inputs[DECODER_TOKENS][:, span], cache_keyword(self.model): cache}
            with self._asking_for_attentions():
                return self.model(**given, use_cache=cached, return_dict=True)

        def encode() -> object:
            nonlocal result
            seen: list[object] = []
            encoder = self.model.get_encoder()
            with (
                encoder.register_forward_pre_hook(_without_cache_flag, with_kwargs=True),
                encoder.register_forward_hook(lambda module, args, output: seen.append(output)),
            ):
                result = call(prompt, None, **source)
            return seen[0]

        encoded: Any = memo.recall(case, source, encode)
        result = call(prompt, None, encoder_outputs=encoded, **mask) if result is None else result
        yield _with_attentions(result) | {ENCODER_RESULT: encoded[0]}
        if case.made_up:
            lengthen(cache_of(result), case)
        for span in steps:
            result = call(span, cache_of(result), encoder_outputs=encoded, **mask)
            yield _with_attentions(result)

    def _reader_of(self, axis: str | None) -> Any:
        return self.model.get_encoder() if axis == "encoder_sequence_length" else super()._reader_of(axis)

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        arrays = super().preprocess(batch)
        vocabulary = self.describe().signature.input(DECODER_TOKENS).vocabulary
        assert vocabulary
        if arrays and self._processors.tokenizer is not None:
            reply = self._processors.tokenizer.encode(_SAMPLE_REPLY, add_special_tokens=False)
            row = [*vocabulary.prefix, *(token for token in reply if token < vocabulary.size)]
            arrays[DECODER_TOKENS] = np.tile(row, (len(next(iter(arrays.values()))), 1))
        return arrays
