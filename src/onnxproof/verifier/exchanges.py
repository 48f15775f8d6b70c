"""Tries the commonest explanation of a gross fault: two inputs or two outputs have changed places."""

from collections.abc import Callable
from dataclasses import replace
from itertools import combinations

from onnxproof.comparison.distance import distance
from onnxproof.core.case import Case
from onnxproof.core.signature import Output
from onnxproof.processes.spool import Spooled
from onnxproof.verifier.pairing import pair_up
from onnxproof.verifier.reference import Expectations

_CLOSE = 1e-3


def exchanged(reference: Expectations, case: Case, run: Callable[[Case], Spooled | None]) -> str | None:
    """A sentence that names the two, if changing them back mends `case`."""
    outputs, desired = reference.signature.outputs, reference.result(case)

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
