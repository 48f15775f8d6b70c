"""The ways through a model's `if` statements. A trace takes one, so each is traced, and ONNX's `If` chooses."""

import dis
import hashlib
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

import onnx
import torch
from onnx import helper

from onnxproof.core.graph_walk import all_graphs, names_read, subgraphs
from onnxproof.exporters.faults import Fault, SourceLine, TraceError
from onnxproof.exporters.torch.explaining import causes, fault_error
from onnxproof.exporters.torch.own_code import OwnCode, is_loop, is_model_code

CONDITION = "onnxproof.condition."  # begins the name of an output that says which way a test went
_MOST_PATHS, _MOST_TESTS = 8, 32


@dataclass(frozen=True)
class Test:
    """One test on the way. `visit` counts the earlier ones at its line."""

    line: SourceLine
    visit: int
    on_values: bool
    outcome: bool


@dataclass
class Route:
    """Steers one trace. The first tests on values go as `forced` says, and those on sizes as the example has it."""

    forced: tuple[bool, ...] = ()
    tests: list[Test] = field(default_factory=list)
    conditions: list[torch.Tensor] = field(default_factory=list)

    def begin(self) -> None:
        self.tests, self.conditions = [], []

    def take(self, line: SourceLine, condition: torch.Tensor, outcome: bool, *, on_values: bool) -> bool:
        if on_values:
            taken = len(self.on_values)
            if taken == _MOST_TESTS:
                raise _too_many(line)
            outcome = self.forced[taken] if taken < len(self.forced) else outcome
        self.tests.append(Test(line, sum(each.line == line for each in self.tests), on_values, outcome))
        self.conditions.append(condition)
        return outcome

    @property
    def on_values(self) -> list[Test]:
        return [test for test in self.tests if test.on_values]

    @property
    def outputs(self) -> dict[str, torch.Tensor]:
        return {f"{CONDITION}{index}": condition for index, condition in enumerate(self.conditions)}


@dataclass(frozen=True)
class Path:
    """A weightless graph whose last outputs are the conditions of its tests."""

    model: onnx.ModelProto
    tests: tuple[Test, ...]


def _too_many(line: SourceLine) -> TraceError:
    return fault_error(Fault("loop" if is_loop(line) else "branch", line))


def all_paths(trace: Callable[[Route], onnx.ModelProto], code: OwnCode) -> tuple[list[Path], list[SourceLine]]:
    """Each way that values can lead, and the tests at which the other way only raises an error."""
    paths: list[Path] = []
    checks: list[SourceLine] = []
    waiting: list[tuple[bool, ...]] = [()]
    while waiting:
        route = Route(waiting.pop())
        try:
            model = trace(route)
            paths.append(Path(model, tuple(route.tests)))
        except Exception as error:
            if not (route.on_values and _is_refusal(list(causes(error))[-1], code)):
                raise
            checks.append(route.on_values[-1].line)
            if not (waiting or paths or len(route.on_values) > len(route.forced)):
                raise
        outcomes = [test.outcome for test in route.on_values]
        waiting += [(*outcomes[:at], not outcomes[at]) for at in range(len(route.forced), len(outcomes))]
        if len(paths) > _MOST_PATHS or len(checks) > _MOST_TESTS:
            raise _too_many(route.on_values[-1].line)
    return paths, list(dict.fromkeys(checks))


def _is_refusal(error: BaseException, code: OwnCode) -> bool:
    """Whether the model raises it on purpose, as it then does for real inputs that go this way."""
    line, (frame, _) = code.raising(error), list(traceback.walk_tb(error.__traceback__))[-1]
    is_raised = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"
    is_stated = bool(line and line.code.startswith(("raise ", "assert ", "torch._assert(")))
    return (is_raised and is_model_code(frame.f_code.co_filename)) or (is_stated and isinstance(error, AssertionError))


def joined(paths: Sequence[Path]) -> tuple[onnx.ModelProto, list[SourceLine]]:
    """One graph, and the lines that became an `If`. Of paths that no test tells apart, the last is taken."""
    paths = sorted(paths, key=lambda path: _free_sizes(path.model.graph))[::-1]
    joiner = _Joiner()
    named = [_NamedByContent(path) for path in paths]
    nodes, results = joiner.nodes(named, set())
    model = onnx.ModelProto()
    model.CopyFrom(paths[0].model)
    graphs = [each.graph for each in joiner.taken]
    outputs = [_common_type([each.outputs[index] for each in joiner.taken]) for index in range(len(results))]
    nodes += [
        helper.make_node("Identity", [result], [port.name]) for result, port in zip(results, outputs, strict=True)
    ]
    read = {name for node in nodes for name in names_read(node)}
    by_length = sorted(graphs, key=lambda graph: -len(graph.input))
    ports = {port.name: port for graph in reversed(graphs) for port in graph.input}
    inputs = [ports[name] for name in dict.fromkeys(port.name for graph in by_length for port in graph.input)]
    tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer if tensor.name in read}
    model.graph.CopyFrom(helper.make_graph(nodes, model.graph.name, inputs, outputs, list(tensors.values())))
    known = {each.domain for each in model.opset_import}
    others = {each.domain: each for path in paths for each in path.model.opset_import if each.domain not in known}
    model.opset_import.extend(others.values())
    return model, list(dict.fromkeys(joiner.lines))


def _free_sizes(graph: onnx.GraphProto) -> int:
    """A trace that found a size equal to some number keeps it as a constant, also in its tests."""
    return sum(bool(size.dim_param) for port in graph.input for size in port.type.tensor_type.shape.dim)


def _common_type(ports: Sequence[onnx.ValueInfoProto]) -> onnx.ValueInfoProto:
    name, types = ports[0].name, [port.type.tensor_type for port in ports]
    shapes = [[size.dim_param or size.dim_value for size in each.shape.dim] for each in types]
    sizes = enumerate(zip(*shapes, strict=False))
    shape = [seen[0] if len(set(seen)) == 1 else f"{name}_axis_{index}" for index, seen in sizes]
    return helper.make_tensor_value_info(name, types[0].elem_type, shape if len(set(map(len, shapes))) == 1 else None)


class _NamedByContent:
    """A path in which each value is named after how it is computed, so that what paths share has one name."""

    def __init__(self, path: Path) -> None:
        self.graph = graph = onnx.GraphProto()
        graph.CopyFrom(path.model.graph)
        names: dict[str, str] = {}
        for tensor in (each for each in graph.initializer if each.data_location != each.EXTERNAL):
            old, tensor.name = tensor.name, ""
            tensor.name = names[old] = f"constant_{_digest(tensor.SerializeToString())}"
        for node in graph.node:
            _rename_reads(node, names)
            bare = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=node.input, attribute=node.attribute)
            digest = _digest(bare.SerializeToString() + bytes(map(bool, node.output)))
            names |= {old: f"{node.op_type}_{digest}_{index}" for index, old in enumerate(node.output) if old}
            node.output[:] = [names.get(old, old) for old in node.output]
        self.outputs = [port for port in graph.output if not port.name.startswith(CONDITION)]
        self.results = [names.get(port.name, port.name) for port in self.outputs]
        self.outcomes = {(test.line, test.visit): test.outcome for test in path.tests}
        self.conditions = {key: names[f"{CONDITION}{index}"] for index, key in enumerate(self.outcomes)}

    def needed_for(self, values: Sequence[str]) -> dict[str, onnx.NodeProto]:
        """The nodes in their order, each under the name of its first output."""
        wanted, found = set(values), []
        for node in reversed(self.graph.node):
            if wanted.intersection(node.output):
                wanted |= names_read(node)
                found.append(node)
        return {next(filter(None, node.output)): node for node in reversed(found)}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _rename_reads(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    inner = (each for graph in subgraphs(node) for nested in all_graphs(graph) for each in nested.node)
    for reader in (node, *inner):
        reader.input[:] = [names.get(name, name) for name in reader.input]


class _Joiner:
    def __init__(self) -> None:
        self.lines: list[SourceLine] = []
        self.taken: list[_NamedByContent] = []
        self._numbers = count()

    def nodes(self, paths: Sequence[_NamedByContent], known: set[str]) -> tuple[list[onnx.NodeProto], list[str]]:
        """The nodes that compute the paths' results beyond the `known` values, and the names of those results."""
        lead = paths[0]
        key = next(_disputed(paths), None)
        if key is None:
            self.taken.append(lead)
            return [node for name, node in lead.needed_for(lead.results).items() if name not in known], lead.results
        needs = Counter(name for path in paths for name in path.needed_for(path.results))
        early = lead.needed_for([lead.conditions[key], *(name for name in needs if needs[name] == len(paths))])
        nodes = [node for name, node in early.items() if name not in known]
        self.lines.append(key[0])
        sides = {}
        for outcome in (lead.outcomes[key], not lead.outcomes[key]):
            going = [path for path in paths if path.outcomes.get(key, lead.outcomes[key]) == outcome]
            sides["then_branch" if outcome else "else_branch"] = self._branch(going, known | set(early))
        results = self._fresh_names(len(lead.results))
        return [*nodes, helper.make_node("If", [lead.conditions[key]], results, key[0].module, **sides)], results

    def _branch(self, paths: Sequence[_NamedByContent], known: set[str]) -> onnx.GraphProto:
        nodes, results = self.nodes(paths, known)
        names = self._fresh_names(len(results))
        nodes += [helper.make_node("Identity", [result], [name]) for result, name in zip(results, names, strict=True)]
        types = (port.type.tensor_type.elem_type for port in paths[0].outputs)
        ports = [helper.make_tensor_value_info(name, kind, None) for name, kind in zip(names, types, strict=True)]
        return helper.make_graph(nodes, f"{names[0]}_branch", [], ports)

    def _fresh_names(self, number: int) -> list[str]:
        return [f"chosen_{next(self._numbers)}" for _ in range(number)]


def _disputed(paths: Sequence[_NamedByContent]) -> Iterator[tuple[SourceLine, int]]:
    for key, outcome in paths[0].outcomes.items():
        if any(path.outcomes.get(key, outcome) != outcome for path in paths):
            yield key
