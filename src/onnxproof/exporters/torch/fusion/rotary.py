"""Replaces the model's functions that turn queries and keys by given cosines and sines with RotaryEmbedding.

The angles stay as the model computes them, so there is no table to run out, and any scaling of them holds.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from onnxproof.exporters.torch.fusion.calls import agrees, side_by_side
from onnxproof.sources.pytorch.private_api import replaced

_ANGLES = ("cos", "sin")
# How a model lays out its angles: each twice in a row, all twice over, or once.
_DISTINCT: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda table: table[..., : table.shape[-1] // 2],
    lambda table: table[..., ::2],
    lambda table: table,
)


@dataclass(frozen=True)
class _Form:
    heads_first: bool
    interleaved: bool
    distinct: Callable[[Tensor], Tensor]

    def heads(self, x: Tensor) -> Tensor:
        """To [rows, heads, tokens, size], and back."""
        return x if self.heads_first else x.transpose(1, 2)

    def fits(self, x: Tensor, cos: Tensor, sin: Tensor, result: Tensor) -> bool:
        x, cos, sin = self.heads(x), self.distinct(cos)[:, None], self.distinct(sin)[:, None]
        if x.shape[2] != cos.shape[2] or not 0 < (width := 2 * cos.shape[-1]) <= x.shape[-1]:
            return False
        pairs = x[..., :width].unflatten(-1, (-1, 2) if self.interleaved else (2, -1))
        axis = -1 if self.interleaved else -2
        first, second = pairs.unbind(axis)
        turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis).flatten(-2)
        expected = self.heads(torch.cat([turned, x[..., width:]], -1))
        return expected.shape == result.shape and agrees(expected, result)


_FORMS = [_Form(*each) for each in product((True, False), (False, True), _DISTINCT)]


class RotaryCalls:
    def __init__(self, standard_opset: int | None) -> None:
        self._standard_opset = standard_opset
        self._forms: list[_Form | None] = []
        self._upcoming: Iterator[_Form | None] | None = None  # None in the rehearsal
        self._is_inside = False

    @contextmanager
    def replaced(self, root: torch.nn.Module) -> Iterator[None]:
        names = {type(module).__module__ for module in root.modules()}
        files = [sys.modules[name] for name in names if name in sys.modules and not name.startswith("torch.")]
        with ExitStack() as stack:
            for file in files:
                for name, member in list(vars(file).items()):
                    # transformers makes a module of a function that a kernel may replace.
                    function = member.forward if isinstance(member, torch.nn.Module) else member
                    if _takes_angles(function):
                        stack.enter_context(replaced(file, name, partial(self._turn, function)))
            yield

    def start_trace(self) -> None:
        self._upcoming = iter(self._forms)

    def _turn(self, plain: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._is_inside:
            return plain(*arguments, **keywords)
        given = inspect.signature(plain).bind(*arguments, **keywords).arguments
        cos, sin = (given.pop(name, None) for name in _ANGLES)
        tensors = [each for each in given.values() if isinstance(each, Tensor) and each.ndim == 4]
        if self._upcoming is not None and (form := next(self._upcoming, None)):
            results = tuple(self._fused(x, cos, sin, form) for x in tensors)
            return results if len(results) > 1 else results[0]
        with replaced(self, "_is_inside", True):
            result = plain(*arguments, **keywords)
        if self._upcoming is None:
            self._forms.append(_form_of(tensors, cos, sin, result))
        return result

    def _fused(self, x: Tensor, cos: Any, sin: Any, form: _Form) -> Tensor:
        x = form.heads(x)
        rows, heads, tokens, size = x.shape
        angles = [form.distinct(each).expand(rows, -1, -1) for each in (cos, sin)]
        count = angles[0].shape[-1]
        if not self._standard_opset:  # that operator looks angles up, so each token gets a row of the table
            angles = [torch.arange(rows * tokens).reshape(rows, tokens), *(each.reshape(-1, count) for each in angles)]
        result = torch.onnx.ops.symbolic(
            "RotaryEmbedding" if self._standard_opset else "com.microsoft::RotaryEmbedding",
            [side_by_side(x), *angles],
            {"num_heads": heads, "interleaved": int(form.interleaved), "rotary_embedding_dim": 2 * count},
            dtype=torch.float32,
            shape=(rows, tokens, heads * size),
            version=self._standard_opset or 1,
        )
        return form.heads(result.reshape(rows, tokens, heads, size).transpose(1, 2))


def _takes_angles(function: object) -> bool:
    is_python = inspect.isfunction(function) or inspect.ismethod(function)
    return is_python and set(_ANGLES) <= inspect.signature(function).parameters.keys()  # type: ignore[arg-type]


def _form_of(tensors: list[Tensor], cos: object, sin: object, result: Any) -> _Form | None:
    results = result if len(tensors) > 1 and isinstance(result, tuple) else [result]
    if not (isinstance(cos, Tensor) and isinstance(sin, Tensor) and cos.ndim == 3 and len(results) == len(tensors)):
        return None
    if not all(isinstance(each, Tensor) for each in results):
        return None
    pairs = list(zip(tensors, results, strict=True))
    return next((form for form in _FORMS if all(form.fits(x, cos, sin, turned) for x, turned in pairs)), None)
