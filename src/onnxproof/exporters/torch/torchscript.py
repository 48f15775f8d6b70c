"""A unit as a weightless graph by way of TorchScript, whose tracer runs the model on real values."""

import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from types import FrameType
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from onnxproof.diagnosis.place import scope_of
from onnxproof.exporters.faults import Fault, FaultKind
from onnxproof.exporters.recipe import Tracing
from onnxproof.exporters.torch.capture import Unit
from onnxproof.exporters.torch.cells import plain_cells
from onnxproof.exporters.torch.editing import make_placeholder, prune
from onnxproof.exporters.torch.explaining import fault_error
from onnxproof.exporters.torch.free_numbers import free_numbers
from onnxproof.exporters.torch.own_code import ROOT, OwnCode, is_loop, is_model_code, is_own
from onnxproof.exporters.torch.paths import Route
from onnxproof.exporters.torch.weights import find_weight
from onnxproof.sources.pytorch import private_api
from onnxproof.sources.pytorch.private_api import replaced

_COMPILED = "compiled"  # the wrapper's name for the module that torch.jit.script compiled
_SIZES = {"aten::size", "aten::numel"}
_SHAPED_BY_VALUES = ("nonzero", "argwhere", "masked_select", "unique", "nms", "bincount", "pack_padded", "pad_packed")
# What takes a value out of the trace, for good.
_COMPARISONS: dict[str, Callable[..., Any]] = {"equal": torch.eq, "allclose": torch.isclose}
_LEAVING: dict[str, FaultKind] = {
    **dict.fromkeys(("__int__", "__float__", "tolist"), "value"),
    **dict.fromkeys(("numpy", "__array__"), "foreign"),
    "__index__": "loop",
}


class _Wrapper(torch.nn.Module):
    def __init__(self, parts: Mapping[str, torch.nn.Module], call: Callable[..., tuple[torch.Tensor, ...]]) -> None:
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)
        self._call = call

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self._call(*tensors)


class TorchScriptTrace:
    """One trace. `bounds` are the numbers with which the model compared a size."""

    def __init__(self, root: torch.nn.Module, unit: Unit, tracing: Tracing, route: Route) -> None:
        self._root, self._unit, self._tracing, self._route = root, unit, tracing, route
        self._code = OwnCode(root)
        self._ranks: dict[str, int] = {}
        self.bounds: set[int] = set()

    def model(self, opset: int) -> ir.Model:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            self._export(Path(folder, "model.onnx"), opset)
            model = ir.load(Path(folder, "model.onnx"))
            self._name(model.graph)
            for value in model.graph.initializers.values():
                if find_weight(self._root, str(value.name)) is not None:
                    make_placeholder(value)
                elif value.const_value is not None:  # it may lie in a file of this folder
                    value.const_value = ir.tensor(value.const_value.numpy().copy(), name=value.name)
        passes.NameFixPass()(model)
        prune(model)
        self._declare(model)
        return model

    def _export(self, path: Path, opset: int) -> None:
        parts, examples = {ROOT: self._root}, tuple(self._unit.examples.values())
        with ExitStack() as stack:
            if self._tracing.compiled is not None:
                module = self._root.get_submodule(self._tracing.compiled)
                with plain_cells(module):
                    parts[_COMPILED] = compiled = torch.jit.script(module)
                stack.enter_context(replaced(module, "forward", compiled.__call__))
            stack.enter_context(private_api.without_dumps_of_torchscript())
            stack.enter_context(free_numbers(self._root, self._tracing.free_numbers))
            wrapper: Any = _Wrapper(parts, self._forward).eval()
            if any(isinstance(each, torch.jit.ScriptModule) for each in wrapper.modules()):
                wrapper = torch.jit.trace(wrapper, examples, check_trace=False)  # the exporter's own trace cannot
            named = {name: enumerate(self._unit.axes[name]) for name in self._unit.examples}
            torch.onnx.export(
                wrapper,
                examples,
                path,
                input_names=list(self._unit.examples),
                dynamic_axes={name: {index: axis for index, axis in axes if axis} for name, axes in named.items()},
                opset_version=opset,
                do_constant_folding=False,  # so that the weights stay the checkpoint's
                dynamo=False,
            )

    def _forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        self._route.begin()
        with self._watching(sys._getframe()):
            outputs = self._unit.forward(dict(zip(self._unit.examples, tensors, strict=True)))
        outputs = outputs | self._route.outputs
        self._ranks = {name: tensor.ndim for name, tensor in outputs.items()}
        return tuple(outputs.values())

    @contextmanager
    def _watching(self, outermost: FrameType) -> Iterator[None]:
        """The tracer only warns where Python reads a tensor, and keeps what the example gave."""
        plain = {name: getattr(torch.Tensor, name) for name in (*_LEAVING, "__bool__", "item")}
        decided: dict[int, bool] = {}

        def tested(tensor: torch.Tensor, frame: FrameType | None = None) -> bool:
            frame, outcome = frame or sys._getframe(1), bool(plain["__bool__"](tensor))
            file = frame.f_code.co_filename
            if not (
                private_api.is_jit_tracing() and is_model_code(file) and (line := self._code.running(frame, outermost))
            ):
                return outcome
            if (key := private_api.traced_value(tensor).unique()) in decided:
                return decided[key]
            on_values, numbers = _origin(tensor)
            if not on_values:
                self.bounds |= numbers
            if not (on_values or is_own(file)):
                return outcome
            decided[key] = self._route.take(line, tensor.reshape(()).to(torch.bool), outcome, on_values=on_values)
            return decided[key]

        def contains(tensor: torch.Tensor, element: Any) -> bool:
            return tested((tensor == element).any(), sys._getframe(1))

        def item(tensor: torch.Tensor) -> Any:
            return tensor.reshape(()) if is_own(sys._getframe(1).f_code.co_filename) else plain["item"](tensor)

        def leaving(name: str) -> Callable[..., Any]:
            def leave(tensor: torch.Tensor, *given: Any, **named: Any) -> Any:
                frame = sys._getframe(1)
                line = self._code.running(frame, outermost) if is_own(frame.f_code.co_filename) else None
                # An index stays traced, except in `range`.
                is_lost = line and (name != "__index__" or is_loop(line)) and private_api.is_jit_tracing()
                if is_lost and self._tracing.branches and not _has_own_translation(frame) and _origin(tensor)[0]:
                    raise fault_error(Fault(_LEAVING[name], line))
                return plain[name](tensor, *given, **named)

            return leave

        def comparing(whole: Callable[..., Any], elementwise: Callable[..., Any]) -> Callable[..., Any]:
            """These give Python's own truth value, which the tracer would keep as the example had it."""

            def compare(one: torch.Tensor, other: torch.Tensor, *given: Any, **named: Any) -> Any:
                is_traced = private_api.is_jit_tracing() and is_own(sys._getframe(1).f_code.co_filename)
                if is_traced and one.shape == other.shape:
                    return elementwise(one, other, *given, **named).all()
                return whole(one, other, *given, **named)

            return compare

        with ExitStack() as stack:
            for owner, (name, elementwise) in product((torch, torch.Tensor), _COMPARISONS.items()):
                stack.enter_context(replaced(owner, name, comparing(getattr(owner, name), elementwise)))
            reading = {"__bool__": tested, "__contains__": contains, "item": item}
            for name, function in {**reading, **{each: leaving(each) for each in _LEAVING}}.items():
                stack.enter_context(replaced(torch.Tensor, name, function))
            yield

    def _name(self, graph: ir.Graph) -> None:
        """As in our other graphs: weights as the model names them, and nodes after their modules."""
        for index, node in enumerate(graph.all_nodes()):
            scope = scope_of(onnx.NodeProto(name=node.name or "")) or ""
            node.name, node.doc_string = self._own_name(scope) or "", None
            for place, value in enumerate(node.outputs):
                value.name = value.name and f"value_{index}_{place}"
        for value in list(graph.initializers.values()):
            name, tensor = self._own_name(str(value.name)), value.const_value
            weight = find_weight(self._root, name) if name else None
            if tensor and weight is not None and tuple(weight.shape) == tensor.shape.numpy():
                value.name = name
        for index, name in enumerate(self._ranks):
            node = ir.node("Identity", [graph.outputs[index]], name="")
            graph.append(node)
            node.outputs[0].name, node.outputs[0].type = name, graph.outputs[index].type
            graph.outputs[index] = node.outputs[0]

    def _own_name(self, name: str) -> str | None:
        first, _, rest = name.partition(".")
        return {ROOT: rest, _COMPILED: f"{self._tracing.compiled}.{rest}".strip(".")}.get(first)

    def _declare(self, model: ir.Model) -> None:
        """The exporter may declare an output as large as the example's, so only what ONNX infers is kept."""
        for value in (value for node in model.graph.all_nodes() for value in node.outputs):
            value.shape = None
        inferred = onnx.shape_inference.infer_shapes(ir.to_proto(model), data_prop=True).graph.output
        axes = {axis for each in self._unit.axes.values() for axis in each}
        for value, port in zip(model.graph.outputs, inferred, strict=True):
            name, sizes = str(value.name), port.type.tensor_type.shape.dim
            known = [size.dim_value or (size.dim_param if size.dim_param in axes else None) for size in sizes]
            known = known if len(known) == self._ranks[name] else [None] * self._ranks[name]
            given = self._unit.output_axes.get(name, known)
            pairs = enumerate(zip(known, given, strict=True))
            value.shape = ir.Shape([ours or size or f"{name}_axis_{index}" for index, (size, ours) in pairs])


def _has_own_translation(frame: FrameType) -> bool:
    """Whether it runs for an autograd function with a `symbolic`, which the exporter takes in place of the trace."""
    values = (value for each, _ in traceback.walk_stack(frame) for value in list(each.f_locals.values())[:1])
    return any(hasattr(private_api.autograd_function_of(value), "symbolic") for value in values)


def _origin(tensor: torch.Tensor) -> tuple[bool, set[int]]:
    """Whether a traced tensor follows from the inputs' values and not only their sizes, and the numbers on its way."""
    waiting, seen, numbers = [(private_api.traced_value(tensor), False)], set(), set[int]()
    while waiting:
        value, is_measured = waiting.pop()
        if (value.unique(), is_measured) in seen:
            continue
        seen.add((value.unique(), is_measured))
        node = value.node()
        if _is_shaped_by_values(node) if is_measured else node.kind() == "prim::Param":
            return True, set()
        if node.kind() == "prim::Constant" and not is_measured:
            numbers.update(_whole_numbers(value.toIValue()))
        waiting += [(each, is_measured or node.kind() in _SIZES) for each in node.inputs()]
    return False, numbers


def _is_shaped_by_values(node: Any) -> bool:
    if node.kind() == "aten::index":
        indices = node.inputsAt(1).node().inputs()
        return any(each.isCompleteTensor() and each.type().scalarType() == "Bool" for each in indices)
    is_search = node.kind() == "aten::where" and node.inputsSize() == 1
    return is_search or any(name in node.kind() for name in _SHAPED_BY_VALUES)


def _whole_numbers(constant: object) -> Collection[int]:
    values = constant.detach().numpy().ravel()[:1].tolist() if isinstance(constant, torch.Tensor) else [constant]
    return [abs(int(each)) for each in values if isinstance(each, int | float) and 2 < abs(each) < 1 << 20]
