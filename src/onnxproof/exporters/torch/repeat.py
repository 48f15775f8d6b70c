"""Grows the graph of a shortened stack of layers to the whole stack.

Each value gets a colour: the highest layer whose weights or cache it depends on. The nodes of one period's colours
are the template. Pairing them with the next period's shows which of their inputs the period before hands on, and
which all periods share. The template is then copied, each copy bound to its own layers' weights and cache.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import onnx

from onnxproof.core import graph_names as names
from onnxproof.core.graph_walk import subgraphs
from onnxproof.exporters.torch.weightless import is_placeholder, replace_nodes

_SHARED = -1


class NotRepeatableError(Exception):
    """The traced layers turned out not to be alike, or something outside them reads from their middle."""


@dataclass(frozen=True)
class Stack:
    """Of `length` layers, the first `traced` are traced. The `period` layers after the first `head` are copied."""

    path: str
    length: int
    head: int
    period: int
    traced: int


def repeat_stack(graph: onnx.GraphProto, stack: Stack) -> bool:
    """False if the graph does not use the stack."""
    if not any(tensor.name.startswith(f"{stack.path}.") for tensor in filter(is_placeholder, graph.initializer)):
        return False
    if any(any(subgraphs(node)) for node in graph.node):
        raise NotRepeatableError("the graph has control flow")
    _Repeater(graph, stack).repeat()
    return True


class _Repeater:
    def __init__(self, graph: onnx.GraphProto, stack: Stack) -> None:
        self._graph, self._stack = graph, stack
        self._indexed = re.compile(rf"({re.escape(stack.path)}|{names.PAST}|{names.PRESENT})\.(\d+)(?=\.|$)")
        self._template = range(stack.head, stack.head + stack.period)
        self._weights = {tensor.name for tensor in filter(is_placeholder, graph.initializer)}
        self._inputs = {value.name for value in graph.input}
        self._outputs = {value.name for value in graph.output}
        self._colours = {name: self._layer_of(name) for name in self._weights | self._inputs}
        self._nodes = list(graph.node)
        for node in self._nodes:
            self._colour(node)

    def _layer_of(self, name: str) -> int:
        match = self._indexed.match(name)
        return int(match[2]) if match else _SHARED

    def _shifted(self, name: str, by: int) -> str:
        match = self._indexed.match(name)
        return (
            f"{match[1]}.{int(match[2]) + by}{name[match.end() :]}"
            if match and int(match[2]) >= self._stack.head
            else name
        )

    def _colour_of(self, name: str) -> int:
        return self._colours.get(name, _SHARED)

    def _colour(self, node: onnx.NodeProto) -> None:
        measures_input = node.op_type == "Shape" and node.input[0] in self._inputs
        colour = _SHARED if measures_input else max(map(self._colour_of, node.input), default=_SHARED)
        self._colours.update(dict.fromkeys(filter(None, node.output), colour))

    def repeat(self) -> None:
        stack, graph = self._stack, self._graph
        before = [node for node in self._nodes if self._colour_of(node.output[0]) < stack.head]
        template = [node for node in self._nodes if self._colour_of(node.output[0]) in self._template]
        after = [node for node in self._nodes if self._colour_of(node.output[0]) >= self._template.stop]
        handed_on = self._pair(template, after)
        nodes, added = [*before, *template], stack.length - stack.traced
        current: dict[str, str] = {}
        for shift in range(stack.period, added + 1, stack.period):
            current = {value: current.get(source, source) for value, source in handed_on.items()}
            for node in template:
                inputs = [current.get(name) or self._bound(name, shift) for name in node.input]
                outputs = [
                    self._shifted(name, shift) if name in self._outputs else name and f"{name}_{stack.path}+{shift}"
                    for name in node.output
                ]
                current.update(zip(node.output, outputs, strict=True))
                nodes.append(self._copy(node, inputs, outputs, shift))
        current = {name: value for name, value in current.items() if name not in handed_on}
        for node in after:
            inputs = [current.get(name) or self._bound(name, added) for name in node.input]
            nodes.append(self._copy(node, inputs, [self._bound(name, added) for name in node.output], added))
        replace_nodes(graph, nodes)
        for entries in (graph.input, graph.output, graph.initializer):
            self._repeat_entries(entries)

    def _bound(self, name: str, shift: int) -> str:
        return (
            self._shifted(name, shift)
            if name in self._weights or name in self._inputs or name in self._outputs
            else name
        )

    def _copy(self, node: onnx.NodeProto, inputs: list[str], outputs: list[str], shift: int) -> onnx.NodeProto:
        name = self._shifted(node.name, shift)
        return onnx.NodeProto(
            op_type=node.op_type, domain=node.domain, attribute=node.attribute, name=name, input=inputs, output=outputs
        )

    def _repeat_entries(self, entries: Any) -> None:
        stack = self._stack
        added = stack.length - stack.traced
        for entry in list(entries):
            layer = self._layer_of(entry.name) if self._bound(entry.name, 1) != entry.name else _SHARED
            if layer >= self._template.stop:
                entry.name = self._shifted(entry.name, added)
            for shift in range(stack.period, added + 1, stack.period) if layer in self._template else ():
                entries.append(entry)
                entries[-1].name = self._shifted(entry.name, shift)
        entries.sort(key=lambda entry: self._layer_of(entry.name))

    def _pair(self, template: list[onnx.NodeProto], after: list[onnx.NodeProto]) -> dict[str, str]:
        """For each value that the template takes from the layers before it: the one that it hands on in its place."""
        readers = defaultdict(list)
        for node in after:
            for name in set(node.input):
                readers[name].append(node)
        own = (name for name in self._weights | self._inputs if self._colour_of(name) in self._template)
        images = {name: self._shifted(name, self._stack.period) for name in own}
        given, paired = set(images), set()
        for node in template:
            anchor = next(
                (images[name] for name in node.input if name in images and self._colour_of(name) in self._template), ""
            )
            twin = next((other for other in readers[anchor] if self._matches(node, other, images)), None)
            if twin is not None:
                images.update(
                    pair
                    for pair in zip((*node.input, *node.output), (*twin.input, *twin.output), strict=True)
                    if pair[0]
                )
                paired.add(twin.output[0])
            elif any(name in given or 0 <= self._colour_of(name) < self._stack.head for name in node.input):
                # Only the start of the next layer, up to its first weight, may lack a twin.
                raise NotRepeatableError(f"{node.name} computes differently from one layer to the next")
        handed_on = {
            name: image
            for name, image in images.items()
            if 0 <= self._colour_of(name) < self._stack.head and name != image
        }
        read_from_outside = {name for node in after if node.output[0] not in paired for name in node.input}
        read_from_outside |= {name for name in self._outputs if self._layer_of(name) == _SHARED}
        if not handed_on or any(
            name in handed_on or self._colour_of(name) in self._template for name in read_from_outside
        ):
            raise NotRepeatableError(f"the layers of {self._stack.path} do not simply follow each other")
        return handed_on

    def _matches(self, node: onnx.NodeProto, other: onnx.NodeProto, images: dict[str, str]) -> bool:
        def form(each: onnx.NodeProto) -> tuple[object, ...]:
            return (
                each.op_type,
                each.domain,
                len(each.input),
                len(each.output),
                sorted(each.attribute, key=lambda a: a.name),
            )

        def corresponds(name: str, image: str) -> bool:
            if name in images or self._colour_of(name) == _SHARED:
                return images.get(name, name) == image
            return self._colour_of(name) < self._stack.head and (
                image == name or self._colour_of(image) in self._template
            )

        return form(node) == form(other) and all(map(corresponds, node.input, other.input))
