"""The networks that predict noise: UNets, and the transformers of Stable Diffusion 3 and Flux."""

from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import torch

from onnxproof.core.signature import Axis, Input, Landmark
from onnxproof.sources.diffusion.network import LATENT_REACH, NetworkOriginal, Setting
from onnxproof.sources.pytorch.module_state import private_copy
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal

_ADDED_CONDITIONS = ("text_embeds", "time_ids")
_LARGEST_SIDE = 1024  # time ids are an image's sizes and crop
_PACKED = "packed_height_width"


class UnetOriginal(NetworkOriginal):
    def for_export(self) -> TorchOriginal:
        return self._traceable

    @cached_property
    def _traceable(self) -> TorchOriginal:
        model = private_copy(self.module)
        _replace_upsamplers(model)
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
        axes = setting.batch() | setting.sides("", side, (step + 7) | 1, setting.latent_scale) | _prompt_axis(setting)
        width = config.encoder_hid_dim or config.cross_attention_dim
        inputs.append(_prompt(width if isinstance(width, int) else width[0]))
        if config.time_cond_proj_dim:
            inputs.append(Input("timestep_cond", "float32", "values", ("batch_size", config.time_cond_proj_dim), -1, 1))
        if config.addition_embed_type == "text_time":
            pooled = setting.configs.get("text_encoder_2", {}).get("projection_dim", 0)
            ids = (config.projection_class_embeddings_input_dim - pooled) // config.addition_time_embed_dim
            inputs.append(_pooled("text_embeds", pooled))
            inputs.append(Input("time_ids", "float32", "values", ("batch_size", ids), 0, _LARGEST_SIDE))
        return inputs, axes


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
        prompt = _prompt_axis(setting)["sequence_length"]
        # The pipeline puts T5's positions behind CLIP's.
        joined = replace(prompt, native=setting.prompt_length + setting.t5_length)
        sides = setting.sides("", side, 5 * patch, setting.latent_scale)
        return inputs, setting.batch() | sides | {"sequence_length": joined}


def _latents(name: str, channels: int) -> Input:
    return Input(name, "float32", "values", ("batch_size", channels, "height", "width"), -LATENT_REACH, LATENT_REACH)


def _timestep(setting: Setting, shape: tuple[str, ...]) -> Input:
    steps = setting.configs.get("scheduler", {}).get("num_train_timesteps", 1000)
    return Input("timestep", "float32", "values", shape, 0, steps - 1)


def _prompt(width: int) -> Input:
    return Input("encoder_hidden_states", "float32", "values", ("batch_size", "sequence_length", width), -3, 3)


def _prompt_axis(setting: Setting) -> dict[str, Axis]:
    """The prompt's length, with which little of the work grows."""
    return {"sequence_length": Axis("length", 19, native=setting.prompt_length, work_share=0.05)}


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


def _replace_upsamplers(root: torch.nn.Module) -> None:
    """Swaps in traceable upsamplers, whose weights keep their names."""
    for path, module in list(root.named_modules()):
        each: Any = module
        is_usual = type(each).__name__ == "Upsample2D" and each.interpolate and each.norm is None
        if is_usual and each.use_conv and not each.use_conv_transpose and each.name == "conv":
            root.set_submodule(path, _Upsampler(each))
