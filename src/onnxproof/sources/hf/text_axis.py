"""The length axis of a text model: its limit, its landmarks, and what attention costs along it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from onnxproof.core.signature import Axis, Landmark

_WINDOW_FIELD = re.compile(
    r"(\w+_)?(window|window_size|block_size|chunk_length|local_attention|local_radius)|attention_chunk_size|floor_scale"
    r"|relative_attention_max_distance|max_relative_positions|position_buckets|index_topk"
)
_POSITION_TABLE = re.compile(r"pos|wpe")
_SOFTMAX_WORK_PER_SCORE = 300  # several passes through memory, in the operations that would take as long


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
    per_layer = 4 * _first_size(config, "hidden_size", 64) + _SOFTMAX_WORK_PER_SCORE * heads
    return Axis(
        "length",
        min(size, maximum or size),
        maximum=maximum,
        landmarks=tuple(landmarks),
        pair_work=per_layer * _first_size(config, "num_hidden_layers", 1),
        pair_bytes=4 * heads,
    )


def has_offset_positions(network: torch.nn.Module) -> bool:
    """Whether positions start after the padding id, as in RoBERTa, which uses no segment ids either."""
    return any(
        isinstance(module, torch.nn.Embedding) and module.padding_idx is not None and "position" in name
        for name, module in network.named_modules()
    )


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
    if not isinstance(parameters, Mapping):
        return
    for name, value in parameters.items():
        if name == "original_max_position_embeddings" and _is_size(value):
            yield Landmark(value, "rotary", name)
        yield from _rotary_limits(value)


def _is_size(value: object) -> bool:
    return isinstance(value, int) and value > 1


def _first_size(config: Any, name: str, default: int) -> int:
    value = getattr(config, name, None)
    return value if isinstance(value, int) and value > 0 else default
