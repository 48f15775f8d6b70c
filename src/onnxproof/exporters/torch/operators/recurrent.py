"""One layer of an RNN, GRU or LSTM as a PyTorch operator, which is traced as one node whatever the length."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import FLOAT, INT32, opset18
from torch import Tensor

op: Any = opset18


@torch.library.custom_op("onnxproof::recurrent_layer", mutates_args=())
def recurrent_layer(
    mode: str, x: Tensor, w: Tensor, r: Tensor, b: Tensor | None, lengths: Tensor | None, states: list[Tensor]
) -> list[Tensor]:
    """ONNX's operator, in its layouts and its order of gates. `mode` is that of `torch.nn.RNNBase`."""
    (steps, rows, _), (directions, gates, size) = x.shape, r.shape
    biases = (x.new_zeros(directions, 2 * gates) if b is None else b).chunk(2, dim=1)
    result, last = x.new_zeros(steps, directions, rows, size), [state.clone() for state in states]
    for way in range(directions):
        for time in reversed(range(steps)) if way else range(steps):
            live = torch.arange(rows) if lengths is None else (lengths > time).nonzero()[:, 0]
            before = [state[way, live] for state in last]
            given, carried = x[time, live] @ w[way].T + biases[0][way], before[0] @ r[way].T + biases[1][way]
            for state, after in zip(last, _step(mode, given, carried, before), strict=True):
                state[way, live] = after
            result[time, way, live] = last[0][way, live]
    return [result, *last]


def _step(mode: str, given: Tensor, carried: Tensor, states: list[Tensor]) -> list[Tensor]:
    total = given + carried
    if mode == "LSTM":
        write, read, keep, new = total.chunk(4, dim=1)
        cell = keep.sigmoid() * states[1] + write.sigmoid() * new.tanh()
        return [read.sigmoid() * cell.tanh(), cell]
    if mode == "GRU":
        keep, reset, _ = total.sigmoid().chunk(3, dim=1)
        new = given.chunk(3, dim=1)[2] + reset * carried.chunk(3, dim=1)[2]
        return [new.tanh().lerp(states[0], keep)]
    return [total.relu() if mode == "RNN_RELU" else total.tanh()]


@recurrent_layer.register_fake
def _shapes(mode: str, x: Tensor, w: Tensor, r: Tensor, b: object, lengths: object, states: list[Tensor]) -> Any:
    directions, _, size = r.shape
    return [x.new_empty(x.shape[0], directions, x.shape[1], size), *(each.new_empty(each.shape) for each in states)]


def _node(mode: str, x: FLOAT, w: FLOAT, r: FLOAT, b: FLOAT | None, lengths: INT32 | None, states: Any) -> Any:
    weight: Any = r
    directions, _, size = weight.shape
    inputs = x, w, r, b, lengths, *states
    shared = {"hidden_size": size, "direction": "bidirectional" if directions == 2 else "forward"}
    if mode == "LSTM":
        return op.LSTM(*inputs, **shared)
    if mode == "GRU":
        return op.GRU(*inputs, **shared, linear_before_reset=1)
    return op.RNN(*inputs, **shared, activations=["Relu" if mode == "RNN_RELU" else "Tanh"] * directions)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {torch.ops.onnxproof.recurrent_layer.default: _node}
