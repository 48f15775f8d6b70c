"""The cases around the values that a candidate compares its inputs with, or an original that is itself ONNX."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from onnxproof.cases.build import build_case
from onnxproof.cases.fit import ValueRanges, holds_plain_numbers
from onnxproof.cases.probes import Probe
from onnxproof.core.case import Array, Case
from onnxproof.core.report import Untested
from onnxproof.graphs.candidate import Candidate
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.origins import MOST_ELEMENTS, origin_of
from onnxproof.graphs.thresholds import Thresholds, read_thresholds
from onnxproof.verifier.threshold_rows import Row, ThresholdRows

_ROWS_PER_CASE, _ELEMENTS_PER_CASE = 4096, 1 << 20
_MOST_CASES, _MOST_ROWS, _MOST_ELEMENTS = 256, 1 << 16, 1 << 24
_THOROUGH_FACTOR = 16
_BUDGET_SHARE = 0.5
_LARGEST_INNER_BOUND = 1e6
_BEYOND_INNER_BOUND = 16  # layers before the bound may shrink the values
_TOO_MANY = Untested(what="values around some thresholds", why="there are too many; --thorough runs more")


@dataclass
class ThresholdCases:
    """`stand_ins` has, for each case that lies on thresholds, the one on which its noise is measured."""

    ranges: ValueRanges
    original: GraphFile | None
    seed: int
    budget: float | None
    untested: list[Untested]
    stand_ins: dict[str, Case]
    _made: dict[str, Case] = field(default_factory=dict)

    def __post_init__(self) -> None:
        signature = self.ranges.signature
        self._varied = [spec for spec in signature.inputs if holds_plain_numbers(spec) and spec.dtype != "float16"]
        firsts = {spec.shape[0] if spec.shape and spec.shape.count(spec.shape[0]) == 1 else 0 for spec in self._varied}
        axes = signature.dynamic_axes
        stackable = (name for name, axis in axes.items() if firsts == {name} and axis.admits(1) and not axis.per)
        self._axis = next(stackable, None)

    def cases_for(self, candidate: Candidate) -> list[Case]:
        if not self._varied or self.ranges.signature.decoding:
            return []
        usual = self._usual(1)
        if sum(array.size for array in usual.inputs.values()) > MOST_ELEMENTS:
            return []
        graphs = self._thresholds(candidate, usual)
        # An integer that is no tree's feature may be a size, and a large one could take all memory.
        self._largest_integer = 1 << (53 if any(graph.forests for graph in graphs) else 12)
        cases = [*self._around(graphs, usual), *self._beyond_inner_bounds(graphs)] if any(graphs) else []
        return list({case.name: case for case in cases}.values())

    def _usual(self, rows: int) -> Case:
        probe = Probe("thresholds", {self._axis: rows} if self._axis else {})
        return self.ranges.bound(build_case(self.ranges.signature, probe, self.seed))

    def _thresholds(self, candidate: Candidate, usual: Case) -> list[Thresholds]:
        count = sum(usual.inputs[spec.name].size for spec in self._varied)
        numbered = self._split(np.arange(count)[None], usual)
        unknown = {name: np.full(array.shape, -1) for name, array in usual.inputs.items()}
        origins = {name: origin_of(each) for name, each in (unknown | numbered).items()}
        bound = candidate.programs[0].graphs[0]
        ports = {name: bound.inputs[name].name for name in origins if name in bound.inputs}
        fed = {
            port: np.moveaxis(origins[name], 1, -2) if name in bound.channels_last else origins[name]
            for name, port in ports.items()
        }
        graph = next(each for each in candidate.bundle.graphs if each.path == bound.path)
        ours = read_thresholds(graph, fed, [ports[name] for name in numbered if name in ports])
        return [ours, read_thresholds(self.original, origins, numbered)] if self.original else [ours]

    def _around(self, graphs: Sequence[Thresholds], usual: Case) -> Iterator[Case]:
        signature, arrays = self.ranges.signature, [usual.inputs[spec.name] for spec in self._varied]
        values = np.concatenate([array.ravel() for array in arrays], dtype=np.float64)
        whole = np.concatenate([np.full(array.size, array.dtype.kind != "f") for array in arrays])
        per_case = 1
        if self._axis:
            per_case = signature.axes[self._axis].nearest(min(_ROWS_PER_CASE, _ELEMENTS_PER_CASE // len(values)))
        most = min(_MOST_CASES * per_case, _MOST_ROWS, _MOST_ELEMENTS // len(values))
        work = signature.estimate_work(
            signature.sizes_of(usual.shapes) | ({self._axis: per_case} if self._axis else {})
        )
        if self.budget is None:
            most *= _THOROUGH_FACTOR
        else:
            most = min(most, int(_BUDGET_SHARE * self.budget * per_case / max(work, 1)))
        rows, groups = iter(ThresholdRows(graphs, values, whole, self.seed)), defaultdict(list)
        for row in islice(rows, most):
            groups[row.group].append(row)
        if next(rows, None) and _TOO_MANY not in self.untested:
            self.untested.append(_TOO_MANY)
        for name, group in groups.items():
            yield from (self._of_rows(name, group[at : at + per_case]) for at in range(0, len(group), per_case))

    def _of_rows(self, name: str, rows: Sequence[Row]) -> Case:
        usual = self._usual(len(rows))
        case = self._named(name, self._with(usual, self._split(np.stack([row.values for row in rows]), usual)))
        # Another kind of original is not perturbed at its inputs, and there a jump in float64 is a true doubt.
        if self.original and (beside := [row.beside for row in rows if row.beside is not None]):
            stand_in = self._with(usual, self._split(np.stack(beside), usual))
            self.stand_ins[case.name] = replace(stand_in, name=f"beside {case.name}")
        return case

    def _beyond_inner_bounds(self, graphs: Sequence[Thresholds]) -> Iterator[Case]:
        """No input can be worked out for these, so all are made so large that some results should pass them."""
        specs = [spec for spec in self._varied if spec.role == "values" and np.dtype(spec.dtype).kind == "f"]
        reach = max((max(-spec.low, spec.high, 1) for spec in specs), default=np.inf)
        bounds = graphs[0].inner ^ graphs[1].inner if self.original else graphs[0].inner
        sizes = sorted(abs(bound) for bound in bounds if reach < abs(bound) <= _LARGEST_INNER_BOUND)
        for size in {np.ceil(np.log10(size) / 2): size for size in sizes}.values():
            usual = self.ranges.bound(build_case(self.ranges.signature, Probe("large_values"), self.seed))
            generator, end = np.random.default_rng(self.seed), _BEYOND_INNER_BOUND * size
            large = {spec.name: generator.uniform(-end, end, usual.shapes[spec.name]) for spec in specs}
            yield self._named(f"values_up_to_{end:g}", self._with(usual, large))

    def _split(self, rows: Array, usual: Case) -> dict[str, Array]:
        """The inputs that hold these rows."""
        ends = np.cumsum([usual.inputs[spec.name].size // len(rows) for spec in self._varied])
        parts = zip(self._varied, np.split(rows, ends[:-1], axis=1), strict=True)
        return {spec.name: part.reshape(usual.shapes[spec.name]) for spec, part in parts}

    def _with(self, usual: Case, values: Mapping[str, Array]) -> Case:
        """With these values, except those that the input's type or the user's range does not hold."""
        inputs = dict(usual.inputs)
        for name, array in values.items():
            low, high = self.ranges.asked.get(name) or _widest(inputs[name].dtype, self._largest_integer)
            inputs[name] = np.where((low <= array) & (array <= high), array, inputs[name]).astype(inputs[name].dtype)
        return replace(usual, inputs=inputs)

    def _named(self, name: str, case: Case) -> Case:
        """The original's results are kept by name, from one candidate to the next."""
        number = 1
        while (known := self._made.get(each := f"{name}_{number}" if number > 1 else name)) and not _same(known, case):
            number += 1
        return self._made.setdefault(each, replace(case, name=each))


def _widest(dtype: np.dtype[Any], largest_integer: int) -> tuple[float, float]:
    if dtype.kind == "f":
        return -np.inf, np.inf
    return max(np.iinfo(dtype).min, -largest_integer), min(np.iinfo(dtype).max, largest_integer)


def _same(one: Case, other: Case) -> bool:
    return all(np.array_equal(array, other.inputs[name]) for name, array in one.inputs.items())
