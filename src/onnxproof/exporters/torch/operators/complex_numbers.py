"""Rewrites complex arithmetic as that of real and imaginary parts, since ONNX computes with no complex numbers.

The translator holds a complex tensor as pairs of floats, and has few operators for those. It is left only the
Fourier transforms. The rewrite follows the second trace, when nothing is changed in place any more.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from onnxproof.sources.pytorch.private_api import CAST, CONJUGATE, NEGATIVE_VIEW, UNSAFE_VIEW, aten

_aten = torch.ops.aten
# These do to each part what they do to the whole.
_LINEAR = {
    *[
        "alias",
        "broadcast_to",
        "cat",
        "chunk",
        "clone",
        "concat",
        "concatenate",
        "constant_pad_nd",
        "contiguous",
        "copy",
        "cumsum",
        "detach",
        "diagonal",
        "expand",
        "flatten",
        "flip",
        "gather",
        "index",
        "index_put",
        "index_select",
        "lift_fresh_copy",
        "masked_fill",
        "mT",
        "mean",
        "narrow",
        "neg",
        "pad",
        "permute",
        "reflection_pad1d",
        "reflection_pad2d",
        "repeat",
        "replication_pad1d",
        "replication_pad2d",
        "reshape",
        "resolve_conj",
        "roll",
        "scatter",
        "scatter_add",
        "select",
        "select_scatter",
        "slice",
        "slice_scatter",
        "split",
        "split_with_sizes",
        "squeeze",
        "stack",
        "sum",
        "t",
        "tile",
        "transpose",
        "tril",
        "triu",
        "unbind",
        "unflatten",
        "unfold",
        "unsqueeze",
        "view",
        "where",
        "expand_as",
        "view_as",
        "empty",
        "empty_like",
        "full",
        "full_like",
        "new_empty",
        "new_full",
        "new_zeros",
        "scalar_tensor",
        "zeros",
        "zeros_like",
    ],
    *(name.partition(".")[0] for name in (CAST, UNSAFE_VIEW)),
}
_FILLING = ("constant_pad_nd", "full", "masked_fill", "new_full", "scalar_tensor", "where")  # with their last argument
# These are linear in each of two operands.
_PRODUCTS = {"bmm", "dot", "einsum", "matmul", "mm", "mv"}


def compute_with_real_numbers(program: ExportedProgram) -> None:
    """Have the translator's second trace of `program` end with the rewrite."""

    def decomposed(*arguments: Any, **options: Any) -> ExportedProgram:
        result: ExportedProgram = ExportedProgram.run_decompositions(program, *arguments, **options)
        _rewrite(result.graph)
        result.graph_module.recompile()
        return result

    if any(map(_is_complex, program.graph.nodes)):
        program.run_decompositions = decomposed


def _is_complex(value: Any) -> bool:
    value = value.meta.get("val") if isinstance(value, Node) else value
    if isinstance(value, list | tuple):
        return any(map(_is_complex, value))
    return isinstance(value, complex) or (isinstance(value, torch.Tensor) and value.is_complex())


@dataclass(frozen=True)
class _Real:
    """A real tensor of the graph. Arithmetic on it adds nodes, in the place of the node `replaced`."""

    node: Node
    replaced: Node

    def apply(self, target: Any, *others: object) -> "_Real":
        return _call(self.replaced, target, self, *others)

    def __add__(self, other: "_Real | float") -> "_Real":
        return self.apply(_aten.add.Tensor, other)

    def __sub__(self, other: "_Real") -> "_Real":
        return self.apply(_aten.sub.Tensor, other)

    def __mul__(self, other: "_Real | float") -> "_Real":
        return self.apply(_aten.mul.Tensor, other)

    def __truediv__(self, other: "_Real") -> "_Real":
        return self.apply(_aten.div.Tensor, other)

    def __neg__(self) -> "_Real":
        return self.apply(_aten.neg.default)


def _call(replaced: Node, target: Any, *arguments: Any, **options: Any) -> _Real:
    nodes: Any = map_aggregate((arguments, options), lambda each: each.node if isinstance(each, _Real) else each)
    fakes: Any = map_aggregate(nodes, lambda each: each.meta["val"] if isinstance(each, Node) else each)
    with replaced.graph.inserting_before(replaced):
        node = replaced.graph.call_function(target, *nodes)
    result = replaced.meta["val"]
    with (result[0] if isinstance(result, list | tuple) else result).fake_mode:
        node.meta = replaced.meta | {"val": target(*fakes[0], **fakes[1])}
    return _Real(node, replaced)


@dataclass(frozen=True)
class _Complex:
    """A real operand has no `imaginary` part."""

    real: _Real
    imaginary: _Real | None = None

    @property
    def parts(self) -> tuple[_Real, _Real]:
        return self.real, self.imaginary or self.real.apply(_aten.zeros_like.default)

    def scaled(self, change: Callable[[_Real], _Real]) -> "_Complex":
        return _Complex(change(self.real), self.imaginary and change(self.imaginary))


def _product(left: _Complex, right: _Complex, times: Callable[[_Real, _Real], _Real] = operator.mul) -> _Complex:
    if not left.imaginary:
        return right.scaled(lambda part: times(left.real, part))
    if not right.imaginary:
        return left.scaled(lambda part: times(part, right.real))
    (a, b), (c, d) = left.parts, right.parts
    return _Complex(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _sum(left: _Complex, right: _Complex, alpha: float = 1) -> _Complex:
    (a, b), (c, d) = left.parts, (right if alpha == 1 else right.scaled(lambda part: part * alpha)).parts
    return _Complex(a + c, b + d)


def _conjugate(z: _Complex) -> _Complex:
    return _Complex(z.real, z.imaginary and -z.imaginary)


def _squared_size(z: _Complex) -> _Real:
    real, imaginary = z.parts
    return real * real + imaginary * imaginary


def _size(z: _Complex) -> _Real:
    return _squared_size(z).apply(_aten.sqrt.default)


def _angle(z: _Complex) -> _Real:
    return z.parts[1].apply(_aten.atan2.default, z.real)


def _reciprocal(z: _Complex) -> _Complex:
    square = _squared_size(z)
    return _conjugate(z).scaled(lambda part: part / square)


def _quotient(left: _Complex, right: _Complex) -> _Complex:
    return _product(left, _reciprocal(right)) if right.imaginary else left.scaled(lambda part: part / right.real)


def _polar(size: _Real, angle: _Real) -> _Complex:
    return _Complex(size * angle.apply(_aten.cos.default), size * angle.apply(_aten.sin.default))


def _exponential(z: _Complex) -> _Complex:
    return _polar(z.real.apply(_aten.exp.default), z.parts[1])


def _logarithm(z: _Complex) -> _Complex:
    return _Complex(_size(z).apply(_aten.log.default), _angle(z))


def _power(z: _Complex, exponent: _Complex) -> _Complex:
    if exponent.imaginary:
        return _exponential(_product(_logarithm(z), exponent))
    return _polar(_size(z).apply(_aten.pow.Tensor_Tensor, exponent.real), _angle(z) * exponent.real)


def _direction(z: _Complex) -> _Complex:
    size = _size(z).apply(_aten.clamp_min.default, torch.finfo(torch.float32).tiny)
    return z.scaled(lambda part: part / size)


_FORMULAS: dict[str, Callable[..., _Complex]] = {
    "abs": lambda z: _Complex(_size(z)),
    "add": _sum,
    "angle": lambda z: _Complex(_angle(z)),
    "conj": _conjugate,
    "conj_physical": _conjugate,
    CONJUGATE.partition(".")[0]: _conjugate,
    "complex": lambda real, imaginary: _Complex(real.real, imaginary.real),
    "div": _quotient,
    "exp": _exponential,
    "log": _logarithm,
    "mH": lambda z: _conjugate(z).scaled(lambda part: part.apply(_aten.mT.default)),
    "mul": _product,
    "polar": lambda size, angle: _polar(size.real, angle.real),
    "pow": _power,
    "reciprocal": _reciprocal,
    "sgn": _direction,
    "sqrt": lambda z: _polar(_size(z).apply(_aten.sqrt.default), _angle(z) * 0.5),
    "sub": lambda left, right, alpha=1: _sum(left, right, -alpha),
}


def _rewrite(graph: Graph) -> None:
    """Each node that is rewritten keeps its name, and puts the parts together. It is dead if all its readers are."""
    known: dict[Node, tuple[Node, Node]] = {}
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        if node.target is aten(NEGATIVE_VIEW):
            node.target = _aten.neg.default
        if not _is_complex([node, node.args]) or (result := _Rewrite(node, known).result()) is None:
            continue
        if not _is_complex(node):
            node.target, node.args, node.kwargs = _aten.alias.default, (result.real.node,), {}
            continue
        real, imaginary = (part.node for part in result.parts)
        known[node] = real, imaginary
        if isinstance(node.meta["val"], torch.Tensor):
            node.target, node.args, node.kwargs = _aten.complex.default, (real, imaginary), {}
    graph.eliminate_dead_code()


@dataclass(frozen=True)
class _Rewrite:
    """The real nodes for one `node`, given the parts of those before it."""

    node: Node
    known: dict[Node, tuple[Node, Node]]

    def result(self) -> _Complex | None:
        """None if the node is left to the translator."""
        node, call = self.node, partial(_call, self.node)
        name, first = getattr(node.target, "__name__", "").partition(".")[0], next(iter(node.args), None)
        if name == "sym_size":
            if isinstance(first, Node) and first in self.known:
                node.replace_input_with(first, self.known[first][0])
            return None
        if name == "view_as_real":
            return _Complex(call(_aten.stack.default, list(self._operand(first).parts), -1))
        if name == "view_as_complex":
            return self._from_pairs(first)
        if name in _FORMULAS:
            result = _FORMULAS[name](*map(self._operand, node.args), **node.kwargs)
            shapes = {str(part.node.meta["val"].shape) for part in (result.real, result.imaginary or result.real)}
            return result if len(shapes) == 1 else self._broadcast(*result.parts)
        if name in _PRODUCTS:
            return self._product(name)
        if name in _LINEAR or (node.target is operator.getitem and first in self.known):
            parts = [call(node.target, *self._part(index, node.args), **self._options()) for index in (0, 1)]
            return _Complex(*parts)
        return None

    def _broadcast(self, real: _Real, imaginary: _Real) -> _Complex:
        zeros = (real + imaginary).apply(_aten.zeros_like.default)
        return _Complex(real + zeros, imaginary + zeros)

    def _product(self, name: str) -> _Complex | None:
        equation: Any = self.node.args[0]
        operands: Any = self.node.args[1] if name == "einsum" else self.node.args

        def times(*parts: _Real) -> _Real:
            return _call(self.node, self.node.target, *((equation, list(parts)) if name == "einsum" else parts))

        return _product(self._operand(operands[0]), self._operand(operands[1]), times) if len(operands) == 2 else None

    def _options(self) -> dict[str, Any]:
        return {
            name: value.to_real() if isinstance(value, torch.dtype) else value
            for name, value in self.node.kwargs.items()
        }

    def _part(self, index: int, arguments: Any) -> Any:
        """The arguments with one part of each value. Integers are axes, sizes and indices, unless they fill."""
        fills = getattr(self.node.target, "__name__", "").startswith(_FILLING)

        def part(value: Any, is_number: bool = False) -> Any:
            if isinstance(value, list | tuple):
                return [part(each) for each in value]
            if isinstance(value, complex | float) or (is_number and isinstance(value, int)):
                return (value.real, value.imag)[index]
            fake = value.meta["val"] if isinstance(value, Node) else None
            is_value = isinstance(fake, torch.Tensor) and (fake.is_floating_point() or len(arguments) == 1)
            return self._operand(value).parts[index] if is_value or _is_complex(fake) else value

        return [part(value, fills and place == len(arguments) - 1) for place, value in enumerate(arguments)]

    def _operand(self, value: Any) -> _Complex:
        node = self.node
        if not isinstance(value, Node):
            constant = partial(_call, node, _aten.scalar_tensor.default, dtype=node.meta["val"].dtype.to_real())
            return _Complex(constant(float(value.real)), constant(value.imag) if value.imag else None)
        if value in self.known:
            return _Complex(*(_Real(part, node) for part in self.known[value]))
        if _is_complex(value):
            return self._from_pairs(_call(node, _aten.view_as_real.default, value))
        if isinstance(value.meta["val"], torch.Tensor):
            return _Complex(_Real(value, node))
        return _Complex(_call(node, _aten.scalar_tensor.default, value, dtype=node.meta["val"].dtype.to_real()))

    def _from_pairs(self, pairs: object) -> _Complex:
        return _Complex(*(_call(self.node, _aten.select.int, pairs, -1, index) for index in (0, 1)))
