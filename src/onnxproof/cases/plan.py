"""Which probes run. The budget is estimated work, never time or free memory, so one command gives one verdict."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from math import prod

from onnxproof.cases import probes
from onnxproof.cases.build import resolve_sizes, shape_of
from onnxproof.cases.probes import Probe
from onnxproof.core.report import Untested
from onnxproof.core.signature import Signature

GIGA = 1e9
_DEFAULT_BUDGET = 250 * GIGA  # a base-size encoder at its full length, with room to spare
_DEFAULT_BUDGET_IN_USUAL_RUNS = 20  # so that a large text model still gets one long case
_SWEEP_SHARE = 0.15
_ATTENTION_BYTES = 1 << 30
_THOROUGH_ATTENTION_BYTES = 4 << 30
_MOST_INPUT_ELEMENTS = 1 << 25  # the first layers multiply this by some tens
_MOST_SUSPECTS = 16
_SUSPECT_SHARE = 0.5
_ADVICE = "over the work budget; --thorough runs it"


def default_budget(signature: Signature) -> float:
    reads_only_text = all(spec.role not in ("pixels", "waveform", "values") for spec in signature.inputs)
    return max(_DEFAULT_BUDGET, _DEFAULT_BUDGET_IN_USUAL_RUNS * signature.work if reads_only_text else 0)


@dataclass
class Plan:
    """Hands out probes, each name once, and keeps the list of what it had to leave out."""

    signature: Signature
    budget: float
    thorough: bool = False
    untested: list[Untested] = field(default_factory=list)
    _seen: set[str] = field(default_factory=set)

    def essential(self) -> list[Probe]:
        return self._new(probes.essential_probes(self.signature))

    def optional(self) -> list[Probe]:
        """Landmarks as far as the budget goes, then each sweep that is cheap as a whole."""
        chosen = self._within_budget(probes.landmark_probes(self.signature), self.budget)
        sweeps = {"every small size": probes.size_sweep, "every token id": probes.vocabulary_sweep}
        for what, sweep in sweeps.items():
            candidates = sweep(self.signature)
            if self.thorough or sum(map(self._work, candidates)) <= _SWEEP_SHARE * min(self.budget, _DEFAULT_BUDGET):
                chosen += self._new(candidates)
            else:
                self.untested.append(Untested(what=what, why=_ADVICE))
        return chosen

    def suspects(self, numbers: Collection[int], token_ids: Collection[int]) -> list[Probe]:
        """Probes of the sizes and ids that the graph itself singles out. They have a budget of their own."""
        signature = self.signature
        candidates: list[Probe] = []
        nearby = sorted({number + offset for number in numbers for offset in (-1, 0, 1)})
        if probes.token_inputs(signature):
            size = max(spec.vocabulary.size for spec in signature.inputs if spec.vocabulary)
            ids = tuple(dict.fromkeys(each for each in [*token_ids, *nearby] if 0 <= each < size))[:240]
            if ids:
                candidates += probes.covering_tokens(signature, "token_ids_that_the_graph_singles_out", ids)
        ordered = sorted(numbers)
        if len(ordered) > _MOST_SUSPECTS and not self.thorough:
            self.untested.append(Untested(what=f"sizes around {ordered[_MOST_SUSPECTS:]}", why=_ADVICE))
            ordered = ordered[:_MOST_SUSPECTS]
        for offset in (0, 1, 2):  # an index above n first occurs at size n + 2
            candidates += [probe for number in ordered for probe in probes.at_suspect_size(signature, number + offset)]
        candidates += [probe for number in ordered for probe in probes.decoding_through(signature, number)]
        candidates.sort(key=self._work)
        return self._within_budget(candidates, _SUSPECT_SHARE * self.budget)

    def _within_budget(self, candidates: Iterable[Probe], left: float) -> list[Probe]:
        chosen, too_costly, too_large = [], [], []
        memory = _THOROUGH_ATTENTION_BYTES if self.thorough else _ATTENTION_BYTES
        for probe in self._new(candidates):
            needed = self.signature.estimate_attention_bytes(probe.sizes)
            if needed > _THOROUGH_ATTENTION_BYTES or self._input_elements(probe) > _MOST_INPUT_ELEMENTS:
                too_large.append(probe.name)
            elif needed > memory or (self._work(probe) > left and not self.thorough):
                too_costly.append(probe.name)
            else:
                chosen.append(probe)
                left -= self._work(probe)
        if too_costly:
            self.untested.append(Untested(what=", ".join(too_costly), why=_ADVICE))
        if too_large:
            self.untested.append(Untested(what=", ".join(too_large), why="it would need over 4 GiB at once"))
        return chosen

    def _input_elements(self, probe: Probe) -> int:
        sizes = resolve_sizes(self.signature, probe.sizes)
        return sum(prod(shape_of(spec, sizes)) for spec in self.signature.inputs)

    def _work(self, probe: Probe) -> float:
        return self.signature.estimate_work(probe.sizes, calls=1 + len(probe.steps))

    def _new(self, candidates: Iterable[Probe]) -> list[Probe]:
        fresh = []
        for probe in candidates:
            if probe.name not in self._seen:
                self._seen.add(probe.name)
                fresh.append(probe)
        return fresh
