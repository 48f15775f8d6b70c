"""Walks over ONNX graphs, into their subgraphs too."""

from collections.abc import Iterator

import onnx


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for each in all_graphs(graph) for node in each.node)


def names_read(node: onnx.NodeProto) -> set[str]:
    """A node's inputs, and whatever its subgraphs read."""
    inner = {name for graph in subgraphs(node) for each in graph.node for name in names_read(each)}
    return {*node.input, *inner} - {""}
