"""Binds a set of graphs to an original's signature, and wires them into a program as Optimum's clients do."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Literal

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import Finding
from onnxproof.core.signature import Input, Signature
from onnxproof.graphs.binding import Expected
from onnxproof.graphs.bundle import Part
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.matching import is_known, is_state, state_update, usual_name
from onnxproof.graphs.program import (
    AfterPrompt,
    BoundGraph,
    CaseInput,
    Feed,
    FullMask,
    OutputOf,
    Positions,
    Program,
    Stage,
    State,
)

Binder = Callable[[GraphFile, Expected], BoundGraph]

_TOKENS, _MASK, _POSITIONS, _LOGITS, _HIDDEN = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "logits",
    "last_hidden_state",
)


def wire(name: str, files: Mapping[Part, GraphFile], signature: Signature, bind: Binder) -> Program:
    """The program of one set. Raises OnnxproofError where a part is missing, or cannot be stepped."""
    required = [output.name for output in signature.outputs if not output.optional]
    expected = Expected(
        signature.inputs,
        required,
        [output.name for output in signature.outputs if output.optional],
        cached=signature.decoding is not None,
        sufficient_outputs=[output.name for output in signature.outputs if output.suffices],
    )
    source = signature.without([names.DECODER_TOKENS])
    has_decoder = source.inputs != signature.inputs
    if "encoder" in files and not has_decoder:
        return single_graph(bind(files["encoder"], expected), signature)
    stages, feeds = [], _feeds(signature)
    if "encoder" in files:
        synonyms = {names.ENCODER_RESULT: _HIDDEN, "hidden_states": _HIDDEN}
        encoder = bind(files["encoder"], Expected(source.inputs, [_HIDDEN], synonyms=synonyms))
        stages.append(Stage(encoder, "once", _whole(source), {_HIDDEN: names.ENCODER_RESULT}))
        expected, feeds = _of_decoder(files["first"], signature, required), _decoder_feeds(signature)
    elif has_decoder:
        _require_both_halves(files["first"], signature)
    first = bind(files["first"], expected)
    later = bind(files["later"], expected) if signature.decoding and "later" in files else first
    states = _states([first, later])
    if signature.decoding is None:
        return Program(name, (*stages, _stage(first, "every", feeds)), states)
    if later is first and not states:
        stages.append(_stage(first, "every", feeds))
    else:
        _require_room_to_step(first, later, states)
        singly = _prompt_length(first) == 1
        stages.append(replace(_stage(first, "prompt", feeds), one_token_a_call=singly))
        stages.append(replace(_stage(later, "step", feeds), one_token_a_call=singly or _takes_one_token(later)))
    return Program(name, tuple(stages), states, signature.decoding.tokens, (_LOGITS,))


def single_graph(graph: BoundGraph, signature: Signature) -> Program:
    """The program of a graph that takes a whole case in one call."""
    return Program(graph.path.name, (_stage(graph, "every", _whole(signature)),), _states([graph]))


def _stage(graph: BoundGraph, when: Literal["prompt", "step", "every"], feeds: Mapping[str, Feed]) -> Stage:
    return Stage(graph, when, feeds, {name: name for name in graph.outputs if not is_state(name, names.PRESENT)})


def _whole(signature: Signature) -> dict[str, Feed]:
    return {spec.name: CaseInput(spec.name) for spec in signature.inputs}


def _feeds(signature: Signature) -> dict[str, Feed]:
    """For a graph that takes all the original's inputs."""
    if signature.decoding is None:
        return _whole(signature)
    tokens = signature.decoding.tokens
    mask, positions = FullMask(CaseInput(tokens, "so_far")), Positions(tokens)
    feeds: dict[str, Feed] = {tokens: CaseInput(tokens, "new"), _MASK: mask, _POSITIONS: positions}
    for spec in signature.inputs:
        part: Literal["whole", "new", "so_far"] = "so_far" if spec.name == _MASK else "new"
        if spec.name != tokens:
            feeds[spec.name] = CaseInput(
                spec.name, part if signature.is_stepped(spec) else "whole", feeds.get(spec.name)
            )
    return feeds | {"cache_position": Positions(), names.USE_CACHE_BRANCH: AfterPrompt()}


def _decoder_feeds(signature: Signature) -> dict[str, Feed]:
    """For a decoder behind an encoder, which calls its own tokens `input_ids`."""
    feeds = _feeds(replace(signature, inputs=(signature.input(names.DECODER_TOKENS),)))
    hidden = OutputOf(names.ENCODER_RESULT)
    context: dict[str, Feed] = {
        names.ENCODER_STATES: hidden,
        names.ENCODER_MASK: CaseInput(_MASK, otherwise=FullMask(hidden)),
    }
    return {_TOKENS: feeds.pop(names.DECODER_TOKENS)} | feeds | context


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
    return Expected(inputs, outputs, cached=True, synonyms=synonyms)


def _states(graphs: Iterable[BoundGraph]) -> tuple[State, ...]:
    """In the order in which the last graph takes them."""
    found: dict[str, State] = {}
    for name, port in (entry for graph in graphs for entry in graph.inputs.items() if is_state(entry[0], names.PAST)):
        # As transformers.js starts a cache: every named axis but the first is 0.
        shape = tuple(size if isinstance(size, int) else 0 for size in (port.shape or ())[1:])
        state = State(name, name.replace(names.PAST, names.PRESENT, 1), state_update(name), shape)
        found[name] = found.pop(name, state)
    return tuple(found.values())


def _prompt_length(graph: BoundGraph) -> int | None:
    """The number of tokens that a graph takes, if it is fixed."""
    port = graph.inputs.get(names.DECODER_TOKENS) or graph.inputs.get(_TOKENS)
    length = port.shape[-1] if port and port.shape else None
    return length if isinstance(length, int) else None


def _takes_one_token(later: BoundGraph) -> bool:
    """Optimum's graphs for later steps declare a length of 1, and merging them hides that."""
    if names.USE_CACHE_BRANCH in later.inputs and not later.is_ours:
        return True
    ports = (later.inputs.get(_TOKENS), later.outputs.get(_LOGITS))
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


def _require_room_to_step(first: BoundGraph, later: BoundGraph, states: Iterable[State]) -> None:
    """A pass must not rest on leaving out the graph that makes every token but the first."""
    if later.is_ours:
        return
    growing = (later.inputs[each.input] for each in states if each.update == "append" and each.input in later.inputs)
    shape = next((port.shape for port in growing), None)
    fixed_cache = shape and all(isinstance(size, int) for size in shape[1:])
    if fixed_cache or (_prompt_length(first) or 1) > 1:
        graph, what = (later, "cache") if fixed_cache else (first, "prompt")
        raise OnnxproofError(
            f"{graph.path} fixes the length of its {what}, and onnxproof decodes on a cache that grows from any "
            "prompt. Export it with dynamic sequence axes."
        )


def state_faults(program: Program) -> Iterator[Finding]:
    """Each graph must give the state that the next step takes, in the order in which it is taken."""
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
