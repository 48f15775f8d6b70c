"""The few architectures whose inputs cannot be worked out from their task, `forward` and config."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quirk:
    reason: str
    without: tuple[str, ...] = ()
    image_batch_axis: str = "batch_size"
    wraps_decoder: bool = False
    without_on_cache: tuple[str, ...] = ()
    client_names: tuple[str, ...] = ()  # the inputs that go by transformers.js's names


_QUIRKS = {
    "siglip": Quirk("trained on padded text with no mask", ("attention_mask",), "image_batch_size"),
    "qwen2_vl": Quirk("transformers.js has its own name for the grid", client_names=("image_grid_thw",)),
    "gemma4": Quirk("transformers.js has its own name for the patches' places", client_names=("image_position_ids",)),
    "voxtral": Quirk("transformers.js has its own name for the audio", client_names=("input_features",)),
    **dict.fromkeys(
        ("encoder-decoder", "vision-encoder-decoder", "speech-encoder-decoder"),
        Quirk("Optimum gives a decoder-only text model inside these no cross-attention cache", wraps_decoder=True),
    ),
    **dict.fromkeys(
        ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
        Quirk("transformers.js would feed three rows of positions, and others one", without_on_cache=("position_ids",)),
    ),
}


def quirk_of(model_type: str) -> Quirk:
    return _QUIRKS.get(model_type, Quirk(""))
