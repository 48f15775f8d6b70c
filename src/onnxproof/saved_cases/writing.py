"""Chooses the cases to save, and writes them with the original's outputs, and their limits."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from onnxproof.core.case import Case
from onnxproof.core.folders import sha256
from onnxproof.core.report import Finding, OriginalRecord, Untested
from onnxproof.core.text import Progress
from onnxproof.graphs.candidate import Candidate
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.program import BoundGraph, Moment, Program
from onnxproof.graphs.stepper import feeds_for
from onnxproof.processes.spool import Spooled
from onnxproof.saved_cases.manifest import Manifest, SavedCase, Tolerance, write_tensor
from onnxproof.verifier.judge import AnyRule
from onnxproof.verifier.reference import RejectedError
from onnxproof.verifier.rules.agreement import AgreementRule
from onnxproof.verifier.rules.noise import NoiseRule
from onnxproof.verifier.suite import Suite

MOST_FAILING_CASES = 8
MOST_BYTES = 256 << 20


@dataclass(frozen=True)
class Material:
    """What one check leaves to be saved. `candidate` is None if its graphs could not run."""

    suite: Suite
    cases: Sequence[Case]
    rule: AnyRule
    model: OriginalRecord
    network: str
    variant: str
    name_map: Mapping[str, str]
    untested: Sequence[Untested]
    candidate: Candidate | None = None

    @property
    def sole_program(self) -> Program | None:
        """That of a single graph that runs a whole case in one call, so that ONNX's own tools can take the files."""
        is_sole = self.candidate and len(self.candidate.bundle.paths) == 1 and self.suite.signature.decoding is None
        return self.candidate.programs[0] if self.candidate and is_sole else None


class _SoleGraph(NamedTuple):
    file: GraphFile
    program: Program

    @property
    def bound(self) -> BoundGraph:
        return self.program.graphs[0]


def write_cases(folder: Path, material: Material, cases: Sequence[Case], progress: Progress) -> Manifest:
    """Write the tensors, and return their manifest, which names no graph yet."""
    suite, rule, saved = material.suite, material.rule, []
    # ONNX's tools take every test_data_set folder, so a case without outputs must have another name.
    accepted, rejected = (map(f"{name}_{{}}".format, count()) for name in ("test_data_set", "rejected"))
    for done, case in enumerate(cases):
        progress("Saving cases", done, len(cases))
        try:
            result = suite.expected.result(case)
        except RejectedError as error:
            saved.append(_write_case(folder / next(rejected), material, case, Spooled(()), str(error)))
        else:
            saved.append(_write_case(folder / next(accepted), material, case, result, None))
    outputs = suite.signature.outputs
    tolerances = {each.name: pair for each in outputs if (pair := suite.tolerances.for_output(each.name))}
    return Manifest(
        format_version=1,
        model=material.model,
        graphs=(),
        rule=rule,
        network=material.network,
        variant=material.variant,
        name_map=dict(material.name_map),
        signature=suite.signature,
        tolerances={name: Tolerance(atol=atol, rtol=rtol) for name, (atol, rtol) in tolerances.items()},
        least_limits=_least_limits(suite, rule),
        untested=tuple(material.untested),
        repeats=(suite.repeated.name, suite.repetition.name),
        cases=tuple(saved),
        files={_name(path): sha256(path) for path in sorted(folder.glob("*_[0-9]*/*"))},
    )


def _write_case(folder: Path, material: Material, case: Case, result: Spooled, rejection: str | None) -> SavedCase:
    suite, program = material.suite, None if rejection is not None else material.sole_program
    file = material.candidate.bundle.graphs[0] if material.candidate else None
    graph = _SoleGraph(file, program) if file and program else None
    dropped = material.candidate.dropped_inputs if material.candidate else []
    folder.mkdir(parents=True)
    return SavedCase(
        name=case.name,
        inputs=_write_inputs(folder, case, graph),
        outputs=_write_outputs(folder, result, [output.name for output in suite.signature.outputs], graph),
        steps=case.steps,
        made_up=case.made_up,
        limits=_limits(suite, material.rule, case, result),
        essential=any(each.name == case.name for each in suite.essential),
        required=case.name in suite.required,
        real=case.real,
        fresh=case.fresh,
        needs=tuple(name for name in dropped if result.steps and suite.expected.needs(case, name)),
        rejection=rejection,
        ties=suite.expected.ties(case) if result.steps else None,
    )


def _write_inputs(folder: Path, case: Case, graph: _SoleGraph | None) -> dict[str, str]:
    """input_K is what the graph is fed. Where the original got something else, another graph will need that."""
    files = {}
    if graph:
        feeds = feeds_for(graph.program, graph.program.stages[0], Moment(case.inputs), {})
        order = [port.name for port in graph.file.inputs]
        for name, port in graph.bound.inputs.items():
            path, fed = folder / f"input_{order.index(port.name)}.pb", feeds[port.name]
            write_tensor(path, port.name, fed)
            if name in case.inputs and name not in graph.bound.channels_last and fed.dtype == case.inputs[name].dtype:
                files[name] = _name(path)
    for index, (name, array) in enumerate(case.inputs.items()):
        if name not in files:
            path = folder / f"{'original_input' if graph else 'input'}_{index}.pb"
            write_tensor(path, name, array)
            files[name] = _name(path)
    return {name: files[name] for name in case.inputs}


def _write_outputs(
    folder: Path, result: Spooled, names: Sequence[str], graph: _SoleGraph | None
) -> tuple[dict[str, str], ...]:
    numbers, steps = count(), []
    order = [port.name for port in graph.file.outputs] if graph else []
    for step in result.steps:
        files = {}
        for name in (name for name in names if name in step):
            label = graph.bound.outputs[name].name if graph else name
            path = folder / f"output_{order.index(label) if graph else next(numbers)}.pb"
            write_tensor(path, label, Spooled((step,)).output(name)[0])
            files[name] = _name(path)
        steps.append(files)
    return tuple(steps)


def _least_limits(suite: Suite, rule: AnyRule) -> dict[str, float]:
    if not isinstance(rule, NoiseRule):
        return {}
    floors = {each.name: suite.expected.noise_floor(each, rule.mantissa_bits) for each in suite.signature.outputs}
    return {name: rule.multiple * floor for name, floor in floors.items()}


def _limits(suite: Suite, rule: AnyRule, case: Case, result: Spooled) -> dict[str, tuple[float, ...]]:
    """Every estimate, also those that this graph did not need: another graph or machine rounds in another way."""
    if not isinstance(rule, NoiseRule):
        return {}
    return {
        output.name: tuple(
            rule.multiple * each for each in suite.expected.noise_estimates(case, output, rule.mantissa_bits)
        )
        for output in suite.signature.outputs
        for first in result.output(output.name)[:1]
        if first.dtype.kind != "f" or suite.tolerances.for_output(output.name) is None
    }


def _name(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def all_cases(material: Material) -> list[Case]:
    """A case that the original rejects is kept only where it counts towards the verdict."""
    suite = material.suite
    essential = {case.name for case in (*suite.essential, suite.repetition)}
    return [case for case in material.cases if case.name in essential or suite.expected.accepts(case)]


def failing_cases(material: Material, findings: Sequence[Finding]) -> list[Case]:
    """A few that show the findings, and the cheapest others without which a fixed graph could not pass.

    It is empty if the cases that show the worst finding do not fit.
    """
    suite = material.suite
    sizes = {case.name: _bytes(suite, case) for case in material.cases if suite.expected.accepts(case)}
    cases = {case.name: case for case in material.cases if case.name in sizes}
    chosen = {suite.repeated.name, suite.repetition.name}
    if isinstance(material.rule, AgreementRule):  # its limits hold for all the samples together
        chosen |= set(material.rule.samples) & set(sizes)
    if not chosen <= set(sizes):
        return []

    def fits(name: str) -> bool:
        return sum(sizes[each] for each in {*chosen, name}) <= MOST_BYTES

    showing = [[name for name in _showing(finding, material) if name in sizes] for finding in findings]
    # Each finding gets one case before any gets a second.
    ranked = sorted((rank, index, name) for index, names in enumerate(showing) for rank, name in enumerate(names))
    for name in list(dict.fromkeys(name for _, _, name in ranked))[:MOST_FAILING_CASES]:
        if fits(name):
            chosen.add(name)
    if not fits(suite.repeated.name) or (showing[0] and chosen.isdisjoint(showing[0])):
        return []
    covered = {feature for name in chosen for feature in _coverage(suite, cases[name])}
    for name in sorted(sizes, key=sizes.__getitem__):
        if (new := _coverage(suite, cases[name]) - covered) and fits(name):
            chosen.add(name)
            covered |= new
    return [case for name, case in cases.items() if name in chosen]


def _showing(finding: Finding, material: Material) -> Iterator[str]:
    """The earliest is among them because only the first faults of an output are held to every noise estimate."""
    earliest = next((case.name for case in material.cases if case.name in finding.cases), None)
    yield from dict.fromkeys(filter(None, (finding.smallest_case, finding.case, earliest)))


def _coverage(suite: Suite, case: Case) -> set[str]:
    """The dynamic axes on which it differs from a case that is always saved, and whether it steps on a cache."""
    signature = suite.signature
    own, base = signature.sizes_of(case.shapes), signature.sizes_of(suite.repeated.shapes)
    varied = {f"axis {name}" for name in signature.dynamic_axes if own.get(name) != base.get(name)}
    varied |= {"media"} if signature.has_media(case) else set()
    return varied | ({"cache"} if len(case.steps) > 1 else set())


def _bytes(suite: Suite, case: Case) -> int:
    result = suite.expected.result(case)
    outputs = [array for output in suite.signature.outputs for array in result.output(output.name)]
    return sum(array.nbytes for array in (*case.inputs.values(), *outputs))
