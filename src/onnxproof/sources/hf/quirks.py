"""The few architectures whose inputs cannot be worked out from their task, `forward` and config."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quirk:
    reason: str
    without: tuple[str, ...] = ()
    image_batch_axis: str = "batch_size"
    wraps_decoder: bool = False


_QUIRKS = {
    "siglip": Quirk("trained on padded text with no mask", ("attention_mask",), "image_batch_size"),
    **dict.fromkeys(
        ("encoder-decoder", "vision-encoder-decoder", "speech-encoder-decoder"),
        Quirk("Optimum gives a decoder-only text model inside these no cross-attention cache", wraps_decoder=True),
    ),
}


def quirk_of(model_type: str) -> Quirk:
    return _QUIRKS.get(model_type, Quirk(""))
