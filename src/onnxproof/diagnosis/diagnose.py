"""Works out, for the first finding, the smallest input, the stage and the place. It never changes a verdict."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from math import inf

import onnx

from onnxproof.core.case import Case
from onnxproof.core.errors import first_line
from onnxproof.core.report import FaultStage, Finding
from onnxproof.core.text import Progress
from onnxproof.diagnosis.inspectors import INSPECTORS
from onnxproof.diagnosis.multimodal import place_among_graphs
from onnxproof.diagnosis.place import Place, find_borders, owners
from onnxproof.diagnosis.shrinking import Shrinker, Trials, as_probe
from onnxproof.graphs.inspection import active_dropouts
from onnxproof.graphs.program import Program
from onnxproof.graphs.recording import Recorder, Recording, all_values
from onnxproof.graphs.stepper import Stepper
from onnxproof.processes.hosts import Child
from onnxproof.processes.limits import Effort
from onnxproof.processes.messages import StoppedError, WorkError
from onnxproof.processes.spool import Spooled
from onnxproof.runtimes.registry import DEFAULT_RUNTIME, choose_runtimes
from onnxproof.verifier.candidate_runs import CandidateRuns
from onnxproof.verifier.check import Suites
from onnxproof.verifier.checked import Checked, Ran
from onnxproof.verifier.rules.agreement import AgreementRule

# Runs a case through the program that the exporter captured. None where that cannot be done.
RunCaptured = Callable[[Program, Case], Spooled | None]

_LEAST_BUDGET = 1e11
_CLEAR_FAILURE = 3
_EVALUATOR_WORK = 3e9  # it is some tens of times slower than a real runtime


def diagnosed(checked: Checked, suites: Suites, progress: Progress, run_captured: RunCaptured | None = None) -> Checked:
    """The check with its diagnosis, if it failed on some case and the user wants one."""
    if checked.check.verdict != "fail" or checked.ran is None or not suites.options.diagnose:
        return checked
    if checked.twin and checked.twin.faults_of_value:  # there, no rounding hides the place
        return checked.with_twin(diagnosed(checked.twin, suites, progress))
    try:
        return _Diagnosis(checked, checked.ran, suites, run_captured).run(progress)
    except Exception as error:  # whatever goes wrong here, the verdict stands
        return checked.noted(f"The diagnosis stopped early: {first_line(error)}")


def _one_per_cause(findings: tuple[Finding, ...]) -> list[Finding]:
    """One finding for each cause. A fault upstream shows in every output and program, in much the same cases."""
    kept: list[tuple[Finding, set[str | None]]] = []
    for finding in findings:
        for index, (first, named) in enumerate(kept):
            alike = (first.kind, first.runtime) == (finding.kind, finding.runtime) and first.cases and finding.cases
            if alike and 2 * len(set(first.cases) & set(finding.cases)) > len(finding.cases):
                other = finding.output if finding.output != first.output else finding.route
                is_same_place = (finding.output, finding.route) == (first.output, first.route)
                remark = "" if is_same_place or other in named else f" So does {other} in the same cases."
                merged = tuple(dict.fromkeys((*first.cases, *finding.cases)))
                joined = first.model_copy(update={"message": first.message + remark, "cases": merged})
                kept[index] = joined, {*named, other}
                break
        else:
            kept.append((finding, {finding.output}))
    return [finding for finding, _ in kept]


class _Diagnosis:
    def __init__(self, checked: Checked, ran: Ran, suites: Suites, run_captured: RunCaptured | None) -> None:
        self._checked, self._ran, self._run_captured = checked, ran, run_captured
        self._suite = suites.start(ran.suite.signature)
        self._signature, self._reference = self._suite.signature, self._suite.reference
        self._inspector = INSPECTORS[suites.network.network.backend.inspector]
        self._effort = Effort(weight_bytes=checked.bundle.bytes, slow=True)

    def run(self, progress: Progress) -> Checked:
        check, candidate = self._checked.check, self._ran.candidate
        findings = [self._with_its_node_located(each) for each in _one_per_cause(check.findings)]
        checked = self._checked.updated(findings=tuple(findings), reason=findings[0].message)
        cases = {case.name: case for case in self._ran.cases}
        finding = next((each for each in findings if each.case in cases and not each.graph), None)
        if finding is None:
            return checked
        progress("Diagnosing")
        program = next((each for each in candidate.programs if each.name == finding.route), candidate.programs[0])
        runtimes = choose_runtimes(self._suite.options.run)
        runtime = next((each for each in runtimes if each.name == finding.runtime), runtimes[0])
        budget = max(sum(map(self._signature.work_of, cases.values())), _LEAST_BUDGET)
        failing = sorted((cases[name] for name in finding.cases if name in cases), key=self._preference)
        spool = self._reference.spool
        with CandidateRuns(runtime, candidate, spool) as runs, Child(Recorder, program, spool) as recorder:
            self._trials = Trials(self._suite, self._ran.judge, runs, program, finding, budget)
            smallest, conditions = self._shrunk(failing)
            case = self._clearest(failing, smallest)
            crash = runs.run_one(program, case) if finding.kind == "crash" else None
            runs.stop()
            stage, graph_is_right = self._stage(recorder, case)
            place = self._place(recorder, case, graph_is_right, crash)
        found = place.finding_fields | {
            "stage": finding.stage or stage,
            "condition": "; ".join(conditions) or None,
            "graph": place.path.name if place.path and len(program.graphs) > 1 else None,
            "smallest_case": smallest.name,
            "cases": tuple(dict.fromkeys((*finding.cases, smallest.name))),
        }
        findings = [each.model_copy(update=found) if each is finding else each for each in findings]
        checked = checked.updated(findings=tuple(findings), depth=place.depth)
        if shrunk := self._trials.failures.get(smallest.name):
            ran = replace(self._ran, cases=[*self._ran.cases, smallest])
            return replace(checked.updated(cases=(*check.cases, shrunk)), ran=ran)
        return checked

    @property
    def _shows_in_one_case(self) -> bool:
        """Whether one case can reproduce the finding. Task agreement is judged over all the samples together."""
        return not (self._trials.finding.kind == "tolerance" and isinstance(self._ran.judge.rule, AgreementRule))

    def _with_its_node_located(self, finding: Finding) -> Finding:
        """The finding with its place, if it is a dropout or an overflow, which are found inside one graph."""
        for graph in self._checked.bundle.graphs:
            if graph.path.name == finding.graph and finding.kind in ("not_repeatable", "not_finite"):
                names, cause = finding.nodes, "This {} overflows float16."
                if finding.kind == "not_repeatable":
                    names, cause = tuple(active_dropouts(graph)[:1]), "This {} is in training mode."
                with suppress(WorkError):
                    if place := self._reference.host.call(self._inspector.locate_node, [graph.path], names, cause):
                        return finding.model_copy(update=place.finding_fields)
        return finding

    def _preference(self, case: Case) -> tuple[bool, bool, float]:
        """A sort key: a case that only just fails is a poor guide, and lengths say more than offset positions."""
        measured = (each.measurements for each in self._checked.check.cases if each.name == case.name)
        ratio = max((each.ratio for each in next(measured, ())), default=inf)
        is_offset = as_probe(self._signature, case).first_position > 0
        return ratio < _CLEAR_FAILURE, is_offset, self._signature.work_of(case)

    def _shrunk(self, failing: list[Case]) -> tuple[Case, list[str]]:
        """The smallest failing case that can be found, and the conditions under which the fault shows."""
        verified = self._checked.check.cases
        shrinker = Shrinker(self._trials, failing, verified)
        if self._shows_in_one_case and self._trials.finding.kind not in ("not_repeatable", "input_count"):
            shrinker.shrink()
        everywhere = shrinker.finished and not any(case.status == "agreed" for case in verified)
        return shrinker.case, shrinker.conditions or (["with every input that was tried"] if everywhere else [])

    def _clearest(self, failing: list[Case], smallest: Case) -> Case:
        """Of the cheap failing cases, the one furthest over its limit, up to the step at which it first differs."""
        signature, program = self._signature, self._trials.program.name
        results = [*self._checked.check.cases, *self._trials.failures.values()]
        measured = {each.name: [m for m in each.measurements if m.route == program] for each in results}
        cheap = max(2 * signature.estimate_work({}), signature.work_of(smallest))
        case = max(
            (case for case in (smallest, *failing) if signature.work_of(case) <= cheap),
            key=lambda case: (not case.steps, max((each.ratio for each in measured.get(case.name, ())), default=0.0)),
        )
        steps = (each.first_differing_step for each in measured.get(case.name, ()))
        first = min((step for step in steps if step is not None), default=None)
        if first is None or first + 1 == len(case.steps):
            return case
        kept = case.steps[: first + 1]
        stepped = {spec.name for spec in signature.inputs if signature.is_stepped(spec)}
        made_up = case.made_up if first else 0
        inputs = {
            name: array[..., : sum(kept) + made_up] if name in stepped else array for name, array in case.inputs.items()
        }
        return replace(case, name=f"{case.name} up to step {first}", inputs=inputs, steps=kept, made_up=made_up)

    def _stage(self, recorder: Child[Recorder], case: Case) -> tuple[FaultStage | None, bool]:
        """The stage, as far as it can be told, and whether the graph is right when it is not optimised."""
        trials = self._trials
        if trials.finding.kind == "not_repeatable" or not self._shows_in_one_case:
            return None, False

        def agrees(run: Callable[[Recorder, Case], Spooled]) -> bool:
            with suppress(WorkError):
                return trials.agrees(case, recorder.call(run, case, effort=self._effort))
            return False

        if agrees(_run_unoptimised):
            return "optimization" if trials.runs.runtime == DEFAULT_RUNTIME else "runtime", True
        is_cheap = self._signature.work_of(case) <= _EVALUATOR_WORK
        if is_cheap and trials.finding.kind != "crash" and agrees(_run_on_reference_evaluator):
            return "runtime", False
        try:
            captured = self._run_captured(trials.program, case) if self._run_captured else None
        except StoppedError:
            return None, False
        except WorkError:  # the program refuses sizes that it was not captured for
            return "capture", False
        if captured is None:
            return None, False
        return "translation" if trials.agrees(case, captured) else "capture", False

    def _place(self, recorder: Child[Recorder], case: Case, graph_is_right: bool, crash: object) -> Place:
        host, inspector, trials = self._reference.host, self._inspector, self._trials
        if trials.finding.kind == "crash":
            paths = [graph.path for graph in trials.program.graphs]
            return host.call(inspector.locate_crash, paths, crash.summary if isinstance(crash, WorkError) else "")
        if graph_is_right and trials.runs.runtime != DEFAULT_RUNTIME:
            return Place("The graph agrees on ONNX Runtime's CPU provider, so no module of it is at fault.")
        not_finite = trials.finding.kind == "not_finite"
        modules = None if not_finite else host.call(inspector.module_names)
        recording = recorder.call(_record, case, modules, graph_is_right, effort=self._effort)
        if self._shows_in_one_case and trials.agrees(case, recording.outputs):
            return Place(
                "The graph agrees with optimisation off. Exposing its inner values changes what the runtime "
                "optimises and hides the fault, so no module is named."
            )
        if not_finite:
            return host.call(inspector.locate_not_finite, recording, effort=self._effort)
        floor, spool = self._ran.judge.rule.module_error, self._reference.spool

        def locate(calls: Recording) -> Place:
            place: Place = host.call(inspector.locate_difference, case, calls, spool, floor, effort=self._effort)
            return place

        if self._signature.has_media(case):
            return place_among_graphs(trials.program, recording, self._reference.result(case), floor, locate)
        return locate(recording)


def _run_unoptimised(recorder: Recorder, case: Case) -> Spooled:
    return recorder.record(case, lambda graph: ()).outputs


def _run_on_reference_evaluator(recorder: Recorder, case: Case) -> Spooled:
    from onnxproof.runtimes.reference_evaluator import ReferenceSession  # slow to import

    return Spooled.write(Stepper(ReferenceSession).open(recorder.program).run(case), recorder.spool)


def _record(recorder: Recorder, case: Case, modules: Collection[str] | None, optimised: bool) -> Recording:
    """The values at the borders of those modules, or all values."""

    def at_borders(graph: onnx.GraphProto) -> set[str]:
        return find_borders(graph, owners(graph.node, modules or ())).values

    return recorder.record(case, all_values if modules is None else at_borders, optimised)
