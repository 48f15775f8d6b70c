"""Edits to an exported graph. New nodes are named `module.path/OpType_n` like the rest, so nothing marks them out."""

from collections.abc import Callable, Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper, parser


class Graph:
    """Code is ONNX's text syntax, a node to a line, that computes `wrong` from `right`. Keywords are its constants."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = onnx.load(path)
        self.proto = self.model.graph
        self._numbers = count(9000)
        del self.proto.value_info[:]  # an edit can make them untrue

    def save(self) -> None:
        used = {name for node in self.proto.node for name in node.input}
        for unused in [tensor for tensor in self.proto.initializer if tensor.name not in used]:
            self.proto.initializer.remove(unused)
        self.path.unlink()  # it may be a hard link to the sound graph
        onnx.save(self.model, self.path)

    def node(self, name: str) -> onnx.NodeProto:
        return _named(self.proto.node, name)

    def weight(self, name: str) -> NDArray[Any]:
        """A copy."""
        return numpy_helper.to_array(_named(self.proto.initializer, name)).copy()

    def change_result(self, node_name: str, code: str, /, **constants: Any) -> None:
        """Whatever read the node's result reads `wrong`. The node's first operand is `operand`."""
        node = self.node(node_name)
        wrong, node.output[0] = node.output[0], self._fresh_name()
        names = {"right": node.output[0], "wrong": wrong, "operand": node.input[0]}
        self._insert(self._index(node) + 1, _module(node), code, names, constants)

    def change_operand(self, node_name: str, position: int, code: str, /, **constants: Any) -> None:
        """This node alone reads `wrong`."""
        node = self.node(node_name)
        right, node.input[position] = node.input[position], self._fresh_name()
        self._insert(self._index(node), _module(node), code, {"right": right, "wrong": node.input[position]}, constants)

    def change_input(self, name: str, code: str, /, **constants: Any) -> None:
        """Whatever read the graph's input reads `wrong`."""
        _named(self.proto.input, name)
        wrong = self._fresh_name()
        self.rename({name: wrong})
        self._insert(0, "", code, {"right": name, "wrong": wrong}, constants)

    def change_output(self, name: str, code: str, /, **constants: Any) -> None:
        """The graph gives out `wrong`, and goes on using `right` itself."""
        _named(self.proto.output, name)
        right = self._fresh_name()
        self.rename({name: right})
        self._insert(len(self.proto.node), "", code, {"right": right, "wrong": name}, constants)

    def set_operand(self, node_name: str, position: int, value: Any) -> None:
        """With a constant of its own, since equal constants are shared between modules."""
        self.node(node_name).input[position] = self._constant(value)

    def set_attribute(self, node_name: str, name: str, value: Any) -> None:
        _named(self.node(node_name).attribute, name).CopyFrom(helper.make_attribute(name, value))

    def change_weight(self, name: str, change: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
        values = self.weight(name)
        changed = numpy_helper.from_array(change(values).astype(values.dtype), name)
        _named(self.proto.initializer, name).CopyFrom(changed)

    def rename(self, renamed: Mapping[str, str]) -> None:
        for node in self.proto.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]

    def exchange(self, first: str, second: str) -> None:
        self.rename({first: second, second: first})

    def remove_input(self, name: str) -> None:
        self.proto.input.remove(_named(self.proto.input, name))

    def remove_output(self, name: str) -> None:
        self.proto.output.remove(_named(self.proto.output, name))

    def _insert(self, index: int, module: str, code: str, names: dict[str, str], constants: Mapping[str, Any]) -> None:
        names = names | {name: self._constant(value) for name, value in constants.items()}
        for offset, line in enumerate(code.strip().splitlines()):
            node = parser.parse_node(line.strip())
            node.name = f"{module}/{node.op_type}_{next(self._numbers)}"
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.setdefault(name, self._fresh_name()) for name in node.output]
            self.proto.node.insert(index + offset, node)

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.proto.initializer.append(numpy_helper.from_array(array, self._fresh_name()))
        return self.proto.initializer[-1].name

    def _index(self, node: onnx.NodeProto) -> int:
        return [each.name for each in self.proto.node].index(node.name)

    def _fresh_name(self) -> str:
        return f"val_{next(self._numbers)}"


def _module(node: onnx.NodeProto) -> str:
    return node.name.rpartition("/")[0]


def _named(items: Iterable[Any], name: str) -> Any:
    for item in items:
        if item.name == name:
            return item
    raise LookupError(f"The graph has nothing named {name}. If the exporter renamed it, update the fault.")
