"""Holds a graph's first layers against the original's, on inputs that are too long to run whole."""

from dataclasses import replace

from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.case import Case
from onnxproof.core.graph_names import FIRST_LAYERS
from onnxproof.core.report import Finding, Untested
from onnxproof.core.signature import Output
from onnxproof.graphs.candidate import Candidate
from onnxproof.graphs.cutting import find_cut, reading, run_cut
from onnxproof.graphs.program import Program
from onnxproof.graphs.recording import Recorder
from onnxproof.processes.hosts import Child
from onnxproof.processes.limits import Effort
from onnxproof.processes.messages import LimitError, WorkError
from onnxproof.processes.spool import Spooled
from onnxproof.runtimes.registry import DEFAULT_RUNTIME
from onnxproof.verifier.judge import Judge
from onnxproof.verifier.reference import Reference
from onnxproof.verifier.rules.noise import NoiseRule
from onnxproof.verifier.rules.rule import Judgement, Rule
from onnxproof.verifier.suite import Suite
from onnxproof.verifier.verdict import Tally

_OUTPUT = Output(FIRST_LAYERS)


def check_first_layers(suite: Suite, candidate: Candidate, rule: Rule, tally: Tally) -> None:
    """Add the evidence of `suite.first_layers`, from ONNX Runtime's CPU provider."""
    whole = suite.expected
    for short, long in suite.first_layers:
        assert isinstance(whole, Reference), "saved cases have no first layers"
        if tally.findings() or not isinstance(rule, NoiseRule):
            why = "the graph has failed already" if tally.findings() else "task agreement needs all layers"
            tally.untested.append(Untested(what=long.name, why=why))
            continue
        reference = Reference(whole.host, replace(whole.signature, outputs=(_OUTPUT,)), whole.spool)
        reference.calibrate_on([short], lazily=False)
        if not (reference.accepts(short) and reference.accepts(long)):
            tally.untested.append(Untested(what=long.name, why="the original rejects the input"))
            continue
        programs = [reading(program, long) for program in candidate.programs]
        for program in {tuple(graph.path for graph in each.graphs): each for each in programs}.values():
            effort = Effort(whole.signature.work_of(long), candidate.bundle.bytes, slow=True)
            if judgement := _judged(program, reference, rule, suite.tolerances, effort, short, long):
                tally.add(long, _OUTPUT, judgement)
            else:
                why = f"no value in {program.name} equals the original's after its first layers"
                tally.untested.append(Untested(what=long.name, why=why))


def _judged(
    program: Program,
    reference: Reference,
    rule: NoiseRule,
    tolerances: Tolerances,
    effort: Effort,
    short: Case,
    long: Case,
) -> Judgement | None:
    """None unless the cut graph agrees on the short case: only then is a difference the graph's, and not the cut's."""
    judge, place = Judge(rule, reference, Tolerances()), (program.name, DEFAULT_RUNTIME.name)
    with Child(Recorder, program, reference.spool) as child:
        try:
            if not (cut := child.call(find_cut, short, reference.result(short), effort=effort)):
                return None
            actual: Spooled = child.call(run_cut, cut, short, effort=effort)
        except LimitError:
            raise
        except WorkError:
            return None
        if (trial := judge.judge(short, _OUTPUT, *place, actual)).finding or trial.doubt:
            return None
        try:
            actual = child.call(run_cut, cut, long, effort=effort)
        except LimitError:
            raise
        except WorkError as error:
            message = f"{program.name} crashes in the case {long.name}, which the original accepts: {error}"
            return Judgement(
                finding=Finding(kind="crash", message=message, case=long.name, route=place[0], runtime=place[1])
            )
    judgement = judge.judge(long, _OUTPUT, *place, actual)
    # The user's tolerance was meant for the outputs, so here it may only excuse.
    if judgement.finding and tolerances.for_output(_OUTPUT.name):
        return Judge(rule, reference, tolerances).judge(long, _OUTPUT, *place, actual)
    return judgement
