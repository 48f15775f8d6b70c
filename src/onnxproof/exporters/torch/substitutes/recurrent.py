"""RNN, GRU and LSTM at any length, and packed sequences. The tracer would unroll them, or stop at their lengths."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from onnxproof.exporters.torch.operators.recurrent import recurrent_layer
from onnxproof.sources.pytorch.private_api import assume

_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}  # ONNX's order, in PyTorch's numbers
_NOTE = "_onnxproof_padded"


def kernel(
    mode: str,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    """The function that a layer calls, such as `torch.lstm`."""
    if not isinstance(has_biases, bool) or (train and dropout):  # its other form, for packed sequences
        return NotImplemented
    count = len(params) // (num_layers * (1 + bidirectional))
    weights = [params[start : start + count] for start in range(0, len(params), count)]
    x = input.transpose(0, 1) if batch_first else input
    x, states = _layers(mode, x, [hx] if isinstance(hx, Tensor) else hx, weights, 1 + bidirectional)
    return x.transpose(0, 1) if batch_first else x, *states


def _layers(
    mode: str,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Sequence[Tensor]],
    directions: int,
    lengths: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """`x` is [time, batch, size]. `weights` has those of each direction of each layer."""
    lasts = []
    for start in range(0, len(weights), directions):
        own = [torch.stack(alike) for alike in zip(*weights[start : start + directions], strict=True)]
        first = [state[start : start + directions] for state in states]
        y, *last = (_projected_layer if len(own) % 2 else _layer)(mode, x, own, lengths, first)
        x = y.transpose(1, 2).reshape(y.shape[0], y.shape[2], directions * y.shape[3])
        lasts.append(last)
    return x, [torch.cat(alike) for alike in zip(*lasts, strict=True)]


def _layer(mode: str, x: Tensor, weights: list[Tensor], lengths: Tensor | None, states: list[Tensor]) -> Any:
    order = _GATES.get(mode, (0,))
    size = weights[0].shape[1] // len(order)
    w, r, *biases = (torch.cat([each[:, gate * size : (gate + 1) * size] for gate in order], 1) for each in weights)
    b = torch.cat(biases, 1) if biases else None
    return recurrent_layer(mode, x, w, r, b, None if lengths is None else lengths.int(), states)


def _projected_layer(mode: str, x: Tensor, weights: list[Tensor], lengths: Tensor | None, states: list[Tensor]) -> Any:
    """ONNX's LSTM has no projection, so that joins the recurrent matrix. The first state then comes as an input."""
    (w, r, *biases, projection), (hidden, cell) = weights, states
    time, ways = torch.arange(x.shape[0])[:, None, None], range(len(w))
    firsts = (time == 0, time + 1 == (x.shape[0] if lengths is None else lengths[:, None]))
    x = torch.cat([x, *(firsts[way] * hidden[way] for way in ways)], 2)
    w = torch.cat([w, *(r * (torch.arange(len(w)) == way)[:, None, None] for way in ways)], 2)
    y, hidden, cell = _layer(mode, x, [w, r @ projection, *biases], lengths, [torch.zeros_like(cell), cell])
    return y @ projection.mT, hidden @ projection.mT, cell


@dataclass(frozen=True)
class _Padded:
    """A packed sequence's `data` as [time, batch, ...], with the rows in the caller's order.

    Layers go from one of these to the next, so the graph packs only what the model itself reads.
    """

    values: Tensor
    lengths: Tensor
    order: Tensor

    @property
    def real(self) -> Tensor:
        return torch.arange(self.values.shape[0])[:, None] < self.lengths

    def data(self) -> Tensor:
        data = self.values.index_select(1, self.order)[self.real.index_select(1, self.order)]
        setattr(data, _NOTE, self)
        return data

    def holding(self, data: Tensor) -> "_Padded":
        """For `data` that the model may have made itself, as by looking up packed tokens."""
        if isinstance(known := getattr(data, _NOTE, None), _Padded):
            return known
        places = self.real.index_select(1, self.order)
        ranks = (places.flatten().cumsum(0) - 1).reshape(places.shape)
        return _Padded(data[ranks.index_select(1, self.order.argsort())], self.lengths, self.order)


def _padded(sequence: object) -> _Padded | None:
    known = getattr(sequence.batch_sizes, _NOTE, None) if isinstance(sequence, PackedSequence) else None
    return known.holding(sequence.data) if known and isinstance(sequence, PackedSequence) else None


def pack(input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> PackedSequence:
    values, lengths = input.transpose(0, 1) if batch_first else input, torch.as_tensor(lengths).long()
    order = torch.arange(values.shape[1]) if enforce_sorted else lengths.argsort(descending=True)
    padded = _Padded(values, lengths, order)
    batch_sizes = _up_to_longest(padded.real.sum(1), lengths)
    setattr(batch_sizes, _NOTE, padded)
    return PackedSequence(padded.data(), batch_sizes, *([] if enforce_sorted else [order, order.argsort()]))


def _up_to_longest(values: Tensor, lengths: Tensor) -> Tensor:
    longest: Any = lengths.max().item()
    assume(longest >= 1)
    return values.index_select(0, torch.arange(longest))


def unpack(
    sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> Any:
    if (padded := _padded(sequence)) is None:
        return NotImplemented
    values = padded.values
    values = values.masked_fill(~padded.real[(..., *[None] * (values.ndim - 2))], padding_value)
    if total_length is None:
        values = values.index_select(0, torch.arange(sequence.batch_sizes.shape[0]))
    else:
        longer = functional.pad(values, (*[0, 0] * (values.ndim - 1), 0, 1), value=padding_value)
        values = longer.index_select(0, torch.arange(total_length).clamp(max=values.shape[0]))
    return values.transpose(0, 1) if batch_first else values, padded.lengths


def forward_packed(layer: Any, input: Any, hx: Any = None) -> Any:
    if (padded := _padded(input)) is None:
        return NotImplemented
    x, weights = padded.values, layer.all_weights
    if hx is None:
        sizes = [layer.proj_size or layer.hidden_size, *[layer.hidden_size] * (layer.mode == "LSTM")]
        hx = [x.new_zeros(len(weights), x.shape[1], size) for size in sizes]
    first = [hx] if isinstance(hx, Tensor) else hx
    y, states = _layers(layer.mode, x, first, weights, 1 + layer.bidirectional, padded.lengths)
    result = PackedSequence(_Padded(y, padded.lengths, padded.order).data(), *input[1:])
    return result, tuple(states) if layer.mode == "LSTM" else states[0]
