"""Optimum's levels O1 to O3, by the optimiser that ONNX Runtime runs when it loads a graph, and fusions of our own."""

from pathlib import Path

import onnx

from onnxproof.core.graph_walk import all_nodes
from onnxproof.passes.files import save
from onnxproof.runtimes.onnx_runtime import register_custom_operators
from onnxproof.runtimes.providers import CPU, imported_onnxruntime


def optimised(model: onnx.ModelProto, level: str, scratch: Path) -> onnx.ModelProto:
    """The optimised model. O1 folds constants, O2 also fuses operators, and O3 also computes GELU by tanh."""
    onnxruntime = imported_onnxruntime()
    source, target = scratch / "plain.onnx", scratch / "optimised.onnx"
    save(model, source, external=True)
    options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
    # The level above these lays weights out for the processor at hand, so its result is not portable.
    options.graph_optimization_level = levels.ORT_ENABLE_BASIC if level == "O1" else levels.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimised.data")
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("optimization.enable_gelu_approximation", str(int(level == "O3")))
    register_custom_operators(options)
    onnxruntime.InferenceSession(source, options, providers=[CPU.name])
    if level == "O1":
        result = onnx.load(target)
    else:
        from onnxproof.passes.fusing.fuse import fused  # onnx_ir is slow to import

        result = fused(target)
    # ONNX Runtime declares every domain that it knows, and older releases refuse versions that they do not.
    domains = {"", *(node.domain for node in all_nodes(result.graph))}
    for unused in [each for each in result.opset_import if each.domain not in domains]:
        result.opset_import.remove(unused)
    _compute_constant_outputs(result.graph)
    return result


def _compute_constant_outputs(graph: onnx.GraphProto) -> None:
    """Put an Identity before each output that folded to a weight: the float16 converter and an If refuse those."""
    outputs = {value.name for value in graph.output}
    for tensor in (tensor for tensor in graph.initializer if tensor.name in outputs):
        name, tensor.name = tensor.name, f"{tensor.name}/constant"
        graph.node.insert(0, onnx.helper.make_node("Identity", [tensor.name], [name], name=f"{name}/Identity"))
