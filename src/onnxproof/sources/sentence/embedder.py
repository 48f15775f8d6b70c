"""A SentenceTransformer: every stage is in the graph, and the reference is `encode()`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from onnxproof.core.samples import RawBatch
from onnxproof.core.signature import Output, Signature
from onnxproof.sources.hf.inputs import InputMaker
from onnxproof.sources.hf.interface import Interface
from onnxproof.sources.pytorch.module_state import private_copy
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal
from onnxproof.sources.sentence.stages import StagedOriginal

_HIDDEN, _TOKENS, _SENTENCE = "last_hidden_state", "token_embeddings", "sentence_embedding"


class EmbedderOriginal(StagedOriginal):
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
        with self.stages[0].register_forward_hook(
            lambda _, __, first: results.update({_HIDDEN: first[_TOKENS].clone()})
        ):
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
        original = self.remade(stages, self._loaded.missing)
        original._unpooled_tokens = self._unpooled_tokens
        return original


def _stages_that_skip_prompts(stages: Any) -> list[Any]:
    return [stage for stage in stages if not getattr(stage, "include_prompt", True)]


def _mask_without_prompt(mask: torch.Tensor, length: int) -> torch.Tensor:
    """The library's own version branches on the side of the padding, which a trace cannot follow."""
    return mask * (mask.cumsum(dim=1) > length)
