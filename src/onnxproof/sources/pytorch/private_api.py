"""Every private name of PyTorch that onnxproof uses, since any release may remove one.

Each is looked up when it is needed. One that only buys speed or a better message has a fallback, and any other
stops only the feature that needs it.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from operator import attrgetter
from pkgutil import resolve_name
from types import FrameType
from typing import Any

import torch

from onnxproof.core.errors import OnnxproofError

# Operators, for `aten`.
CAST = "_to_copy.default"
INFERENCE_BATCH_NORM = "_native_batch_norm_legit_no_training.default"
WEIGHT_NORM = "_weight_norm.default"
TYPE_CHECK = "_assert_tensor_metadata.default"
SIZE_CHECK = "_assert_scalar.default"
CONJUGATE, NEGATIVE_VIEW, UNSAFE_VIEW = "_conj.default", "_neg_view.default", "_unsafe_view.default"
FOURIER_TRANSFORMS = ("_fft_c2c.default", "_fft_c2r.default", "_fft_r2c.default")

_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
_REGISTRY = "torch.onnx._internal.exporter._registration:ONNXRegistry"
_SIZE_NODE = "torch.fx.experimental.sym_node:SymNode"
_SHAPE_CONFIG = "torch.fx.experimental._config"


def _find(name: str) -> Any:
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _lacking(name: str, purpose: str) -> OnnxproofError:
    return OnnxproofError(
        f"PyTorch {torch.__version__} lacks {name.replace(':', '.')}, which onnxproof needs to {purpose}. "
        "Update onnxproof, or install torch 2.14."
    )


def _require(name: str, purpose: str) -> Any:
    if (found := _find(name)) is None:
        raise _lacking(name, purpose)
    return found


def _of_size(size: torch.SymInt | torch.SymBool, path: str) -> Any:
    try:
        return attrgetter(f"node.{path}")(size)
    except AttributeError as error:
        raise _lacking(f"SymInt.node.{path}", "follow dynamic sizes") from error


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of an object, class or module for a while."""
    own = vars(owner)
    was_own, before = name in own, own.get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


def aten(name: str) -> Any:
    """The operator of a name such as `add.Tensor`, or None."""
    return _find(f"torch.ops:aten.{name}")


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def attributes_of(module: torch.nn.Module) -> dict[str, Any]:
    """Its own public attributes, parameters and buffers."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return public | dict(module._parameters.items()) | dict(module._buffers.items())


def private_attributes_of(module: torch.nn.Module) -> dict[str, Any]:
    """Those that its own code has set, without PyTorch's tables."""
    return {name: value for name, value in vars(module).items() if name.startswith("_") and name not in _OF_ANY_MODULE}


def table_holding(module: torch.nn.Module, name: str) -> dict[str, Any]:
    """The very dictionary that holds a buffer or an attribute. Writing there runs none of the tracer's hooks."""
    return module._buffers if name in module._buffers else vars(module)


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The very dictionaries that hold its buffers and its children."""
    return module._buffers, module._modules


def hook_counts(module: torch.nn.Module) -> tuple[int, int]:
    return len(module._forward_pre_hooks), len(module._forward_hooks)


class DispatchMode:
    """While one is entered, its `__torch_dispatch__` is called in place of every operator."""

    def __enter__(self) -> None:
        self._mode = _forwarding_mode(_require("torch.utils._python_dispatch:TorchDispatchMode", "measure rounding"))()
        self._mode.owner = self
        self._mode.__enter__()

    def __exit__(self, *error: object) -> None:
        self._mode.__exit__(*error)


@cache
def _forwarding_mode(base: type) -> Any:
    def forward(mode: Any, *arguments: object, **keywords: object) -> Any:
        return mode.owner.__torch_dispatch__(*arguments, **keywords)

    return type("ForwardingMode", (base,), {"__torch_dispatch__": forward})


def expression_of(size: torch.SymInt | torch.SymBool) -> Any:
    """A traced size as a sympy expression."""
    return _of_size(size, "expr")


def example_size(size: torch.SymInt) -> Any:
    """Its value in the trace's example, or None."""
    return _of_size(size, "hint")


def conditions_of(size: torch.SymInt) -> list[Any]:
    """All that the trace of this size assumed of any size. No fallback: the cases that test its branches need them."""
    deferred = _of_size(size, "shape_env.deferred_runtime_asserts").values()
    return [each.expr for checks in (_of_size(size, "shape_env.guards"), *deferred) for each in checks]


def remainder_functions() -> list[Any] | None:
    """The sympy functions with which conditions write `%`."""
    found = [_find(f"torch.utils._sympy.functions:{name}") for name in ("Mod", "PythonMod")]
    return found if all(found) else None


def assume(condition: object) -> None:
    """Tell the tracer a fact about sizes. It learns the same from a plain test."""
    (_find("torch:_check") or bool)(condition)


def is_jit_tracing() -> bool:
    """Whether the TorchScript tracer is at work."""
    return bool(_require("torch.jit:is_tracing", "trace with TorchScript")())


def traced_tensor() -> Any:
    """The class of the tensors that a model gets while it is traced."""
    return _require("torch._subclasses.fake_tensor:FakeTensor", "trace a loop over images")


def is_known(condition: object) -> bool:
    """Whether a condition holds at all sizes. Unlike a plain test, this makes the tracer assume nothing."""
    known = _find("torch.fx.experimental.symbolic_shapes:statically_known_true")
    return bool(known(condition)) if known else condition is True


def allowing_sizes_of_one(allowed: bool) -> AbstractContextManager[object]:
    """Otherwise the tracer assumes that no dynamic size is ever 0 or 1."""
    patch, setting = _find(f"{_SHAPE_CONFIG}:patch"), _find(f"{_SHAPE_CONFIG}:backed_size_oblivious")
    return patch(backed_size_oblivious=allowed) if patch and setting is not None else nullcontext()


@contextmanager
def listing_operators_once() -> Iterator[None]:
    """A second trace loads all composite operators anew for each namespace, which takes longer than a small model."""
    owner = _find("torch._export.utils")
    load = getattr(owner, "_materialize_cpp_cia_ops", None)
    with replaced(owner, "_materialize_cpp_cia_ops", cache(load)) if load else nullcontext():
        yield


def contradiction_error() -> type[Exception]:
    """What the tracer raises when its facts about sizes conflict."""
    return _find("torch.fx.experimental.symbolic_shapes:ConstraintViolationError") or RuntimeError


def undecidable_error() -> type[Exception]:
    """What the tracer raises when Python needs to know a tensor's value."""
    return _find("torch.fx.experimental.symbolic_shapes:GuardOnDataDependentSymNode") or NotImplementedError


def is_a_test(undecidable: BaseException) -> bool:
    """Whether that error is about a truth value, and not a number."""
    condition = getattr(undecidable, "cond", None)
    return bool(getattr(condition, "is_Relational", False) or getattr(condition, "is_Boolean", False))


def missing_translation_error() -> type[Exception]:
    return _find("torch.onnx._internal.exporter._errors:DispatchError") or NotImplementedError


@contextmanager
def watching_numbers(note: Callable[[Any, FrameType], None]) -> Iterator[None]:
    """Call `note` whenever a traced size becomes a plain number, with its expression and the frame that asks."""

    def noting(convert: Callable[..., Any]) -> Callable[..., Any]:
        def noted(node: Any, *place: object) -> Any:
            note(node.expr, sys._getframe(1))
            return convert(node, *place)

        return noted

    with ExitStack() as stack:
        for name in ("guard_int", "guard_float"):
            if convert := _find(f"{_SIZE_NODE}.{name}"):
                stack.enter_context(replaced(_find(_SIZE_NODE), name, noting(convert)))
        yield


def autograd_function_of(context: object) -> type | None:
    """The function whose `forward` got this as its first argument, if any."""
    return getattr(type(context), "_forward_cls", None)


def traced_value(tensor: torch.Tensor) -> Any:
    """The tensor's value in the graph that TorchScript's tracer is making."""
    return _require("torch._C:_get_value_trace", "trace with TorchScript")(tensor)


def without_dumps_of_torchscript() -> AbstractContextManager[None]:
    """Its exporter prints the whole graph to standard output when it fails."""
    return (
        replaced(_find("torch:_C"), "_jit_onnx_log", lambda *_: None)
        if _find("torch._C:_jit_onnx_log")
        else nullcontext()
    )


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    """PyTorch's own way to write an operator with simpler ones."""
    found: Callable[..., Any] | None = (_find("torch._decomp:decomposition_table") or {}).get(operator)
    return torch.export.default_decompositions().materialize().get(operator, found)


def remembering_translations() -> AbstractContextManager[None]:
    """Keep the translator's table of operators, which it builds again for every graph, in most of a second."""
    build = _find(f"{_REGISTRY}.from_torchlib")

    def own_copy(**options: int) -> Any:  # each export adds its own translations to the table that it gets
        table = copy.copy(_built(build, **options))
        if not isinstance(getattr(table, "functions", None), dict):
            return build(**options)
        table.functions = {target: list(choices) for target, choices in table.functions.items()}
        return table

    return replaced(_find(_REGISTRY), "from_torchlib", staticmethod(own_copy)) if build else nullcontext()


@cache
def _built(build: Callable[..., Any], **options: int) -> Any:
    return build(**options)
