"""Chooses each layer's storage: the plain recipe, and then as few changes as bring the error within the limits."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, groupby
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any

import numpy as np

from onnxproof.comparison.distance import Sums
from onnxproof.core.case import Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import ExportOptions, Storage
from onnxproof.core.report import Compression, LayerChoice
from onnxproof.core.signature import Signature
from onnxproof.core.text import Progress
from onnxproof.passes.quantising.storage import MEGABYTE, LayerFacts, grid_of
from onnxproof.processes.hosts import Host
from onnxproof.processes.limits import Effort

# The share of each limit that a round may use on the calibration cases, since the judging ones will differ.
MARGINS = (0.35, 0.12, 0.03)
_SENSITIVITY_BUDGET = 3e12
_FEWEST_GROUPS, _MOST_CASES_IN_A_TRIAL, _MOST_PLAN_TRIALS = 12, 8, 6
_HELD_OUT = 4  # every fourth case
_ENOUGH_ROWS = 64
_TOP1_WEIGHT = 0.6  # a count of a few rows is too uncertain to get the whole margin
_LEFT_IN_8_BITS = 0.02  # of a layer's harm, where that was not measured
_MOST_IN_FLOAT32 = 0.25  # of the values: with more, the result would hardly be a quantised graph
_MOST_AT_THE_FLOOR = 0.75  # of the limits
_COST_OF_FLOAT32 = 6  # against that of a step to 8 bits


@dataclass(frozen=True)
class Calibration:
    """Cases that no verdict rests on, and where they are from."""

    cases: Sequence[Case]
    source: str


@dataclass(frozen=True)
class _Move:
    layer: LayerFacts
    storage: Storage
    gain: float


class Search:
    """The plans for one variant. Round 0 is the plain recipe; each later one has a tighter margin."""

    def __init__(
        self,
        workbench: Host[Any],
        recipe: Storage,
        signature: Signature,
        calibration: Callable[[], Calibration],
        limits: Mapping[str, float],
        options: ExportOptions,
        progress: Progress,
    ) -> None:
        self._workbench, self._recipe, self._signature, self._limits = workbench, recipe, signature, limits
        self._get_calibration, self._options, self._progress = calibration, options, progress
        self._taken, self._work, self._plain_bytes = 0, 0.0, 0
        self._layers: list[LayerFacts] = self._call("facts")
        if not self._layers:
            raise OnnxproofError(
                "The graph has no matrix product, convolution or table with stored weights, so --quantize would change "
                "nothing. --dtype fp16 halves weights of any kind."
            )
        self._asked = {each.key for each in self._layers if any(map(each.matches, options.keep_float))}
        self._plain: dict[str, Storage] = {
            each.key: "float32" if each.key in self._asked else each.ladder(recipe)[0] for each in self._layers
        }
        self._shares: dict[int, float] = {}
        self._places: dict[str, int] = {}  # a convolution that leaves integers costs time at each

    @property
    def idle_patterns(self) -> list[str]:
        return [each for each in self._options.keep_float if not any(layer.matches(each) for layer in self._layers)]

    @property
    def is_exhausted(self) -> bool:
        """Whether every change that fits has been made."""
        return bool(self._shares) and self._taken == len(self._moves)

    def plan(self, round_: int) -> None:
        if self._recipe == "int8-static" and not round_:
            self._progress("Calibrating")
            self._places = self._call("measure_ranges", self._cases, cases=self._cases)
        if round_:
            self._taken = self._fewest_moves(MARGINS[round_ - 1])

    def write(self, round_: int, targets: Mapping[Path, Path]) -> Compression:
        plan = self._plan(self._taken)
        self._progress("Writing the quantised graph")
        self._call("write", plan, targets)
        sensitivity = self._sensitivity if round_ else {}
        layers = (
            LayerChoice(
                name=each.name,
                values=each.size,
                stored=plan[each.key],
                why="asked"
                if each.key in self._asked
                else "recipe"
                if plan[each.key] == self._plain[each.key]
                else "sensitive",
                sensitivity=sensitivity.get(each.key),
            )
            for each in self._layers
        )
        calibration = self._calibration.source if round_ or self._recipe == "int8-static" else None
        work = round(self._work / 1e9)
        return Compression(
            recipe=self._recipe, rounds=round_, calibration=calibration, work_gflop=work, layers=tuple(layers)
        )

    def accepts_size(self, size: int) -> bool:
        """Whether files of that size will do. If the estimate was too low, the last change is taken back for good."""
        self._plain_bytes, most = self._plain_bytes or size, self._options.max_size
        if most is None or size <= most * MEGABYTE:
            return True
        if not self._taken:
            advice = "Raise it, or keep fewer layers in float32." if self._asked else "Raise it."
            raise OnnxproofError(
                f"--max-size is {most:g} MB, and the smallest result takes {size / MEGABYTE:.4g} MB. {advice}"
            )
        self._taken -= 1
        del self._moves[self._taken :]
        return False

    def _call(self, method: str, *arguments: object, cases: Sequence[Case] = ()) -> Any:
        work = self._work_of(cases)
        self._work += work
        return self._workbench.call(methodcaller(method, *arguments), effort=Effort(work, slow=True))

    def _work_of(self, cases: Sequence[Case]) -> float:
        return sum(self._signature.work_of(case, with_calls=False) for case in cases)

    @cached_property
    def _calibration(self) -> Calibration:
        return self._get_calibration()

    @cached_property
    def _cases(self) -> list[Case]:
        cases: list[Case] = self._call("with_replies", self._calibration.cases)
        return cases

    @cached_property
    def _trial_cases(self) -> list[Case]:
        """Those that the rounding has not seen come first, and suffice if they give enough rows. This calibrates it."""
        held_out = self._cases[1::_HELD_OUT] or self._cases
        seen = [case for index, case in enumerate(self._cases) if index % _HELD_OUT != 1]
        coarse = [x for x in self._layers if len(x.uses) == 1 and self._plain[x.key] not in ("w8", "float32")]
        if coarse:
            self._progress("Calibrating")
            self._call("collect_inputs", {each.key for each in coarse}, seen, cases=seen)
        for done, layer in enumerate(coarse):
            self._progress("Rounding", done, len(coarse))
            self._call("round_calibrated", layer.key, self._plain[layer.key])
        if self._call("expect", held_out, cases=held_out) >= _ENOUGH_ROWS or len(self._cases) == 1:
            return held_out
        self._call("expect", seen, cases=seen)
        return [*held_out, *seen]

    @cached_property
    def _sensitivity(self) -> dict[str, float]:
        return self._harm({key: storage for key, storage in self._plain.items() if key not in self._asked})

    def _harm(self, plan: Mapping[str, Storage]) -> dict[str, float]:
        """The share of the limits that each layer uses up alone. Where that costs too much, neighbours go together."""
        planned = (each for each in self._layers if each.key in plan)
        units, cases = [list(unit) for _, unit in groupby(planned, attrgetter("unit"))], self._trial_cases
        affordable = max(int(_SENSITIVITY_BUDGET / max(self._work_of(cases[:1]), 1)), _FEWEST_GROUPS)
        most = min(len({each.unit for each in self._layers}), affordable)
        totals = accumulate(most * self._work_of([case]) for case in cases[:_MOST_CASES_IN_A_TRIAL])
        cases, count = cases[: max(sum(total <= _SENSITIVITY_BUDGET for total in totals), 1)], min(most, len(units))
        if units:
            self._call("prepare_switches", plan)
        found: dict[str, float] = {}
        for done in range(count):
            self._progress("Measuring each layer's harm", done, count)
            group = list(chain(*units[done * len(units) // count : (done + 1) * len(units) // count]))
            damage = self._call("damage_of_layers", {each.key for each in group}, cases, cases=cases)
            # Each bit more quarters the squared error, so a table in 8 bits is not blamed for its neighbours in 4.
            errors = {each.key: each.size / 4 ** grid_of(plan[each.key], each.uses).bits for each in group}
            share, total = self._share(damage, smooth=True), sum(errors.values())
            found |= {key: share * error / total for key, error in errors.items()}
        return found

    @cached_property
    def _moves(self) -> list[_Move]:
        """The changes that fit in the size, those first that take away the most harm for their cost."""
        harm, ladders = self._sensitivity, {each.key: each.ladder(self._recipe) for each in self._layers}
        # 8 bits in blocks still round a layer's activations, and with outliers that may be what does the harm.
        in_blocks = [each for each in self._layers if each.key in harm and ladders[each.key][1] == "q8"]
        by_unit: dict[str, float] = defaultdict(float)
        for layer in in_blocks:
            by_unit[layer.unit] += harm[layer.key]
        worst = sorted(by_unit, key=by_unit.__getitem__)[-_FEWEST_GROUPS:]
        remaining = self._harm({each.key: "q8" for each in in_blocks if each.unit in worst})
        ranked = []
        for layer in (each for each in self._layers if each.key in harm):
            left, worth = harm[layer.key], np.inf
            for rung, storage in enumerate(ladders[layer.key][1:]):
                after = min(
                    remaining.get(layer.key, left * _LEFT_IN_8_BITS) if not rung else left * _LEFT_IN_8_BITS, left
                )
                gain = left - after if storage != "float32" else left
                # A step that only leads to a better one is worth as much.
                reach = left if storage == "q8" else gain
                cost = _COST_OF_FLOAT32 if storage == "float32" else self._places.get(layer.key, 1)
                worth = min(worth, reach / layer.size / cost)
                ranked.append((worth, _Move(layer, storage, gain)))
                left = after
        return list(self._fitting([move for _, move in sorted(ranked, key=lambda entry: -entry[0])]))

    def _fitting(self, moves: Sequence[_Move]) -> Iterator[_Move]:
        left, plan = (self._options.max_size or np.inf) * MEGABYTE - self._plain_bytes, dict(self._plain)
        floats_left = _MOST_IN_FLOAT32 * sum(each.size for each in self._layers)
        for move in moves:
            floats = move.layer.size * (move.storage == "float32")
            more = move.layer.bytes_as(move.storage) - move.layer.bytes_as(plan[move.layer.key])
            if more <= left and floats <= floats_left:
                floats_left -= floats
                left, plan[move.layer.key] = left - more, move.storage
                yield move

    def _plan(self, taken: int) -> dict[str, Storage]:
        return self._plain | {move.layer.key: move.storage for move in (self._moves[:taken] if taken else ())}

    def _fewest_moves(self, margin: float) -> int:
        """About the fewest that keep within the margin. A round after the first takes more than the one before."""
        low, high = (self._taken if self._shares else -1), len(self._moves)  # too few, and as many as may be needed
        left = [*np.cumsum([move.gain for move in self._moves][::-1])[::-1], 0.0]
        before, has_succeeded = low, False
        for done in range(_MOST_PLAN_TRIALS):
            if high - low <= max(high // 10, 1):
                break
            if has_succeeded:
                taken = (low + high) // 2
            elif low < 0:
                taken = 0
            else:  # the layers' shares about add up, which says how many more must go
                needed = left[low] * margin / max(self._shares.get(low, 0), 2 * margin)
                taken = next(count for count, rest in enumerate(left) if rest <= needed)
                taken = min(max(taken, low + 1 + done * low // 4), high - 1)
            self._progress("Trying a plan", done, _MOST_PLAN_TRIALS)
            damage = self._call("damage_of_plan", self._plan(taken), self._trial_cases, cases=self._trial_cases)
            self._shares[taken] = self._share(damage, smooth=False)
            if self._shares[taken] <= margin:
                high, has_succeeded = taken, True
            else:
                low = taken
        if not has_succeeded and margin != MARGINS[-1]:
            high = plan_near_the_floor({n: x for n, x in self._shares.items() if n > before}, margin, otherwise=high)
        self._shares.setdefault(high, 0)
        return high

    def _share(self, damage: Mapping[str, Sums], *, smooth: bool) -> float:
        """How much of the tightest limit is used, on a scale on which the harm of several layers adds up."""
        limits, used = self._limits, [(0.0, 1.0)]
        for sums in damage.values():
            metrics = sums.metrics()
            used += [(sums.error**2, limits["max_error"] ** 2), (metrics.get("kl", 0), limits["max_kl"])]
            used += [(1 - metrics.get("cosine", 1), 1 - limits["min_cosine"])]
            used += [] if smooth else [(_TOP1_WEIGHT * (1 - metrics.get("top1", 1)), 1 - limits["min_top1"])]
        return float(np.nan_to_num([value / max(limit, 1e-12) for value, limit in used], nan=1e30, posinf=1e30).max())


def plan_near_the_floor(shares: Mapping[int, float], margin: float, otherwise: int) -> int:
    """Where even 8 bits leave more than the margin: the fewest moves that do about as well as any that were tried."""
    most = min(min(shares.values(), default=0) + margin / 2, _MOST_AT_THE_FLOOR)
    return min((taken for taken, share in shares.items() if share <= most), default=otherwise)
