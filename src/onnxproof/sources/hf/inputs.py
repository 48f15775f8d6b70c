"""The inputs that a model may want, from its task, `forward`, config and processors. The model then picks."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from onnxproof.core.signature import Axis, Input, Vocabulary
from onnxproof.core.tasks import TASKS
from onnxproof.sources.hf.interface import (
    AUDIO_INPUTS,
    Interface,
    audio_interfaces,
    batch_axis,
    has_offset_positions,
    image_interfaces,
    point_prompts,
    text_axis,
)
from onnxproof.sources.hf.processors import Processors
from onnxproof.sources.hf.quirks import quirk_of

_USUAL_LENGTH, _USUAL_CHOICES = 16, 4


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

    def for_decoder(self) -> Iterator[Interface]:
        text = self._text(self._model, self._config.get_text_config(), "batch_size", "sequence_length", framed=False)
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
