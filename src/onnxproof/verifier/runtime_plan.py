"""The part of a suite that runs: the cases that count, as far as a slow runtime can afford them."""

from collections.abc import Iterable, Iterator

from onnxproof.core.case import Case
from onnxproof.core.report import Untested
from onnxproof.runtimes.registry import Runtime
from onnxproof.verifier.workload import Workload

_MOST_NAMES_SHOWN = 8


def counting(suite: Workload, cases: Iterable[Case]) -> Iterator[Case]:
    """Lazy, so that the runtime starts while the original is still working towards the doubtful cases."""
    return (case for case in cases if case.name not in suite.may_be_rejected or suite.reference.accepts(case))


def affordable(suite: Workload, runtime: Runtime) -> tuple[list[Case], list[Untested]]:
    """The essential cases and the user's own always run. Of the others, those that the graph singles out come first."""
    if runtime.slowness == 1 or suite.options.thorough:
        return suite.cases, []
    cases = list(counting(suite, suite.cases))
    signature, left = suite.signature, suite.budget / runtime.slowness
    kept = {case.name for case in (*suite.essential, *suite.options.cases, suite.repetition)}
    kept |= suite.required | {case.name for case in cases if case.real}
    for case in sorted(cases, key=lambda case: case.name not in suite.may_be_rejected):
        work = signature.estimate_work(signature.sizes_of(case.shapes), calls=max(len(case.steps), 1))
        if case.name not in kept and work <= left:
            kept.add(case.name)
            left -= work
    dropped = [case.name for case in cases if case.name not in kept]
    more = f" and {len(dropped) - _MOST_NAMES_SHOWN} more" if len(dropped) > _MOST_NAMES_SHOWN else ""
    untested = Untested(
        what=f"{', '.join(dropped[:_MOST_NAMES_SHOWN])}{more} on {runtime.label}",
        why="over the work budget for so slow a runtime; --thorough runs it",
    )
    return [case for case in cases if case.name in kept], [untested] if dropped else []
