"""The usual inputs and outputs of each task, with their dynamic axes."""

from onnxproof.compat.normalized_config import NormalizedConfig, first_setting

Axes = dict[int, str]

_BY_POSITION = ("automatic-speech-recognition", "feature-extraction", "fill-mask", "question-answering")
_LATER_OUTPUT_AXES: dict[str, Axes] = {
    **{task: {1: "sequence_length"} for task in (*_BY_POSITION, "text-generation", "token-classification")},
    "depth-estimation": {1: "height", 2: "width"},
    "image-segmentation": {2: "height", 3: "width"},
    "multiple-choice": {1: "num_choices"},
    "object-detection": {1: "num_queries"},
    "semantic-segmentation": {1: "num_labels", 2: "height", 3: "width"},
    "text2text-generation": {1: "decoder_sequence_length"},
    "zero-shot-object-detection": {1: "num_queries"},
}
_TWO_TOWER_AXES = {
    "logits_per_image": ("image_batch_size", "text_batch_size"),
    "logits_per_text": ("text_batch_size", "image_batch_size"),
    "text_embeds": ("text_batch_size",),
    "image_embeds": ("image_batch_size",),
}


def output_axes(task: str, name: str) -> Axes:
    if name in _TWO_TOWER_AXES:
        return _axes(*_TWO_TOWER_AXES[name])
    return {0: "batch_size", **_LATER_OUTPUT_AXES.get(task, {})}


def usual_inputs(task: str, config: NormalizedConfig) -> dict[str, Axes]:
    """The model's config tells audio, images and text apart, since one task can serve all three."""
    if task.startswith("zero-shot"):
        text = {name: _axes("text_batch_size", "sequence_length") for name in ("input_ids", "attention_mask")}
        return text | _images("image_batch_size")
    inputs = _main_inputs(task, config)
    # A detector is an encoder-decoder too, but its decoder takes no tokens.
    decodes_tokens = first_setting(config, "is_encoder_decoder") and "pixel_values" not in inputs
    if task == "text-generation":
        inputs["position_ids"] = _axes("batch_size", "sequence_length")
    elif decodes_tokens or task in ("text2text-generation", "image-to-text"):
        inputs["decoder_input_ids"] = _axes("batch_size", "decoder_sequence_length")
    return inputs


def _main_inputs(task: str, config: NormalizedConfig) -> dict[str, Axes]:
    if first_setting(config, "num_mel_bins"):
        name = "input_features" if first_setting(config, "max_source_positions") else "input_values"
        return {name: _axes("batch_size")}
    if task in ("audio-classification", "automatic-speech-recognition") or first_setting(config, "conv_dim"):
        return {"input_values": _axes("batch_size", "sequence_length")}
    sees = task.startswith(("image", "depth", "object", "semantic"))
    if sees or (first_setting(config, "num_channels") and not first_setting(config, "vocab_size")):
        return _images("batch_size")
    segments = (first_setting(config, "type_vocab_size") or 0) > 1 and task != "text-generation"
    choices = ("num_choices",) if task == "multiple-choice" else ()
    names = ("input_ids", "attention_mask", *(("token_type_ids",) if segments else ()))
    return {name: _axes("batch_size", *choices, "sequence_length") for name in names}


def _images(batch: str) -> dict[str, Axes]:
    return {"pixel_values": {0: batch, 2: "height", 3: "width"}}


def _axes(*names: str) -> Axes:
    return dict(enumerate(names))
