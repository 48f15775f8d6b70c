"""A pipeline's networks as originals: UNets and transformers, text encoders, and the halves of the autoencoder."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from math import prod
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from onnxproof.cases.build import build_case
from onnxproof.cases.probes import Probe
from onnxproof.core.case import Arrays, RawBatch
from onnxproof.core.errors import OnnxproofError, explained
from onnxproof.core.signature import Axis, Input, Landmark, Output, Signature, Vocabulary
from onnxproof.detection.pipelines import PipelinePart
from onnxproof.sources.hf.inputs import text_axis
from onnxproof.sources.original import Description
from onnxproof.sources.pytorch.arithmetic import call_work
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal, private_copy

LATENT_REACH = 4.0  # latents are about normal
_ADDED_CONDITIONS = ("text_embeds", "time_ids")
_LARGEST_SIDE = 1024  # time ids are an image's sizes and crop
_PACKED = "packed_height_width"
_OUTPUTS = {
    "CLIPTextModel": ("last_hidden_state", "pooler_output"),
    "CLIPTextModelWithProjection": ("text_embeds", "last_hidden_state"),
    "T5EncoderModel": ("last_hidden_state",),
}
_USUAL_LENGTH = 16
_IMAGE_STRIDE = 3  # the work grows with the area, and a smaller image is as real


@dataclass(frozen=True)
class Setting:
    """A network's place in its pipeline. `configs` are those of all components, by name."""

    network: PipelinePart
    source: str
    task: str | None
    shapes: Mapping[str, int]
    configs: Mapping[str, Mapping[str, Any]]

    @property
    def latent_scale(self) -> int:
        """Pixels to a latent, along one side."""
        return 1 << (len(self.configs.get("vae", {}).get("block_out_channels", [0])) - 1)

    @property
    def prompt_length(self) -> int:
        longest = self.configs.get("text_encoder", {}).get("max_position_embeddings")
        asked = ({} if self.is_flux else self.shapes).get("sequence_length", longest or 77)  # there it is T5's
        # A UNet may be given several prompts joined. A transformer's input is CLIP's and T5's.
        return min(asked, longest or asked) if "transformer" in self.configs else asked

    @property
    def tokenizer_name(self) -> str:
        return self.network.component.replace("text_encoder", "tokenizer")

    @property
    def prompt_axis(self) -> Axis:
        """The prompt's length, with which little of the work grows."""
        return Axis("length", 19, native=self.prompt_length, work_share=0.05)

    @property
    def is_flux(self) -> bool:
        return "num_single_layers" in self.configs.get("transformer", {})

    @property
    def t5_length(self) -> int:
        """The pipelines' own defaults. In Stable Diffusion 3, --sequence_length is CLIP's."""
        return self.shapes.get("sequence_length", 512) if self.is_flux else 256

    def image_size(self) -> dict[str, int]:
        """In pixels: the user's, or what the pipeline makes by default."""
        denoiser = self.configs.get("unet") or self.configs.get("transformer") or {}
        made_for = denoiser.get("sample_size") or (128 if self.is_flux else 64)
        pair = made_for if isinstance(made_for, list | tuple) else (made_for, made_for)
        sides = zip(("height", "width"), pair, strict=True)
        return {name: self.shapes.get(name, latents * self.latent_scale) for name, latents in sides}

    def batch(self) -> dict[str, Axis]:
        return {"batch_size": Axis("batch", self.shapes.get("batch_size", 2))}

    def sides(self, prefix: str, side: Axis, wider: int, scale: int) -> dict[str, Axis]:
        """Small and not square. `scale` is the pixels of the image to one of these."""
        axes = {}
        for (name, pixels), size in zip(self.image_size().items(), (side.size, wider), strict=True):
            native = pixels // scale
            if pixels % scale or not side.admits(native):
                raise OnnxproofError(
                    f"The {self.network.name} of {self.source} cannot take an image {name} of {pixels}. Give "
                    f"--{name} as a multiple of {scale * side.multiple}, from {scale * side.minimum}"
                    f"{f' to {scale * side.maximum}' if side.maximum else ''}."
                )
            landmark = Landmark(native, "limit", "sample_size")
            axes[prefix + name] = replace(side, size=side.nearest(size), native=native, landmarks=(landmark,))
        return axes


class NetworkOriginal(TorchOriginal):
    def __init__(self, model: Any, setting: Setting) -> None:
        super().__init__(model)
        self.model, self.setting = model, setting

    @abstractmethod
    def interface(self) -> tuple[list[Input], dict[str, Axis]]:
        """The inputs, in Optimum's order, and their axes."""

    def inspect(self) -> Description:
        network = self.setting.network
        inputs, axes = self.interface()
        signature = Signature(self.setting.task, tuple(inputs), (), axes)
        names = ", ".join(spec.name for spec in inputs)
        problem = f"The {network.name} of {self.setting.source} does not run on the usual inputs ({names})"
        advice = "Export that network by itself, as a PyTorch module with samples."
        with explained(problem, advice), FlopCounterMode(display=False) as counter:
            results = self.try_inputs(build_case(signature, Probe("trial"), seed=0).inputs)
        outputs, work = tuple(map(Output, results)), counter.get_total_flops()
        signature = replace(signature, outputs=outputs, work=work, call_work=call_work(self.module))
        reference = f"{network.class_name} of {network.library} {version(network.library)}, in float32"
        # Latents are noise, or close to it.
        return Description(signature, reference, takes_noise=all(spec.role == "values" for spec in inputs))


class UnetOriginal(NetworkOriginal):
    def for_export(self) -> TorchOriginal:
        return self._traceable

    @cached_property
    def _traceable(self) -> TorchOriginal:
        """A copy with traceable upsamplers, whose weights keep their names."""
        model: Any = private_copy(self.module)
        for path, each in list(model.named_modules()):
            is_usual = type(each).__name__ == "Upsample2D" and each.interpolate and each.norm is None
            if is_usual and each.use_conv and not each.use_conv_transpose and each.name == "conv":
                model.set_submodule(path, _Upsampler(each))
        return UnetOriginal(model, self.setting)

    def forward(self, inputs: Tensors) -> Tensors:
        added = {name: inputs[name] for name in _ADDED_CONDITIONS if name in inputs}
        others = {name: tensor for name, tensor in inputs.items() if name not in added}
        result = self.model(**others, **({"added_cond_kwargs": added} if added else {}), return_dict=False)
        return {"out_sample": result[0]}

    def interface(self) -> tuple[list[Input], dict[str, Axis]]:
        config, setting = self.model.config, self.setting
        step = 1 << (len(config.block_out_channels) - 1)
        inputs = [_latents("sample", config.in_channels), _timestep(setting, ())]
        if setting.network.class_name == "UNet2DModel":
            side = Axis("side", 2 * step, minimum=step, multiple=step)
            return inputs, setting.batch() | setting.sides("", side, 5 * step, setting.latent_scale)
        # Odd sizes are traced: only for those does the UNet resize to its skip connections, which suits all sizes.
        side = Axis("side", (step + 3) | 1, minimum=step)
        axes = setting.batch() | setting.sides("", side, (step + 7) | 1, setting.latent_scale)
        width = config.encoder_hid_dim or config.cross_attention_dim
        inputs.append(_prompt(width if isinstance(width, int) else width[0]))
        if config.time_cond_proj_dim:
            inputs.append(Input("timestep_cond", "float32", "values", ("batch_size", config.time_cond_proj_dim), -1, 1))
        if config.addition_embed_type == "text_time":
            pooled = setting.configs.get("text_encoder_2", {}).get("projection_dim", 0)
            ids = (config.projection_class_embeddings_input_dim - pooled) // config.addition_time_embed_dim
            inputs.append(_pooled("text_embeds", pooled))
            inputs.append(Input("time_ids", "float32", "values", ("batch_size", ids), 0, _LARGEST_SIDE))
        return inputs, axes | {"sequence_length": setting.prompt_axis}


class TransformerOriginal(NetworkOriginal):
    def forward(self, inputs: Tensors) -> Tensors:
        return {"out_hidden_states": self.model(**inputs, return_dict=False)[0]}

    def interface(self) -> tuple[list[Input], dict[str, Axis]]:
        return self._on_tokens() if self.setting.is_flux else self._on_latents()

    def _on_tokens(self) -> tuple[list[Input], dict[str, Axis]]:
        """The pipeline packs each 2 x 2 latents into a token, and gives its row and column in `img_ids`."""
        config, setting = self.model.config, self.setting
        shape = ("batch_size", _PACKED, config.in_channels)
        inputs = [
            Input("hidden_states", "float32", "values", shape, -LATENT_REACH, LATENT_REACH),
            _prompt(config.joint_attention_dim),
            _pooled("pooled_projections", config.pooled_projection_dim),
            Input("timestep", "float32", "values", ("batch_size",), 0, 1),
            Input("txt_ids", "float32", "values", ("sequence_length", 3), 0, 1),
            Input("img_ids", "float32", "values", (_PACKED, 3), 0, _LARGEST_SIDE // 16),
        ]
        if config.guidance_embeds:
            inputs.append(Input("guidance", "float32", "values", ("batch_size",), 0, 10))
        sides = setting.sides("", Axis("side", 2), 2, 2 * setting.latent_scale)
        tokens = prod(side.native or 1 for side in sides.values())
        heads = config.num_attention_heads
        per_pair = 4 * heads * config.attention_head_dim * (config.num_layers + config.num_single_layers)
        landmarks = (Landmark(tokens, "limit", "sample_size"),)
        packed = Axis("length", 24, native=tokens, landmarks=landmarks, pair_work=per_pair, pair_bytes=4 * heads)
        prompt = Axis("length", 19, native=setting.t5_length, work_share=0.4)
        return inputs, setting.batch() | {_PACKED: packed, "sequence_length": prompt}

    def _on_latents(self) -> tuple[list[Input], dict[str, Axis]]:
        config, setting = self.model.config, self.setting
        patch = config.patch_size
        most = config.pos_embed_max_size * patch if config.pos_embed_max_size else None
        side = Axis("side", 3 * patch, minimum=patch, maximum=most, multiple=patch)
        inputs = [
            _latents("hidden_states", config.in_channels),
            _prompt(config.joint_attention_dim),
            _pooled("pooled_projections", config.pooled_projection_dim),
            _timestep(setting, ("batch_size",)),
        ]
        # The pipeline puts T5's positions behind CLIP's.
        joined = replace(setting.prompt_axis, native=setting.prompt_length + setting.t5_length)
        sides = setting.sides("", side, 5 * patch, setting.latent_scale)
        return inputs, setting.batch() | sides | {"sequence_length": joined}


def _latents(name: str, channels: int) -> Input:
    return Input(name, "float32", "values", ("batch_size", channels, "height", "width"), -LATENT_REACH, LATENT_REACH)


def _timestep(setting: Setting, shape: tuple[str, ...]) -> Input:
    steps = setting.configs.get("scheduler", {}).get("num_train_timesteps", 1000)
    return Input("timestep", "float32", "values", shape, 0, steps - 1)


def _prompt(width: int) -> Input:
    return Input("encoder_hidden_states", "float32", "values", ("batch_size", "sequence_length", width), -3, 3)


def _pooled(name: str, width: int) -> Input:
    return Input(name, "float32", "values", ("batch_size", width), -3, 3)


class _Upsampler(torch.nn.Module):
    """An upsampler that can be traced for free sizes. The library's own branches on them to choose a memory layout."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.conv = original.conv

    def forward(self, states: torch.Tensor, output_size: tuple[int, ...] | None = None) -> Any:
        factor = 2.0 if output_size is None else None
        return self.conv(torch.nn.functional.interpolate(states, output_size, factor, mode="nearest"))


class TextEncoderOriginal(NetworkOriginal):
    """A text encoder, called as pipelines call it: without an attention mask."""

    def __init__(self, model: Any, setting: Setting, tokenizer: Any) -> None:
        super().__init__(model, setting)
        self._tokenizer = tokenizer

    def forward(self, inputs: Tensors) -> Tensors:
        network = self.setting.network
        result = self.model(**inputs, output_hidden_states=network.gives_hidden_states, return_dict=True)
        layers = result.hidden_states if network.gives_hidden_states else ()
        outputs = {name: result[name] for name in _OUTPUTS[network.class_name]}
        return outputs | {f"hidden_states.{index}": state for index, state in enumerate(layers)}

    def interface(self) -> tuple[list[Input], dict[str, Axis]]:
        length = text_axis(self.model, self.model.config, _USUAL_LENGTH)
        native = self.setting.prompt_length if length.maximum else self.setting.t5_length
        tokens = Input("input_ids", "int64", "tokens", ("batch_size", "sequence_length"), vocabulary=self._vocabulary())
        return [tokens], self.setting.batch() | {"sequence_length": replace(length, native=length.nearest(native))}

    def _vocabulary(self) -> Vocabulary:
        size = self.model.config.vocab_size

        def ids(*roles: str) -> tuple[int, ...]:
            found = (getattr(self._tokenizer or self.model.config, f"{role}_token_id", None) for role in roles)
            return tuple(each for each in found if isinstance(each, int) and 0 <= each < size)

        return Vocabulary(size, (*ids("pad"), 0)[0], ids("bos"), ids("eos"), ids("pad", "bos", "eos"))

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        """Padded to the full length, since CLIP pools at the first end token and not at the last position."""
        if self._tokenizer is None or not batch.texts or batch.text_pairs:
            return None
        length = self.describe().signature.native_sizes["sequence_length"]
        padding = {"padding": "max_length", "max_length": length, "truncation": True}
        return {"input_ids": self._tokenizer(list(batch.texts), return_tensors="np", **padding)["input_ids"]}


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
