"""Grows the graph of a shortened stack of layers to the whole stack.

Each value gets a colour: the highest layer whose weights or cache it depends on. The nodes of one period's colours
are the template. Pairing them with the next period's shows which of their inputs the period before hands on, and
which all periods share. The template is then copied, each copy bound to its own layers' weights and cache.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

import onnx_ir as ir

from onnxproof.core import graph_names as names
from onnxproof.exporters.torch.editing import renamed_copy
from onnxproof.exporters.torch.weightless import placeholders

_SHARED = -1
_Operand = ir.Value | None  # None is an optional input that is left out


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


def repeat_stack(graph: ir.Graph, stack: Stack) -> bool:
    """Grow the graph in place. Returns False if it does not use the stack."""
    if not any(str(value.name).startswith(f"{stack.path}.") for value in placeholders(graph)):
        return False
    if any(graph.subgraphs()):
        raise NotRepeatableError("the graph has control flow")
    _Repeater(graph, stack).repeat()
    return True


class _Repeater:
    def __init__(self, graph: ir.Graph, stack: Stack) -> None:
        self._graph, self._stack = graph, stack
        self._indexed = re.compile(rf"({re.escape(stack.path)}|{names.PAST}|{names.PRESENT})\.(\d+)(?=\.|$)")
        self._template = range(stack.head, stack.head + stack.period)
        self._given = [*graph.inputs, *placeholders(graph)]
        self._colours: dict[_Operand, int] = defaultdict(lambda: _SHARED)
        self._colours.update({value: self._layer_of(value) for value in self._given})
        for node in graph:
            if node.op_type != "Shape" or node.inputs[0] not in graph.inputs:
                colour = max((self._colours[value] for value in node.inputs), default=_SHARED)
                self._colours.update(dict.fromkeys(node.outputs, colour))

    def _layer_of(self, value: ir.Value) -> int:
        match = self._indexed.match(value.name or "")
        return int(match[2]) if match else _SHARED

    def _shifted(self, name: str | None, by: int) -> str | None:
        match = self._indexed.match(name or "")
        if match and int(match[2]) >= self._stack.head:
            return f"{match[1]}.{int(match[2]) + by}{match.string[match.end() :]}"
        return name

    def repeat(self) -> None:
        stack, graph, colours = self._stack, self._graph, self._colours
        template = [node for node in graph if colours[node.outputs[0]] in self._template]
        after = [node for node in graph if colours[node.outputs[0]] >= self._template.stop]
        handed_on, added = self._pair(template, after), stack.length - stack.traced
        # Taken out while they are renamed, since the graph keeps its weights by name.
        inputs, outputs, weights = list(graph.inputs), list(graph.outputs), list(graph.initializers.values())
        for entries in (graph.inputs, graph.outputs, graph.initializers):
            entries.clear()
        for value in (*self._given, *outputs):
            if self._layer_of(value) >= self._template.stop:
                value.name = self._shifted(value.name, added)
        own = [
            (value, group)
            for group in (inputs, outputs, weights)
            for value in group
            if self._layer_of(value) in self._template
        ]
        graph.extend(template)  # which moves them behind all that they share
        current: dict[_Operand, _Operand] = {}
        for shift in range(stack.period, added + 1, stack.period):
            current = {value: current.get(source, source) for value, source in handed_on.items()}
            for value, group in own:
                group.append(renamed_copy(value, self._shifted(value.name, shift)))
                current[value] = group[-1]
            graph.extend([self._copy(node, current, shift) for node in template])
        for node in after:
            node.name = self._shifted(node.name, added)
            for index, operand in enumerate(node.inputs):
                if operand in current and operand not in handed_on:
                    node.replace_input_with(index, current[operand])
        graph.extend(after)
        graph.inputs.extend(sorted(inputs, key=self._layer_of))
        graph.outputs.extend(sorted(outputs, key=self._layer_of))
        graph.initializers.update({str(value.name): value for value in sorted(weights, key=self._layer_of)})

    def _copy(self, node: ir.Node, current: dict[_Operand, _Operand], shift: int) -> ir.Node:
        """The node `shift` layers on. `current` maps the template's values to that period's, and gains its outputs."""
        suffix = f"_{self._stack.path}+{shift}"
        outputs = [current.get(value) or ir.Value(name=value.name and value.name + suffix) for value in node.outputs]
        current.update(zip(node.outputs, outputs, strict=True))
        inputs, name = [current.get(value, value) for value in node.inputs], self._shifted(node.name, shift)
        return ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs, name=name)

    def _pair(self, template: list[ir.Node], after: list[ir.Node]) -> dict[_Operand, _Operand]:
        """For each value that the template takes from the layers before it: the one that it hands on in its place."""
        stack, colours = self._stack, self._colours
        readers = defaultdict(list)
        for node in after:
            for value in set(node.inputs):
                readers[value].append(node)
        by_name = {value.name: value for value in self._given}
        own = (value for value in self._given if colours[value] in self._template)
        twins: dict[_Operand, _Operand] = {value: by_name.get(self._shifted(value.name, stack.period)) for value in own}
        given, paired = set(twins), set()
        for node in template:
            anchors = (twins[value] for value in node.inputs if value in twins and colours[value] in self._template)
            twin = next((other for other in readers[next(anchors, None)] if self._matches(node, other, twins)), None)
            if twin is not None:
                twins.update(zip((*node.inputs, *node.outputs), (*twin.inputs, *twin.outputs), strict=True))
                paired.add(twin)
            elif any(value in given or 0 <= colours[value] < stack.head for value in node.inputs):
                # Only the start of the next layer, up to its first weight, may lack a twin.
                raise NotRepeatableError(f"{node.name} computes differently from one layer to the next")
        handed_on = {
            value: other for value, other in twins.items() if 0 <= colours[value] < stack.head and value is not other
        }
        read_from_outside = {value for node in after if node not in paired for value in node.inputs}
        read_from_outside |= {value for value in self._graph.outputs if self._layer_of(value) == _SHARED}
        if not handed_on or any(value in handed_on or colours[value] in self._template for value in read_from_outside):
            raise NotRepeatableError(f"the layers of {stack.path} do not simply follow each other")
        return handed_on

    def _matches(self, node: ir.Node, other: ir.Node, twins: dict[_Operand, _Operand]) -> bool:
        def form(each: ir.Node) -> tuple[object, ...]:
            attributes = {name: ir.to_proto(attribute) for name, attribute in each.attributes.items()}
            return each.op_identifier(), len(each.inputs), len(each.outputs), attributes

        def corresponds(value: _Operand, twin: _Operand) -> bool:
            if value in twins or self._colours[value] == _SHARED:
                return twins.get(value, value) is twin
            return self._colours[value] < self._stack.head and (twin is value or self._colours[twin] in self._template)

        return form(node) == form(other) and all(map(corresponds, node.inputs, other.inputs))
