"""Pairs graphs' tensors with the original's, and wires the graphs into a program as Optimum's clients do."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import Finding, Kind
from onnxproof.core.signature import Input, Signature
from onnxproof.core.tasks import COMMON_TASKS
from onnxproof.core.text import some_of
from onnxproof.graphs.bundle import Part
from onnxproof.graphs.expected import Binder, Expected
from onnxproof.graphs.fused_attention import has_grouped_attention, head_sizes, rolling_windows
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.matching import Matching, Wanted, is_known, is_state, match_ports, state_update, usual_name
from onnxproof.graphs.media_wiring import stages_before_decoder, with_grid_positions
from onnxproof.graphs.program import (
    FILLED_IN,
    FILLED_LENGTH,
    WRITE_START,
    AfterPrompt,
    BoundGraph,
    CacheLength,
    CaseInput,
    Feed,
    FullMask,
    Logits,
    LogitsToKeep,
    OutputOf,
    Port,
    Positions,
    PositionsAfterPadding,
    Program,
    Stage,
    State,
)

_MOST_LISTED = 6
_TOKENS, _MASK, _POSITIONS = "input_ids", "attention_mask", "position_ids"
_LOGITS, _HIDDEN = "logits", "last_hidden_state"


@dataclass(frozen=True)
class Binding:
    graph: BoundGraph
    findings: list[Finding]
    notes: list[str]
    spare_outputs: list[str]


def bind(graph: GraphFile, expected: Expected, name_map: Mapping[str, str]) -> Binding:
    """Bind a graph's ports. Raises OnnxproofError where only the user can say which tensor is which."""
    takes = Wanted([*expected.input_names, *FILLED_IN], names.PAST, expected.synonyms)
    gives = Wanted([*expected.outputs, *expected.optional_outputs], names.PRESENT, expected.synonyms)
    inputs = match_ports(graph, [*graph.inputs, *_defaulted_count(graph)], takes, name_map)
    outputs = match_ports(graph, graph.outputs, gives, name_map)
    _refuse_displaced_input(inputs)
    if not graph.is_ours:
        if given := [name for name in expected.sufficient_outputs if name in outputs.bound]:
            expected = replace(expected, outputs=given)
        _bind_sole(inputs, expected.input_names)
        _bind_sole(outputs, expected.outputs)
        _refuse_to_guess(graph, inputs, outputs, expected)
    bound = BoundGraph(graph.path, _with_head_sizes(graph, inputs.bound), outputs.bound, graph.is_ours)
    bound = bound if graph.is_ours else _with_channels_first(bound, expected.inputs)
    notes = [f"{graph.path.name}: {note}" for note in _notes(bound, inputs, outputs)]
    findings = list(_faults(graph, inputs, outputs, expected))
    return Binding(bound, findings, notes, [port.name for port in outputs.unbound])


def _defaulted_count(graph: GraphFile) -> list[Port]:
    """The input that says for how many tokens to give logits, if it has a default and so is not listed."""
    is_defaulted = names.LOGITS_TO_KEEP in graph.types.keys() - {port.name for port in graph.inputs}
    return [Port(names.LOGITS_TO_KEEP, "int64", ())] if is_defaulted else []


def _refuse_displaced_input(inputs: Matching) -> None:
    for port in inputs.unbound:
        if rival := inputs.bound.get(port.name):
            raise OnnxproofError(
                f"--map binds {rival.name} to {port.name}, which leaves the graph's own input {port.name} unfed. "
                "Map that one too."
            )


def _bind_sole(matching: Matching, wanted: Sequence[str]) -> None:
    if len(wanted) == 1 and len(matching.unknown) == 1:
        matching.add(matching.unknown[0], wanted[0], "as the only candidate")


def _refuse_to_guess(graph: GraphFile, inputs: Matching, outputs: Matching, expected: Expected) -> None:
    """Ask for --map where names are unclear: a right graph must not fail for them, and order proves nothing."""
    unfed = [spec for spec in expected.inputs if spec.name not in inputs.bound]
    doubtful = [port.name for port in inputs.unknown if any(_could_be(port, spec) for spec in unfed)]
    caches = [port.name for port in inputs.unknown if expected.cached and len(port.shape or ()) > 2]
    doubts = [
        ("input", doubtful, [spec.name for spec in unfed]),
        ("input", caches, [f"{names.PAST}.0.key", f"{names.PAST}.0.value"]),
        ("output", [port.name for port in outputs.unknown], outputs.missing(expected.outputs)),
    ]
    doubts = [doubt for doubt in doubts if all(doubt)]
    if doubts:
        sides = (f"the {side}s {_listed(theirs)} could be {_listed(ours)}" for side, theirs, ours in doubts)
        flags = _map_flags([pair for _, theirs, ours in doubts for pair in zip(theirs, ours, strict=False)])
        raise OnnxproofError(
            f"The names in {graph.path} do not say which tensor is which: {'; '.join(sides)}. "
            f"Bind them with --map ONNX_NAME=NAME. If they are in the original's order, that is: {flags}"
        )


def _could_be(port: Port, spec: Input) -> bool:
    same_kind = spec.role == "mask" or ("float" in port.dtype) == ("float" in spec.dtype)
    return same_kind and (port.shape is None or not spec.shape or len(port.shape) == len(spec.shape))


def _with_head_sizes(graph: GraphFile, inputs: dict[str, Port]) -> dict[str, Port]:
    """onnxruntime-genai leaves the last axis of a cache open, and an empty cache must have its size all the same."""
    sizes = head_sizes(graph)
    return inputs | {
        name: replace(port, shape=(*port.shape[:-1], sizes[port.name]))
        for name, port in inputs.items()
        if port.name in sizes and port.shape and not isinstance(port.shape[-1], int)
    }


def _with_channels_first(graph: BoundGraph, specs: Sequence[Input]) -> BoundGraph:
    turned = {}
    for spec in (spec for spec in specs if spec.role == "pixels" and len(spec.shape) == 4):
        port, channels = graph.inputs.get(spec.name), spec.shape[1]
        if port and port.shape and len(port.shape) == 4 and port.shape[3] == channels != port.shape[1]:
            rows, height, width, _ = port.shape
            turned[spec.name] = replace(port, shape=(rows, channels, height, width))
    return replace(graph, inputs=graph.inputs | turned, channels_last=tuple(turned))


def _notes(graph: BoundGraph, inputs: Matching, outputs: Matching) -> Iterator[str]:
    for side, matching, prefix in (("input", inputs, names.PAST), ("output", outputs, names.PRESENT)):
        for reason in dict.fromkeys(matching.reasons.values()):
            renamed = {name: matching.meanings[name] for name, why in matching.reasons.items() if why == reason}
            entries = [name for name, meaning in renamed.items() if is_state(meaning, prefix)]
            for name in (name for name in renamed if name not in entries[1:]):
                rest = f", and {len(entries) - 1} more of the cache likewise" if name in entries and entries[1:] else ""
                yield f"the {side} {name} was bound to {renamed[name]} {reason}{rest}."
    for name in graph.channels_last:
        yield f"the input {graph.inputs[name].name} has its channels last, so it was fed transposed images."


def _faults(graph: GraphFile, inputs: Matching, outputs: Matching, expected: Expected) -> Iterator[Finding]:
    def fault(kind: Kind, message: str, output: str | None = None) -> Finding:
        return Finding(kind=kind, message=f"{graph.path.name} {message}", output=output, graph=graph.path.name)

    if extra := [port.name for port in inputs.unbound]:
        hint = _map_hint(inputs, inputs.missing(expected.input_names))
        taken = _listed(expected.input_names)
        yield fault("input_count", f"needs {_listed(extra)}, which the original does not take ({taken}).{hint}")
    given = [port.name for port in graph.outputs]
    if missing := outputs.missing(expected.outputs):
        kind: Kind = "output_count" if len(given) < len(expected.outputs) else "output_mismatch"
        hint = _map_hint(outputs, missing) or _task_hint(given, expected.outputs)
        yield fault(kind, f"lacks the output {_listed(missing)}. It gives {_listed(given)}.{hint}", missing[0])
    elif graph.is_ours and not outputs.reasons and given[: len(expected.outputs)] != list(expected.outputs):
        yield fault("output_mismatch", f"gives its outputs in another order than {_listed(expected.outputs)}.")


def _map_hint(matching: Matching, missing: Sequence[str]) -> str:
    renamed = [port for port in matching.unbound if port in matching.unknown or usual_name(port.name) in missing]
    pairs = list(zip((port.name for port in renamed), missing, strict=False))
    return f" If it was renamed on purpose, give {_map_flags(pairs)}" if pairs else ""


def _task_hint(given: Sequence[str], wanted: Sequence[str]) -> str:
    usual = {usual_name(name) for name in given}
    fitting = {name: set(task.outputs) for name, task in COMMON_TASKS.items() if usual.issuperset(task.outputs)}
    tasks = [name for name, outputs in fitting.items() if not outputs.issubset(wanted)]
    if not tasks:
        return ""
    if len(tasks) == 1:
        return f" If it was exported for {tasks[0]}, give --task {tasks[0]}."
    return " If it was exported for another task, name that with --task."


def _map_flags(pairs: Sequence[tuple[str, str]]) -> str:
    return " ".join(f"--map {shlex.quote(f'{theirs}={ours}')}" for theirs, ours in pairs)


def _listed(tensors: Sequence[str]) -> str:
    return some_of(tensors, _MOST_LISTED)


def wire(name: str, files: Mapping[Part, GraphFile], signature: Signature, bound: Binder) -> Program:
    """The program of one set. Raises OnnxproofError where a part is missing, or cannot be stepped."""
    required = [output.name for output in signature.outputs if not output.optional]
    optional = [output.name for output in signature.outputs if output.optional]
    enough = [output.name for output in signature.outputs if output.suffices]
    expected = Expected(signature.inputs, required, optional, signature.decoding is not None, sufficient_outputs=enough)
    source = signature.without([names.DECODER_TOKENS])
    has_decoder = source.inputs != signature.inputs
    if "encoder" in files and not has_decoder:
        graph = bound(files["encoder"], expected)
        return Program(graph.path.name, (_stage(graph, "every", _whole(signature)),), _states([graph]))
    stages, feeds = list[Stage](), _feeds(signature)
    if "embedding" in files or signature.media:
        stages, embedded, own_feeds = stages_before_decoder(files, signature, bound)
        expected, feeds = replace(expected, inputs=[*embedded, *signature.inputs]), feeds | own_feeds
    elif "encoder" in files:
        synonyms = {names.ENCODER_RESULT: _HIDDEN, "hidden_states": _HIDDEN}
        encoder = bound(files["encoder"], Expected(source.inputs, [_HIDDEN], synonyms=synonyms))
        stages.append(Stage(encoder, "once", _whole(source), {_HIDDEN: names.ENCODER_RESULT}))
        expected, feeds = _of_decoder(files["first"], signature, required), _decoder_feeds(signature)
    elif has_decoder:
        _require_both_halves(files["first"], signature)
    first = later = bound(files["first"], expected)
    if signature.decoding:
        first = with_grid_positions(first, feeds)
        later = with_grid_positions(bound(files["later"], expected), feeds) if "later" in files else first
    states = _with_windows(_states([first, later]), first, rolling_windows(files["first"]))
    if signature.decoding is None:
        return Program(name, (*stages, _stage(first, "every", feeds)), states)
    if later is first and not states:
        stages.append(_stage(first, "every", feeds))
    else:
        is_grouped = has_grouped_attention(files.get("later", files["first"]))
        _require_room_to_step(first, later, states, knows_length=is_grouped or WRITE_START in later.inputs)
        singly, logits = _prompt_length(first) == 1, _logits_given(first, files["first"])
        feeds |= {names.LOGITS_TO_KEEP: LogitsToKeep(zero_is_all=first.is_ours)}
        stages.append(replace(_stage(first, "prompt", feeds), one_token_a_call=singly, logits=logits))
        singly = singly or _takes_one_token(later, by_logits=logits == "all")
        step = replace(_stage(later, "step", feeds), one_token_a_call=singly, logits=logits)
        stages.append(replace(step, one_token_in_batches=is_grouped))
    per_token = (_LOGITS, *(name for name in _attentions(signature) if name in first.outputs and name in later.outputs))
    return Program(name, tuple(stages), states, signature.decoding.tokens, per_token)


def _stage(graph: BoundGraph, when: Literal["prompt", "step", "every"], feeds: Mapping[str, Feed]) -> Stage:
    return Stage(graph, when, feeds, {name: name for name in graph.outputs if not is_state(name, names.PRESENT)})


def _whole(signature: Signature) -> dict[str, Feed]:
    feeds: dict[str, Feed] = {spec.name: CaseInput(spec.name) for spec in signature.inputs}
    for spec in signature.inputs:
        if spec.vocabulary and spec.vocabulary.padding_position is not None:
            feeds.setdefault(_POSITIONS, PositionsAfterPadding(spec.name, spec.vocabulary.padding_position))
    return feeds


def _feeds(signature: Signature) -> dict[str, Feed]:
    """The feeds of a graph that takes all the original's inputs."""
    if signature.decoding is None:
        return _whole(signature)
    tokens = signature.decoding.tokens
    mask, positions = FullMask(CaseInput(tokens, "so_far")), Positions(tokens)
    feeds: dict[str, Feed] = {tokens: CaseInput(tokens, "new"), _MASK: mask, _POSITIONS: positions}
    for spec in signature.inputs:
        part: Literal["whole", "new", "so_far"] = "so_far" if spec.name == _MASK else "new"
        if spec.name != tokens:
            part = part if signature.is_stepped(spec) else "whole"
            feeds[spec.name] = CaseInput(spec.name, part, feeds.get(spec.name))
    feeds |= {WRITE_START: CacheLength(tokens, after=False), FILLED_LENGTH: CacheLength(tokens, after=True)}
    return feeds | {"cache_position": Positions(), names.USE_CACHE_BRANCH: AfterPrompt()}


def _decoder_feeds(signature: Signature) -> dict[str, Feed]:
    """The feeds of a decoder behind an encoder, which calls its own tokens `input_ids`."""
    feeds = _feeds(replace(signature, inputs=(signature.input(names.DECODER_TOKENS),)))
    hidden = OutputOf(names.ENCODER_RESULT)
    mask = CaseInput(_MASK, otherwise=FullMask(hidden))
    return {_TOKENS: feeds.pop(names.DECODER_TOKENS), **feeds, names.ENCODER_STATES: hidden, names.ENCODER_MASK: mask}


def _of_decoder(graph: GraphFile, signature: Signature, outputs: list[str]) -> Expected:
    inputs = [
        replace(signature.input(names.DECODER_TOKENS), name=_TOKENS),
        Input(names.ENCODER_STATES, "float32", "values", ("rows", "positions", "features")),
        Input(names.ENCODER_MASK, "int64", "mask", ("rows", "positions")),
    ]
    synonyms = {names.DECODER_TOKENS: _TOKENS}
    taken = {usual_name(port.name) for port in graph.inputs}
    if names.DECODER_TOKENS in taken and names.ENCODER_MASK not in taken:  # named as the whole model's arguments are
        synonyms[_MASK] = names.ENCODER_MASK
    return Expected(inputs, outputs, _attentions(signature), cached=True, synonyms=synonyms)


def _attentions(signature: Signature) -> list[str]:
    return [output.name for output in signature.outputs if output.name.startswith(f"{names.CROSS_ATTENTIONS}.")]


def _states(graphs: Iterable[BoundGraph]) -> tuple[State, ...]:
    """The graphs' states, in the order in which the last graph takes them."""
    found: dict[str, State] = {}
    for name, port in (entry for graph in graphs for entry in graph.inputs.items() if is_state(entry[0], names.PAST)):
        # As transformers.js starts a cache: every named axis but the first is 0.
        shape = tuple(size if isinstance(size, int) else 0 for size in (port.shape or ())[1:])
        state = State(name, names.present_name(name), state_update(name), shape)
        found[name] = found.pop(name, state)
    return tuple(found.values())


def _with_windows(states: Iterable[State], graph: BoundGraph, windows: Mapping[str, int]) -> tuple[State, ...]:
    def rolling(state: State) -> State:
        port, shape = graph.inputs.get(state.input), state.first_row_shape
        if not (port and port.name in windows and len(shape) == 3):
            return state
        return replace(state, update="roll", first_row_shape=(shape[0], shape[1] or windows[port.name], shape[2]))

    return tuple(map(rolling, states))


def _prompt_length(graph: BoundGraph) -> int | None:
    """The number of tokens that a graph takes, if it is fixed."""
    port = graph.inputs.get(names.DECODER_TOKENS) or graph.inputs.get(_TOKENS)
    length = port.shape[-1] if port and port.shape else None
    return length if isinstance(length, int) else None


def _logits_given(graph: BoundGraph, file: GraphFile) -> Logits:
    """For which tokens of a prompt. A graph that leaves any out must say so, by an input or by its declared shape."""
    if names.LOGITS_TO_KEEP in graph.inputs:
        return "asked_real" if graph.is_ours and _defaulted_count(file) else "asked"
    port = graph.outputs.get(_LOGITS)
    declares_one = port and port.shape and len(port.shape) == 3 and port.shape[1] == 1
    return "last" if declares_one and not graph.is_ours and names.USE_CACHE_BRANCH not in graph.inputs else "all"


def _takes_one_token(later: BoundGraph, *, by_logits: bool) -> bool:
    """Whether later steps take one token each. Optimum's graphs declare a length of 1, and merging hides that."""
    if names.USE_CACHE_BRANCH in later.inputs and not later.is_ours:
        return True
    ports = (later.inputs.get(_TOKENS), later.outputs.get(_LOGITS) if by_logits else None)
    return any(port and port.shape and port.shape[1:2] == (1,) for port in ports)


def _require_both_halves(graph: GraphFile, signature: Signature) -> None:
    taken = {usual_name(port.name) for port in graph.inputs} - {spec.name for spec in signature.inputs}
    if names.ENCODER_STATES in taken or any(state_update(name) == "keep" for name in taken):
        raise OnnxproofError(
            f"{graph.path} is only a decoder, and cannot run without the rest of its set. "
            f"Put {names.ENCODER_FILE} and the decoder for the first step beside it."
        )
    takes_only_a_source = all(is_known(port.name) and port.name != names.DECODER_TOKENS for port in graph.inputs)
    if signature.decoding and takes_only_a_source and [port.name for port in graph.outputs] == [_HIDDEN]:
        raise OnnxproofError(
            f"{graph.path} is only an encoder, and the original has a decoder too. "
            f"Put it in one folder with the decoder, as {names.ENCODER_FILE} and {names.DECODER_FILE}."
        )


def _require_room_to_step(first: BoundGraph, later: BoundGraph, states: Iterable[State], *, knows_length: bool) -> None:
    """Refuse a fixed prompt, or a fixed KV cache unless the graph `knows_length` of its content.

    A pass must not rest on leaving out the graph for the later tokens.
    """
    if later.is_ours:
        return
    growing = (later.inputs[each.input] for each in states if each.update == "append" and each.input in later.inputs)
    shape = next((port.shape for port in growing), None)
    fixed_cache = shape and not knows_length and all(isinstance(size, int) for size in shape[1:])
    if fixed_cache or (_prompt_length(first) or 1) > 1:
        graph, what = (later, "cache") if fixed_cache else (first, "prompt")
        raise OnnxproofError(
            f"{graph.path} fixes the length of its {what}, and onnxproof decodes on a cache that grows from any "
            "prompt. Export it with dynamic sequence axes."
        )


def state_faults(program: Program) -> Iterator[Finding]:
    """The findings on graphs that do not give the state that the next step takes, in the order of its inputs."""
    prompt, step = program.stage("prompt"), program.stage("step")
    if not (prompt and step):
        return
    taken = [each for each in program.states if each.input in step.graph.inputs]
    for graph in {stage.graph.path: stage.graph for stage in (prompt, step)}.values():
        needed = [each.output for each in taken if graph is prompt.graph or each.update != "keep"]
        if missing := [name for name in needed if name not in graph.outputs]:
            message = f"{graph.path.name} lacks the output {missing[0]}, which the next step needs."
            yield Finding(kind="output_count", message=message, output=missing[0], graph=graph.path.name)
            continue
        has_optimums_names = all(graph.outputs[name].name == name for name in needed)
        if has_optimums_names and [name for name in graph.outputs if name in needed] != needed:
            message = f"{graph.path.name} gives its cache in another order than it is taken, and clients pair by order."
            yield Finding(kind="output_mismatch", message=message, graph=graph.path.name)
