"""Runs a suite on the graphs, and holds each result against the original's."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from onnxproof.comparison.distance import distance
from onnxproof.core.case import Case
from onnxproof.core.progress import Progress
from onnxproof.core.report import Finding, Untested
from onnxproof.graphs.candidate import Candidate
from onnxproof.graphs.routes import Route
from onnxproof.graphs.suspects import active_dropouts
from onnxproof.processes.messages import ChildDiedError, OutOfMemoryError, WorkError
from onnxproof.processes.spool import Spooled
from onnxproof.runtimes.registry import DEFAULT_RUNTIME
from onnxproof.runtimes.session import UnsupportedError
from onnxproof.verifier.candidate_runs import CandidateRuns, RefusedError
from onnxproof.verifier.exchanges import exchanged
from onnxproof.verifier.judge import Judge, Judgement
from onnxproof.verifier.pairing import pair_up
from onnxproof.verifier.reference import FLOAT32_EPSILON, NOISE_MULTIPLE, RejectedError
from onnxproof.verifier.runtime_plan import affordable, counting
from onnxproof.verifier.tally import Outcome, Tally
from onnxproof.verifier.workload import Workload

_MOST_DEATHS = 3  # each costs a restart of the runtime
_SAME_RESULT = NOISE_MULTIPLE * FLOAT32_EPSILON  # threads may add in another order from run to run


class Verification:
    def __init__(
        self,
        suite: Workload,
        candidate: Candidate,
        runs: Sequence[CandidateRuns],
        progress: Progress,
        judge: Judge | None = None,
    ) -> None:
        """`runs` has one entry for each runtime. They take turns, so that only one holds the weights."""
        self._suite, self._candidate, self._all_runs, self._progress = suite, candidate, runs, progress
        self._runs = runs[0]
        self._passed_on: list[str] = []
        self._cut_short: set[str] = set()
        self._reference, self._signature = suite.reference, suite.signature
        self.judge = judge or Judge(suite.reference, suite.options.tolerances)
        self._tally = Tally(self._signature, list(candidate.untested), list(candidate.notes))

    def run(self) -> Outcome:
        tally = self._tally
        for finding in self._candidate.findings:
            tally.add_finding(finding)
        try:
            self._run_all()
            findings = [self._attributed(finding) for finding in self._explained(tally.findings())]
        except OutOfMemoryError as error:
            tally.obstacle = f"Memory ran out ({error}). Lower --budget, or use a machine with more memory."
            findings = tally.findings()
        tally.untested += self._suite.untested
        tally.notes += self._suite.notes
        tally.required = self._suite.required
        return tally.outcome(findings, (case.name for case in self._suite.essential))

    def _run_all(self) -> None:
        self._progress("Loading the graph")
        self._suite.add_suspects(self._candidate.graphs)
        for runs in self._all_runs:
            self._turn_to(runs)
            self._run_runtime()
        if changing := self._random_output:
            self._tally.obstacle = (
                f"The original is random: the same input twice gives another {changing}. "
                "Turn off its sampling, masking or dropout."
            )
        self._check_dropped_inputs()
        self._check_for_dropout()
        for graph in self._candidate.graphs:
            if complaint := graph.checker_complaint():
                self._tally.notes.append(f"ONNX's checker objects to {graph.path.name}: {complaint}")

    def _turn_to(self, runs: CandidateRuns) -> None:
        if runs is not self._runs:
            self._runs.stop()
            self._runs = runs

    def _run_runtime(self) -> None:
        tally, runtime = self._tally, self._runs.runtime
        cases, untested = affordable(self._suite, runtime)
        tally.untested += untested
        for index, route in enumerate(self._candidate.routes):
            try:
                self._run_route(route, cases, index)
            except RefusedError as error:
                self._note_refusal(route, error.cause)
        troubled = {*self._cut_short, *(finding.runtime for finding in tally.findings())}
        if runtime.name not in troubled and not self._random_output:
            self._passed_on.append(runtime.label)

    def _note_refusal(self, route: Route, cause: WorkError) -> None:
        """A graph is invalid only if ONNX Runtime refuses it too."""
        label, lacks = self._runs.runtime.label, isinstance(cause, UnsupportedError)
        if self._runs.loads_by_default(route):
            limit = "lacks an operator of" if lacks else "cannot load"
            self._leave_untested(route.name, f"{label} {limit} {route.name}, which ONNX Runtime loads: {cause}")
            return
        limit = " It lacks an operator, so the graph may be right for another runtime." if lacks else ""
        message = f"The runtime cannot load {route.name}: {cause}{limit}"
        self._add_finding(Finding(kind="invalid_graph", message=message, route=route.name))

    def _leave_untested(self, what: str, why: str) -> None:
        tally = self._tally
        self._cut_short.add(self._runs.runtime.name)
        tally.untested.append(Untested(what=f"{what} on {self._runs.runtime.label}", why=why))
        tally.obstacle = (
            tally.obstacle or f"{why.rstrip('.')}. That is a limit of the runtime, not a fault of the graph."
        )

    def _add_finding(self, finding: Finding) -> None:
        self._tally.add_finding(finding.model_copy(update={"runtime": self._runs.runtime.name}))

    def _on_this_runtime(self, judgement: Judgement) -> Judgement:
        update = {"runtime": self._runs.runtime.name}
        measurement, finding = judgement.measurement, judgement.finding
        return replace(
            judgement,
            measurement=measurement.model_copy(update=update) if measurement else None,
            finding=finding.model_copy(update=update) if finding else None,
        )

    def _attributed(self, finding: Finding) -> Finding:
        """Names the runtime wherever the user chose one, and blames it if the same graph passed on another."""
        runtimes = [runs.runtime for runs in self._all_runs]
        runtime = next((each for each in runtimes if each.name == finding.runtime), None)
        if runtime is None or runtimes == [DEFAULT_RUNTIME]:
            return finding
        message = f"On {runtime.label}: {finding.message}"
        if not self._passed_on:
            return finding.model_copy(update={"message": message})
        message = f"{message.rstrip('.')}. The same graph agrees on {' and '.join(self._passed_on)}."
        return finding.model_copy(update={"message": message, "stage": "runtime"})

    def _run_route(self, route: Route, cases: list[Case], index: int) -> None:
        def remaining(done: int) -> int:
            return len(list(counting(self._suite, cases))) - done - 1

        deaths, repeated = 0, None
        activity = "Checking" if len(self._all_runs) == 1 else f"Checking on {self._runs.runtime.label}"
        for done, (case, actual) in enumerate(self._runs.run(route, counting(self._suite, cases))):
            self._progress(activity, index * len(cases) + done, len(cases) * len(self._candidate.routes))
            if isinstance(actual, UnsupportedError) and self._reference.accepts(case):
                why = f"{self._runs.runtime.label} lacks an operator that {route.name} needs: {actual}"
                self._leave_untested(f"{case.name} and the {remaining(done)} cases after it", why)
                return
            self._judge_case(route, case, actual)
            if isinstance(actual, Spooled):
                if case is self._suite.repetition and repeated:
                    self._check_that_the_graph_repeats(route, repeated, actual)
                if case is self._suite.repeated:
                    repeated = actual
                else:
                    actual.discard()
            deaths += isinstance(actual, ChildDiedError | OutOfMemoryError)
            if deaths == _MOST_DEATHS and (rest := remaining(done)):
                why = f"the runtime's process died {deaths} times"
                self._tally.untested.append(Untested(what=f"the last {rest} cases", why=why))
                self._tally.obstacle = self._tally.obstacle or f"Not every case ran: {why}."
                return

    def _judge_case(self, route: Route, case: Case, actual: Spooled | WorkError) -> None:
        tally = self._tally
        try:
            self._reference.result(case)
        except RejectedError as error:
            tally.mark(case, "rejected", f"the original rejects the input ({error})")
            return
        if isinstance(actual, OutOfMemoryError):
            self._cut_short.add(self._runs.runtime.name)
            tally.mark(case, "no_evidence", "the runtime ran out of memory")
            tally.obstacle = f"The runtime ran out of memory in the case {case.name}. Lower --budget, or add memory."
        elif isinstance(actual, WorkError):
            message = f"{route.name} crashes in the case {case.name}, which the original accepts: {actual}"
            tally.mark(case, "crashed", message)
            self._add_finding(Finding(kind="crash", message=message, case=case.name, route=route.name))
        else:
            for output in self._signature.outputs:
                judgement = self.judge.judge(case, output, route.name, actual)
                if judgement.measurement and judgement.finding and self._random_output:
                    judgement = replace(judgement, measurement=None, finding=None, doubt="the original is random")
                tally.add(case, self._on_this_runtime(judgement))

    @cached_property
    def _random_output(self) -> str | None:
        """One that changes when the original gets the same input again. That is its last case, so ask late."""
        suite = self._suite
        if not (self._reference.accepts(suite.repeated) and self._reference.accepts(suite.repetition)):
            return None
        changes = self._reference.differences(suite.repeated, self._reference.result(suite.repetition))
        return next((name for name, change in changes.items() if not change <= _SAME_RESULT), None)

    def _check_that_the_graph_repeats(self, route: Route, first: Spooled, second: Spooled) -> None:
        case = self._suite.repetition
        for output in self._signature.outputs if not self._random_output else ():
            pairs = pair_up(self._signature, case, output, second, first)
            same_shapes = all(pair.actual.shape == pair.desired.shape for pair in pairs)
            if not same_shapes or not distance(pairs).error <= _SAME_RESULT:
                message = f"{output.name} changes when the graph gets the same input twice. Is dropout left on?"
                self._tally.mark(case, "differed", message)
                self._add_finding(
                    Finding(
                        kind="not_repeatable", message=message, case=case.name, output=output.name, route=route.name
                    )
                )

    def _check_for_dropout(self) -> None:
        for graph in self._candidate.graphs if not self._random_output else ():
            if results := active_dropouts(graph):
                message = (
                    f"{graph.path.name} has dropout left on, first at {results[0]}: a runtime that keeps the node "
                    "gives random results. Export the model in eval mode."
                )
                self._tally.add_finding(Finding(kind="not_repeatable", message=message))

    def _check_dropped_inputs(self) -> None:
        """A graph may drop an input that the original ignores. If cases failed, see whether it does."""
        failed = {name for finding in self._tally.findings() for name in finding.cases}
        for name in self._candidate.dropped_inputs:
            case = next(
                (case for case in self._suite.cases if case.name in failed and self._reference.needs(case, name)), None
            )
            if case:
                message = f"The graph has no input {name}, which changes the original's result in the case {case.name}."
                self._tally.add_finding(Finding(kind="input_count", message=message, case=case.name))
            elif not failed:
                self._tally.notes.append(f"The graph has no input {name}, and agrees without it.")

    def _explained(self, findings: list[Finding]) -> list[Finding]:
        if not findings or findings[0].kind not in ("tolerance", "shape", "crash", "not_finite"):
            return findings
        worst = findings[0]
        case = next((case for case in self._suite.cases if case.name == worst.case), None)
        route = next((route for route in self._candidate.routes if route.name == worst.route), None)
        if case is None or route is None:
            return findings
        self._turn_to(next(runs for runs in self._all_runs if runs.runtime.name == worst.runtime))

        def run(trial: Case) -> Spooled | None:
            result = self._runs.run_one(route, trial)
            return result if isinstance(result, Spooled) else None

        remark = exchanged(self._reference, case, run)
        return (
            [worst.model_copy(update={"message": f"{worst.message} {remark}"}), *findings[1:]] if remark else findings
        )
