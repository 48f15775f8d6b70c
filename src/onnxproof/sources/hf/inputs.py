"""The inputs that a model may want, from its task, `forward`, config and processors. The model then picks."""

import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
import torch

from onnxproof.cases.input_search import trial_sides
from onnxproof.cases.samples import landscape, vowels
from onnxproof.core.signature import Axis, Input, Landmark, Vocabulary
from onnxproof.core.tasks import TASKS
from onnxproof.sources.hf.first_layers import find_first_layers
from onnxproof.sources.hf.processors import Processors
from onnxproof.sources.hf.quirks import quirk_of

_USUAL_BATCH = 2
POINT_AXES = ("point_batch_size", "nb_points_per_image")
_USUAL_SIDE, _USUAL_PROMPTS, _USUAL_POINTS = 224, 3, 2
AUDIO_INPUTS = ("input_values", "input_features", "inputs")
_USUAL_SAMPLES = 16_000
_WINDOW_FIELD = re.compile(
    r"(\w+_)?(window|window_size|block_size|chunk_length|local_attention|local_radius)|attention_chunk_size|floor_scale"
    r"|relative_attention_max_distance|max_relative_positions|position_buckets|index_topk"
)
_POSITION_TABLE = re.compile(r"pos|wpe")
_SOFTMAX_WORK_PER_SCORE = 300  # several passes through memory, in the operations that would take as long
_USUAL_LENGTH, _USUAL_CHOICES = 16, 4


@dataclass(frozen=True)
class Interface:
    """One set of inputs, with their axes."""

    inputs: tuple[Input, ...] = ()
    axes: Mapping[str, Axis] = field(default_factory=dict)

    def __add__(self, other: "Interface") -> "Interface":
        return Interface(self.inputs + other.inputs, {**self.axes, **other.axes})


def batch_axis(shapes: Mapping[str, int]) -> Axis:
    return Axis("batch", shapes.get("batch_size", _USUAL_BATCH))


def image_interfaces(whole: Any, processors: Processors, sizes: Mapping[str, int], batch: str) -> Iterator[Interface]:
    """Images of free sizes, at ever coarser steps; then of the one size that the model was made for."""
    parts = (getattr(whole, name, None) for name in ("vision_config", "encoder", "backbone_config"))
    config = next(filter(None, parts), whole)
    processor = processors.images
    sample = processors.encode_images((landscape(),))["pixel_values"] if processor else None
    fields = ((whole, "image_size"), (config, "image_size"), (config, "input_size"))
    declared = next(filter(None, (_pair(getattr(part, name, None)) for part, name in fields)), None)
    natives = dict.fromkeys(filter(None, (declared, None if sample is None else sample.shape[-2:])))
    channels = getattr(config, "num_channels", None) or sizes.get("num_channels", 3)
    shape = (batch, channels, "height", "width")
    pixels = Input("pixel_values", "float32", "pixels", shape, *_pixel_range(processor))

    def interface(height: Axis, width: Axis) -> Interface:
        return Interface((pixels,), {batch: batch_axis(sizes), "height": height, "width": width})

    base = min(_USUAL_SIDE, *(min(native) for native in natives)) if natives else _USUAL_SIDE
    made_for = next(iter(natives), (base, base))
    patch = (_pair(getattr(config, "patch_size", None)) or (1,))[0]
    landmarks = tuple(Landmark(native[0], "limit", "image_size") for native in natives if native[0] == native[1])
    for step in sorted({1, patch, 32, 64}):
        least = max(min(32, base // 2), patch)
        side = Axis("side", base, minimum=least, multiple=step, landmarks=landmarks)
        height, width = trial_sides(side, patch, sizes)
        trial = replace(side, minimum=min(least, height, width))
        if trial.admits(height) and trial.admits(width):
            tall = replace(trial, size=height, native=sizes.get("height", made_for[0]))
            yield interface(tall, replace(trial, size=width, native=sizes.get("width", made_for[1])))
    for height, width in natives:
        yield interface(Axis("side", height, dynamic=False), Axis("side", width, dynamic=False))


def point_prompts(image: Interface, sizes: Mapping[str, int]) -> Interface:
    """Prompts for masks. A point's label is 1 on the object, 0 off it, and -1 for padding."""
    prompts, each = POINT_AXES
    side = min(axis.native or axis.size for axis in image.axes.values() if axis.kind == "side")
    shape = ("batch_size", *POINT_AXES)
    points = Input("input_points", "float32", "values", (*shape, 2), 0, side - 1)
    labels = Input("input_labels", "int64", "values", shape, -1, 1)
    prompt_axis = Axis("batch", sizes.get(prompts, _USUAL_PROMPTS))
    return Interface((points, labels), {prompts: prompt_axis, each: Axis("length", sizes.get(each, _USUAL_POINTS))})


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


def audio_interfaces(
    whole: Any, processors: Processors, sizes: Mapping[str, int], name: str, length: str
) -> Iterator[Interface]:
    """A waveform, or features in any of the usual layouts."""
    config = getattr(whole, "encoder", None) or getattr(whole, "encoder_config", whole)
    batch = {"batch_size": batch_axis(sizes)}
    sample = processors.encode_audio((vowels(),)).get(name) if processors.audio else None
    if (sample is None and name != "input_features") or (sample is not None and sample.ndim == 2):
        samples = Axis("length", sizes.get("audio_sequence_length", _USUAL_SAMPLES))
        if strides := getattr(config, "conv_stride", None):
            samples = replace(
                samples, pair_bytes=4 * _first_size(config, "num_attention_heads", 1) / prod(strides) ** 2
            )
        peak = 4.0 if getattr(processors.audio, "do_normalize", True) else 1.0
        wave = Input(name, "float32", "waveform", ("batch_size", length), -peak, peak)
        yield Interface((wave,), batch | {length: samples})
    low, high = (float(sample.min()), float(sample.max())) if sample is not None else (-1.5, 1.5)
    width_fields = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "feature_size")
    width = next(filter(None, (getattr(config, each, None) for each in width_fields)), None)
    width = width or sizes.get("feature_size", 80)
    frames = Axis("length", sizes.get("nb_max_frames", 200))
    shapes: list[tuple[int | str, ...]] = [(length, width), (width, length)]
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        shapes.insert(0, (width, 2 * config.max_source_positions))
    if isinstance(getattr(config, "max_length", None), int):
        shapes.append((config.max_length, width))
    for shape in (*shapes, *([sample.shape[1:]] if sample is not None else [])):
        features = Input(name, "float32", "values", ("batch_size", *shape), low, high)
        yield Interface((features,), batch | ({length: frames} if length in shape else {}))


def text_axis(network: torch.nn.Module, config: Any, size: int, limit_field: str = "") -> Axis:
    """The length axis of the tokens that `network`, a part of the model with its own `config`, reads."""
    fields = (limit_field, "max_position_embeddings", "max_seq_len", "n_positions")
    field = next((name for name in fields if name and _is_size(getattr(config, name, None))), None)
    landmarks, maximum = [*_windows(config), *_rotary_limits(getattr(config, "rope_parameters", None))], None
    if field:
        maximum = _table_limit(network, getattr(config, field))
        rotary = maximum is None and bool(getattr(config, "rope_parameters", None))
        landmarks.append(Landmark(maximum or getattr(config, field), "rotary" if rotary else "limit", field))
    heads = _first_size(config, "num_attention_heads", 1)
    width, layers = _first_size(config, "hidden_size", 64), _first_size(config, "num_hidden_layers", 1)
    head_size = max(_first_size(config, "head_dim", 1), width // heads)
    first_layers = find_first_layers(network, config)
    return Axis(
        "length",
        min(size, maximum or size),
        maximum=maximum,
        landmarks=tuple(landmarks),
        pair_work=(4 * width + _SOFTMAX_WORK_PER_SCORE * heads) * layers,
        pair_bytes=4 * heads,
        cache_bytes=2 * 4 * _first_size(config, "num_key_value_heads", heads) * head_size * layers,
        first_layers_share=first_layers.share if first_layers else None,
    )


def padding_position(network: torch.nn.Module) -> int | None:
    """The padding id, if positions start after it, as in RoBERTa, which uses no segment ids either."""
    tables = (
        each for name, each in network.named_modules() if isinstance(each, torch.nn.Embedding) and "position" in name
    )
    return next((table.padding_idx for table in tables if table.padding_idx is not None), None)


def _table_limit(network: torch.nn.Module, declared: int) -> int | None:
    """The longest input, if a table of positions bounds it. A rotary model runs past its declared length."""
    for name, tensor in (*network.named_parameters(), *network.named_buffers()):
        is_table = tensor.ndim == 2 and tensor.is_floating_point() and 0 <= tensor.shape[0] - declared <= 4
        if is_table and _POSITION_TABLE.search(name) and "rel" not in name:
            padding = getattr(network.get_submodule(name.rpartition(".")[0]), "padding_idx", None)
            return declared - padding - 1 if padding is not None and tensor.shape[0] == declared else declared
    return None


def _windows(config: Any) -> Iterator[Landmark]:
    fields = config.to_dict() | {"sliding_window": getattr(config, "sliding_window", None)}
    for name, value in fields.items():
        if _WINDOW_FIELD.fullmatch(name):
            sizes = value if isinstance(value, list | tuple) else [value]
            yield from (Landmark(size, "window", name) for size in dict.fromkeys(filter(_is_size, sizes)))


def _rotary_limits(parameters: object) -> Iterator[Landmark]:
    if isinstance(parameters, Mapping):
        for name, value in parameters.items():
            if name == "original_max_position_embeddings" and _is_size(value):
                yield Landmark(value, "rotary", name)
            yield from _rotary_limits(value)


def _is_size(value: object) -> bool:
    return isinstance(value, int) and value > 1


def _first_size(config: Any, name: str, default: int) -> int:
    """The largest, if it differs between layers: transformers then refuses to give it for the whole model."""
    configs = config.per_layer_config if name in (getattr(config, "per_layer_attributes", None) or ()) else [config]
    values = (getattr(each, name, None) for each in configs)
    return max((value for value in values if isinstance(value, int) and value > 0), default=default)


class InputMaker:
    """Lists the interfaces that a model may accept, the likeliest first."""

    def __init__(self, model: Any, task: str, processors: Processors, shapes: Mapping[str, int]) -> None:
        self._model, self._task, self._processors, self._shapes = model, TASKS[task], processors, shapes
        self._config, self._batch, self._quirk = model.config, batch_axis(shapes), quirk_of(model.config.model_type)
        self._parameters = forward_parameters(model) - set(self._quirk.without)

    def for_one_graph(self) -> Iterator[Interface]:
        both = {"input_ids", "pixel_values"} <= self._parameters
        towers = self._task.inputs in ("towers", "queries") or hasattr(self._model, "get_text_features")
        if both and towers:
            image_batch = self._quirk.image_batch_axis
            text = self._text(self._model, self._config.get_text_config(), "text_batch_size", "sequence_length")
            if self._task.inputs == "queries":
                queries = replace(text.axes["text_batch_size"], per=image_batch, size=2 * self._batch.size)
                text += Interface(axes={"text_batch_size": queries})
            yield from (text + image for image in self._images(image_batch))
            return
        if both and self._task.inputs == "question":
            text = self._text(self._model, self._config.get_text_config(), "batch_size", "sequence_length")
            yield from (text + image for image in self._images("batch_size"))
            return
        for main in self._main_inputs(self._model, "sequence_length"):
            yield main + point_prompts(main, self._shapes) if self._task.inputs == "points" else main
            if both and self._model.main_input_name == "input_ids":
                yield from (main + image for image in self._images("batch_size"))
            if "decoder_input_ids" in self._parameters:
                yield main + self._decoder_tokens()

    def for_tower(self) -> Iterator[Interface]:
        if self._task.tower == "image":
            return self._images("batch_size")
        return iter([self._text(self._model, self._config.get_text_config(), "batch_size", "sequence_length")])

    def for_decoder(self) -> Iterator[Interface]:
        network, config = language_model_of(self._model), self._config.get_text_config()
        text = self._text(network, config, "batch_size", "sequence_length", framed=False)
        inputs = [spec for spec in text.inputs if spec.role in ("tokens", "mask")]
        if "position_ids" in self._parameters:
            inputs.append(Input("position_ids", "int64", "positions", text.inputs[0].shape, optional=True))
        yield replace(text, inputs=tuple(inputs))

    def for_encoder_decoder(self) -> Iterator[Interface]:
        for main in self._main_inputs(self._model.get_encoder(), "encoder_sequence_length"):
            yield main + self._decoder_tokens()

    def _main_inputs(self, network: Any, length_name: str) -> Iterator[Interface]:
        name = getattr(network, "main_input_name", self._model.main_input_name)
        if name not in self._parameters:
            known = ("input_ids", "pixel_values", "input_values", "input_features", "past_values")
            name = next((each for each in known if each in self._parameters), name)
        if name == "pixel_values":
            yield from self._images("batch_size")
        elif name in AUDIO_INPUTS:
            yield from audio_interfaces(self._config, self._processors, self._shapes, name, length_name)
        elif name == "past_values" and hasattr(self._config, "context_length"):
            yield self._series()
        elif name == "input_ids":
            config = network.config if network is not self._model and hasattr(network, "config") else self._config
            yield self._text(network, config.get_text_config(encoder=True), "batch_size", length_name)

    def _images(self, batch: str) -> Iterator[Interface]:
        return image_interfaces(self._config, self._processors, self._shapes, batch)

    def _series(self) -> Interface:
        channels = getattr(self._config, "num_input_channels", None)
        shape = ("batch_size", self._config.context_length, *([channels] if channels else []))
        return Interface((Input("past_values", "float32", "values", shape, -3, 3),), {"batch_size": self._batch})

    def _text(self, network: Any, config: Any, batch: str, length: str, framed: bool = True) -> Interface:
        axes = {batch: self._batch}
        if self._task.inputs == "choices":
            axes["num_choices"] = Axis("batch", self._shapes.get("num_choices", _USUAL_CHOICES))
        axes[length] = text_axis(network, config, self._shapes.get("sequence_length", _USUAL_LENGTH))
        shape = tuple(axes)
        vocabulary = replace(self._vocabulary(config, framed), padding_position=padding_position(network))
        inputs = [Input("input_ids", "int64", "tokens", shape, vocabulary=vocabulary)]
        if "bbox" in self._parameters:
            extent = min(getattr(config, "max_2d_position_embeddings", 1001), 1001) - 1
            inputs.append(Input("bbox", "int64", "boxes", (*shape, 4), high=extent))
        if "attention_mask" in self._parameters:
            inputs.append(Input("attention_mask", "int64", "mask", shape))
        segments = getattr(config, "type_vocab_size", 0)
        has_segments = isinstance(segments, int) and segments > 1 and vocabulary.padding_position is None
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

        # A classifier on a decoder is padded on the left as often as not, whatever its tokenizer says.
        pools = self._task.pools_last_token and not self._config.is_encoder_decoder
        on_decoder = pools and any(getattr(module, "is_causal", False) for module in self._model.modules())
        left = on_decoder or getattr(tokenizer, "padding_side", "right") == "left"
        pad = pad if pad < size else 0
        return Vocabulary(size, pad, valid(prefix), valid(suffix), tuple(sorted(valid(special))), left)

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


def language_model_of(decoder: Any) -> Any:
    """The model itself, unless it has towers for images or audio too."""
    return decoder if decoder.config.get_text_config() is decoder.config else decoder.get_decoder()


def forward_parameters(model: Any) -> set[str]:
    """The names that `forward` takes.

    A subclass may hand on `**kwargs`, so its bases are searched until names appear.
    """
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
