"""A CrossEncoder: the graph keeps its head, and the reference is `predict()` before its activation."""

from collections.abc import Iterator
from typing import Any

import torch

from onnxproof.core.case import Arrays
from onnxproof.core.samples import RawBatch
from onnxproof.sources.hf.original import TransformersOriginal
from onnxproof.sources.pytorch.original import Tensors
from onnxproof.sources.sentence.stages import StagedOriginal


class CrossEncoderOriginal(StagedOriginal):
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
