"""The case that `--input-shapes` asks for."""

from dataclasses import replace

from onnxproof.cases.build import build_case, resolve_sizes
from onnxproof.cases.conformance import axis_sizes, require_runnable_size
from onnxproof.cases.fit import decode_steps
from onnxproof.cases.notation import Shapes
from onnxproof.cases.probes import Probe
from onnxproof.core.case import Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Signature

_FLAG = "--input-shapes"


def shapes_case(signature: Signature, shapes: Shapes, seed: int) -> Case:
    sizes = axis_sizes(signature, _FLAG, shapes)
    resolved = resolve_sizes(signature, sizes)
    for name, size in sizes.items():
        axis = signature.axes[name]
        # An axis's minimum and step are only what was seen to work, so the original gets to decide on those.
        if not axis.dynamic and size != axis.size:
            raise OnnxproofError(f"{_FLAG} makes {name} {size}, and it is fixed at {axis.size}. Give that size.")
        if axis.maximum is not None and size > axis.maximum:
            raise OnnxproofError(f"{_FLAG} makes {name} {size}, and the model takes at most {axis.maximum}.")
        if resolved[name] != size:
            raise OnnxproofError(f"{_FLAG} makes {name} {size}, and it must be a multiple of {axis.per}.")
    require_runnable_size(signature, _FLAG, sizes)
    case = build_case(signature, Probe("input_shapes", sizes), seed)
    return replace(case, steps=decode_steps(signature, case.inputs))
