"""Audits a candidate's weights, and decides which deviations are faults.

An exporter may fold a factor into a weight, or reorder it, and make up for that elsewhere. So a deviation is a fault
only if the original's values can be put back without spoiling the graph.
"""

import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import inf, isfinite

from onnxproof.core.case import Case
from onnxproof.core.report import Finding, Untested, WeightAudit
from onnxproof.core.text import some_of
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.candidate import Candidate, bind_candidate
from onnxproof.graphs.dequantising import float_form
from onnxproof.graphs.weights import GraphWeight
from onnxproof.processes.limits import Effort
from onnxproof.processes.messages import LimitError, WorkError
from onnxproof.runtimes.registry import DEFAULT_RUNTIME
from onnxproof.verifier.audit.deviation import Deviation
from onnxproof.verifier.audit.entries import Entry, audit
from onnxproof.verifier.audit.twin import write_twin
from onnxproof.verifier.candidate_runs import CandidateRuns, RefusedError
from onnxproof.verifier.generated_suite import GeneratedSuite
from onnxproof.verifier.reference import FLOAT32_EPSILON, NOISE_MULTIPLE

_MOST_TRIALS = 6  # each loads the graphs once more
_SPOILED = 4  # times the error
_MOST_FINDINGS = 20
_NOTEWORTHY_SHARE = 1e-3
# A method that rescales weights does so in every layer, to at least two of its seven matrices.
_FEWEST_RESCALED, _LEAST_SHARE_RESCALED = 3, 0.2
_FOLDED_FACTOR = 2.5  # a fault this large shows in the cases
_NO_FACTOR = 0.05
_NUMBER = re.compile(r"(?<=[._])\d+(?=\.|$)")


@dataclass
class _Suspect:
    """A weight of the checkpoint, with the graphs' weights that deviate from it. `deviation` is the first of theirs."""

    deviation: Deviation
    weights: list[GraphWeight] = field(default_factory=list)

    @property
    def is_quantised(self) -> bool:
        return self.weights[0].scaling is not None


@dataclass(frozen=True)
class Audited:
    record: WeightAudit
    findings: tuple[Finding, ...]
    untested: tuple[Untested, ...]


class Auditor:
    """The audit of one candidate. It starts at once in the original's process, behind the cases."""

    def __init__(self, candidate: Candidate, suite: GeneratedSuite) -> None:
        self._candidate, self._suite, self._host = candidate, suite, suite.reference.host
        self._forms = [float_form(graph) for graph in candidate.bundle.graphs]
        self._weights = [weight for form in self._forms for weight in form.weights.values()]
        self._unread = [(size, name) for form in self._forms for name, size in form.unread.items()]
        self._total = sum(weight.size for weight in self._weights) + sum(size for size, _ in self._unread)
        effort = Effort(weight_bytes=4 * self._total)
        self._running = self._host.submit(audit, self._weights, effort=effort)

    @property
    def _entries(self) -> Iterable[tuple[GraphWeight, Entry]]:
        return zip(self._weights, self._running.result(), strict=True)

    @property
    def is_quantised(self) -> bool:
        return any(form.edits or form.obstacles for form in self._forms)

    def why_no_twin(self) -> str | None:
        if operators := sorted({name for form in self._forms for name in form.obstacles}):
            return f"{some_of(operators)} has no float form, as this graph uses it"
        entries = ((weight, entry) for weight, entry in self._entries if weight.scaling and not entry.is_exact)
        if unknown := [weight.names[0] for weight, entry in entries if entry.matched < weight.size]:
            return f"no weight of the original matches {some_of(unknown)}"
        return None

    def twin(self, also: Collection[GraphWeight] = ()) -> Bundle:
        return write_twin(self._candidate.bundle, self._forms, also, self._host, self._suite.reference.spool)

    def is_rescaled(self, *, twin_agrees: bool) -> bool:
        """Whether the quantised weights look as a method such as AWQ leaves them, or as a folded factor does.

        A twin that agrees rules out all but factors that cancel between the quantised weights themselves.
        """
        wide = [each.deviation for each in self._suspects() if each.is_quantised and each.deviation.is_widespread]
        matrices = ((weight, entry) for weight, entry in self._entries if weight.scaling and len(weight.shape) > 1)
        fewest = max(_FEWEST_RESCALED, _LEAST_SHARE_RESCALED * len({x for _, entry in matrices for x in entry.keys}))
        if twin_agrees:
            return sum(not each.is_uniform for each in wide) >= fewest
        moved = sum(not each.is_uniform or abs(each.slope - 1) > _NO_FACTOR for each in wide)
        factors = (each.slope for each in wide if each.rest < abs(each.slope) / 2)
        return moved >= fewest or any(not 1 / _FOLDED_FACTOR < each < _FOLDED_FACTOR for each in factors)

    def conclude(self, *, twin_agrees: bool, has_failed: bool, is_lenient: bool) -> Audited:
        """With `is_lenient`, the user has set other limits, and these judge whatever the cases reach."""
        suspects = self._suspects()
        is_rescaled = self.is_rescaled(twin_agrees=twin_agrees)
        explained = (
            x.deviation.is_widespread and not (twin_agrees and x.deviation.is_uniform and x.is_quantised)
            for x in suspects
        )
        unexplained = [each for each, may_be in zip(suspects, explained, strict=True) if not (is_rescaled and may_be)]
        quantised = [each for each in unexplained if each.is_quantised]
        floats = self._out_of_line([each for each in unexplained if not each.is_quantised])
        if not (has_failed or quantised):
            floats = self._confirmed(floats, is_lenient)
        faults = [*quantised, *floats]
        excused = [each for each in suspects if not any(each is fault for fault in faults)]
        return Audited(self._record(excused), tuple(map(_finding, faults[:_MOST_FINDINGS])), self._untested(excused))

    def _suspects(self) -> list[_Suspect]:
        """Those that deviate in the fewest places come first: no transformation does that."""
        suspects: dict[tuple[str, bool], _Suspect] = {}
        shares: dict[tuple[str, bool], dict[int | None, float]] = {}
        for weight, entry in self._entries:
            for each in entry.deviations:
                suspects.setdefault(key := (each.key, not weight.scaling), _Suspect(each)).weights.append(weight)
                shares.setdefault(key, {}).setdefault(each.matrix, each.share * each.portion)
        for key, suspect in suspects.items():  # one wrong expert is a small part of its weight, even in every layer
            suspect.deviation = replace(suspect.deviation, share=sum(shares[key].values()))
        return sorted(suspects.values(), key=lambda each: each.deviation.share)

    def _out_of_line(self, suspects: Sequence[_Suspect]) -> list[_Suspect]:
        """All but the weights that differ throughout, as their like in most other layers do."""
        keys = {key for weight, entry in self._entries if not weight.scaling for key in entry.keys}
        members = Counter(map(_family, keys))
        wide = Counter(_family(each.deviation.key) for each in suspects if each.deviation.is_widespread)
        usual = {name for name, count in wide.items() if count > max(members[name] / 2, 1)}
        if wide.total() > max(len(keys) / 2, 1):
            usual = set(wide)
        return [x for x in suspects if not (x.deviation.is_widespread and _family(x.deviation.key) in usual)]

    def _confirmed(self, suspects: Sequence[_Suspect], is_lenient: bool) -> list[_Suspect]:
        """The suspects that can be put back one at a time. One stands for its like in other layers."""
        families: dict[tuple[str, bool], list[_Suspect]] = {}
        for each in suspects:
            families.setdefault((_family(each.deviation.key), each.deviation.is_widespread), []).append(each)
        accepted = list(filter(self._suite.expected.accepts, self._suite.cases)) if suspects else []
        essential = {case.name for case in self._suite.essential}
        # The essential cases are cheap, and show most deviations that are made up for.
        stages = [
            cases for first in (True, False) if (cases := [x for x in accepted if (x.name in essential) == first])
        ]
        unchanged = cache(lambda stage: self._errors((), stages[stage]))

        def is_fault(suspect: _Suspect, stage: int, may_try: bool) -> bool:
            before = unchanged(stage) if may_try else None
            after = self._errors(suspect.weights, stages[stage]) if before else None
            if before is None or after is None:
                return stage > 0 or not (is_lenient or suspect.deviation.is_widespread)
            if is_lenient:
                return after == before
            least = NOISE_MULTIPLE * FLOAT32_EPSILON
            return all(after.get(key, inf) <= _SPOILED * max(error, least) for key, error in before.items())

        return [
            suspect
            for number, family in enumerate(families.values())
            if all(is_fault(family[0], stage, number < _MOST_TRIALS) for stage in range(len(stages)))
            for suspect in family
        ]

    def _errors(self, restored: Collection[GraphWeight], cases: Sequence[Case]) -> dict[tuple[str, ...], float] | None:
        """A twin's distance from the original in each case and output. None if it does not run."""
        twin, suite = self.twin(restored), self._suite
        errors: dict[tuple[str, ...], float] = {}
        candidate = bind_candidate(twin, suite.signature, suite.options.run.names)
        try:
            with CandidateRuns(DEFAULT_RUNTIME, candidate, suite.reference.spool) as runs:
                for program in candidate.programs:
                    for case, result in runs.run(program, cases):
                        if isinstance(result, LimitError):
                            raise result
                        if not isinstance(result, WorkError):
                            differences = suite.expected.differences(case, result).items()
                            errors |= {(program.name, case.name, name): error for name, error in differences}
                            result.discard()
        except RefusedError:
            return None
        finally:
            shutil.rmtree(twin.root)
        return errors or None

    def _record(self, excused: Sequence[_Suspect]) -> WeightAudit:
        left_out = {id(weight) for each in excused for weight in each.weights}
        matched = sum(entry.matched for weight, entry in self._entries if id(weight) not in left_out)
        return WeightAudit(values=self._total, matched=matched)

    def _untested(self, excused: Sequence[_Suspect]) -> tuple[Untested, ...]:
        untested = []
        unmatched = ((weight.size - entry.matched, weight.names[0]) for weight, entry in self._entries)
        unknown = sorted([*unmatched, *self._unread], reverse=True)
        if sum(size for size, _ in unknown) > _NOTEWORTHY_SHARE * self._total:
            what = f"the values of {some_of(dict.fromkeys(name for size, name in unknown if size))}"
            untested.append(Untested(what=what, why="no weight of the original matches, so only the cases judge them"))
        if excused:
            why = "they differ from the original's as folded, rescaled or rounded ones do, so only the cases judge them"
            untested.append(Untested(what=f"the values of {some_of(each.deviation.key for each in excused)}", why=why))
        return tuple(untested)


def _family(key: str) -> str:
    """What a weight's name shares with its like in other layers and experts."""
    return _NUMBER.sub("", key)


def _finding(suspect: _Suspect) -> Finding:
    deviation, weight = suspect.deviation, suspect.weights[0]
    slope, rest = deviation.slope, deviation.rest
    if not isfinite(slope + rest):
        how = ""
    elif slope == 0:
        how = ": the graph has zeros there"
    elif abs(slope - 1) > rest and abs(slope) > 3 * rest:
        how = f": the graph's values there are {slope:.3g} times as large"
    else:
        how = f", by {abs(complex(slope - 1, rest)):.2g} of their size"
    beyond = ", which its quantisation does not explain. Quantise it" if suspect.is_quantised else ". Export it"
    message = (
        f"{weight.graph} differs from the original's {deviation.key} in {deviation.where}{how}{beyond} again from this "
        "checkpoint."
    )
    module = deviation.key.rpartition(".")[0] or None
    return Finding(kind="weights", message=message, module=module, graph=weight.graph, weight=deviation.key)
