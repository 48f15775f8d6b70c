"""Generative models, stepped on their own cache as `generate` steps them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutput

from onnxproof.core.case import Arrays, Case, EncoderMemo
from onnxproof.core.graph_names import DECODER_TOKENS, ENCODER_RESULT
from onnxproof.core.samples import RawBatch
from onnxproof.core.signature import Decoding, Output, Signature
from onnxproof.sources.hf.inputs import InputMaker, forward_parameters
from onnxproof.sources.hf.interface import Interface
from onnxproof.sources.hf.original import TransformersOriginal
from onnxproof.sources.pytorch.original import Tensors

_SAMPLE_REPLY = "It was late, and nobody on the platform had the heart to say so aloud."


def cache_keyword(model: Any) -> str:
    """transformers is renaming `past_key_values` to `cache`."""
    return "cache" if "cache" in forward_parameters(model) else "past_key_values"


def cache_of(result: Any) -> Any:
    return next(
        (result[name] for name in ("cache", "past_key_values", "cache_params", "state", "mems") if name in result), None
    )


class DecoderOriginal(TransformersOriginal):
    decoding = Decoding("input_ids", cached=True, has_encoder=False)

    def interfaces(self, maker: InputMaker) -> Iterator[Interface]:
        return maker.for_decoder()

    def decode(self, inputs: Tensors, cache: Any) -> Any:
        return self.model(**inputs, **{cache_keyword(self.model): cache}, use_cache=True, return_dict=True)

    def forward_steps(self, case: Case, inputs: Tensors, memo: EncoderMemo[object]) -> Iterator[Tensors]:
        if not case.steps:
            yield self.forward(inputs)
            return
        cache = None
        for span in case.spans("input_ids"):
            step = {
                name: value[:, : span.stop] if name == "attention_mask" else value[:, span]
                for name, value in inputs.items()
            }
            result = self.decode(step, cache)
            cache = cache_of(result)
            yield {"logits": result.logits}


class EncoderDecoderOriginal(TransformersOriginal):
    decoding = Decoding(DECODER_TOKENS, cached=True, has_encoder=True)
    _keeps_cache = False

    def interfaces(self, maker: InputMaker) -> Iterator[Interface]:
        return maker.for_encoder_decoder()

    def outputs(self, signature: Signature, results: Tensors) -> tuple[Output, ...]:
        mask = next((spec.name for spec in signature.inputs if spec.role == "mask"), None)
        return Output("logits"), Output(ENCODER_RESULT, mask, optional=True)

    def match_cache_mode(self, cached: bool) -> None:
        self._keeps_cache = cached

    def encode(self, inputs: Tensors) -> torch.Tensor:
        hidden: torch.Tensor = self.model.get_encoder()(**inputs, return_dict=True)[0]
        return hidden

    def decode(
        self, tokens: torch.Tensor, hidden: torch.Tensor, mask: torch.Tensor | None, cache: Any, cached: bool
    ) -> Any:
        encoded = BaseModelOutput(last_hidden_state=hidden)
        encoded.router_logits = encoded.attention_mask = None  # some models read these from their encoder's result
        return self.model(
            decoder_input_ids=tokens,
            encoder_outputs=encoded,
            **{cache_keyword(self.model): cache},
            use_cache=cached,
            return_dict=True,
            **({} if mask is None else {"attention_mask": mask}),
        )

    def forward_steps(self, case: Case, inputs: Tensors, memo: EncoderMemo[object]) -> Iterator[Tensors]:
        source = {name: value for name, value in inputs.items() if name != DECODER_TOKENS}
        hidden = memo.recall(case, source, lambda: self.encode(source))
        assert isinstance(hidden, torch.Tensor)
        cache, first = None, {ENCODER_RESULT: hidden}
        cached = self._keeps_cache or bool(case.steps)
        for span in case.spans(DECODER_TOKENS):
            result = self.decode(inputs[DECODER_TOKENS][:, span], hidden, inputs.get("attention_mask"), cache, cached)
            yield {"logits": result.logits, **first}
            cache, first = cache_of(result), {}

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        arrays = super().preprocess(batch)
        vocabulary = self.describe().signature.input(DECODER_TOKENS).vocabulary
        assert vocabulary
        if arrays and self._processors.tokenizer is not None:
            reply = self._processors.tokenizer.encode(_SAMPLE_REPLY, add_special_tokens=False)
            row = [*vocabulary.prefix, *(token for token in reply if token < vocabulary.size)]
            arrays[DECODER_TOKENS] = np.tile(row, (len(next(iter(arrays.values()))), 1))
        return arrays
