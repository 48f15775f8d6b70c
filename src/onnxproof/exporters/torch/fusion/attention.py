"""Replaces calls of transformers' attention interface, and the cache's update before each, by one operator."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import AttentionInterface

from onnxproof.exporters.torch.capture import Unit
from onnxproof.exporters.torch.fusion.calls import agrees, side_by_side
from onnxproof.sources.pytorch.original import Tensors
from onnxproof.sources.pytorch.private_api import replaced

_LOWEST = torch.finfo(torch.float32).min
_HEAD_MULTIPLE = 8
_NO_WINDOW = -1
_FAR = 1 << 17


@dataclass(frozen=True)
class _Update:
    """What a layer of the cache held, was given, and gave back: each as keys and values."""

    layer: Any
    past: tuple[Tensor, Tensor]
    new: tuple[Tensor, Tensor]
    whole: tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _Call:
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    scale: float
    softcap: float
    sinks: Tensor | None

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, *_: Any, **rest: Any) -> "_Call":
        scale, softcap = rest.get("scaling") or query.shape[-1] ** -0.5, rest.get("softcap") or 0
        return cls(query, key, value, attention_mask, float(scale), float(softcap), rest.get("s_aux"))

    @property
    def bias(self) -> Tensor | None:
        if self.mask is None:
            return None
        return torch.where(self.mask, 0.0, _LOWEST) if self.mask.dtype == torch.bool else self.mask


@dataclass(frozen=True)
class _Form:
    """`window` is None where the mask is more than causal order, a window and padding."""

    window: int | None


class AttentionCalls:
    """The model's own mask becomes the operator's bias, so any padding and any pattern is right.

    Clients that `pads_right` write over a row's padding. For them, where all layers allow it, the operator gets each
    row's length and no bias, and so never needs to know how long the cache's buffer is.
    """

    def __init__(self, standard_opset: int | None, *, pads_right: bool) -> None:
        self._standard_opset, self._goes_by_lengths = standard_opset, pads_right and not standard_opset
        self._forms: list[_Form | None] = []
        self._upcoming: Iterator[_Form | None] | None = None  # None in the rehearsal
        self._updates: list[_Update] = []
        self._fitting: list[Tensor] = []
        self._windows: list[tuple[Tensor, int | None]] = []
        self.obstacles: list[str] = []

    @contextmanager
    def replaced(self) -> Iterator[None]:
        update, get_interface = DynamicLayer.update, getattr(AttentionInterface, "get_interface", None)

        def noted_update(layer: Any, key_states: Tensor, value_states: Tensor, *more: Any, **keywords: Any) -> Any:
            past, whole = (layer.keys, layer.values), update(layer, key_states, value_states, *more, **keywords)
            self._updates.append(_Update(layer, past, (key_states, value_states), whole))
            return whole

        def interface(*arguments: Any, **keywords: Any) -> Callable[..., Any]:
            assert get_interface
            return partial(self._attend, get_interface(*arguments, **keywords))

        with replaced(DynamicLayer, "update", noted_update), replaced(AttentionInterface, "get_interface", interface):
            yield

    def rehearse(self, unit: Unit) -> None:
        with ExitStack() as stack:
            for name in ("sdpa", "eager"):
                ALL_MASK_ATTENTION_FUNCTIONS[name] = partial(self._noted_mask, ALL_MASK_ATTENTION_FUNCTIONS[name])
                stack.callback(ALL_MASK_ATTENTION_FUNCTIONS.pop, name)
            outputs = unit.forward(unit.examples)
        if "attention_mask" not in unit.examples:
            self._forms, self.obstacles = [], ["the model takes no attention mask"]
        keys = (tensor for name, tensor in outputs.items() if name.endswith(".key"))
        all_cached = all(any(each is fitting for fitting in self._fitting) for each in keys)
        self._goes_by_lengths &= all_cached and all(form and form.window is not None for form in self._forms)

    def start_trace(self, inputs: Tensors) -> None:
        self._upcoming, self._updates, self._inputs = iter(self._forms), [], inputs

    def _noted_mask(self, make: Callable[..., Any], **settings: Any) -> Any:
        mask = make(**settings | {"allow_is_causal_skip": False})
        self._windows.append((mask, _window(settings.get("mask_function"), settings.get("local_size"))))
        return mask

    def _attend(self, plain: Callable[..., Any], module: Any, *arguments: Any, **keywords: Any) -> Any:
        call = _Call.of(*arguments, **keywords)
        update = next((x for x in self._updates if x.whole[0] is call.key and x.whole[1] is call.value), None)
        self._updates = [each for each in self._updates if each is not update]
        if self._upcoming is not None and (form := next(self._upcoming, None)) and update:
            return self._fused(call, update, form), None
        result = plain(module, *arguments, **keywords)
        if self._upcoming is None:
            self._forms.append(self._form(call, update, result[0]))
        return result

    def _form(self, call: _Call, update: _Update | None, result: Tensor) -> _Form | None:
        if why := self._obstacle(call, update, result):
            self.obstacles = list(dict.fromkeys([*self.obstacles, why]))
            return None
        self._fitting.append(call.key)
        return _Form(next((window for mask, window in self._windows if mask is call.mask), None))

    def _obstacle(self, call: _Call, update: _Update | None, result: Tensor) -> str | None:
        size = call.query.shape[-1]
        if update is None or update.past[0] is None:
            return "the keys and values are not those of the layer's own cache"
        if self._standard_opset and call.sinks is not None:
            return "ONNX's Attention has no sinks, so use an opset below 23"
        if not self._standard_opset and (size % _HEAD_MULTIPLE or size != call.value.shape[-1]):
            return f"GroupQueryAttention needs one head size that is a multiple of {_HEAD_MULTIPLE}; try --opset 23"
        expected, attends = _as_the_operator(call)
        if expected.shape != result.shape or not agrees(expected * attends, result * attends):
            return "the layer computes more than causal attention"
        return None

    def _fused(self, call: _Call, update: _Update, form: _Form) -> Tensor:
        rows, heads, length, _ = call.query.shape
        inputs: list[Tensor | None] = [*map(side_by_side, (call.query, *update.new))]
        settings: dict[str, Any] = {"kv_num_heads": call.key.shape[1], "scale": call.scale}
        settings |= {"softcap": call.softcap} if call.softcap else {}
        if self._standard_opset:
            operator, inputs = "Attention", [*inputs, call.bias, *update.past]
            settings |= {"q_num_heads": heads, "is_causal": int(call.mask is None)}
        else:
            operator, inputs = "com.microsoft::GroupQueryAttention", [*inputs, *update.past, *self._lengths()]
            inputs += [None, None, None, None if self._goes_by_lengths else call.bias, call.sinks]
            settings |= {"num_heads": heads, "local_window_size": form.window or _NO_WINDOW}
        while inputs[-1] is None:
            inputs.pop()
        shapes = [(rows, length, heads * call.value.shape[-1]), call.key.shape, call.value.shape]
        result, update.layer.keys, update.layer.values = torch.onnx.ops.symbolic_multi_out(
            operator, inputs, settings, dtypes=[torch.float32] * 3, shapes=shapes, version=self._standard_opset or 1
        )
        return result.reshape(rows, length, heads, call.value.shape[-1])

    def _lengths(self) -> tuple[Tensor, Tensor]:
        """Each row's last position, and the total length. Both from the mask, since a shared buffer is longer."""
        mask = self._inputs["attention_mask"]
        columns = torch.full_like(mask, 1).sum(1)
        return ((mask.sum(1) if self._goes_by_lengths else columns) - 1).to(torch.int32), columns[0].to(torch.int32)


def _window(mask_function: Callable[..., Tensor] | None, size: int | None) -> int | None:
    """The window of a mask that is causal and no more, or 0 if it has none."""
    near = (size - 1, size, size + 1, 2 * size + 3) if size else ()
    queries, keys = torch.tensor([0, 1, 5, *near, _FAR])[:, None], torch.arange(max((_FAR, *near)) + 2)[None]
    try:
        seen = mask_function(torch.tensor(0), torch.tensor(0), queries, keys) if mask_function else None
    except (IndexError, RuntimeError):  # it looks its positions up in a table of the inputs
        return None
    causal = (keys <= queries) & (keys > queries - size if size else True)
    return (size or 0) if seen is not None and torch.equal(seen, causal) else None


def _as_the_operator(call: _Call) -> tuple[Tensor, Tensor]:
    """What the fused operator would give, as [rows, tokens, heads, size], and which tokens attend to anything."""
    groups = call.query.shape[1] // call.key.shape[1]
    keys, values = (each.repeat_interleave(groups, 1) for each in (call.key, call.value))
    scores = call.query @ keys.transpose(2, 3) * call.scale
    scores = torch.tanh(scores / call.softcap) * call.softcap if call.softcap else scores
    length, total = scores.shape[2:]
    scores = scores if call.bias is None else scores + call.bias
    scores = scores.masked_fill(~torch.ones(length, total, dtype=torch.bool).tril(total - length), _LOWEST)
    attends = (scores > _LOWEST / 2).any(-1, keepdim=True)
    if call.sinks is not None:
        scores = torch.cat([scores, call.sinks.reshape(1, -1, 1, 1).expand_as(attends)], -1)
    return (scores.softmax(-1)[..., :total] @ values).transpose(1, 2), attends.transpose(1, 2)
