"""The delivered files, bound to the original's signature: what will run, and what is wrong before it does."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from onnxproof.core import graph_names as names
from onnxproof.core.report import Finding, Untested
from onnxproof.core.signature import Signature
from onnxproof.runtimes.binding import BoundGraph, Expected, bind
from onnxproof.runtimes.graph_file import GraphFile, Port
from onnxproof.runtimes.layout import Chain, Layout


@dataclass(frozen=True)
class Route:
    """One way through the delivered graphs. A folder with split and merged decoders has two."""

    name: str
    first: BoundGraph
    later: BoundGraph | None = None
    encoder: BoundGraph | None = None

    @property
    def takes_one_token_a_step(self) -> bool:
        """Optimum's graphs for later steps declare a length of 1."""
        if self.later is None:
            return False
        shapes = (
            ports[name].shape
            for ports, name in ((self.later.inputs, "input_ids"), (self.later.outputs, "logits"))
            if name in ports
        )
        return any(shape and len(shape) > 1 and shape[1] == 1 for shape in shapes)

    def port_for(self, name: str) -> Port | None:
        """Where one of the original's inputs goes."""
        if self.encoder is None:
            return self.first.inputs.get(name)
        return self.first.inputs.get("input_ids") if name == names.DECODER_TOKENS else self.encoder.inputs.get(name)

    def gives(self, output: str) -> bool:
        return output in self.first.outputs or (output == names.ENCODER_RESULT and self.encoder is not None)


@dataclass
class Candidate:
    """`signature` is the original's, narrowed to what the graphs declare that they can take."""

    signature: Signature
    graphs: list[GraphFile]
    routes: list[Route] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def runnable(self) -> bool:
        return all(finding.kind == "frozen_axis" for finding in self.findings)

    @property
    def dropped_inputs(self) -> list[str]:
        return [spec.name for spec in self.signature.inputs if any(not r.port_for(spec.name) for r in self.routes)]


def bind_candidate(layout: Layout, graphs: list[GraphFile], signature: Signature) -> Candidate:
    candidate = Candidate(signature, graphs, notes=list(layout.notes))
    candidate.routes = [_route(candidate, chain) for chain in layout.chains]
    candidate.findings = list({finding.message: finding for finding in candidate.findings}.values())
    if candidate.runnable:
        _narrow_tensors(candidate)
        _narrow_decoding(candidate)
        _narrow_axes(candidate)
        candidate.notes += dict.fromkeys(_converted_inputs(candidate))
    return candidate


def _route(candidate: Candidate, chain: Chain) -> Route:
    signature, files = candidate.signature, {graph.path: graph for graph in candidate.graphs}

    def bound(graph: GraphFile, expected: Expected) -> BoundGraph:
        result, findings = bind(graph, expected)
        candidate.findings += findings
        return result

    inputs = [spec.name for spec in signature.inputs]
    required = [output.name for output in signature.outputs if not output.optional]
    optional = [output.name for output in signature.outputs if output.optional]
    expected, encoder = Expected(inputs, required, optional, cached=signature.decoding is not None), None
    if chain.encoder:
        source = [name for name in inputs if name != names.DECODER_TOKENS]
        encoder = bound(files[chain.encoder], Expected(source, ["last_hidden_state"]))
        expected = Expected(["input_ids", names.ENCODER_STATES, names.ENCODER_MASK], required, cached=True)
    first = bound(files[chain.first], expected)
    later = bound(files[chain.later], expected) if chain.later else first if first.cache_inputs else None
    route = Route(chain.name, first, later, encoder)
    candidate.findings += _cache_faults(route)
    return route


def _cache_faults(route: Route) -> Iterator[Finding]:
    if route.later is None:
        return
    wanted = [name.replace(names.PAST, names.PRESENT, 1) for name in route.later.cache_inputs]
    for graph in {id(each): each for each in (route.first, route.later)}.values():
        # Cross-attention entries come from the first step alone.
        needed = wanted if graph is route.first else [name for name in wanted if ".encoder." not in name]
        if missing := [name for name in needed if name not in graph.outputs]:
            message = f"{graph.path.name} lacks the output {missing[0]}, which the next step needs."
            yield Finding(kind="output_count", message=message, output=missing[0])
        elif [name for name in graph.cache_outputs if name in needed] != needed:
            message = f"{graph.path.name} gives its cache in another order than it is taken, and clients pair by order."
            yield Finding(kind="output_mismatch", message=message)


def _narrow_tensors(candidate: Candidate) -> None:
    signature, dropped = candidate.signature, candidate.dropped_inputs
    inputs = [spec.name for spec in signature.inputs if spec.optional and spec.name in dropped]
    outputs = [each.name for each in signature.outputs if not all(route.gives(each.name) for route in candidate.routes)]
    candidate.untested += [Untested(what=f"the input {name}", why="the graph does not take it") for name in inputs]
    candidate.signature = signature.without(inputs, outputs)


def _converted_inputs(candidate: Candidate) -> Iterator[str]:
    for spec in candidate.signature.inputs:
        for port in (route.port_for(spec.name) for route in candidate.routes):
            if port and port.dtype != spec.dtype:
                yield f"The graph takes {port.name} as {port.dtype}, not {spec.dtype}, so it was fed converted values."


def _narrow_decoding(candidate: Candidate) -> None:
    decoding = candidate.signature.decoding
    if decoding is None:
        return
    cached = any(route.later for route in candidate.routes)
    candidate.signature = replace(candidate.signature, decoding=replace(decoding, cached=cached))
    if not cached:
        candidate.untested.append(Untested(what="decoding on a cache", why="no graph takes a cache"))
    for route in candidate.routes:
        if route.takes_one_token_a_step:
            why = f"{route.name} declares one token a step, so they were fed singly"
            candidate.untested.append(Untested(what="several tokens at once on a filled cache", why=why))


def _narrow_axes(candidate: Candidate) -> None:
    signature = candidate.signature
    fixed: dict[int | str, int] = {}
    asked = {axis for graph in candidate.graphs for axis in graph.asked_dynamic}
    for spec, port in ((spec, route.port_for(spec.name)) for spec in signature.inputs for route in candidate.routes):
        if port is None or port.shape is None:
            continue
        if not _compatible(spec.shape, port.shape):
            message = (
                f"The input {port.name} has the shape {list(port.shape)}, and the original takes {list(spec.shape)}."
            )
            candidate.findings.append(Finding(kind="shape", message=message))
            continue
        pairs = zip(spec.shape, port.shape, strict=True)
        fixed |= {axis: size for axis, size in pairs if axis in signature.axes and isinstance(size, int)}
    for axis, size in fixed.items():
        if axis in asked:
            message = f"The axis {axis} was asked to be dynamic and is fixed at {size}."
            candidate.findings.append(Finding(kind="frozen_axis", message=message))
        elif signature.axes[str(axis)].dynamic:
            candidate.untested.append(Untested(what=f"{axis} other than {size}", why="the graph declares it fixed"))
    changed = {
        str(axis): size
        for axis, size in fixed.items()
        if signature.axes[str(axis)].dynamic or signature.axes[str(axis)].size != size
    }
    if changed:
        candidate.signature = signature.with_fixed(changed)


def _compatible(wanted: tuple[int | str, ...], declared: tuple[int | str | None, ...]) -> bool:
    if len(wanted) != len(declared) or 0 in declared:
        return False
    pairs = zip(wanted, declared, strict=True)
    return all(want == size for want, size in pairs if isinstance(want, int) and isinstance(size, int))
