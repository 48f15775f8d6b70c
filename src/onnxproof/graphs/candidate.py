"""A candidate: a bundle that is bound to the original's signature, with what is wrong before it runs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product

from onnxproof.core.graph_names import ENCODER_RESULT, TOKEN_TYPES
from onnxproof.core.report import Finding, Untested
from onnxproof.core.signature import Landmark, Signature
from onnxproof.core.tasks import WITH_PAST
from onnxproof.core.text import some_of
from onnxproof.graphs.binding import bind, state_faults, wire
from onnxproof.graphs.bundle import Bundle, GraphSet
from onnxproof.graphs.expected import Expected
from onnxproof.graphs.fused_attention import attends_to_left_padding, has_rotary_table
from onnxproof.graphs.generation_loop import PADS_RIGHT, has_grid_positions
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.matching import SENTENCE_OUTPUTS, GivenNames, check_targets, read_name_map
from onnxproof.graphs.media_feeds import takes_one_item
from onnxproof.graphs.program import NEUTRAL, BoundGraph, Program
from onnxproof.runtimes.genai_runtime import config_beside


@dataclass
class Candidate:
    """`signature` is the original's, narrowed to what the graphs declare that they can take."""

    signature: Signature
    bundle: Bundle
    programs: list[Program] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def runnable(self) -> bool:
        return all(finding.kind == "frozen_axis" for finding in self.findings)

    @property
    def dropped_inputs(self) -> list[str]:
        names = (spec.name for spec in self.signature.inputs)
        return [name for name in names if not all(each.port_for(name) for each in self.programs)]

    def leave_out_left_padding(self, why: str) -> None:
        if all(each.takes_left_padding for each in self.programs):
            self.untested.append(Untested(what="left padding", why=why))
        self.programs = [replace(program, takes_left_padding=False) for program in self.programs]
        self.signature = self.signature.padded_on_the_right()


def bind_candidate(bundle: Bundle, signature: Signature, given: GivenNames = ()) -> Candidate:
    """Bind a bundle to a signature. Raises OnnxproofError where a part is missing, or the names are unclear."""
    name_map = read_name_map(given, bundle.graphs)
    check_targets(name_map, bundle.graphs, signature)
    candidate = Candidate(signature, bundle, notes=list(bundle.notes))
    candidate.programs = [_program(candidate, each, name_map) for each in bundle.sets]
    candidate.findings = list({finding.message: finding for finding in candidate.findings}.values())
    if candidate.runnable:
        candidate.untested += _filled_in_inputs(candidate)
        candidate.untested += _single_items(candidate)
        _narrow_tensors(candidate)
        _narrow_decoding(candidate)
        _narrow_to_fused_attention(candidate)
        _narrow_axes(candidate)
        _narrow_to_fixed_cache(candidate)
        _narrow_to_genai(candidate)
        candidate.notes += _converted_inputs(candidate)
    candidate.notes = list(dict.fromkeys(candidate.notes))
    candidate.untested = list({(each.what, each.why): each for each in candidate.untested}.values())
    return candidate


def _program(candidate: Candidate, graph_set: GraphSet, name_map: Mapping[str, str]) -> Program:
    def bound(graph: GraphFile, expected: Expected) -> BoundGraph:
        binding = bind(graph, expected, name_map)
        candidate.findings += binding.findings
        candidate.notes += binding.notes
        if binding.spare_outputs and not graph.is_ours:
            what = f"the output {some_of(binding.spare_outputs)}"
            candidate.untested.append(Untested(what=what, why="not among the original's outputs for this task"))
        return binding.graph

    graphs = {graph.path: graph for graph in candidate.bundle.graphs}
    files = {part: graphs[path] for part, path in graph_set.files.items()}
    program = wire(graph_set.name, files, candidate.signature, bound)
    candidate.findings += state_faults(program)
    if unused := [path.name for path in graph_set.paths if all(path != each.path for each in program.graphs)]:
        candidate.untested.append(Untested(what=" + ".join(unused), why="the original's task has no use for it"))
    return program


def _filled_in_inputs(candidate: Candidate) -> Iterator[Untested]:
    given = {spec.name for spec in candidate.signature.inputs} | ({TOKEN_TYPES} if candidate.signature.media else set())
    for graph in (graph for program in candidate.programs for graph in program.graphs if not graph.is_ours):
        for name in (name for name in NEUTRAL if name in graph.inputs and name not in given):
            what = f"{graph.inputs[name].name} other than {NEUTRAL[name]}"
            yield Untested(what=what, why="the original is run without that input")


def _single_items(candidate: Candidate) -> Iterator[Untested]:
    for stage in (stage for program in candidate.programs for stage in program.stages):
        if stage.media and takes_one_item(stage):
            why = f"{stage.graph.path.name} declares a batch of 1, so they were fed singly"
            yield Untested(what=f"{stage.media.noun} in a batch", why=why)


def _narrow_tensors(candidate: Candidate) -> None:
    signature, programs, dropped = candidate.signature, candidate.programs, candidate.dropped_inputs
    # A sentence embedder reads single texts, so Optimum exports it without segment ids.
    foreign = (graph for graph in candidate.bundle.graphs if not graph.is_ours)
    embeds_sentences = any(port.name in SENTENCE_OUTPUTS for graph in foreign for port in graph.outputs)
    spare = [spec for spec in signature.inputs if spec.optional or (embeds_sentences and spec.role == "segments")]
    inputs = [spec.name for spec in spare if spec.name in dropped]
    outputs = [each.name for each in signature.outputs if not all(program.gives(each.name) for program in programs)]
    candidate.untested += [Untested(what=f"the input {name}", why="the graph does not take it") for name in inputs]
    inner = (ENCODER_RESULT, signature.media and signature.media.features)  # which the logits are made from
    lacking = [name for name in outputs if name not in inner]
    candidate.untested += [Untested(what=f"the output {name}", why="the graph does not give it") for name in lacking]
    candidate.signature = signature.without(inputs, outputs)


def _converted_inputs(candidate: Candidate) -> Iterator[str]:
    for spec in candidate.signature.inputs:
        for port in (program.port_for(spec.name) for program in candidate.programs):
            if port and port.dtype != spec.dtype:
                yield f"The graph takes {port.name} as {port.dtype}, not {spec.dtype}, so it was fed converted values."


def _narrow_decoding(candidate: Candidate) -> None:
    decoding = candidate.signature.decoding
    if decoding is None:
        return
    steps = {program.name: step for program in candidate.programs if (step := program.stage("step"))}
    candidate.signature = replace(candidate.signature, decoding=replace(decoding, cached=bool(steps)))
    if not steps and decoding.asked_cached:
        task, files = candidate.signature.task, some_of(path.name for path in candidate.bundle.paths)
        message = (
            f"{files} takes no KV cache, and --task {task}{WITH_PAST} asks for one. "
            f"Export it with that task, or verify it with --task {task}."
        )
        candidate.findings.append(Finding(kind="input_count", message=message))
    elif not steps:
        candidate.untested.append(Untested(what="decoding on a cache", why="no graph takes a cache"))
    for name in (name for name, step in steps.items() if step.one_token_a_call):
        why = f"{name} takes one token a step, so they were fed singly"
        candidate.untested.append(Untested(what="several tokens at once on a filled cache", why=why))


def _narrow_to_fused_attention(candidate: Candidate) -> None:
    """Leave out what the fused operators are known not to take, and their clients never send."""
    signature, graphs, name = candidate.signature, candidate.bundle.graphs, candidate.signature.decoded_axis
    if not ((decoding := signature.decoding) and name):
        return
    if any(stage.one_token_in_batches for program in candidate.programs for stage in program.stages):
        why = "GroupQueryAttention refuses that, so they were fed singly"
        candidate.untested.append(Untested(what="several tokens at once on a filled cache, in a batch", why=why))
        # The original must get them singly too: Mamba2's layers limit their time steps only among several tokens.
        if any(state.update == "replace" for program in candidate.programs for state in program.states):
            signature = replace(signature, decoding=replace(decoding, steps_batches_singly=True))
            candidate.signature = signature
    if not decoding.has_encoder and any(map(attends_to_left_padding, graphs)):
        why = "GroupQueryAttention without a bias attends to it and gives wrong results, so pad on the right"
        candidate.leave_out_left_padding(why)
        signature = candidate.signature
    if any(program.refuses_padding for program in candidate.programs):
        why = "GroupQueryAttention refuses it where the cache holds only a window, so it was fed as tokens"
        candidate.untested.append(Untested(what="padding on the right", why=why))
    axis = signature.axes[name]
    declared = max((each.size for each in axis.landmarks if each.kind != "window"), default=None)
    if declared and axis.maximum is None and any(map(has_rotary_table, graphs)):
        why = "the config names that limit, and the graph takes its rotary angles from a table"
        candidate.untested.append(Untested(what=f"{name} above {declared}", why=why))
        signature = replace(signature, axes={**signature.axes, name: replace(axis, maximum=declared)})
    candidate.signature = signature


def _narrow_to_fixed_cache(candidate: Candidate) -> None:
    capacity = min((each.capacity for each in candidate.programs if each.capacity), default=None)
    if not (capacity and (name := candidate.signature.decoded_axis)):
        return
    if not all(each.port_for("attention_mask") for each in candidate.programs):
        candidate.leave_out_left_padding("the graph takes no mask")
    signature, axis = candidate.signature, candidate.signature.axes[name]
    if axis.maximum is None or axis.maximum > capacity:
        candidate.untested.append(Untested(what=f"{name} above {capacity}", why="the cache has that fixed length"))
        landmarks = (*(x for x in axis.landmarks if x.size < capacity), Landmark(capacity, "limit", "the cache"))
        axis = replace(axis, size=min(axis.size, capacity), maximum=capacity, landmarks=landmarks)
        candidate.signature = replace(signature, axes={**signature.axes, name: axis})


def _narrow_to_genai(candidate: Candidate) -> None:
    """onnxruntime-genai pads a batch's prompts on the right, and each reply follows that padding."""
    program, name = candidate.programs[0], candidate.signature.decoded_axis
    if not (name and (prompt := program.stage("prompt")) and config_beside(prompt.graph.path)):
        return
    if candidate.signature == candidate.signature.padded_on_the_right():
        candidate.leave_out_left_padding(PADS_RIGHT)
    has_window = any(each.kind == "window" for each in candidate.signature.axes[name].landmarks)
    if any(each.update == "replace" for each in program.states):
        why = "a convolution or recurrent state takes the padding in and goes wrong"
    elif has_window and program.takes_left_padding:
        why = "the attention's window counts the padding and goes wrong"
    elif has_grid_positions(program):
        why = "for this family it goes wrong in the steps that follow padding"
    elif program.refuses_padding:
        why = "a cache that holds only a window refuses the padding"
    elif prompt.logits == "last":
        why = "the graph gives the logits of the padding"
    else:
        return
    what = "prompts of unequal length in one batch of onnxruntime-genai"
    candidate.untested.append(Untested(what=what, why=f"{why}, so send them one by one"))
    candidate.programs[0] = replace(candidate.programs[0], resumes_after_padding=False)


def _narrow_axes(candidate: Candidate) -> None:
    signature = candidate.signature
    fixed: dict[int | str, int] = {}
    asked = {axis for graph in candidate.bundle.graphs for axis in graph.asked_dynamic}
    asked |= {name for name, axis in signature.dynamic_axes.items() if axis.asked_dynamic}
    for spec, program in product(signature.inputs, candidate.programs):
        port = program.port_for(spec.name)
        if port is None or port.shape is None or (spec.role == "mask" and port.shape[-1:] == (program.capacity or 0,)):
            continue
        if not _compatible(spec.shape, port.shape):
            shapes = f"{list(port.shape)}, and the original takes {list(spec.shape)}"
            message = f"The input {port.name} has the shape {shapes}."
            candidate.findings.append(Finding(kind="shape", message=message))
            continue
        pairs = zip(spec.shape, port.shape, strict=True)
        fixed |= {axis: size for axis, size in pairs if axis in signature.axes and isinstance(size, int)}
    if signature.decoding:
        fixed |= _fixed_rows(candidate.programs, signature.input(signature.decoding.tokens).shape[0])
        prompts = filter(None, (program.stage("prompt") for program in candidate.programs))
        if any(prompt.one_token_a_call and not prompt.graph.is_ours for prompt in prompts):
            fixed.pop(str(signature.decoded_axis), None)
    for axis, size in fixed.items():
        if axis in asked:
            message = f"The axis {axis} was asked to be dynamic and is fixed at {size}."
            candidate.findings.append(Finding(kind="frozen_axis", message=message, axis=str(axis)))
        elif signature.axes[str(axis)].dynamic:
            candidate.untested.append(Untested(what=f"{axis} other than {size}", why="the graph declares it fixed"))
    already = {name: axis.size for name, axis in signature.axes.items() if not axis.dynamic}
    if changed := {str(axis): size for axis, size in fixed.items() if already.get(str(axis)) != size}:
        candidate.signature = signature.with_fixed(changed)


def _fixed_rows(programs: list[Program], batch_axis: int | str) -> dict[int | str, int]:
    """The batch size, if fixed. A decoder may fix it on the KV cache alone, or only in the graph for later steps."""
    graphs = (stage.graph for program in programs for stage in program.stages if not stage.media)
    shapes = (port.shape for graph in graphs for port in graph.inputs.values())
    sizes = [shape[0] for shape in shapes if shape and len(shape) > 1 and isinstance(shape[0], int)]
    return {batch_axis: sizes[0]} if sizes and isinstance(batch_axis, str) else {}


def _compatible(wanted: tuple[int | str, ...], declared: tuple[int | str | None, ...]) -> bool:
    if len(wanted) != len(declared) or (0 in declared and 0 not in wanted):
        return False
    pairs = zip(wanted, declared, strict=True)
    return all(want == size for want, size in pairs if isinstance(want, int) and isinstance(size, int))
