"""From inputs with open dimensions to axes with their ranges."""

from collections.abc import Iterable
from dataclasses import replace

from onnxproof.cases.input_search import InputSearch
from onnxproof.cases.probes import one_row
from onnxproof.core.signature import Landmark, Signature
from onnxproof.sources.onnx.side_files import SideFiles

_MOST_TRIAL_WORK = 60e9
_MOST_TRIAL_BYTES = 1 << 28
_LARGEST_OFFSET = 2  # RoBERTa and BART leave the first rows of their position tables unused
_WINDOW_FIELDS = ("sliding_window", "window_size", "local_attention", "relative_attention_max_distance")
_LIMIT_FIELDS = ("max_position_embeddings", "n_positions", "max_target_positions")


def with_limits(signature: Signature, trials: InputSearch, tables: Iterable[int], side: SideFiles) -> Signature:
    """A table or a config field bounds a length only if the graph refuses a longer one."""
    bounds = dict.fromkeys(tables, "a table in the graph")
    bounds |= {size: field for field in _LIMIT_FIELDS for size in side.numbers(field)}
    windows = [Landmark(size, "window", field) for field in _WINDOW_FIELDS for size in side.numbers(field) if size > 1]
    axes = dict(signature.axes)
    for name, axis in signature.dynamic_axes.items():
        if axis.kind != "length":
            continue
        landmarks = windows if any(spec.vocabulary and name in spec.shape for spec in signature.inputs) else []
        maximum = None
        for size in sorted(size for size in bounds if size >= axis.size):
            sizes = one_row(signature) | {name: size + 1}
            too_long = signature.estimate_attention_bytes(sizes) > _MOST_TRIAL_BYTES
            if too_long or signature.estimate_work(sizes) > _MOST_TRIAL_WORK:
                landmarks = [*landmarks, Landmark(size, "limit", bounds[size])]
            elif maximum := _longest(signature, trials, name, size):
                landmarks = [*landmarks, Landmark(maximum, "limit", bounds[size])]
                break
            elif bounds[size] in _LIMIT_FIELDS:
                landmarks = [*landmarks, Landmark(size, "rotary", bounds[size])]
        axes[name] = replace(axis, maximum=maximum, landmarks=tuple(landmarks))
    return replace(signature, axes=axes)


def _longest(signature: Signature, trials: InputSearch, name: str, bound: int) -> int | None:
    def accepts(size: int) -> bool:
        return trials.result(signature.usual_sizes | one_row(signature) | {name: size}, signature.inputs) is not None

    if accepts(bound + signature.axes[name].multiple):
        return None
    return next((size for size in range(bound, bound - _LARGEST_OFFSET - 1, -1) if accepts(size)), None)
