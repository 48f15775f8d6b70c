"""For a fault that depends on values and not on shapes: finds the row, and the token id, that set it off."""

from dataclasses import replace

import numpy as np

from onnxproof.cases.probes import Probe, one_row, token_inputs, with_tokens
from onnxproof.core.case import Case
from onnxproof.diagnosis.trials import Trials

_MOST_ROWS = 12


def narrow_values(trials: Trials, case: Case) -> tuple[Case, str]:
    """A smaller failing case, and the condition in words."""
    if found := _by_token_id(trials, case):
        return found
    return _one_row(trials, case), f"only with some values, such as those of {case.name}"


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
    for row in range(min(rows, _MOST_ROWS) if rows > 1 else 0):
        inputs = {name: array[row : row + 1] for name, array in case.inputs.items()}
        alone = replace(case, name=f"shrunk(row {row} of {case.name})", inputs=inputs)
        if trials.fails(alone):
            return alone
    return case
