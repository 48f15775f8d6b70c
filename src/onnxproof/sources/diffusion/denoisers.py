"""The networks that predict noise."""

from functools import cached_property

from onnxproof.core.signature import Axis, Input
from onnxproof.sources.diffusion.network import LATENT_REACH, NetworkOriginal, Setting
from onnxproof.sources.diffusion.upsampling import replace_upsamplers
from onnxproof.sources.pytorch.original import Tensors, TorchOriginal
from onnxproof.sources.pytorch.private_copy import private_copy

_ADDED_CONDITIONS = ("text_embeds", "time_ids")
_LARGEST_SIDE = 1024  # time ids are a picture's sizes and crop


class UnetOriginal(NetworkOriginal):
    def for_export(self) -> TorchOriginal:
        return self._traceable

    @cached_property
    def _traceable(self) -> TorchOriginal:
        model = private_copy(self.module)
        replace_upsamplers(model)
        return UnetOriginal(model, self.setting)

    def forward(self, inputs: Tensors) -> Tensors:
        added = {name: inputs[name] for name in _ADDED_CONDITIONS if name in inputs}
        others = {name: tensor for name, tensor in inputs.items() if name not in added}
        result = self.model(**others, **({"added_cond_kwargs": added} if added else {}), return_dict=False)
        return {"out_sample": result[0]}

    def interface(self) -> tuple[list[Input], dict[str, Axis]]:
        config, setting = self.model.config, self.setting
        step = 1 << (len(config.block_out_channels) - 1)
        inputs = [_latents("sample", config.in_channels), _timestep(setting)]
        if setting.network.class_name == "UNet2DModel":
            side = Axis("side", 2 * step, minimum=step, multiple=step)
            return inputs, setting.batch() | setting.sides("", side, 5 * step, setting.latent_scale)
        # Odd sizes are traced: only for those does the UNet resize to its skip connections, which suits all sizes.
        side = Axis("side", step + 3 | 1, minimum=step)
        axes = setting.batch() | setting.sides("", side, step + 7 | 1, setting.latent_scale) | _prompt_axis(setting)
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


def _latents(name: str, channels: int) -> Input:
    return Input(name, "float32", "values", ("batch_size", channels, "height", "width"), -LATENT_REACH, LATENT_REACH)


def _timestep(setting: Setting) -> Input:
    steps = setting.configs.get("scheduler", {}).get("num_train_timesteps", 1000)
    return Input("timestep", "float32", "values", (), 0, steps - 1)


def _prompt(width: int) -> Input:
    return Input("encoder_hidden_states", "float32", "values", ("batch_size", "sequence_length", width), -3, 3)


def _prompt_axis(setting: Setting) -> dict[str, Axis]:
    """Little of the work grows with the prompt."""
    return {"sequence_length": Axis("length", 19, native=setting.prompt_length, work_share=0.05)}


def _pooled(name: str, width: int) -> Input:
    return Input(name, "float32", "values", ("batch_size", width), -3, 3)
