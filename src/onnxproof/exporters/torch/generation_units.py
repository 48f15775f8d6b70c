"""The units of generative models, with the cache as flat inputs and outputs under the names that clients know."""

from typing import Any

import torch
from transformers import cache_utils
from transformers.modeling_outputs import BaseModelOutput

from onnxproof.core import graph_names as names
from onnxproof.core.signature import Signature
from onnxproof.exporters.faults import TraceError
from onnxproof.exporters.torch.capture import Axes, Unit, example_inputs, input_axes
from onnxproof.exporters.torch.flat_cache import FlatCache, unknown_kinds
from onnxproof.exporters.torch.patches.recurrent import is_state_space
from onnxproof.sources.hf.caches import cache_keyword, cache_of
from onnxproof.sources.hf.original import DecoderOriginal, EncoderDecoderOriginal, TransformersOriginal
from onnxproof.sources.hf.quirks import quirk_of
from onnxproof.sources.pytorch.original import Tensors

_ROUNDING = 1e-3  # of the largest logit


def decoder_with_cache(original: DecoderOriginal, signature: Signature) -> Unit:
    """A decoder for all steps. The prompt comes on keys and values of no length, and on states of zeros."""
    if not signature.media:
        signature = signature.without(quirk_of(original.model.config.model_type).without_on_cache)
    examples, axes = example_inputs(signature), input_axes(signature)
    past_length, length = _split(examples["input_ids"].shape[1])
    prompt = {name: tensor[:, :past_length] for name, tensor in examples.items()}
    own = _own_cache(_decode(original, prompt, None), signature, states=True)
    flat = FlatCache(own, "ssm" if any(map(is_state_space, original.module.modules())) else "recurrent")
    first = _decode(original, prompt, flat.holding({}))
    past = {name: tensor.contiguous() for name, tensor in flat.entries(cache_of(first), names.PAST).items()}
    growing = [name for name in past if name.startswith(names.PAST)]
    if len(growing) < len(past):
        zeros = {name: each[:, :, :0] if name in growing else torch.zeros_like(each) for name, each in past.items()}
        _require_same(_decode(original, prompt, flat.holding(zeros)).logits, first.logits, signature)
    examples = {
        name: _columns(tensor, length + past_length * (name == "attention_mask")) for name, tensor in examples.items()
    }
    total = "past_sequence_length + sequence_length" if growing else "total_sequence_length"
    if "attention_mask" in axes:
        axes["attention_mask"] = ("batch_size", total)

    def forward(inputs: Tensors) -> Tensors:
        given, new = {name: inputs[name] for name in examples}, inputs["input_ids"].shape[1]
        mask = given.get("attention_mask")
        so_far = mask.shape[1] - new if mask is not None else inputs[growing[0]].shape[2] if growing else 0
        if mask is not None and not growing:  # without attention, a model takes the mask of its new tokens alone
            given["attention_mask"] = mask[:, torch.arange(new) + so_far]
        cache = flat.holding({name: inputs[name] for name in past}, so_far)
        return {"logits": _decode(original, given, cache).logits, **flat.entries(cache, names.PRESENT)}

    def axes_of(name: str, length: str) -> Axes:
        return _cache_axes(length) if name in growing else ("batch_size", *[None] * (past[name].ndim - 1))

    return Unit(
        forward,
        examples | past,
        axes | {name: axes_of(name, "past_sequence_length") for name in past},
        {names.present_name(name): axes_of(name, total) for name in past},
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
        asked: dict[str, Any] = {"output_attentions": True} if original.gives_attentions else {}
        return _decode(original, given | masks | asked, cache, cached)

    if not signature.decoding.cached:
        return Unit(lambda inputs: {"logits": decode(inputs, None, cached=False).logits}, examples, axes)

    past_length, length = _split(tokens.shape[1])
    prompt = examples | {"input_ids": tokens[:, :past_length]}
    own = _own_cache(decode(prompt, None), signature, states=False)
    text_config = getattr(original.model.config, "decoder", None)
    is_wrapped = text_config is not None and not hasattr(text_config, "decoder_layers")
    keeps_cross = not (is_wrapped and quirk_of(original.model.config.model_type).wraps_decoder)
    flat, crossed = FlatCache(own, part=".decoder" if keeps_cross else ""), FlatCache(own, part=".encoder")
    first = decode(prompt, cache_utils.EncoderDecoderCache(cache_utils.DynamicCache(), cache_utils.DynamicCache()))
    past = flat.entries(cache_of(first).self_attention_cache, names.PAST)

    def forward(inputs: Tensors) -> Tensors:
        cache = cache_utils.EncoderDecoderCache(flat.holding(inputs), cache_utils.DynamicCache())
        result = decode(inputs, cache)
        present = list(flat.entries(cache.self_attention_cache, names.PRESENT).items())
        if keeps_cross:
            present += crossed.entries(cache.cross_attention_cache, names.PRESENT).items()
        layers = enumerate(result.get(names.CROSS_ATTENTIONS) or ())
        present += [(f"{names.CROSS_ATTENTIONS}.{index}", weights) for index, weights in layers]
        return {"logits": result.logits, **dict(sorted(present, key=lambda entry: int(entry[0].split(".")[1])))}

    total = _cache_axes("past_decoder_sequence_length + decoder_sequence_length")
    presents = [names.present_name(name) for name in past]
    cross = {name.replace(".decoder.", ".encoder."): _cache_axes("encoder_sequence_length") for name in presents}
    return Unit(
        forward,
        examples | {"input_ids": _columns(tokens, length)} | past,
        axes | dict.fromkeys(past, _cache_axes("past_decoder_sequence_length")),
        cross | dict.fromkeys(presents, total),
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


def _own_cache(result: Any, signature: Signature, *, states: bool) -> Any:
    cache = cache_of(result)
    cache = getattr(cache, "self_attention_cache", cache)
    if kinds := unknown_kinds(cache, states=states):
        raise _refusal(f"This model's cache is of the kind {', '.join(kinds)}, which cannot be exported", signature)
    return cache


def _require_same(on_zeros: torch.Tensor, on_nothing: torch.Tensor, signature: Signature) -> None:
    if (on_zeros - on_nothing).abs().max() > _ROUNDING * on_nothing.abs().max():
        raise _refusal("This model's state does not start as zeros, which is all that a client can feed", signature)


def _refusal(cause: str, signature: Signature) -> TraceError:
    return TraceError(f"{cause}. It exports without a cache: --task {signature.task}")
