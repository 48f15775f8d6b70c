"""The units of generative models, with the KV cache as flat inputs and outputs under Optimum's names."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Signature
from onnxproof.exporters.torch.capture import Axes, Unit, example_inputs, input_axes
from onnxproof.sources.hf.caches import PLAIN_LAYERS, cache_keyword, cache_of
from onnxproof.sources.hf.original import DecoderOriginal, EncoderDecoderOriginal, TransformersOriginal
from onnxproof.sources.hf.quirks import quirk_of
from onnxproof.sources.pytorch.original import Tensors


def decoder_with_cache(original: DecoderOriginal, signature: Signature) -> Unit:
    """A decoder for all steps. Its KV cache keeps every position, so that a sliding window is only a mask."""
    examples, axes = example_inputs(signature), input_axes(signature)
    past_length, length = _split(examples["input_ids"].shape[1])
    prompt = {name: tensor[:, :past_length] for name, tensor in examples.items()}
    _require_plain_cache(_decode(original, prompt, None), signature)
    past = dict(_entries(cache_of(_decode(original, prompt, cache_utils.DynamicCache())), names.PAST, ""))
    examples = {
        name: _columns(tensor, length + past_length * (name == "attention_mask")) for name, tensor in examples.items()
    }
    total = "past_sequence_length + sequence_length"
    if "attention_mask" in axes:
        axes["attention_mask"] = ("batch_size", total)

    def forward(inputs: Tensors) -> Tensors:
        cache = _filled([inputs[name] for name in past])
        result = _decode(original, {name: inputs[name] for name in examples}, cache)
        return {"logits": result.logits, **dict(_entries(cache, names.PRESENT, ""))}

    return Unit(
        forward,
        examples | past,
        axes | dict.fromkeys(past, _cache_axes("past_sequence_length")),
        {_present(name): _cache_axes(total) for name in past},
    )


def encoder(original: EncoderDecoderOriginal, signature: Signature) -> Unit:
    source = signature.without([names.DECODER_TOKENS])
    examples = {name: tensor for name, tensor in example_inputs(signature).items() if name != names.DECODER_TOKENS}
    return Unit(lambda inputs: {"last_hidden_state": _encode(original, inputs)}, examples, input_axes(source))


def decoder_of_encoder(original: EncoderDecoderOriginal, signature: Signature) -> Unit:
    """A decoder that takes the self-attention KV cache and computes the cross-attention one."""
    assert signature.decoding
    source, axes = example_inputs(signature), input_axes(signature)
    tokens, mask = source.pop(names.DECODER_TOKENS), source.get("attention_mask")
    hidden = _encode(original, {name: tensor[:1] for name, tensor in source.items()})
    hidden = hidden.expand(len(tokens), -1, -1).contiguous()
    batch = axes[names.DECODER_TOKENS][0]
    varies = any(any(axes[name][1:]) for name in source)
    states = (batch, "encoder_sequence_length" if varies else None)
    examples = {"input_ids": tokens, names.ENCODER_STATES: hidden}
    axes = {"input_ids": axes[names.DECODER_TOKENS], names.ENCODER_STATES: (*states, None)}
    if mask is not None:
        examples[names.ENCODER_MASK], axes[names.ENCODER_MASK] = mask, states

    def decode(inputs: Tensors, cache: Any, cached: bool = True) -> Any:
        encoded: Any = BaseModelOutput(last_hidden_state=inputs[names.ENCODER_STATES])
        encoded.router_logits = encoded.attention_mask = None  # some models read these from their encoder's result
        given = {names.DECODER_TOKENS: inputs["input_ids"], "encoder_outputs": encoded}
        masks = {"attention_mask": inputs[names.ENCODER_MASK]} if names.ENCODER_MASK in inputs else {}
        return _decode(original, given | masks, cache, cached)

    if not signature.decoding.cached:
        return Unit(lambda inputs: {"logits": decode(inputs, None, cached=False).logits}, examples, axes)

    past_length, length = _split(tokens.shape[1])
    prompt = examples | {"input_ids": tokens[:, :past_length]}
    _require_plain_cache(decode(prompt, None), signature)
    text_config = getattr(original.model.config, "decoder", None)
    is_wrapped = text_config is not None and not hasattr(text_config, "decoder_layers")
    keeps_cross = not (is_wrapped and quirk_of(original.model.config.model_type).wraps_decoder)
    own = ".decoder" if keeps_cross else ""
    first = decode(prompt, cache_utils.EncoderDecoderCache(cache_utils.DynamicCache(), cache_utils.DynamicCache()))
    past = dict(_entries(cache_of(first).self_attention_cache, names.PAST, own))

    def forward(inputs: Tensors) -> Tensors:
        cache = cache_utils.EncoderDecoderCache(_filled([inputs[name] for name in past]), cache_utils.DynamicCache())
        logits = decode(inputs, cache).logits
        present = list(_entries(cache.self_attention_cache, names.PRESENT, own))
        if keeps_cross:
            present += _entries(cache.cross_attention_cache, names.PRESENT, ".encoder")
        return {"logits": logits, **dict(sorted(present, key=lambda entry: int(entry[0].split(".")[1])))}

    total = _cache_axes("past_decoder_sequence_length + decoder_sequence_length")
    cross = {_present(name).replace(".decoder.", ".encoder."): _cache_axes("encoder_sequence_length") for name in past}
    return Unit(
        forward,
        examples | {"input_ids": _columns(tokens, length)} | past,
        axes | dict.fromkeys(past, _cache_axes("past_decoder_sequence_length")),
        cross | {_present(name): total for name in past},
    )


def _encode(original: EncoderDecoderOriginal, inputs: Tensors) -> torch.Tensor:
    hidden: torch.Tensor = original.model.get_encoder()(**inputs, return_dict=True)[0]
    return hidden


def _decode(original: TransformersOriginal, inputs: Tensors, cache: Any, cached: bool = True) -> Any:
    """The reference makes its own calls: a mistake in one that both shared would agree with itself."""
    return original.model(**inputs, **{cache_keyword(original.model): cache}, use_cache=cached, return_dict=True)


def _split(length: int) -> tuple[int, int]:
    """The lengths of the past and of the new tokens to trace with: unequal, and neither 1."""
    past = max(length * 2 // 5, 2)
    return past, max(length - past, past + 1)


def _columns(tensor: torch.Tensor, count: int) -> torch.Tensor:
    return tensor[:, torch.arange(count).clamp(max=tensor.shape[1] - 1)].contiguous()


def _cache_axes(length: str) -> Axes:
    return "batch_size", None, length, None


def _present(past_name: str) -> str:
    return past_name.replace(names.PAST, names.PRESENT, 1)


def _entries(cache: Any, prefix: str, part: str) -> Iterator[tuple[str, torch.Tensor]]:
    for index, layer in enumerate(cache.layers):
        yield f"{prefix}.{index}{part}.key", layer.keys
        yield f"{prefix}.{index}{part}.value", layer.values


def _filled(tensors: list[torch.Tensor]) -> Any:
    cache = cache_utils.DynamicCache()
    for index, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys[:1, :, :1], values[:1, :, :1], index)  # makes the layer; what it holds is then replaced
        cache.layers[index].keys, cache.layers[index].values = keys, values
    return cache


def _require_plain_cache(result: Any, signature: Signature) -> None:
    cache = cache_of(result)
    cache = getattr(cache, "self_attention_cache", cache)
    if type(cache) is cache_utils.DynamicCache:
        kinds = sorted({type(layer).__name__ for layer in cache.layers if type(layer) not in PLAIN_LAYERS})
    else:
        kinds = ["none" if cache is None else type(cache).__name__]
    if kinds:
        is_state = any("Linear" in kind for kind in kinds)
        recurrent = " (the state of state-space or linear-attention layers)" if is_state else ""
        raise OnnxproofError(
            f"This model's cache is of the kind {', '.join(kinds)}{recurrent}, and only keys and values can be "
            f"exported. Export it without a cache: --task {signature.task}"
        )
