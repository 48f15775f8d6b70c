"""Shrinks a failing case while it fails for the same reason, and puts what could not be taken away into words.

Simpler means, in this order: no decoding, no padding, positions from 0, fewer rows, shorter or smaller.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from onnxproof.cases.probes import Padding, Probe
from onnxproof.core.case import Case
from onnxproof.core.report import CaseResult
from onnxproof.core.signature import Signature
from onnxproof.diagnosis.telling_values import narrow_values
from onnxproof.diagnosis.trials import BudgetSpentError, Trials


class Shrinker:
    """After `shrink`, `case` is the smallest failing case that was found, and `conditions` say when the fault shows."""

    def __init__(self, trials: Trials, case: Case, verified: Sequence[CaseResult]) -> None:
        self._trials, self._signature, self._verified = trials, trials.suite.signature, verified
        self.case, self._probe = case, _as_probe(self._signature, case)
        self.conditions: list[str] = []
        self.finished = False

    def shrink(self) -> None:
        with suppress(BudgetSpentError):
            if self._take(self._probe):
                self._shrink_probe()
            else:  # the same shapes with other values agree
                self.case, condition = narrow_values(self._trials, self.case)
                self.conditions.append(condition)
            self.finished = True

    def _shrink_probe(self) -> None:
        probe = self._probe
        if probe.steps and not self._take(replace(probe, steps=())):
            self._take(replace(probe, steps=(1,))) or self._take(replace(probe, steps=(2,)))
            several = self._probe.steps == (2,)
            self.conditions.append(
                f"only when {'several tokens come at once' if several else 'decoding'} on a filled cache"
            )
        if probe.padding != "none" and not self._take(replace(self._probe, padding="none")):
            other: Padding = "right" if probe.padding == "left" else "left"
            on_both_sides = any(f"padded_{other}" in name for name in self._trials.finding.cases)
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
            agreeing = {sizes[name] for sizes in self._sizes_where("agreed")}
            if len(agreeing) == 1 and not self.conditions and not agreeing & {s[name] for s in self._failing_sizes()}:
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
            alone = {sizes[name] for sizes in self._failing_sizes()} <= {size}
            return f"only at {name} {size}" if alone else f"differs at {name} {size}, agrees at {below} and {above}"
        return f"agrees up to {name} {below}, differs from {size}"

    def _sizes_where(self, status: str) -> list[dict[str, int]]:
        return [self._signature.sizes_of(case.shapes) for case in self._verified if case.status == status]

    def _failing_sizes(self) -> list[dict[str, int]]:
        return [*self._sizes_where("differed"), *self._sizes_where("crashed")]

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
        words += [f"padded_{probe.padding}"] * (probe.padding != "none")
        words += [f"from_position={probe.first_position}"] * bool(probe.first_position)
        words += [f"steps={'+'.join(map(str, probe.steps))}"] * bool(probe.steps)
        named = replace(probe, name=f"shrunk({','.join(words)})")
        return self._trials.suite.case_of(named)


def _as_probe(signature: Signature, case: Case) -> Probe:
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
    return Probe(case.name, sizes, padding, first_position=first_position, steps=case.steps[1:])
