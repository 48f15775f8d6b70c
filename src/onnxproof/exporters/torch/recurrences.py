"""Keeps the length free behind an LSTM or GRU. The tracer would unroll one to learn its shapes, and so fix them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch

from onnxproof.core.errors import OnnxproofError
from onnxproof.sources.pytorch.private_api import traced_as

_OPERATORS = {"LSTM": torch.ops.aten.lstm.input, "GRU": torch.ops.aten.gru.input}


@contextmanager
def recurrences_of_any_length() -> Iterator[None]:
    with traced_as(_OPERATORS["LSTM"], _shapes), traced_as(_OPERATORS["GRU"], _shapes):
        yield


def _shapes(x: torch.Tensor, state: torch.Tensor | Sequence[torch.Tensor], *settings: Any) -> tuple[torch.Tensor, ...]:
    states = [state] if isinstance(state, torch.Tensor) else state
    *_, bidirectional, batch_first = settings
    rows, length = x.shape[:2] if batch_first else (x.shape[1], x.shape[0])
    result = x.new_empty(length, rows, states[0].shape[2] * (1 + bidirectional))
    return result.transpose(0, 1) if batch_first else result, *(each.new_empty(each.shape) for each in states)


def require_recurrences(program: torch.export.ExportedProgram, model: ir.Model) -> None:
    """A translator that lacked the operator would take those shapes for its values."""
    kinds = {node.op_type for node in model.graph.all_nodes()}
    for kind, operator in _OPERATORS.items():
        calls = program.graph.find_nodes(op="call_function", target=operator)
        if kind not in kinds and any(result.users for call in calls for result in call.users):
            raise OnnxproofError(f"This release of onnxscript cannot translate the model's {kind}. Update it.")
