"""The delivered files, bound to the original's signature: what will run, and what is wrong before it does."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import Finding, Untested
from onnxproof.core.signature import Input, Signature
from onnxproof.core.text import some_of
from onnxproof.graphs.aliases import SENTENCE_OUTPUTS, is_known, usual_name
from onnxproof.graphs.binding import Expected, bind
from onnxproof.graphs.fillers import NEUTRAL
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.layout import Chain, Layout
from onnxproof.graphs.name_map import GivenNames, check_targets, read_name_map
from onnxproof.graphs.routes import BoundGraph, Route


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


def bind_candidate(layout: Layout, graphs: list[GraphFile], signature: Signature, given: GivenNames = ()) -> Candidate:
    """Raises OnnxproofError where the graphs cannot be judged: a part is missing, or their names are unclear."""
    name_map = read_name_map(given, graphs)
    check_targets(name_map, graphs, signature)
    candidate = Candidate(signature, graphs, notes=list(layout.notes))
    candidate.routes = [_route(candidate, chain, name_map) for chain in layout.chains]
    candidate.findings = list({finding.message: finding for finding in candidate.findings}.values())
    if candidate.runnable:
        candidate.untested += _filled_in_inputs(candidate)
        _narrow_tensors(candidate)
        _narrow_decoding(candidate)
        _narrow_axes(candidate)
        candidate.notes += _converted_inputs(candidate)
    candidate.notes = list(dict.fromkeys(candidate.notes))
    candidate.untested = list({(each.what, each.why): each for each in candidate.untested}.values())
    return candidate


def _route(candidate: Candidate, chain: Chain, name_map: Mapping[str, str]) -> Route:
    signature, files = candidate.signature, {graph.path: graph for graph in candidate.graphs}

    def bound(graph: GraphFile, expected: Expected) -> BoundGraph:
        binding = bind(graph, expected, name_map)
        candidate.findings += binding.findings
        candidate.notes += binding.notes
        if binding.spare_outputs and not graph.is_ours:
            what = f"the output {some_of(binding.spare_outputs)}"
            candidate.untested.append(Untested(what=what, why="not among the original's outputs for this task"))
        return binding.graph

    required = [output.name for output in signature.outputs if not output.optional]
    optional = [output.name for output in signature.outputs if output.optional]
    expected, encoder = Expected(signature.inputs, required, optional, cached=signature.decoding is not None), None
    expected = replace(expected, sufficient_outputs=[each.name for each in signature.outputs if each.suffices])
    source = [spec for spec in signature.inputs if spec.name != names.DECODER_TOKENS]
    has_decoder = len(source) < len(signature.inputs)
    if chain.encoder and not has_decoder:
        why = "the original has no decoder behind an encoder"
        candidate.untested.append(Untested(what=chain.name, why=why))
        return Route(chain.encoder.name, bound(files[chain.encoder], expected))
    if chain.encoder:
        synonyms = {names.ENCODER_RESULT: "last_hidden_state", "hidden_states": "last_hidden_state"}
        encoder = bound(files[chain.encoder], Expected(source, ["last_hidden_state"], synonyms=synonyms))
        expected = _of_decoder(files[chain.first], signature, required)
    elif has_decoder:
        _require_both_halves(files[chain.first], signature)
    first = bound(files[chain.first], expected)
    if signature.decoding is None:
        if chain.later:
            candidate.untested.append(Untested(what=chain.later.name, why="the task does not decode on a cache"))
        return Route(chain.name, first, encoder=encoder)
    later = bound(files[chain.later], expected) if chain.later else first if first.cache_inputs else None
    route = Route(chain.name, first, later, encoder)
    _require_room_to_step(route)
    candidate.findings += _cache_faults(route)
    return route


def _of_decoder(graph: GraphFile, signature: Signature, outputs: list[str]) -> Expected:
    inputs = [
        replace(signature.input(names.DECODER_TOKENS), name="input_ids"),
        Input(names.ENCODER_STATES, "float32", "values", ("rows", "positions", "features")),
        Input(names.ENCODER_MASK, "int64", "mask", ("rows", "positions")),
    ]
    synonyms = {names.DECODER_TOKENS: "input_ids"}
    taken = {usual_name(port.name) for port in graph.inputs}
    if names.DECODER_TOKENS in taken and names.ENCODER_MASK not in taken:  # named as the whole model's arguments are
        synonyms["attention_mask"] = names.ENCODER_MASK
    return Expected(inputs, outputs, cached=True, synonyms=synonyms)


def _require_both_halves(graph: GraphFile, signature: Signature) -> None:
    taken = {usual_name(port.name) for port in graph.inputs} - {spec.name for spec in signature.inputs}
    if names.ENCODER_STATES in taken or any(name.endswith(".encoder.key") for name in taken):
        raise OnnxproofError(
            f"{graph.path} is only a decoder, and cannot run without the rest of its set. "
            f"Put {names.ENCODER_FILE} and the decoder for the first step beside it."
        )
    takes_only_a_source = all(is_known(port.name) and port.name != names.DECODER_TOKENS for port in graph.inputs)
    if signature.decoding and takes_only_a_source and [port.name for port in graph.outputs] == ["last_hidden_state"]:
        raise OnnxproofError(
            f"{graph.path} is only an encoder, and the original has a decoder too. "
            f"Put it in one folder with the decoder, as {names.ENCODER_FILE} and {names.DECODER_FILE}."
        )


def _require_room_to_step(route: Route) -> None:
    """A pass must not rest on leaving out the graph that makes every token but the first."""
    if route.later is None or route.later.is_ours:
        return
    shapes = [route.later.inputs[name].shape for name in route.later.cache_inputs if name.endswith(".key")]
    fixed_cache = any(shape and all(isinstance(size, int) for size in shape[1:]) for shape in shapes[:1])
    if fixed_cache or (route.prompt_length or 1) > 1:
        graph, what = (route.later, "cache") if fixed_cache else (route.first, "prompt")
        raise OnnxproofError(
            f"{graph.path} fixes the length of its {what}, and onnxproof decodes on a cache that grows from any "
            "prompt. Export it with dynamic sequence axes."
        )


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
        elif _has_optimums_names(graph, needed) and [name for name in graph.cache_outputs if name in needed] != needed:
            message = f"{graph.path.name} gives its cache in another order than it is taken, and clients pair by order."
            yield Finding(kind="output_mismatch", message=message)


def _has_optimums_names(graph: BoundGraph, outputs: list[str]) -> bool:
    return all(graph.outputs[name].name == name for name in outputs)


def _filled_in_inputs(candidate: Candidate) -> Iterator[Untested]:
    given = {spec.name for spec in candidate.signature.inputs}
    for graph in (graph for route in candidate.routes for graph in route.graphs if not graph.is_ours):
        for name in (name for name in NEUTRAL if name in graph.inputs and name not in given):
            what = f"{graph.inputs[name].name} other than {NEUTRAL[name]}"
            yield Untested(what=what, why="the original is run without that input")


def _narrow_tensors(candidate: Candidate) -> None:
    signature, dropped = candidate.signature, candidate.dropped_inputs
    # A sentence embedder reads single texts, so Optimum exports it without segment ids.
    embeds_sentences = any(
        port.name in SENTENCE_OUTPUTS for graph in candidate.graphs if not graph.is_ours for port in graph.outputs
    )
    spare = [spec for spec in signature.inputs if spec.optional or (embeds_sentences and spec.role == "segments")]
    inputs = [spec.name for spec in spare if spec.name in dropped]
    outputs = [each.name for each in signature.outputs if not all(route.gives(each.name) for route in candidate.routes)]
    candidate.untested += [Untested(what=f"the input {name}", why="the graph does not take it") for name in inputs]
    lacking = [each.name for each in signature.outputs if each.suffices and each.name in outputs]
    candidate.untested += [Untested(what=f"the output {name}", why="the graph does not give it") for name in lacking]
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
            why = f"{route.name} takes one token a step, so they were fed singly"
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
    if signature.decoding:
        fixed |= _fixed_rows(candidate.routes, signature.input(signature.decoding.tokens).shape[0])
        if any(route.takes_prompt_singly and not route.first.is_ours for route in candidate.routes):
            fixed.pop(str(signature.decoded_axis), None)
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


def _fixed_rows(routes: list[Route], batch_axis: int | str) -> dict[int | str, int]:
    """A decoder may fix its batch on the cache alone, or only in the graph for later steps."""
    shapes = (port.shape for route in routes for graph in route.graphs for port in graph.inputs.values())
    sizes = [shape[0] for shape in shapes if shape and len(shape) > 1 and isinstance(shape[0], int)]
    return {batch_axis: sizes[0]} if sizes and isinstance(batch_axis, str) else {}


def _compatible(wanted: tuple[int | str, ...], declared: tuple[int | str | None, ...]) -> bool:
    if len(wanted) != len(declared) or 0 in declared:
        return False
    pairs = zip(wanted, declared, strict=True)
    return all(want == size for want, size in pairs if isinstance(want, int) and isinstance(size, int))
