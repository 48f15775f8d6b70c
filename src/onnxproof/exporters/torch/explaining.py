"""Turns what a tracer raises into a fault: the model's own line, the operator, the cause and a next step."""

import re
import traceback
from collections.abc import Iterator
from dataclasses import replace

import onnx
import torch

from onnxproof.core.errors import first_line
from onnxproof.core.graph_names import RMS_NORM
from onnxproof.core.graph_walk import all_nodes
from onnxproof.exporters.faults import Fault, FaultKind, TraceError
from onnxproof.exporters.torch.own_code import OwnCode, is_loop, is_model_code, line_of_node
from onnxproof.sources.pytorch import private_api

_LEAVES_PYTORCH = re.compile(r"\.numpy\(\)|data pointer|Cannot access storage|data_ptr")
_UNKNOWN_TO_TORCHSCRIPT = re.compile(r"(?:operator '|namespace )(\w+::\w+)(?:.*added in version (\d+))?")
_WORDS: dict[FaultKind, tuple[str, str]] = {
    "branch": (
        "it branches on a tensor's values",
        "Write the branch with torch.where or torch.cond, or move it out of forward",
    ),
    "loop": (
        "it loops in Python as often as a tensor's values say",
        "Write the loop in a module that torch.jit.script compiles, or give it a fixed count",
    ),
    "value": (
        "it needs a tensor's value as a Python number",
        "Keep the value a tensor, without int(), float(), .item() or .tolist()",
    ),
    "foreign": (
        "it hands a tensor to code outside PyTorch, such as NumPy",
        "Compute that with PyTorch's operators, or move it out of forward",
    ),
}
_REWRITE = "Write it with other operators, or move it out of forward"


def fault_error(fault: Fault, detail: str = "") -> TraceError:
    """`detail` is in the library's words, which are shown only where ours say too little."""
    if fault.kind == "opset":
        cause, advice = f"{fault.operator} needs opset {fault.opset}", f"Give --opset {fault.opset}, or leave it out"
    elif fault.kind == "operator":
        cause = f"PyTorch cannot translate {fault.operator} to ONNX" + (f" ({detail})" if detail else "")
        advice = _REWRITE
    elif fault.kind == "other":
        cause = f"{fault.operator} cannot be traced ({detail})" if fault.operator else detail
        advice = f"{_REWRITE}; --verbose shows the whole error" if fault.line else "--verbose shows the whole error"
    else:
        cause, advice = _WORDS[fault.kind]
        cause += f", for {fault.operator}" if fault.operator else ""
    module = f" in {fault.line.module}" if fault.line and fault.line.module else ""
    where = f"at {fault.line}{module}, " if fault.line else ""
    return TraceError.of(f"{where}{cause}. {advice}.", fault)


def trace_error(error: Exception, root: torch.nn.Module) -> TraceError:
    chain = list(causes(error))
    cause, detail = chain[-1], first_line(chain[-1], 200).rstrip(".:")
    if isinstance(error, torch.onnx.OnnxExporterError):
        if unknown := _UNKNOWN_TO_TORCHSCRIPT.search(str(cause)):
            opset = int(unknown[2]) if unknown[2] else None
            return fault_error(Fault("opset" if opset else "operator", operator=unknown[1], opset=opset))
        if node := _node_at_fault(chain):
            is_missing = isinstance(cause, private_api.missing_translation_error())
            return fault_error(operator_fault(node), "" if is_missing else detail)
    line = OwnCode(root).raising(cause)
    fault = Fault(line=line, operator=_operator_at_fault(cause))
    if isinstance(cause, private_api.undecidable_error()):
        is_test = not fault.operator and private_api.is_a_test(cause)
        fault = replace(fault, kind="loop" if line and is_loop(line) else "branch" if is_test else "value")
    elif _LEAVES_PYTORCH.search(str(cause)):
        fault = replace(fault, kind="foreign", operator=None)
    return fault_error(fault, f"{type(cause).__name__}: {detail}")


def operator_fault(node: torch.fx.Node) -> Fault:
    has_other_form = private_api.decomposition_of(node.target) is not None
    return Fault("operator", line_of_node(node), str(node.target), can_be_decomposed=has_other_form)


def causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if error.__cause__:
        yield from causes(error.__cause__)


def _node_at_fault(chain: list[BaseException]) -> torch.fx.Node | None:
    """The captured operator that the translator was working on."""
    frames = (frame for error in chain for frame, _ in traceback.walk_tb(error.__traceback__))
    nodes = [each for frame in frames for name in ("n", "node") if (each := frame.f_locals.get(name)) is not None]
    calls = [node for node in nodes if isinstance(node, torch.fx.Node) and node.op == "call_function"]
    return calls[-1] if calls else None


def _operator_at_fault(error: BaseException) -> str | None:
    """The function of PyTorch's that the model's code last called. Those that only read a value say nothing."""
    name = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if is_model_code(frame.f_code.co_filename):
            name = None
        elif name is None and frame.f_code.co_name == "__torch_function__":
            name = getattr(frame.f_locals.get("func"), "__name__", None)
    return None if name in ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "is_nonzero") else name


def require_opset(model: onnx.ModelProto, opset: int) -> None:
    """A translation may use an operator that came later than the opset that it was asked for."""
    for kind in {node.op_type for node in all_nodes(model.graph) if not node.domain} - {RMS_NORM}:
        versions = range(opset, onnx.defs.onnx_opset_version() + 1)
        if (first := next((each for each in versions if onnx.defs.has(kind, each)), opset)) > opset:
            raise fault_error(Fault("opset", operator=kind, opset=first))
