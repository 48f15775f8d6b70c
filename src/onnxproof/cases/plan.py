"""Which probes run. The budget is estimated work, never time or free memory, so one command gives one verdict."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from math import inf, prod

from onnxproof.cases import crossings, probes
from onnxproof.cases.build import resolve_sizes, shape_of
from onnxproof.cases.probes import Probe
from onnxproof.core.report import Untested
from onnxproof.core.signature import Landmark, Signature

GIGA = 1e9
_DEFAULT_BUDGET = 250 * GIGA  # a base-size encoder at its full length, with room to spare
_DEFAULT_BUDGET_IN_USUAL_RUNS = 20  # so that a large text model still gets one long case
_SWEEP_SHARE = 0.15
_ATTENTION_BYTES = 1 << 30
_THOROUGH_ATTENTION_BYTES = 4 << 30
_MOST_INPUT_ELEMENTS = 1 << 25  # the first layers multiply this by some tens
_MOST_SUSPECTS, _MOST_LONG_SUSPECTS = 16, 4
_SUSPECT_SHARE = 0.5
# A length that the budget leaves out is crossed all the same, by one case. Up to this many budgets, it runs whole.
_WHOLE_RUN_BUDGETS = 2
_WHOLE_RUN_BUDGETS_AT_NEED = 16  # where the first layers cannot stand in
_CACHE_BYTES = 2 << 30  # the original holds it once, and a graph twice
_THOROUGH_CACHE_BYTES = 8 << 30
_TOO_LARGE = "it would need over 4 GiB at once"
OVER_BUDGET = "over the work budget; --thorough runs it"


def default_budget(signature: Signature) -> float:
    reads_only_text = all(spec.role not in ("pixels", "waveform", "values") for spec in signature.inputs)
    return max(_DEFAULT_BUDGET, _DEFAULT_BUDGET_IN_USUAL_RUNS * signature.work if reads_only_text else 0)


@dataclass
class Plan:
    """Hands out probes, each name once, and keeps the list of what it had to leave out.

    `first_layers` has the probes that only the first layers can afford, each after a short one like it.
    """

    signature: Signature
    budget: float
    thorough: bool = False
    untested: list[Untested] = field(default_factory=list)
    first_layers: list[tuple[Probe, Probe]] = field(default_factory=list)
    _seen: set[str] = field(default_factory=set)
    _chosen: list[Probe] = field(default_factory=list)
    _crossed: set[str] = field(default_factory=set)

    def essential(self) -> list[Probe]:
        chosen = self._new(probes.essential_probes(self.signature))
        self._chosen += chosen
        return chosen

    def optional(self) -> list[Probe]:
        """Landmarks as far as the budget goes and a crossing of the rest, then each sweep that is cheap as a whole."""
        chosen = self._within_budget(probes.landmark_probes(self.signature), self.budget)
        for name, axis in self.signature.dynamic_axes.items():
            for landmark in self._in_reach(name):
                chosen += self._on_cache(landmark) if self._is_cached(name) else self._in_one_row(name, landmark)
            if self._is_cached(name) and self.budget and any(each.size > crossings.LONGEST for each in axis.landmarks):
                chosen += self._cross(name, crossings.on_a_long_cache(self.signature))
        sweeps = {
            "every small size": probes.size_sweep,
            "every token id": probes.vocabulary_sweep,
            "every string that the graph knows": probes.word_sweep,
        }
        for what, sweep in sweeps.items():
            candidates = sweep(self.signature)
            if self.thorough or sum(map(self._work, candidates)) <= _SWEEP_SHARE * min(self.budget, _DEFAULT_BUDGET):
                chosen += self._new(candidates)
            else:
                self.untested.append(Untested(what=what, why=OVER_BUDGET))
        return chosen

    def long_prompts(self) -> list[Probe]:
        """For a prompt with a graph or branch of its own, which no step on a cache says anything about."""
        name = self.signature.decoded_axis
        return [probe for each in self._in_reach(name) for probe in self._in_one_row(name, each)] if name else []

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
            # Many small numbers, such as those of experts, must not crowd out a window.
            windows = list(filter(self._can_be_crossed, ordered[_MOST_SUSPECTS:]))[-_MOST_LONG_SUSPECTS:]
            if rest := [number for number in ordered[_MOST_SUSPECTS:] if number not in windows]:
                self.untested.append(Untested(what=f"sizes around {rest}", why=OVER_BUDGET))
            ordered = ordered[:_MOST_SUSPECTS] + windows
        for offset in (0, 1, 2):  # an index above n first occurs at size n + 2
            candidates += [probe for number in ordered for probe in probes.at_suspect_size(signature, number + offset)]
        candidates += [probe for number in ordered for probe in probes.decoding_through(signature, number)]
        candidates.sort(key=self._work)
        chosen = self._within_budget(candidates, _SUSPECT_SHARE * self.budget)
        for number in filter(self._can_be_crossed, ordered):
            chosen += self._through_suspect(number)
        return chosen

    def _through_suspect(self, number: int) -> Iterator[Probe]:
        """The graph may compare it with the length of the cache or of the prompt, and in any layer."""
        for name, axis in self.signature.dynamic_axes.items():
            if not (axis.pair_work and axis.admits(number)) or any(number == each.size for each in axis.landmarks):
                continue
            if self._is_cached(name):
                yield from self._on_cache(Landmark(number, "rotary", "the graph"))
            lengths = dict.fromkeys(axis.nearest(number + offset) for offset in (2, 0))
            missing = [length for length in lengths if length not in self._prompt_lengths(name)]
            rows = (probes.at_size(self.signature, name, length) for length in missing)
            yield from self._cross(name, rows, _WHOLE_RUN_BUDGETS_AT_NEED)

    def _can_be_crossed(self, length: int) -> bool:
        return self.budget > 0 and 0 < length <= crossings.LONGEST

    def _in_reach(self, name: str) -> list[Landmark]:
        axis = self.signature.axes[name]
        landmarks = axis.landmarks if axis.dynamic and axis.kind == "length" else ()
        return [each for each in landmarks if self._can_be_crossed(each.size) and axis.nearest(each.size) >= each.size]

    def _is_cached(self, name: str) -> bool:
        return name == self.signature.decoded_axis and bool(self.signature.decoding and self.signature.decoding.cached)

    def _prompt_lengths(self, name: str) -> set[int]:
        return {probe.sizes.get(name, 0) for probe in self._chosen if not probe.steps}

    def _on_cache(self, landmark: Landmark) -> list[Probe]:
        """Those steps on a made-up cache that no case takes on a real one."""
        name = str(self.signature.decoded_axis)
        ends = [(probe.sizes[name], sum(probe.steps)) for probe in self._chosen if probe.steps]

        def is_taken(probe: Probe) -> bool:
            length = probe.sizes[name]
            return any(end - stepped <= length - sum(probe.steps) + 1 and length <= end for end, stepped in ends)

        steps = crossings.on_made_up_cache(self.signature, landmark)
        return self._cross(name, [probe for probe in steps if not is_taken(probe)])

    def _in_one_row(self, name: str, landmark: Landmark) -> list[Probe]:
        probe = crossings.in_one_row(self.signature, name, landmark)
        needed, lengths = probe.sizes[name], self._prompt_lengths(name)
        if needed in lengths or (landmark.kind == "window" and any(needed < each for each in lengths)):
            return []
        # Angles follow from position ids alone, and a short prompt has had those.
        if landmark.kind == "rotary" and any(
            each.first_position and each.near == landmark.size for each in self._chosen
        ):
            return []
        can_be_cut = self.signature.axes[name].first_layers_share
        return self._cross(name, [probe], _WHOLE_RUN_BUDGETS if can_be_cut else _WHOLE_RUN_BUDGETS_AT_NEED)

    def _cross(self, name: str, candidates: Iterable[Probe], budgets: float = inf) -> list[Probe]:
        """Those that can run whole. The others are left to the first layers, if those fit in memory."""
        signature, chosen = self.signature, []
        share, cache = signature.axes[name].first_layers_share, _THOROUGH_CACHE_BYTES if self.thorough else _CACHE_BYTES
        for probe in candidates:
            if probe.name in self._crossed:
                continue
            self._crossed.add(probe.name)
            self._seen.add(probe.name)
            held = signature.estimate_cache_bytes(probe.sizes) if probe.steps else 0
            # An audio encoder costs the same at any length of the text, and other cases have run it.
            added = self._work(probe) - self._work(probes.at_size(signature, name, 1))
            is_cheap = self.thorough or added <= budgets * min(self.budget, _DEFAULT_BUDGET)
            if not probe.steps and self._is_too_large(probe):
                self.untested.append(Untested(what=probe.name, why=_TOO_LARGE))
            elif is_cheap and held <= cache:
                chosen.append(probe)
            elif (
                share and share * held <= cache and not (held and signature.decoding and signature.decoding.has_encoder)
            ):
                self.first_layers.append(crossings.in_first_layers(signature, probe, name))
                self.untested.append(
                    Untested(what=f"{probe.name} beyond the first layers", why=self._cost(probe, held))
                )
            else:
                why = f"the original cannot be stopped after its first layers, and {self._cost(probe, held)}"
                self.untested.append(Untested(what=probe.name, why=why))
        self._chosen += chosen
        return chosen

    def _cost(self, probe: Probe, held: int) -> str:
        if not held:
            return f"all layers take {self._work(probe) / GIGA:,.0f} GFLOP; --thorough runs them"
        advice = "; --thorough runs them" if held <= _THOROUGH_CACHE_BYTES else ""
        return f"the cache of all layers takes {held / (1 << 30):.1f} GiB{advice}"

    def _within_budget(self, candidates: Iterable[Probe], left: float) -> list[Probe]:
        chosen: list[Probe] = []
        too_costly: list[str] = []
        too_large: list[str] = []
        memory = _THOROUGH_ATTENTION_BYTES if self.thorough else _ATTENTION_BYTES
        for probe in self._new(candidates):
            needed = self.signature.estimate_attention_bytes(probe.sizes)
            is_too_large = self._is_too_large(probe)
            if not is_too_large and needed <= memory and (self.thorough or self._work(probe) <= left):
                chosen.append(probe)
                left -= self._work(probe)
            elif not self._can_be_crossed(probe.near):
                (too_large if is_too_large else too_costly).append(probe.name)
        if too_costly:
            self.untested.append(Untested(what=", ".join(too_costly), why=OVER_BUDGET))
        if too_large:
            self.untested.append(Untested(what=", ".join(too_large), why=_TOO_LARGE))
        self._chosen += chosen
        return chosen

    def _is_too_large(self, probe: Probe) -> bool:
        sizes = resolve_sizes(self.signature, probe.sizes)
        elements = sum(prod(shape_of(spec, sizes)) for spec in self.signature.inputs)
        return (
            self.signature.estimate_attention_bytes(sizes) > _THOROUGH_ATTENTION_BYTES
            or elements > _MOST_INPUT_ELEMENTS
        )

    def _work(self, probe: Probe) -> float:
        return self.signature.estimate_work(probe.sizes, 1 + len(probe.steps), probe.made_up(self.signature))

    def _new(self, candidates: Iterable[Probe]) -> list[Probe]:
        fresh = []
        for probe in candidates:
            if probe.name not in self._seen:
                self._seen.add(probe.name)
                fresh.append(probe)
        return fresh
