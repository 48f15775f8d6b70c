"""Shrinks a failing case while it fails for the same reason, and puts what could not be taken away into words.

Simpler means, in this order: no decoding, no padding, positions from 0, fewer rows, shorter or smaller.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from onnxproof.cases.probes import Padding, Probe, one_row, token_inputs, with_tokens
from onnxproof.core.case import Case
from onnxproof.core.report import CaseResult, Finding
from onnxproof.core.signature import Signature
from onnxproof.core.text import some_of
from onnxproof.graphs.program import Program
from onnxproof.processes.messages import LimitError, WorkError
from onnxproof.processes.spool import Spooled
from onnxproof.verifier.candidate_runs import CandidateRuns
from onnxproof.verifier.generated_suite import GeneratedSuite
from onnxproof.verifier.judge import Judge
from onnxproof.verifier.reference import RejectedError
from onnxproof.verifier.rules.rule import Judgement

_MOST_TRIALS = 80
_FAILED = ("differed", "crashed")


class BudgetSpentError(Exception):
    """Diagnosis stops here, and reports what it has."""


@dataclass
class Trials:
    """Tries further cases on the graph that failed. `failures` holds those that showed `finding`."""

    suite: GeneratedSuite
    judge: Judge
    runs: CandidateRuns
    program: Program
    finding: Finding
    work_left: float  # at first, the work of the verification itself
    failures: dict[str, CaseResult] = field(default_factory=dict)
    _outcomes: dict[str, bool | None] = field(default_factory=dict)

    def fails(self, case: Case) -> bool | None:
        """True if it fails for the same reason, False if it agrees, and None if it shows neither."""
        if case.name not in self._outcomes:
            if self.suite.signature.work_of(case) > self.work_left or len(self._outcomes) >= _MOST_TRIALS:
                raise BudgetSpentError
            self.work_left -= self.suite.signature.work_of(case)
            self._outcomes[case.name] = self._try(case)
        return self._outcomes[case.name]

    def agrees(self, case: Case, actual: Spooled) -> bool:
        """Whether outputs that were computed in another way agree with the original's."""
        return all(each.measurement and not each.finding for each in self._judgements(case, actual))

    def _judgements(self, case: Case, actual: Spooled) -> list[Judgement]:
        return list(self.judge.judge_case(case, self.program.name, self.runs.runtime.name, actual).values())

    def _try(self, case: Case) -> bool | None:
        if self.runs.why_left_out(self.program, case):
            return None
        self.suite.reference.start([case])
        actual = self.runs.run_one(self.program, case)
        try:
            self.suite.reference.result(case)
        except RejectedError:
            return None
        if isinstance(actual, LimitError):
            return None
        if isinstance(actual, WorkError):
            judgements = [Judgement(finding=Finding(kind="crash", message=str(actual), case=case.name))]
        else:
            judgements = self._judgements(case, actual)
            actual.discard()
        findings = (each.finding for each in judgements if each.finding)
        if (same := next((each for each in findings if each.kind == self.finding.kind), None)) is None:
            return None if any(each.finding or each.doubt for each in judgements) else False
        self.failures[case.name] = CaseResult(
            name=case.name,
            shapes=case.shapes,
            steps=case.steps,
            status="crashed" if same.kind == "crash" else "differed",
            detail=same.message,
            measurements=tuple(each.measurement for each in judgements if each.measurement),
        )
        return True


class Shrinker:
    """Searches for the smallest failing `case`, and for the `conditions` under which the fault shows."""

    def __init__(self, trials: Trials, failing: Sequence[Case], verified: Sequence[CaseResult]) -> None:
        self._trials, self._signature, self._verified = trials, trials.suite.signature, verified
        self.case, self._probe = failing[0], as_probe(self._signature, failing[0])
        self._failing_paddings = {as_probe(self._signature, case).padding for case in failing}
        self.conditions: list[str] = []
        self.finished = False

    def shrink(self) -> None:
        with suppress(BudgetSpentError):
            if self._take(self._probe):
                self._shrink_probe()
            elif (media := self._signature.media) and media.is_in(self.case.inputs):
                agreed = [each.name for each in self._verified if each.status == "agreed" and media.is_in(each.shapes)]
                self.conditions.append(
                    f"only with {media.noun}" + (f", and not in {some_of(agreed)}" if agreed else "")
                )
            else:  # the same shapes with other values agree
                unexplained = f"only with some values, such as those of {self.case.name}"
                found = _by_token_id(self._trials, self.case)
                self.case, condition = found or (_one_row(self._trials, self.case), unexplained)
                self.conditions.append(condition)
            self.finished = True

    def _shrink_probe(self) -> None:
        probe = self._probe
        if probe.prompt:  # without its steps, all of it would have to run
            self._take(replace(probe, steps=(1,)))
        elif probe.steps and not self._take(replace(probe, steps=())):
            self._take(replace(probe, steps=(1,))) or self._take(replace(probe, steps=(2,)))
            when = "several tokens come at once" if self._probe.steps == (2,) else "decoding"
            self.conditions.append(f"only when {when} on a filled cache")
        if probe.padding != "none" and not self._take(replace(self._probe, padding="none")):
            on_both_sides = {"left", "right"} <= self._failing_paddings
            self.conditions.append("only with padding" if on_both_sides else f"only with {probe.padding} padding")
        if probe.first_position and not self._take(replace(self._probe, first_position=0)):
            self._shrink_positions()
            return  # a shorter input would only end at a lower position
        axes = self._signature.dynamic_axes
        for name in sorted(axes, key=lambda name: axes[name].kind != "batch"):
            self._shrink_axis(name)

    def _shrink_positions(self) -> None:
        agreeing, failing = 0, self._probe.first_position
        while failing - agreeing > 1:
            middle = (agreeing + failing) // 2
            taken = self._take(replace(self._probe, first_position=middle))
            agreeing, failing = (agreeing, middle) if taken else (middle, failing)
        highest = failing + self._probe.sizes[str(self._signature.decoded_axis)] - 1
        self.conditions.append(f"agrees up to position {highest - 1}, differs from {highest}")

    def _shrink_axis(self, name: str) -> None:
        axis = self._signature.axes[name]
        stepped = sum(self._probe.steps) if name == self._signature.decoded_axis else 0
        padded = self._probe.padding != "none" and axis.kind == "length"
        least = axis.nearest(1 + stepped + padded)
        if self._probe.sizes[name] <= least or self._take(self._at(name, least)):
            agreeing = self._sizes_of(name, "agreed")
            if len(agreeing) == 1 and not self.conditions and not agreeing & self._sizes_of(name, *_FAILED):
                self.conditions.append(f"agrees only at {name} {agreeing.pop()}")
            return
        below = least
        # A case at a landmark is often the very first size that fails.
        middle = self._probe.sizes[name] - axis.multiple
        while middle > below:
            if not self._take(self._at(name, middle)):
                below = middle
            middle = (below + self._probe.sizes[name]) // 2 // axis.multiple * axis.multiple
        if self._trials.fails(self._built(self._at(name, below))) is False:
            self.conditions.append(self._boundary(name, below))

    def _boundary(self, name: str, below: int) -> str:
        axis, size = self._signature.axes[name], self._probe.sizes[name]
        above = size + axis.multiple
        if axis.admits(above) and self._trials.fails(self._built(self._at(name, above))) is False:
            alone = self._sizes_of(name, *_FAILED) <= {size}
            return f"only at {name} {size}" if alone else f"differs at {name} {size}, agrees at {below} and {above}"
        return f"agrees up to {name} {below}, differs from {size}"

    def _sizes_of(self, axis: str, *statuses: str) -> set[int]:
        """The sizes of an axis in the verified cases that ended so."""
        return {self._signature.sizes_of(case.shapes)[axis] for case in self._verified if case.status in statuses}

    def _at(self, name: str, size: int) -> Probe:
        return replace(self._probe, sizes={**self._probe.sizes, name: size})

    def _take(self, probe: Probe) -> bool:
        """Go on from this probe if it fails too."""
        case = self._built(probe)
        if not self._trials.fails(case):
            return False
        self.case, self._probe = case, probe
        return True

    def _built(self, probe: Probe) -> Case:
        words = [f"{name}={probe.sizes[name]}" for name in self._signature.dynamic_axes]
        if probe.padding != "none":
            words.append(f"padded_{probe.padding}")
        if probe.first_position:
            words.append(f"from_position={probe.first_position}")
        if probe.steps:
            words.append(f"steps={'+'.join(map(str, probe.steps))}")
        if probe.made_up(self._signature):
            words.append("made_up_cache")
        return self._trials.suite.case_of(replace(probe, name=f"shrunk({','.join(words)})"))


def as_probe(signature: Signature, case: Case) -> Probe:
    """A description of the case's form, from which it can be made again with other values and sizes."""
    padding: Padding = "none"
    first_position = 0
    for spec in signature.inputs:
        array = case.inputs.get(spec.name)
        if array is not None and spec.role == "mask" and not array.all():
            padding = "right" if array[..., 0].all() else "left"
        elif array is not None and spec.role == "positions" and signature.decoding:
            first_position = int(array.min())
    sizes = signature.usual_sizes | signature.sizes_of(case.shapes)
    prompt = case.steps[0] if case.made_up else 0
    return Probe(case.name, sizes, padding, first_position=first_position, steps=case.steps[1:], prompt=prompt)


def _by_token_id(trials: Trials, case: Case) -> tuple[Case, str] | None:
    signature = trials.suite.signature
    ids = sorted({int(each) for spec in token_inputs(signature) for each in np.unique(case.inputs[spec.name])})

    def holding(chosen: list[int]) -> Case:
        name = f"shrunk(token_id={chosen[0]})" if len(chosen) == 1 else f"shrunk(token_ids={chosen[0]}..{chosen[-1]})"
        return trials.suite.case_of(with_tokens(signature, name, tuple(chosen)))

    if not ids or not trials.fails(holding(ids)):
        return None
    several = False
    while len(ids) > 1:
        halves = ids[: len(ids) // 2], ids[len(ids) // 2 :]
        failing = [half for half in halves if trials.fails(holding(half))]
        if not failing:
            return None
        ids, several = failing[0], several or len(failing) > 1
    # The same short input with other ids must agree, or it is not the id that matters.
    smallest = holding(ids)
    control = Probe("shrunk(other_token_ids)", one_row(signature) | signature.sizes_of(smallest.shapes))
    if trials.fails(trials.suite.case_of(control)) is not False:
        return None
    return smallest, f"only with some token ids, from {ids[0]}" if several else f"only with the token id {ids[0]}"


def _one_row(trials: Trials, case: Case) -> Case:
    signature = trials.suite.signature
    first_axes = {spec.shape[0] if spec.shape else None for spec in signature.inputs}
    axis = signature.dynamic_axes.get(str(first_axes.pop())) if len(first_axes) == 1 else None
    rows = len(next(iter(case.inputs.values()))) if axis and axis.kind == "batch" else 1

    def part(span: range) -> Case:
        inputs = {name: array[span.start : span.stop] for name, array in case.inputs.items()}
        which = f"row {span[0]}" if len(span) == 1 else f"rows {span[0]} to {span[-1]}"
        return replace(case, name=f"shrunk({which} of {case.name})", inputs=inputs)

    span = range(rows)
    while len(span) > 1:
        halves = span[: len(span) // 2], span[len(span) // 2 :]
        if (failing := next((half for half in halves if trials.fails(part(half))), None)) is None:
            break
        span = failing
    return part(span) if len(span) < rows else case
