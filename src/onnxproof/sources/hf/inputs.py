"""The inputs that a model may want, from its task, `forward`, config and processors. The model then picks."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxproof.cases.built_in import landscape, vowels
from onnxproof.core.signature import Axis, Input, Landmark, Vocabulary
from onnxproof.sources.hf.processors import Processors
from onnxproof.sources.hf.quirks import quirk_of
from onnxproof.sources.hf.text_axis import has_offset_positions, text_axis

_USUAL_BATCH, _USUAL_LENGTH, _USUAL_CHOICES, _USUAL_SIDE, _USUAL_SAMPLES = 2, 16, 4, 224, 16_000


@dataclass(frozen=True)
class Interface:
    inputs: tuple[Input, ...] = ()
    axes: Mapping[str, Axis] = field(default_factory=dict)

    def __add__(self, other: "Interface") -> "Interface":
        return Interface(self.inputs + other.inputs, {**self.axes, **other.axes})


class InputMaker:
    def __init__(self, model: Any, task: str, processors: Processors, shapes: Mapping[str, int]) -> None:
        self._model, self._task, self._processors, self._shapes = model, task, processors, shapes
        self._config = model.config
        self._quirk = quirk_of(model.config.model_type)
        self._parameters = forward_parameters(model) - set(self._quirk.without)

    def for_one_graph(self) -> Iterator[Interface]:
        """The likeliest first."""
        both = {"input_ids", "pixel_values"} <= self._parameters
        towers = self._task.startswith("zero-shot") or hasattr(self._model, "get_text_features")
        if both and towers:
            image_batch = self._quirk.image_batch_axis
            text = self._text(self._model, self._text_config(), "text_batch_size", "sequence_length")
            if self._task == "zero-shot-object-detection":  # each picture has the same number of queries
                queries = replace(text.axes["text_batch_size"], per=image_batch, size=2 * self._batch().size)
                text += Interface(axes={"text_batch_size": queries})
            yield from (text + image for image in self._images(image_batch))
            return
        for main in self._main_inputs(self._model, "sequence_length"):
            yield main
            if both and self._model.main_input_name == "input_ids":
                yield from (main + image for image in self._images("batch_size"))
            if "decoder_input_ids" in self._parameters:
                yield main + self._decoder_tokens()

    def for_decoder(self) -> Iterator[Interface]:
        text = self._text(self._model, self._text_config(), "batch_size", "sequence_length", framed=False)
        ids = text.inputs[0]
        inputs = [spec for spec in text.inputs if spec.role in ("tokens", "mask")]
        if "position_ids" in self._parameters:
            inputs.append(Input("position_ids", "int64", "positions", ids.shape, optional=True))
        yield replace(text, inputs=tuple(inputs))

    def for_encoder_decoder(self) -> Iterator[Interface]:
        for main in self._main_inputs(self._model.get_encoder(), "encoder_sequence_length"):
            yield main + self._decoder_tokens()

    def _main_inputs(self, network: Any, length_name: str) -> Iterator[Interface]:
        name = getattr(network, "main_input_name", self._model.main_input_name)
        if name not in self._parameters:
            known = ("input_ids", "pixel_values", "input_values", "input_features")
            name = next((each for each in known if each in self._parameters), name)
        if name == "pixel_values":
            yield from self._images("batch_size")
        elif name in ("input_values", "input_features", "inputs"):
            yield from self._sounds(name, length_name)
        elif name == "input_ids":
            config = network.config if network is not self._model and hasattr(network, "config") else self._config
            yield self._text(network, config.get_text_config(encoder=True), "batch_size", length_name)

    def _batch(self) -> Axis:
        return Axis("batch", self._shapes.get("batch_size", _USUAL_BATCH))

    def _text_config(self) -> Any:
        return self._config.get_text_config()

    def _text(self, network: Any, config: Any, batch: str, length: str, framed: bool = True) -> Interface:
        axes = {batch: self._batch()}
        if self._task == "multiple-choice":
            axes["num_choices"] = Axis("batch", self._shapes.get("num_choices", _USUAL_CHOICES))
        axes[length] = text_axis(network, config, self._shapes.get("sequence_length", _USUAL_LENGTH))
        shape = tuple(axes)
        inputs = [Input("input_ids", "int64", "tokens", shape, vocabulary=self._vocabulary(config, framed))]
        if "bbox" in self._parameters:
            extent = min(getattr(config, "max_2d_position_embeddings", 1001), 1001) - 1
            inputs.append(Input("bbox", "int64", "boxes", (*shape, 4), high=extent))
        if "attention_mask" in self._parameters:
            inputs.append(Input("attention_mask", "int64", "mask", shape))
        segments = getattr(config, "type_vocab_size", 0)
        has_segments = isinstance(segments, int) and segments > 1 and not has_offset_positions(network)
        if "token_type_ids" in self._parameters and has_segments and batch == "batch_size":
            inputs.append(Input("token_type_ids", "int64", "segments", shape, high=segments - 1))
        return Interface(tuple(inputs), axes)

    def _vocabulary(self, config: Any, framed: bool) -> Vocabulary:
        size, tokenizer = config.vocab_size, self._processors.tokenizer
        ids = {name: _token_id(config, f"{name}_token_id", size) for name in ("pad", "bos", "eos")}
        prefix: list[int | None] = [ids["bos"]]
        suffix: list[int | None] = [ids["eos"] if framed else None]
        special = set(ids.values())
        if tokenizer is not None:
            special |= {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
            prefix, suffix = _frame(tokenizer)
        pad = next((each for each in (ids["pad"], getattr(tokenizer, "pad_token_id", None)) if each is not None), 0)

        def valid(tokens: Any) -> tuple[int, ...]:
            return tuple(token for token in tokens if token is not None and 0 <= token < size)

        left = getattr(tokenizer, "padding_side", "right") == "left"
        return Vocabulary(
            size, pad if pad < size else 0, valid(prefix), valid(suffix), tuple(sorted(valid(special))), left
        )

    def _decoder_tokens(self) -> Interface:
        decoder = self._model.get_decoder()
        config = getattr(decoder, "config", self._config)
        size = getattr(config, "decoder_vocab_size", None) or config.get_text_config(decoder=True).vocab_size
        sources = (getattr(self._model, "generation_config", None), self._config, config)
        fields = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
        starts = (_token_id(source, name, size) for name in fields for source in sources)
        start = next((token for token in starts if token is not None), 0)
        length = text_axis(decoder, config, self._shapes.get("sequence_length", _USUAL_LENGTH), "max_target_positions")
        shape = ("batch_size", "decoder_sequence_length")
        tokens = Input("decoder_input_ids", "int64", "tokens", shape, vocabulary=Vocabulary(size, prefix=(start,)))
        return Interface((tokens,), {"decoder_sequence_length": length})

    def _images(self, batch: str) -> Iterator[Interface]:
        """Free sizes, at ever coarser steps; then the one size that the model was made for."""
        config = next(
            (
                part
                for name in ("vision_config", "encoder", "backbone_config")
                if (part := getattr(self._config, name, None))
            ),
            self._config,
        )
        processor = self._processors.images
        sample = self._processors.encode_pictures((landscape(),))["pixel_values"] if processor else None
        declared = _pair(getattr(self._config, "image_size", None)) or _pair(getattr(config, "image_size", None))
        natives = dict.fromkeys(filter(None, (declared, None if sample is None else sample.shape[-2:])))
        channels = getattr(config, "num_channels", None) or self._shapes.get("num_channels", 3)
        shape = (batch, channels, "height", "width")
        pixels = Input("pixel_values", "float32", "pixels", shape, *_pixel_range(processor))

        def interface(height: Axis, width: Axis) -> Interface:
            return Interface((pixels,), {batch: self._batch(), "height": height, "width": width})

        base = min(_USUAL_SIDE, *(min(native) for native in natives)) if natives else _USUAL_SIDE
        made_for = next(iter(natives), (base, base))
        patch = (_pair(getattr(config, "patch_size", None)) or (1,))[0]
        landmarks = tuple(Landmark(native[0], "limit", "image_size") for native in natives if native[0] == native[1])
        for step in sorted({1, patch, 32, 64}):
            least = max(min(32, base // 2), patch)
            side = Axis("side", base, minimum=least, multiple=step, landmarks=landmarks)
            # Not square and not the native size, where models take shortcuts; odd, unless the step forbids it.
            height = self._shapes.get("height") or side.nearest(max(base * 2 // 3 | 1, 2 * patch + 1))
            width = self._shapes.get("width") or side.nearest(max(base * 6 // 7 | 1, height + max(patch, 2)))
            trial = replace(side, minimum=min(least, height, width))
            if trial.admits(height) and trial.admits(width):
                tall = replace(trial, size=height, native=self._shapes.get("height", made_for[0]))
                yield interface(tall, replace(trial, size=width, native=self._shapes.get("width", made_for[1])))
        for height, width in natives:
            yield interface(Axis("side", height, dynamic=False), Axis("side", width, dynamic=False))

    def _sounds(self, name: str, length: str) -> Iterator[Interface]:
        config = getattr(self._config, "encoder", None) or getattr(self._config, "encoder_config", self._config)
        batch = {"batch_size": self._batch()}
        sample = self._processors.encode_sounds((vowels(),)).get(name) if self._processors.audio else None
        if (sample is None and name != "input_features") or (sample is not None and sample.ndim == 2):
            samples = Axis("length", self._shapes.get("audio_sequence_length", _USUAL_SAMPLES))
            peak = 4.0 if getattr(self._processors.audio, "do_normalize", True) else 1.0
            wave = Input(name, "float32", "waveform", ("batch_size", length), -peak, peak)
            yield Interface((wave,), batch | {length: samples})
        low, high = (float(sample.min()), float(sample.max())) if sample is not None else (-1.5, 1.5)
        width_fields = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "feature_size")
        width = next(filter(None, (getattr(config, each, None) for each in width_fields)), None)
        width = width or self._shapes.get("feature_size", 80)
        frames = Axis("length", self._shapes.get("nb_max_frames", 200))
        shapes: list[tuple[int | str, ...]] = [(length, width), (width, length)]
        if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
            shapes.insert(0, (width, 2 * config.max_source_positions))
        if isinstance(getattr(config, "max_length", None), int):
            shapes.append((config.max_length, width))
        for shape in (*shapes, *([sample.shape[1:]] if sample is not None else [])):
            features = Input(name, "float32", "values", ("batch_size", *shape), low, high)
            yield Interface((features,), batch | ({length: frames} if length in shape else {}))


def forward_parameters(model: Any) -> set[str]:
    """A subclass may take `**kwargs` and hand them on, so look further up until the names appear."""
    for base in type(model).__mro__:
        parameters = inspect.signature(getattr(base, "forward", model.forward)).parameters.values()
        names = {each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
        if names - {"self"}:
            return names
    return set()


def _token_id(config: Any, name: str, size: int) -> int | None:
    value = getattr(config, name, None)
    value = value[0] if isinstance(value, list | tuple) and value else value
    return value if isinstance(value, int) and 0 <= value < size else None


def _frame(tokenizer: Any) -> tuple[list[int | None], list[int | None]]:
    """The tokens that the tokenizer puts before and after a text."""
    try:
        bare, whole = (tokenizer.encode("a", add_special_tokens=framed) for framed in (False, True))
    except (ValueError, TypeError):  # layout models' tokenizers want words with boxes
        return [tokenizer.cls_token_id], [tokenizer.sep_token_id]
    start = next((index for index in range(len(whole)) if bare and whole[index : index + len(bare)] == bare), None)
    return ([], []) if start is None else (whole[:start], whole[start + len(bare) :])


def _pair(value: object) -> tuple[int, int] | None:
    if isinstance(value, int):
        return value, value
    return (value[0], value[1]) if isinstance(value, list | tuple) and len(value) == 2 else None


def _pixel_range(processor: Any) -> tuple[float, float]:
    if processor is None:
        return -2.5, 2.5  # what ImageNet's normalisation gives
    ends = np.array([[0.0], [255.0]])
    if getattr(processor, "do_rescale", False):
        ends *= getattr(processor, "rescale_factor", 1 / 255)
    if getattr(processor, "do_normalize", False) and getattr(processor, "image_std", None) is not None:
        ends = (ends - np.asarray(processor.image_mean)) / np.asarray(processor.image_std)
    return float(ends.min()), float(ends.max())
