"""The substitutes, and how a traced model comes to call them. A new one is a function and a row.

A substitute has the parameters of the function that it stands in for. Where it lacks one that a call gives, or
returns `NotImplemented`, the function itself is traced.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from onnxproof.exporters.torch.substitutes import (
    arithmetic,
    detectors,
    indexing,
    losses,
    matrices,
    pooling,
    ranking,
    recurrent,
    special,
    spectra,
)

Function = Callable[..., Any]
_RANKS = (1, 2, 3)

# By name, for a function of `torch` or `torch.nn.functional`, the method, the in-place method and the operator alike.
OPERATORS: dict[str, Function] = {
    # The trace would fix a size.
    **{f"adaptive_avg_pool{rank}d": partial(pooling.adaptive_average, rank) for rank in _RANKS},
    **{f"adaptive_max_pool{rank}d": partial(pooling.adaptive_maximum, rank) for rank in _RANKS},
    **{f"avg_pool{rank}d": partial(pooling.average, rank) for rank in _RANKS},
    **{f"max_pool{rank}d": partial(pooling.maximum, rank) for rank in _RANKS},
    **{mode.lower(): partial(recurrent.kernel, mode) for mode in ("LSTM", "GRU", "RNN_TANH", "RNN_RELU")},
    "affine_grid": matrices.affine_grid,
    "affine_grid_generator": matrices.affine_grid,
    "interpolate": pooling.interpolate,
    "kron": matrices.kron,
    "linspace": arithmetic.linspace,
    "one_hot": indexing.one_hot,
    "tensor_split": indexing.tensor_split,
    "tensordot": matrices.tensordot,
    # The translation is wrong for some values.
    "cross_entropy": losses.cross_entropy,
    "hamming_window": partial(spectra.window, np.hamming),
    "logaddexp": arithmetic.logaddexp,
    "scatter": partial(indexing.scatter, "scatter"),
    "scatter_add": partial(indexing.scatter, "scatter_add"),
    "scatter_reduce": indexing.scatter_reduce,
    "stft": spectra.stft,
    # There is no translation.
    "bartlett_window": partial(spectra.window, np.bartlett),
    "blackman_window": partial(spectra.window, np.blackman),
    "cdist": matrices.cdist,
    "copysign": arithmetic.copysign,
    "cummax": ranking.cummax,
    "cummin": ranking.cummin,
    "cumprod": arithmetic.cumprod,
    **dict.fromkeys(("digamma", "special_digamma", "special_psi"), special.digamma),
    **dict.fromkeys(("erfinv", "special_erfinv"), special.erfinv),
    **dict.fromkeys(("lgamma", "special_gammaln"), special.lgamma),
    "fft_fftshift": partial(spectra.shift, 1),
    "fft_ifftshift": partial(spectra.shift, -1),
    "fmax": arithmetic.fmax,
    "fmin": arithmetic.fmin,
    "hypot": arithmetic.hypot,
    "index_reduce": indexing.index_reduce,
    "inverse": matrices.inverse,
    "isin": indexing.isin,
    "istft": spectra.istft,
    "kaiser_window": spectra.kaiser_window,
    "kthvalue": ranking.kthvalue,
    "linalg_inv": matrices.inverse,
    "linalg_solve": matrices.solve,
    "masked_select": indexing.masked_select,
    "median": ranking.median,
    "quantile": ranking.quantile,
    "roll": indexing.roll,
    "rrelu": arithmetic.rrelu,
    "scaled_dot_product_attention": matrices.attention,
    "searchsorted": ranking.searchsorted,
}

# Python functions that branch on data, loop over it or fix a size, by module and name.
FUNCTIONS: dict[str, dict[str, Function]] = {
    # It compares the mask with a causal one only to choose a kernel. The mask itself is used all the same.
    "torch.nn.modules.transformer": {"_detect_is_causal_mask": lambda mask, is_causal=None, size=None: bool(is_causal)},
    "torch.nn.modules.rnn": {f"{kind}.forward": recurrent.forward_packed for kind in ("RNN", "GRU", "LSTM")},
    "torch.nn.utils.rnn": {"pack_padded_sequence": recurrent.pack, "pad_packed_sequence": recurrent.unpack},
    "torchvision.ops.boxes": {"batched_nms": detectors.batched_nms},
    "torchvision.ops.poolers": {"MultiScaleRoIAlign.forward": detectors.align_regions},
    "torchvision.models.detection._utils": {"BoxCoder.decode": detectors.decode_boxes},
    "torchvision.models.detection.roi_heads": {"paste_masks_in_image": detectors.paste_masks},
    "torchvision.models.detection.ssd": {"SSD.postprocess_detections": detectors.best_of_each_class},
    "torchvision.models.detection.transform": {
        "GeneralizedRCNNTransform.resize": detectors.resize,
        "GeneralizedRCNNTransform.batch_images": detectors.batch_images,
    },
}


@contextmanager
def substituted() -> Iterator[None]:
    with ExitStack() as stack:
        for module in FUNCTIONS.keys() & sys.modules.keys():
            for name, substitute in FUNCTIONS[module].items():
                stack.enter_context(_redirected(_function(module, name), substitute))
        with _Substituting():
            yield


def _function(module: str, name: str) -> object:
    try:
        return attrgetter(name)(sys.modules[module])
    except AttributeError:  # another release
        return None


class _Substituting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        substitute = OPERATORS.get(name.removesuffix("_"))
        result = _tried(substitute, args, kwargs or {}) if substitute else NotImplemented
        if result is NotImplemented:
            return func(*args, **(kwargs or {}))
        return torch.Tensor.copy_(args[0], result) if name.endswith("_") else result


def _tried(substitute: Function, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    options = {name: value for name, value in options.items() if name != "out" or value is not None}
    try:
        inspect.signature(substitute).bind(*arguments, **options)
    except TypeError:
        return NotImplemented
    return substitute(*arguments, **options)


@contextmanager
def _redirected(function: object, substitute: Function) -> Iterator[None]:
    """Swap the function's code, which also reaches those who imported it under a name of their own."""
    if not isinstance(function, FunctionType) or function.__closure__:
        yield
        return
    code, keywords = function.__code__, function.__kwdefaults__
    own = FunctionType(code, function.__globals__, argdefs=function.__defaults__)
    own.__kwdefaults__ = keywords

    def call(arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        result = _tried(substitute, arguments, options)
        return own(*arguments, **options) if result is NotImplemented else result

    function.__code__, function.__kwdefaults__ = _forward.__code__, {"redirect_to": call}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, keywords


def _forward(*arguments: Any, redirect_to: Function, **options: Any) -> Any:
    return redirect_to(arguments, options)
