"""Tells a limit of ONNX Runtime from a fault of the graph that it refuses, by trying what else it loads."""

from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from onnxproof.core.graph_walk import all_nodes
from onnxproof.processes.inherited import operator_libraries

_OWN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")
_OLD_IR, _OLD_OPSET = 7, 13
_MOST_VERSIONS_TRIED = 64
_FATAL_ONLY = 4


def unknown_to_runtime(onnxruntime: Any, path: Path, content: bytes | None, refusal: str) -> str | None:
    """The version or the operator of a graph that the runtime does not know, and what to do about it."""
    try:
        model = onnx.load_from_string(content or path.read_bytes())
    except (OSError, DecodeError):
        return None
    runtime = f"ONNX Runtime {onnxruntime.__version__}"
    upgrade = "Upgrade the runtime (pip install -U onnxruntime), or export"

    def loads(ir_version: int, opsets: dict[str, int]) -> bool:
        return _loads(onnxruntime, ir_version, {"": _OLD_OPSET} | opsets)

    if model.ir_version > _OLD_IR and not loads(model.ir_version, {}):
        return f"{runtime} does not know IR version {model.ir_version}. {upgrade} with an older one."
    for entry in model.opset_import:
        if entry.version > 0 and not loads(_OLD_IR, {entry.domain: entry.version}):
            older = range(min(entry.version - 1, _MOST_VERSIONS_TRIED), 0, -1)
            if newest := next((each for each in older if loads(_OLD_IR, {entry.domain: each})), None):
                known = f"the opsets of {entry.domain or 'ai.onnx'} up to {newest}"
                return f"{runtime} knows {known}, and the graph has {entry.version}. {upgrade} at an older opset."
    defined = {(function.domain, function.name) for function in model.functions}
    for node in (*all_nodes(model.graph), *(node for function in model.functions for node in function.node)):
        if node.domain not in _OWN_DOMAINS and (node.domain, node.op_type) not in defined:
            if operator_libraries.get() and f"{node.domain}:{node.op_type}(" not in refusal:  # a library has it
                continue
            return (
                f"{runtime} lacks an operator, {node.op_type} of {node.domain}, and the file has no function of that "
                "name. Give its library with --custom-ops, or export the model with standard operators."
            )
    return None


def _loads(onnxruntime: Any, ir_version: int, opsets: dict[str, int]) -> bool:
    """Whether the runtime takes a graph of one Identity with these versions."""
    model = onnx.parser.parse_model("<ir_version: 7> trial (float x) => (float y) { y = Identity(x) }")
    model.ir_version = ir_version
    model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in opsets.items())
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, 1
    try:
        onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception:  # its errors have no common base
        return False
    return True
