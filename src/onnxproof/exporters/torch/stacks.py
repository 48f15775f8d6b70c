"""Stacks of layers that repeat: found from the model's structure, traced shortened, and grown again in the graph.

To grow one, each value gets a colour: the highest layer whose weights or KV cache it depends on. The nodes of one
period's colours are the template. Pairing them with the next period's shows which of their inputs the period before
hands on, and which all periods share. The template is then copied, each copy bound to its own layers' weights and
KV cache.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import onnx_ir as ir
import torch

from onnxproof.core import graph_names as names
from onnxproof.exporters.torch.editing import placeholders, renamed_copy
from onnxproof.sources.pytorch.private_api import attributes_of, hook_counts, tables_of

_IDLE_IN_EVAL = ("drop", "stochastic")  # their rates often grow with depth
_SINGLES_OUT_LAYERS = re.compile(r"\w+_(block|visual)_indexes")  # by number, which a shortened stack does not reach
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


def find_stacks(module: torch.nn.Module, path: str = "", config: Any = None) -> Iterator[Stack]:
    config = getattr(module, "config", config)
    if isinstance(module, torch.nn.ModuleList | torch.nn.Sequential) and (stack := _as_stack(module, path, config)):
        yield stack
        return
    for name, child in module.named_children():
        yield from find_stacks(child, f"{path}.{name}" if path else name, config)


@contextmanager
def shortened(root: torch.nn.Module, stacks: Sequence[Stack]) -> Iterator[None]:
    """The model with only the layers that are traced: the first ones, so that indices and config entries hold."""
    tables = [tables_of(root.get_submodule(stack.path))[1] for stack in stacks]
    whole = [dict(table) for table in tables]
    for stack, table in zip(stacks, tables, strict=True):
        for index in range(stack.traced, stack.length):
            del table[str(index)]
    try:
        yield
    finally:
        for table, layers in zip(tables, whole, strict=True):
            table.update(layers)


def _as_stack(container: torch.nn.Module, path: str, config: Any) -> Stack | None:
    layers = list(container.children())
    count = len(layers)
    numbered = list(tables_of(container)[1]) == [str(index) for index in range(count)]
    own_weights = len(list(container.parameters())) == sum(len(list(layer.parameters())) for layer in layers)
    if not (numbered and own_weights and all(list(layer.children()) and list(layer.parameters()) for layer in layers)):
        return None
    if any(value and _SINGLES_OUT_LAYERS.fullmatch(name) for name, value in getattr(config, "__dict__", {}).items()):
        return None
    kinds = _kinds(layers, config)
    options = []
    for period in range(1, count // 2 + 1):
        head = max([1] + [index + 1 for index in range(count - period) if kinds[index] != kinds[index + period]])
        # Two periods are traced: the second shows what one period hands to the next.
        traced = head + 2 * period + (count - head) % period
        if traced < count:
            options.append(Stack(path, count, head, period, traced))
    return min(options, key=lambda stack: stack.traced, default=None)


def _kinds(layers: list[torch.nn.Module], config: Any) -> list[object]:
    """For each layer, its classes, shapes, settings and entries in the config's lists: equal if they compute alike."""
    facts = [dict(_facts(layer)) for layer in layers]
    for key in filter(_is_index, set(chain(*facts))):
        values = {index: each[key] for index, each in enumerate(facts) if key in each}  # a hybrid's layers lack some
        offsets = {value - index if type(value) is int else None for index, value in values.items()}
        if len(offsets) == 1 and None not in offsets:
            for index in values:
                del facts[index][key]
    settings = vars(config).values() if config is not None else ()
    per_layer = [value for value in settings if isinstance(value, list | tuple) and len(value) == len(layers)]
    return [(each, [values[index] for values in per_layer]) for index, each in enumerate(facts)]


def _is_index(key: str) -> bool:
    return any(word in key.rpartition(":")[2] for word in ("idx", "index", "layer", "block"))


def _facts(layer: torch.nn.Module) -> Iterator[tuple[str, object]]:
    for path, module in layer.named_modules(remove_duplicate=False):
        if any(word in type(module).__name__.lower() for word in _IDLE_IN_EVAL) or type(module) is torch.nn.Identity:
            continue
        yield path, (type(module).__qualname__, hook_counts(module))
        for name, value in attributes_of(module).items():
            if not any(word in name for word in _IDLE_IN_EVAL):
                yield f"{path}:{name}", _comparable(value)


def _comparable(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    return getattr(value, "__func__", value)  # anything else must be the same object, or say that it is equal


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
        prefixes = chain([re.escape(stack.path), names.CROSS_ATTENTIONS], *names.CACHE_PREFIXES.values())
        self._indexed = re.compile(rf"({'|'.join(prefixes)})\.(\d+)(?=\.|$)")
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
        groups = (inputs, outputs, weights)
        own = [(value, group) for group in groups for value in group if self._layer_of(value) in self._template]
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
        earlier = (value for value in twins if colours[value] < stack.head)
        handed_on = {value: twins[value] for value in earlier if twins[value] is not value}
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
            if value in twins or value is None:
                return twins.get(value, value) is twin
            # What is handed on may depend on no layer: a fused norm takes the embeddings as its first residual.
            return self._colours[value] < self._stack.head and (twin is value or self._colours[twin] in self._template)

        return form(node) == form(other) and all(map(corresponds, node.inputs, other.inputs))
