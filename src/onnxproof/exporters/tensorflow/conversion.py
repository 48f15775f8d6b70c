"""Runs tf2onnx, which reports what it cannot convert only in its log, and writes a broken graph all the same."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
from tf2onnx import tf_loader
from tf2onnx.optimizer import optimize_graph
from tf2onnx.tfonnx import process_tf_graph

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.graph_walk import all_graphs, all_nodes
from onnxproof.core.signature import Signature
from onnxproof.core.wire import LARGEST_FILE
from onnxproof.exporters.exporter import stamp
from onnxproof.exporters.recipe import Recipe
from onnxproof.sources.tensorflow.original import TensorFlowOriginal, output_axes

_NEWEST_OPSET = 18
_NOT_INLINED = ("_XlaMustCompile", "_noinline")


def convert(original: TensorFlowOriginal, recipe: Recipe, folder: Path) -> None:
    _require_within_limits(original, recipe.opset)
    signature = recipe.signature
    sizes = {name: None if axis.dynamic else axis.size for name, axis in signature.axes.items()}
    shapes = [[sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape] for spec in signature.inputs]
    try:
        function = original.network.traced(shapes)
        with _collected_errors() as errors:
            model = _converted(function, signature, recipe.opset)
    except MemoryError:
        raise
    except Exception as error:
        cause = f"tf2onnx cannot convert {original.source}: {first_line(error).rstrip('.')}"
        raise OnnxproofError(f"{cause}. --verbose shows the whole error.") from error
    _require_converted(model, errors, original.source, recipe.opset)
    _name_axes(model.graph, signature, output_axes(signature, original.results))
    stamp(model, signature, bounds=[])
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / names.MODEL_FILE
    if os.environ.get("FORCE_ONNX_EXTERNAL_DATA") != "1":
        path.write_bytes(model.SerializeToString())
        return
    data = path.with_name(path.name + names.DATA_SUFFIX)
    data.unlink(missing_ok=True)  # ONNX would append to that of an earlier attempt
    onnx.save_model(model, path, save_as_external_data=True, location=data.name)


def _converted(function: Any, signature: Signature, opset: int) -> onnx.ModelProto:
    """The function as a graph. tf2onnx's own from_function would make inputs of constants, such as a layer's mean."""
    inputs = {tensor.name: spec.name for tensor, spec in zip(function.inputs, signature.inputs, strict=False)}
    outputs = {tensor.name: output.name for tensor, output in zip(function.outputs, signature.outputs, strict=True)}
    with tf.device("/CPU:0"):
        frozen = _frozen(function, list(inputs), list(outputs))
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(frozen, name="")
            converted = process_tf_graph(
                graph,
                continue_on_error=True,
                opset=opset,
                custom_op_handlers={"Erfc": (_erfc, [])},
                input_names=list(inputs),
                output_names=list(outputs),
                tensors_to_rename=inputs | outputs,
            )
    model: onnx.ModelProto = optimize_graph(converted).make_model("", graph_name="main_graph")
    return model


def _frozen(function: Any, inputs: list[str], outputs: list[str]) -> Any:
    """With constants for weights, and no calls. TensorFlow keeps those that it compiles, as Keras's grouped layers."""
    frozen = tf_loader.from_function(function, inputs, outputs)
    functions = frozen.library.function
    nodes = [*frozen.node, *(node for each in functions for node in each.node_def)]
    marks = [(each.attr, mark) for each in (*functions, *nodes) for mark in _NOT_INLINED if mark in each.attr]
    for attributes, mark in marks:
        del attributes[mark]
    with tf.Graph().as_default():  # it cannot run eagerly
        return tf_loader.tf_optimize(inputs, outputs, frozen) if marks else frozen


def _require_within_limits(original: TensorFlowOriginal, opset: int) -> None:
    if opset > _NEWEST_OPSET:
        raise OnnxproofError(f"--opset is {opset}, and tf2onnx writes none above {_NEWEST_OPSET}. Leave it out.")
    if 4 * sum(prod(map(int, each.shape)) for each in original.network.weights) > LARGEST_FILE:
        raise OnnxproofError(
            f"{original.source} has over 2 GiB of weights, which one TensorFlow graph cannot hold. "
            "Convert it with tf2onnx's --large_model, and check the result with `onnxproof verify`."
        )


def _erfc(graph: Any, node: Any, name: str, arguments: object) -> None:
    """The exact GELU is written with Erfc, which ONNX lacks: it is 1 - Erf."""
    argument = node.input[0]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(graph.get_dtype(argument))
    terms = graph.make_const(f"{name}/one", np.ones((), dtype)), graph.make_node("Erf", [argument], name=f"{name}/Erf")
    graph.replace_inputs(node, [term.output[0] for term in terms])
    node.type = "Sub"


@contextmanager
def _collected_errors() -> Iterator[list[logging.LogRecord]]:
    """The errors that tf2onnx logs, which are kept out of the caller's log."""
    logger, collector = logging.getLogger("tf2onnx"), BufferingHandler(capacity=sys.maxsize)
    collector.setLevel(logging.ERROR)
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(collector)
    try:
        yield collector.buffer
    finally:
        logger.removeHandler(collector)
        logger.propagate = propagated


def _require_converted(model: onnx.ModelProto, errors: list[logging.LogRecord], source: str, opset: int) -> None:
    """Refuse a graph with unconverted nodes. They stay as they were, even where ONNX has an operator of that name."""
    reasons = {
        str(record.args[0]): first_line(record.exc_info[1], 160)
        for record in errors
        if record.exc_info and record.exc_info[1] and isinstance(record.args, tuple) and record.args
    }
    left = {
        node.op_type: node.name
        for node in all_nodes(model.graph)
        if node.name in reasons or not onnx.defs.has(node.op_type, opset, node.domain)
    }
    if left:
        places = {op: f"{name}: {reasons[name]}" if name in reasons else name for op, name in left.items()}
        listed = ", ".join(f"{op} (in {place})" for op, place in places.items())
        advice = f"Try --opset {_NEWEST_OPSET}, or build" if opset < _NEWEST_OPSET else "Build"
        raise OnnxproofError(
            f"{source} uses what tf2onnx cannot convert: {listed}. {advice} that layer from other operators."
        )


def _name_axes(graph: onnx.GraphProto, signature: Signature, results: Mapping[str, Sequence[int | str]]) -> None:
    """Replace tf2onnx's numbered axis names with the signature's, the same on inputs and outputs."""
    for each in all_graphs(graph):
        for value in (*each.input, *each.output, *each.value_info):
            for dimension in value.type.tensor_type.shape.dim:
                dimension.ClearField("dim_param")
    for value in graph.input:
        for dimension, axis in zip(value.type.tensor_type.shape.dim, signature.input(value.name).shape, strict=True):
            if axis in signature.dynamic_axes:
                dimension.dim_param = str(axis)
    for value in graph.output:
        _name_output_axes(value, results[value.name])


def _name_output_axes(value: onnx.ValueInfoProto, axes: Sequence[int | str]) -> None:
    """Name every axis that TensorFlow does not fix: a size that stayed the same in a few runs may yet change."""
    shape = value.type.tensor_type.shape
    if len(shape.dim) != len(axes):
        del shape.dim[:]
        shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in axes)
    shape.SetInParent()
    for index, (dimension, axis) in enumerate(zip(shape.dim, axes, strict=True)):
        if not dimension.HasField("dim_value"):
            dimension.dim_param = axis if isinstance(axis, str) else f"{value.name}_axis_{index}"
