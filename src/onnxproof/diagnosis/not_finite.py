"""Follows NaN or infinity back from an output to the node that first makes it."""

import numpy as np
import onnx

from onnxproof.graphs.recording import Call, Recording

_SELECTING = ("Where", "Expand", "ConstantOfShape")  # these write -inf into masks on purpose


def first_not_finite(recording: Recording) -> tuple[Call, onnx.NodeProto, str] | None:
    """The call, the node, and whether it makes "NaN" or "infinity"."""
    for call in recording.calls:
        producers = {name: node for node in call.graph.node for name in node.output}
        if spoiled := next((value.name for value in call.graph.output if _state(call, value.name)), None):
            trail = [spoiled]
            while sources := [name for name in producers[trail[-1]].input if _state(call, name)]:
                trail.append(max(sources, key=lambda name: _state(call, name) == "NaN"))
            with_nan = [name for name in trail if _state(call, name) == "NaN"]
            masked = producers[trail[-1]].op_type in _SELECTING and with_nan
            origin = with_nan[-1] if masked else trail[-1]
            return call, producers[origin], _state(call, origin)
    return None


def _state(call: Call, name: str) -> str:
    value = call.value(name)
    if value is None or np.isfinite(value).all():
        return ""
    return "NaN" if np.isnan(value).any() else "infinity"
