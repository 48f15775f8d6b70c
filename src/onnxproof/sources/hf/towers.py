"""One tower of a model such as CLIP, with its projection, as search services run it."""

from collections.abc import Iterator

import torch

from onnxproof.core.tasks import TASKS
from onnxproof.sources.hf.inputs import InputMaker, Interface
from onnxproof.sources.hf.original import TransformersOriginal
from onnxproof.sources.pytorch.original import Tensors


class TowerOriginal(TransformersOriginal):
    def interfaces(self, maker: InputMaker) -> Iterator[Interface]:
        return maker.for_tower()

    def forward(self, inputs: Tensors) -> Tensors:
        task = TASKS[self._task]
        result = getattr(self.model, f"get_{task.tower}_features")(**inputs)
        return {task.outputs[0]: result if isinstance(result, torch.Tensor) else result.pooler_output}
