"""Stand-ins for `len`, `int`, `float` and `math` in the model's files. Python's own make constants."""

import math
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from onnxproof.exporters.torch.own_code import is_own
from onnxproof.sources.pytorch import private_api


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _conversion(kind: type, symbolic: type, convert: Callable[[Any], Any], dtype: torch.dtype) -> type:
    """A class, since the code may give it to `isinstance` too."""

    class Converting(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, kind | symbolic)

        def __call__(cls, *values: Any, **options: Any) -> Any:
            value = values[0] if len(values) == 1 and not options else None
            if isinstance(value, torch.Tensor):
                return value.reshape(()).to(dtype) if private_api.is_jit_tracing() else convert(value.item())
            return convert(value) if isinstance(value, torch.SymInt | torch.SymFloat) else kind(*values, **options)

    return Converting(kind.__name__, (kind,), {})


def _square_root(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float().sqrt()
    return torch.sym_float(value) ** 0.5 if isinstance(value, torch.SymInt | torch.SymFloat) else math.sqrt(value)


def _rounding(name: str) -> Callable[[Any], Any]:
    return lambda x: getattr(x.float(), name)().long() if isinstance(x, torch.Tensor) else getattr(math, name)(x)


_MATH = {"sqrt": _square_root, "ceil": _rounding("ceil"), "floor": _rounding("floor")}
_BUILT_IN = {
    "len": _length,
    "int": _conversion(int, torch.SymInt, torch.sym_int, torch.int64),
    "float": _conversion(float, torch.SymFloat, torch.sym_float, torch.float32),
}
_IMPORTED = [
    (math, SimpleNamespace(**vars(math) | _MATH)),
    *((getattr(math, name), function) for name, function in _MATH.items()),
]


@contextmanager
def free_numbers(root: torch.nn.Module, files: Collection[str]) -> Iterator[None]:
    """In `files`, and in those that define the model's modules."""
    methods = (vars(kind).get("forward") for module in root.modules() for kind in type(module).__mro__)
    spaces = [getattr(method, "__globals__", {}) for method in methods]
    loaded = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()) if files)
    spaces += [space for space in loaded if space.get("__file__") in files]
    own = {id(space): space for space in spaces if space and is_own(str(space.get("__file__")))}
    changes = [(space, _stand_ins(space), dict(space)) for space in own.values()]
    for space, stand_ins, _ in changes:
        space.update(stand_ins)
    try:
        yield
    finally:
        for space, stand_ins, before in changes:
            for name in stand_ins:
                del space[name]
            space.update({name: before[name] for name in stand_ins if name in before})


def _stand_ins(space: dict[str, Any]) -> dict[str, Any]:
    imported = {name: ours for name, value in space.items() for theirs, ours in _IMPORTED if value is theirs}
    return {name: ours for name, ours in _BUILT_IN.items() if name not in space} | imported
