"""Works out, for the first finding, the smallest input, the stage and the place. It never changes a verdict."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf

from onnxproof.core.case import Case
from onnxproof.core.errors import first_line
from onnxproof.core.progress import Progress
from onnxproof.core.report import FaultStage, Finding
from onnxproof.diagnosis import in_children
from onnxproof.diagnosis.place import Place
from onnxproof.diagnosis.shrinking import Shrinker
from onnxproof.diagnosis.trials import Trials
from onnxproof.graphs.candidate import Candidate
from onnxproof.graphs.recording import Recorder
from onnxproof.graphs.routes import Route
from onnxproof.graphs.suspects import active_dropouts
from onnxproof.processes.hosts import Child
from onnxproof.processes.messages import ChildDiedError, OutOfMemoryError, WorkError
from onnxproof.processes.spool import Spooled
from onnxproof.runtimes.registry import DEFAULT_RUNTIME
from onnxproof.verifier.candidate_runs import CandidateRuns
from onnxproof.verifier.judge import Judge
from onnxproof.verifier.suite import Suite
from onnxproof.verifier.tally import Outcome

# Runs a case through the program that torch.export captured. None where that cannot be done.
RunCaptured = Callable[[Route, Case], Spooled | None]

_LEAST_BUDGET = 1e11
_CLEAR_FAILURE = 3
_EVALUATOR_WORK = 3e9  # it is some tens of times slower than a real runtime


@dataclass(frozen=True)
class Failure:
    """All that a failed verification leaves for its diagnosis."""

    outcome: Outcome
    suite: Suite
    candidate: Candidate
    judge: Judge
    runs: list[CandidateRuns]
    run_captured: RunCaptured | None = None


def diagnose(failure: Failure, progress: Progress) -> Outcome:
    try:
        return _diagnose(failure, progress)
    except Exception as error:  # whatever goes wrong here, the verdict stands
        note = f"The diagnosis stopped early: {first_line(error)}"
        return replace(failure.outcome, notes=(*failure.outcome.notes, note))


def _diagnose(failure: Failure, progress: Progress) -> Outcome:
    outcome = replace(failure.outcome, findings=_one_per_cause(failure.outcome.findings))
    outcome = replace(outcome, findings=tuple(_with_dropout_located(failure, each) for each in outcome.findings))
    cases = {case.name: case for case in failure.suite.cases}
    finding = next((each for each in outcome.findings if each.case in cases), None)
    if finding is None:
        return outcome
    route = next((each for each in failure.candidate.routes if each.name == finding.route), failure.candidate.routes[0])
    runs = next((each for each in failure.runs if each.runtime.name == finding.runtime), failure.runs[0])
    trials = Trials(failure.suite, failure.judge, runs, route, finding, 0.0)
    trials.work_left = max(sum(map(trials.work_of, cases.values())), _LEAST_BUDGET)
    ratios = {case.name: max((each.ratio for each in case.measurements), default=inf) for case in outcome.cases}

    def preference(case: Case) -> tuple[bool, bool, float]:
        """A case that only just fails is a poor guide, and lengths say more than offset positions."""
        return ratios.get(case.name, inf) < _CLEAR_FAILURE, case.name.startswith("positions_"), trials.work_of(case)

    failing = sorted((cases[name] for name in finding.cases if name in cases), key=preference)
    progress("Diagnosing")
    return _Diagnosis(failure, trials, failing).of(outcome)


def _with_dropout_located(failure: Failure, finding: Finding) -> Finding:
    """It was found by reading the graph, so no case shows it."""
    for graph in failure.candidate.graphs if finding.kind == "not_repeatable" and finding.case is None else ():
        if finding.message.startswith(graph.path.name) and (results := active_dropouts(graph)):
            with suppress(WorkError):
                place = failure.suite.reference.host.call(in_children.locate_dropout, graph.path, results[0])
                return finding.model_copy(update={"module": place.module, "nodes": place.nodes, "cause": place.cause})
    return finding


def _one_per_cause(findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
    """A fault upstream shows in every output and on every route, in much the same cases."""
    kept: list[Finding] = []
    for finding in findings:
        for index, first in enumerate(kept):
            alike = (first.kind, first.runtime) == (finding.kind, finding.runtime) and first.cases and finding.cases
            if alike and 2 * len(set(first.cases) & set(finding.cases)) > len(finding.cases):
                other = finding.output if finding.output != first.output else finding.route
                remark = "" if f" {other} " in f" {first.message}" else f" So does {other} in the same cases."
                merged = tuple(dict.fromkeys((*first.cases, *finding.cases)))
                kept[index] = first.model_copy(update={"message": first.message + remark, "cases": merged})
                break
        else:
            kept.append(finding)
    return tuple(kept)


class _Diagnosis:
    def __init__(self, failure: Failure, trials: Trials, failing: list[Case]) -> None:
        self._failure, self._trials, self._failing = failure, trials, failing
        self._finding, self._reference = trials.finding, failure.suite.reference

    def of(self, outcome: Outcome) -> Outcome:
        finding, trials = self._finding, self._trials
        recorder = Child(Recorder, trials.route, self._reference.signature.decoding, self._reference.spool)
        with recorder:
            shrinker = Shrinker(trials, self._failing[0], outcome.cases)
            if (
                finding.kind not in ("not_repeatable", "input_count")
                and not self._failure.suite.options.only_given_cases
            ):
                shrinker.shrink()
                everywhere = shrinker.finished and not any(case.status == "agreed" for case in outcome.cases)
                shrinker.conditions += ["with every input that was tried"] * (everywhere and not shrinker.conditions)
            trials.runs.stop()
            case = self._most_telling(outcome, shrinker.case)
            stage, graph_is_sound = self._stage(recorder, case)
            place = self._place(recorder, case, graph_is_sound)
        found = {
            "module": place.module,
            "nodes": place.nodes,
            "cause": place.cause,
            "stage": finding.stage or stage,
            "condition": "; ".join(shrinker.conditions) or None,
            "smallest_case": shrinker.case.name,
            "cases": tuple(dict.fromkeys((*finding.cases, shrinker.case.name))),
        }
        findings = tuple(each.model_copy(update=found) if each is finding else each for each in outcome.findings)
        outcome = replace(outcome, findings=findings, reason=findings[0].message, depth=place.depth)
        if shrinker.case.name not in trials.failures:
            return outcome
        self._failure.suite.cases.append(shrinker.case)
        return replace(outcome, cases=(*outcome.cases, trials.failures[shrinker.case.name][0]))

    def _most_telling(self, outcome: Outcome, smallest: Case) -> Case:
        """Of the cheap failing cases, the one furthest over its limit, up to the step at which it first differs."""
        results = [*outcome.cases, *(result for result, _ in self._trials.failures.values())]
        measured = {each.name: [m for m in each.measurements if m.route == self._trials.route.name] for each in results}
        work = self._trials.work_of
        cheap = max(2 * self._reference.signature.estimate_work({}), work(smallest))
        case = max(
            (case for case in (smallest, *self._failing) if work(case) <= cheap),
            key=lambda case: (not case.steps, max((each.ratio for each in measured.get(case.name, ())), default=0.0)),
        )
        first = min(
            (m.first_differing_step for m in measured.get(case.name, ()) if m.first_differing_step is not None),
            default=None,
        )
        if first is None or first + 1 == len(case.steps):
            return case
        signature, steps = self._reference.signature, case.steps[: first + 1]
        stepped = {spec.name for spec in signature.inputs if spec.shape[-1:] == (signature.decoded_axis,)}
        inputs = {name: array[..., : sum(steps)] if name in stepped else array for name, array in case.inputs.items()}
        return replace(case, name=f"{case.name} up to step {first}", inputs=inputs, steps=steps)

    def _stage(self, recorder: Child[Recorder], case: Case) -> tuple[FaultStage | None, bool]:
        """The stage, as far as it can be told, and whether the graph is right when it is not optimised."""
        if self._finding.kind == "not_repeatable":
            return None, False
        if self._agrees(case, lambda: recorder.call(in_children.run_unoptimised, case)):
            return "optimization" if self._trials.runs.runtime == DEFAULT_RUNTIME else "runtime", True
        evaluated = self._trials.work_of(case) <= _EVALUATOR_WORK and self._finding.kind != "crash"
        if evaluated and self._agrees(case, lambda: recorder.call(in_children.run_on_reference_evaluator, case)):
            return "runtime", False
        run_captured = self._failure.run_captured
        try:
            captured = run_captured(self._trials.route, case) if run_captured else None
        except (ChildDiedError, OutOfMemoryError):
            return None, False
        except WorkError:  # the program refuses sizes that it was not captured for
            return "capture", False
        if captured is None:
            return None, False
        return "translation" if self._trials.agrees(case, captured) else "capture", False

    def _agrees(self, case: Case, run: Callable[[], Spooled]) -> bool:
        with suppress(WorkError):
            return self._trials.agrees(case, run())
        return False

    def _place(self, recorder: Child[Recorder], case: Case, graph_is_sound: bool) -> Place:
        host, finding = self._reference.host, self._finding
        if finding.kind == "crash":
            paths = [graph.path for graph in self._trials.route.graphs]
            return host.call(in_children.locate_crash, paths, finding.message)
        if graph_is_sound and self._trials.runs.runtime != DEFAULT_RUNTIME:
            return Place("The graph agrees on ONNX Runtime's CPU provider, so no module of it is at fault.")
        not_finite = finding.kind == "not_finite"
        modules = None if not_finite else host.call(in_children.module_names)
        recording = recorder.call(in_children.record, case, modules, graph_is_sound)
        if self._trials.agrees(case, recording.outputs):
            return Place(
                "The graph agrees with optimisation off. Exposing its inner values changes what the runtime "
                "optimises and hides the fault, so no module is named."
            )
        locate = in_children.locate_not_finite if not_finite else in_children.locate_difference
        return host.call(locate, case, recording, self._reference.spool)
