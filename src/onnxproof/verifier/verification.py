"""Runs a suite on a candidate, and holds each result against the original's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from math import inf

from onnxproof.comparison.distance import distance
from onnxproof.core.case import Case
from onnxproof.core.options import FLOAT32_BITS
from onnxproof.core.report import Check, Finding, Obstacle, Untested
from onnxproof.core.signature import Output
from onnxproof.core.text import Progress, some_of
from onnxproof.graphs.candidate import Candidate
from onnxproof.graphs.inspection import active_dropouts, random_nodes
from onnxproof.graphs.program import LOGIT_COLUMNS, Program
from onnxproof.processes.messages import LimitError, StoppedError, TimeLimitError, WorkError
from onnxproof.processes.spool import Spooled
from onnxproof.runtimes.registry import DEFAULT_RUNTIME
from onnxproof.runtimes.session import UnreadError, UnsupportedError
from onnxproof.verifier.candidate_runs import CandidateRuns, RefusedError
from onnxproof.verifier.declared_shapes import false_declaration
from onnxproof.verifier.first_layers import check_first_layers
from onnxproof.verifier.judge import Judge
from onnxproof.verifier.overflows import holds_float16, overflow
from onnxproof.verifier.pairing import pair_up
from onnxproof.verifier.reference import FLOAT32_EPSILON, NOISE_MULTIPLE, Expectations, RejectedError
from onnxproof.verifier.rules.rule import Conclusion, Doubt, Judgement
from onnxproof.verifier.suite import Suite
from onnxproof.verifier.verdict import Tally

_MOST_DEATHS = 3  # each costs a restart of the runtime
_SAME_RESULT = NOISE_MULTIPLE * FLOAT32_EPSILON  # threads may add in another order from run to run
_CLOSE = 1e-3
_MOST_NAMES_SHOWN = 8


class Verification:
    """One pass of the cases over each runtime. These take turns, so that only one holds the weights."""

    def __init__(
        self, suite: Suite, candidate: Candidate, judge: Judge, runs: Sequence[CandidateRuns], progress: Progress
    ) -> None:
        self._suite, self._candidate, self._judge, self._progress = suite, candidate, judge, progress
        self._all_runs, self._runs = runs, runs[0]
        self._expected, self._signature = suite.expected, suite.signature
        self._passed_on: list[str] = []
        self._cut_short: set[str] = set()
        self._tally = Tally(self._signature, list(candidate.untested), list(candidate.notes))
        self.cases: list[Case] = []

    def run(self) -> Check:
        tally, suite = self._tally, self._suite
        for finding in self._candidate.findings:
            tally.add_finding(finding)
        try:
            self._run_all()
            findings = self._explained(tally.findings())
        except LimitError as error:
            tally.obstacles.insert(0, (error.resource, f"The check was cut short: {error}. {_advice(error)}"))
            findings = tally.findings()
        # A pool that lacks some of its samples could miss a limit that all of them would meet.
        is_whole = not any(cause in ("time", "memory") for cause, _ in tally.obstacles)
        conclusion = self._judge.rule.conclude(tally.judged) if is_whole else Conclusion()
        findings = [self._attributed(each, conclusion) for each in (*findings, *conclusion.findings)]
        tally.untested += suite.untested
        tally.notes += suite.notes_for(self._judge.rule)
        return tally.check(findings, conclusion, suite.essential, suite.required)

    def _run_all(self) -> None:
        self._progress("Loading the graph")
        self._suite.add_suspects(self._candidate)
        self.cases = self._suite.cases_for(self._judge.rule)
        self.cases += self._suite.threshold_cases(self._candidate, self._judge.rule)
        for runs in self._all_runs:
            self._turn_to(runs)
            self._run_runtime()
        if changing := self._random_output:
            nodes = [node for graph in self._candidate.bundle.graphs for node in random_nodes(graph)]
            drawn = f"The graph draws random numbers too: {some_of(nodes)}. " if nodes else ""
            or_else = "" if nodes else " If it remembers its calls instead, keep that state in a buffer."
            reason = (
                f"The original is random: the same input twice gives another {changing}. {drawn}"
                f"Turn off its sampling, masking or dropout.{or_else}"
            )
            self._tally.obstacles.insert(0, ("evidence", reason))
        elif state := self._expected.carried_state(self._suite.repeated):
            reason = (
                f"The original remembers each call in {some_of(state)}, and a graph does not, so only first calls were "
                "compared. Keep that state in a buffer from the start, or pass it to forward and return the new one."
            )
            self._tally.obstacles.insert(0, ("evidence", reason))
        if self._suite.first_layers and not (self._random_output or self._cut_short):
            self._progress("Checking the first layers on long inputs")
            self._runs.stop()
            check_first_layers(self._suite, self._candidate, self._judge.rule, self._tally)
        self._check_dropped_inputs()
        self._check_for_dropout()
        self._check_for_overflow()
        for graph in self._candidate.bundle.graphs:
            if complaint := graph.checker_complaint():
                self._tally.notes.append(f"ONNX's checker objects to {graph.path.name}: {complaint}")

    def _turn_to(self, runs: CandidateRuns) -> None:
        if runs is not self._runs:
            self._runs.stop()
            self._runs = runs

    def _run_runtime(self) -> None:
        tally, runtime = self._tally, self._runs.runtime
        cases, untested = self._suite.affordable(self.cases, runtime)
        tally.untested += untested
        for index, program in enumerate(self._candidate.programs):
            try:
                self._run_program(program, self._expressible(program, cases), index)
            except RefusedError as error:
                self._note_refusal(program, error.cause)
        troubled = {*self._cut_short, *(finding.runtime for finding in tally.findings())}
        if runtime.name not in troubled and not self._random_output:
            self._passed_on.append(runtime.name)

    def _expressible(self, program: Program, cases: list[Case]) -> list[Case]:
        """The cases that can be put to the program. The others are listed, and count neither way."""
        left_out: dict[str, list[str]] = {}
        for case in cases:
            if why := self._runs.why_left_out(program, case):
                left_out.setdefault(why, []).append(case.name)
        for why, names in left_out.items():
            what = f"{some_of(names, _MOST_NAMES_SHOWN)} on {self._runs.runtime.label}"
            self._list_untested(Untested(what=what, why=why))
        lost, essential = {name for names in left_out.values() for name in names}, self._suite.essential
        if self._runs.runtime.generates and 3 * sum(case.name in lost for case in essential) > 2 * len(essential):
            why = max(left_out, key=lambda each: len(left_out[each]))  # another runtime's evidence is none for this one
            self._obstruct("evidence", f"{self._runs.runtime.label} could not be given most of the cases: {why}.")
        return [case for case in cases if case.name not in lost]

    def _list_untested(self, untested: Untested) -> None:
        if untested not in self._tally.untested:
            self._tally.untested.append(untested)

    def _note_refusal(self, program: Program, cause: WorkError) -> None:
        """A graph is invalid only if ONNX Runtime refuses it too, and not for a limit of its own."""
        runtime, by_default = self._runs.runtime, self._runs.refusal_by_default(program, cause)
        if by_default is None:
            limit = "lacks an operator of" if isinstance(cause, UnsupportedError) else "cannot load"
            why = f"{runtime.label} {limit} {program.name}, which ONNX Runtime loads: {cause}"
            self._note_limit_of_runtime(program.name, why)
            return
        message = f"The runtime cannot load {program.name}: {cause}"
        if isinstance(by_default, UnsupportedError):
            unread = self._candidate.bundle.graphs if isinstance(by_default, UnreadError) else []
            faults = (f"{graph.path.name} is invalid: {fault}" for graph in unread if (fault := graph.invalidity()))
            if not (message := next(faults, "")):
                self._note_limit_of_runtime(program.name, f"{runtime.label} cannot load {program.name}: {cause}")
                return
        self._tally.add_finding(
            Finding(kind="invalid_graph", message=message, route=program.name, runtime=runtime.name)
        )

    def _note_limit_of_runtime(self, what: str, why: str) -> None:
        self._tally.untested.append(Untested(what=f"{what} on {self._runs.runtime.label}", why=why))
        self._obstruct("runtime", f"{why.rstrip('.')}. That is a limit of the runtime, not a fault of the graph.")

    def _obstruct(self, cause: Obstacle, reason: str) -> None:
        self._cut_short.add(self._runs.runtime.name)
        self._tally.obstacles.append((cause, reason))

    def _attributed(self, finding: Finding, conclusion: Conclusion) -> Finding:
        """Names the runtime wherever the user chose one, and blames it if the same graph passed on another."""
        runtimes = {runs.runtime.name: runs.runtime for runs in self._all_runs}
        if finding.runtime is None or list(runtimes.values()) == [DEFAULT_RUNTIME]:
            return finding
        message = f"On {runtimes[finding.runtime].label}: {finding.message}"
        missed_on = {each.runtime for each in conclusion.findings}
        if passed_on := [runtimes[name].label for name in self._passed_on if name not in missed_on]:
            message = f"{message.rstrip('.')}. The same graph agrees on {' and '.join(passed_on)}."
        return finding.model_copy(update={"message": message, "stage": "runtime" if passed_on else None})

    def _run_program(self, program: Program, cases: list[Case], index: int) -> None:
        suite, label = self._suite, self._runs.runtime.label

        def remaining(done: int) -> int:
            return len(list(suite.counting(cases))) - done - 1

        deaths, repeated = 0, None
        activity = "Checking" if len(self._all_runs) == 1 else f"Checking on {label}"
        for done, (case, actual) in enumerate(self._runs.run(program, suite.counting(cases))):
            self._progress(activity, index * len(cases) + done, len(cases) * len(self._candidate.programs))
            if isinstance(actual, UnsupportedError) and self._expected.accepts(case):
                why = f"{label} lacks an operator that {program.name} needs: {actual}"
                self._note_limit_of_runtime(f"{case.name} and the {remaining(done)} cases after it", why)
                return
            self._judge_case(program, case, actual)
            if isinstance(actual, Spooled):
                if case is suite.repetition and repeated:
                    self._check_that_the_graph_repeats(program, repeated, actual)
                if case is suite.repeated:
                    repeated = actual
                else:
                    actual.discard()
            deaths += isinstance(actual, StoppedError)
            is_stuck = isinstance(actual, TimeLimitError) and self._expected.accepts(case)
            if (is_stuck or deaths == _MOST_DEATHS) and (rest := remaining(done)):
                why = f"{case.name} did not end" if is_stuck else f"the runtime's process died {deaths} times"
                self._tally.untested.append(Untested(what=f"the last {rest} cases", why=why))
                self._obstruct("runtime", f"Not every case ran: {why}.")
                return

    def _judge_case(self, program: Program, case: Case, actual: Spooled | WorkError) -> None:
        tally, runtime = self._tally, self._runs.runtime.name
        try:
            self._expected.result(case)
        except RejectedError as error:
            tally.mark(case, "rejected", Doubt("the original rejects the input", f" ({error})"))
            return
        if isinstance(actual, LimitError):
            tally.mark(case, "no_evidence", Doubt(f"the runtime ran out of {actual.resource}"))
            reason = f"{program.name} ran out of {actual.resource} in the case {case.name}: {actual}. {_advice(actual)}"
            self._obstruct(actual.resource, reason)
        elif isinstance(actual, WorkError):
            message = f"{program.name} crashes in the case {case.name}, which the original accepts: {actual}"
            crash = Finding(kind="crash", message=message, case=case.name, route=program.name, runtime=runtime)
            tally.add_finding(crash, case)
        else:
            judgements = self._judge.judge_case(case, program.name, runtime, actual)
            if actual.output(LOGIT_COLUMNS) and (case.real or not case.steps):
                why = f"{program.name} gives no others on {self._runs.runtime.label}"
                self._list_untested(Untested(what="the logits of a call's tokens but the last", why=why))
            wrong = [each for each in actual.misdeclared if self._suite.breaks_promise(case, each)]
            if wrong and not any(each.finding and each.finding.kind == "shape" for each in judgements.values()):
                tally.add_finding(false_declaration(wrong, case, program.name, runtime))
            for output, judgement in judgements.items():
                is_open = judgement.finding or judgement.doubt
                if is_open and self._random_output and self._may_be_chance(case, output, judgement):
                    judgement = Judgement(doubt=Doubt("the original is random"))
                tally.add(case, output, judgement)

    def _may_be_chance(self, case: Case, output: Output, judgement: Judgement) -> bool:
        """Whether a random original explains a fault: any in the values, and in the shape if its own changes."""
        if judgement.finding and judgement.finding.kind == "shape":
            return inf in self._expected.noise_estimates(case, output, FLOAT32_BITS)
        return bool(judgement.measurement or judgement.doubt)  # its randomness looks like rounding noise

    @cached_property
    def _random_output(self) -> str | None:
        """The name of an output of the original that is not deterministic. Blocks until its last case has run."""
        suite, expected = self._suite, self._expected
        if not (expected.accepts(suite.repeated) and expected.accepts(suite.repetition)):
            return None
        changes = expected.differences(suite.repeated, expected.result(suite.repetition))
        return next((name for name, change in changes.items() if not change <= _SAME_RESULT), None)

    def _check_that_the_graph_repeats(self, program: Program, first: Spooled, second: Spooled) -> None:
        if self._random_output:
            return
        case = self._suite.repetition
        for output in self._signature.outputs_of(case.inputs):
            pairs = pair_up(self._signature, case, output, second, first)
            same_shapes = all(pair.actual.shape == pair.desired.shape for pair in pairs)
            if not same_shapes or not distance(pairs).error <= _SAME_RESULT:
                finding = Finding(
                    kind="not_repeatable",
                    message=f"{output.name} changes when the graph gets the same input twice. Is dropout left on?",
                    case=case.name,
                    output=output.name,
                    route=program.name,
                    runtime=self._runs.runtime.name,
                )
                self._tally.add_finding(finding, case)

    def _check_for_dropout(self) -> None:
        for graph in self._candidate.bundle.graphs:
            if (results := active_dropouts(graph)) and not self._random_output:
                message = (
                    f"{graph.path.name} has dropout left on, first at {results[0]}: a runtime that keeps the node "
                    "gives random results. Export the model in eval mode."
                )
                self._tally.add_finding(Finding(kind="not_repeatable", message=message, graph=graph.path.name))

    def _check_for_overflow(self) -> None:
        """An overflow is a finding even where the outputs agree, since the CPU provider hides it."""
        tally = self._tally
        ran = not self._cut_short and all(each.kind in ("tolerance", "not_finite") for each in tally.findings())
        if self._judge.rule.precision == "fp32" or not (ran and holds_float16(self._candidate.bundle)):
            return
        self._progress("Measuring the float16 values")
        self._runs.stop()
        match overflow(self._suite, self._candidate, self._runs.spool):
            case Finding() as finding:
                tally.add_finding(finding, severity=float("inf"))
            case Untested() as untested:
                tally.untested.append(untested)
            case str() as warning:
                tally.notes.append(warning)

    def _check_dropped_inputs(self) -> None:
        """A graph may drop an input that the original ignores. If cases failed, see whether it does."""
        failed = {name for finding in self._tally.findings() for name in finding.cases}
        for name in self._candidate.dropped_inputs:
            case = next((case for case in self.cases if case.name in failed and self._expected.needs(case, name)), None)
            if case:
                message = f"The graph has no input {name}, which changes the original's result in the case {case.name}."
                self._tally.add_finding(Finding(kind="input_count", message=message, case=case.name))
            elif not failed:
                self._tally.notes.append(f"The graph has no input {name}, and agrees without it.")

    def _explained(self, findings: list[Finding]) -> list[Finding]:
        """With a remark on the worst, if two inputs or outputs have changed places."""
        if not findings or findings[0].kind not in ("tolerance", "shape", "crash", "not_finite"):
            return findings
        worst = findings[0]
        case = next((case for case in self.cases if case.name == worst.case), None)
        program = next((each for each in self._candidate.programs if each.name == worst.route), None)
        if case is None or program is None:
            return findings
        self._turn_to(next(runs for runs in self._all_runs if runs.runtime.name == worst.runtime))

        def run(trial: Case) -> Spooled | None:
            result = self._runs.run_one(program, trial)
            return result if isinstance(result, Spooled) else None

        if remark := exchanged(self._expected, case, run):
            return [worst.model_copy(update={"message": f"{worst.message} {remark}"}), *findings[1:]]
        return findings


def _advice(error: LimitError) -> str:
    return "Lower --budget, or use a machine with more memory." if error.resource == "memory" else error.advice


def exchanged(reference: Expectations, case: Case, run: Callable[[Case], Spooled | None]) -> str | None:
    """A sentence that names the two, if changing them back fixes `case`."""
    outputs, desired = reference.signature.outputs_of(case.inputs), reference.result(case)

    def agrees(actual: Spooled, output: Output) -> bool:
        pairs = pair_up(reference.signature, case, output, actual, desired)
        return bool(pairs) and all(p.actual.shape == p.desired.shape for p in pairs) and distance(pairs).error <= _CLOSE

    actual = run(case)
    if actual and all(agrees(actual, output) for output in outputs):
        return None
    for one, other in combinations(outputs, 2) if actual else ():
        assert actual
        swap = {one.name: other.name, other.name: one.name}
        swapped = Spooled(tuple({swap.get(name, name): value for name, value in step.items()} for step in actual.steps))
        if agrees(swapped, one) and agrees(swapped, other):
            return f"The outputs {one.name} and {other.name} look exchanged."
    for first, second in combinations(case.inputs, 2):
        if case.shapes[first] == case.shapes[second]:
            result = run(replace(case, inputs={**case.inputs, first: case.inputs[second], second: case.inputs[first]}))
            if result and all(agrees(result, output) for output in outputs):
                return f"The inputs {first} and {second} look exchanged."
    return None
