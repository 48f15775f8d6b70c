"""Faults in graphs that are stored in float16 or int8, and so are held to the looser rules for those."""

from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from ..graph import Graph
from ..subjects import Kind, file_fault

_LAYER = "bert.encoder.layer.1"
# Random models have no tokenizer, so these stand in for a user's samples.
_SAMPLES = {"inputs": [{"input_ids": np.random.default_rng(0).integers(5, 1000, (8, 24))}]}


def _save_in_float16(graph: Graph) -> None:
    graph.save()
    model = convert_float_to_float16(graph.model, keep_io_types=True)
    OnnxModel.graph_topological_sort(model.graph)
    onnx.save(model, graph.path)


@file_fault("bert", Kind.PRECISION)
def fp16_graph_overflows_where_the_cpu_hides_it(path: Path) -> None:
    graph = Graph(path)
    code = """
        large = Mul(right, factor)
        wrong = Div(large, factor)
    """
    graph.change_result(f"{_LAYER}.intermediate.dense/MatMul", code, factor=2.0**15)
    _save_in_float16(graph)


@file_fault("bert", Kind.PRECISION)
def fp16_graph_has_a_wrong_scale(path: Path) -> None:
    graph = Graph(path)
    graph.change_weight(f"{_LAYER}.output.dense.weight_transposed", lambda values: 1.1 * values)
    _save_in_float16(graph)


@file_fault("bert", Kind.PRECISION, options=_SAMPLES)
def int8_graph_has_a_wrong_scale(path: Path) -> None:
    quantize_dynamic(path, path, per_channel=True, reduce_range=True)
    graph = Graph(path)
    graph.change_weight(f"{_LAYER}.output.dense.weight_transposed_scale", lambda values: 2 * values)
    graph.save()
