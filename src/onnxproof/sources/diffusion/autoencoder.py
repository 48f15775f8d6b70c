"""The two halves of a variational autoencoder."""

from typing import Any

import numpy as np

from onnxproof.core.case import Arrays
from onnxproof.core.samples import RawBatch
from onnxproof.core.signature import Axis, Input
from onnxproof.sources.diffusion.network import LATENT_REACH, NetworkOriginal, Setting
from onnxproof.sources.pytorch.original import Tensors

_IMAGE_STRIDE = 3  # the work grows with the area, and a smaller image is as real


class _Half(NetworkOriginal):
    def __init__(self, model: Any, setting: Setting) -> None:
        super().__init__(model, setting)
        # Both save memory by looping over sizes, which a graph cannot follow.
        model.use_tiling = model.use_slicing = False


class VaeEncoderOriginal(_Half):
    def forward(self, inputs: Tensors) -> Tensors:
        """The mean and log-variance. Drawing from them is left to the client, so that the graph is repeatable."""
        return {"latent_parameters": self.model.encode(inputs["sample"]).latent_dist.parameters}

    def interface(self) -> tuple[list[Input], dict[str, Axis]]:
        scale = self.setting.latent_scale
        shape = ("batch_size", self.model.config.in_channels, "sample_height", "sample_width")
        sides = self.setting.sides("sample_", Axis("side", 4 * scale, minimum=scale, multiple=scale), 6 * scale, 1)
        return [Input("sample", "float32", "pixels", shape, -1, 1)], self.setting.batch() | sides

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        if not batch.images or self.model.config.in_channels != 3:
            return None
        images = np.stack(batch.images)[:, ::_IMAGE_STRIDE, ::_IMAGE_STRIDE]
        return {"sample": (images.transpose(0, 3, 1, 2) / 127.5 - 1).astype(np.float32)}


class VaeDecoderOriginal(_Half):
    def forward(self, inputs: Tensors) -> Tensors:
        return {"sample": self.model.decode(inputs["latent_sample"], return_dict=False)[0]}

    def interface(self) -> tuple[list[Input], dict[str, Axis]]:
        config, setting = self.model.config, self.setting
        shape = ("batch_size", config.latent_channels, "latent_height", "latent_width")
        reach = LATENT_REACH / config.scaling_factor  # the pipeline divides by it before decoding
        sides = setting.sides("latent_", Axis("side", 5), 7, setting.latent_scale)
        return [Input("latent_sample", "float32", "values", shape, -reach, reach)], setting.batch() | sides
