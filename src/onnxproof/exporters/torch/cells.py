"""Recurrent cells for torch.jit.script, whose exporter cannot translate PyTorch's own inside a loop."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn.functional import linear


class _Cell(torch.nn.Module):
    def __init__(self, cell: torch.nn.RNNCellBase) -> None:
        super().__init__()
        self.weight_ih, self.weight_hh, self.hidden_size = cell.weight_ih, cell.weight_hh, cell.hidden_size
        self.bias_ih, self.bias_hh = cell.bias_ih, cell.bias_hh
        self.input_size, self.is_relu = cell.input_size, getattr(cell, "nonlinearity", None) == "relu"


class _RnnCell(_Cell):
    def forward(self, x: torch.Tensor, h: torch.Tensor) -> torch.Tensor:
        total = linear(x, self.weight_ih, self.bias_ih) + linear(h, self.weight_hh, self.bias_hh)
        return total.relu() if self.is_relu else total.tanh()


class _GruCell(_Cell):
    def forward(self, x: torch.Tensor, h: torch.Tensor) -> torch.Tensor:
        given, held, size = (
            linear(x, self.weight_ih, self.bias_ih),
            linear(h, self.weight_hh, self.bias_hh),
            self.hidden_size,
        )
        gates = (given[:, : 2 * size] + held[:, : 2 * size]).sigmoid()
        new = (given[:, 2 * size :] + gates[:, :size] * held[:, 2 * size :]).tanh()
        return new + gates[:, size:] * (h - new)


class _LstmCell(_Cell):
    def forward(self, x: torch.Tensor, state: tuple[torch.Tensor, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        total = linear(x, self.weight_ih, self.bias_ih) + linear(state[0], self.weight_hh, self.bias_hh)
        gates, size = total.sigmoid(), self.hidden_size
        c = gates[:, size : 2 * size] * state[1] + gates[:, :size] * total[:, 2 * size : 3 * size].tanh()
        return gates[:, 3 * size :] * c.tanh(), c


_PLAIN: dict[type, type[_Cell]] = {torch.nn.RNNCell: _RnnCell, torch.nn.GRUCell: _GruCell, torch.nn.LSTMCell: _LstmCell}


@contextmanager
def plain_cells(root: torch.nn.Module) -> Iterator[None]:
    """They share the weights and their names."""
    children = ((parent, *child) for parent in root.modules() for child in parent.named_children())
    cells = [(parent, name, cell) for parent, name, cell in children if isinstance(cell, torch.nn.RNNCellBase)]
    for parent, name, cell in cells:
        setattr(parent, name, _PLAIN[type(cell)](cell) if type(cell) in _PLAIN else cell)
    try:
        yield
    finally:
        for parent, name, cell in cells:
            setattr(parent, name, cell)
