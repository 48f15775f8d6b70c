"""What each input may hold, judged from the samples."""

from collections.abc import Sequence

import numpy as np

from onnxproof.core.case import Array
from onnxproof.core.signature import Input


def input_like(name: str, arrays: Sequence[Array], shape: tuple[int | str, ...]) -> tuple[Input, str | None]:
    """The input, and a note if its generated values go beyond the samples'."""
    dtype = arrays[0].dtype
    if shape and (dtype.kind == "b" or "mask" in name.lower()) and (ends := _mask_values(arrays)):
        return Input(name, dtype.name, "mask", shape, *ends), None
    finite = np.concatenate([array[np.isfinite(array)] for array in arrays])
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if low < high:
        return Input(name, dtype.name, "values", shape, low, high), None
    # One value shows nothing: a graph that ignores the input would agree.
    nearer_zero = low / 2 if dtype.kind == "f" else float(low - np.sign(low))
    least, most = sorted((low, nearer_zero)) if low else (0.0, 1.0)
    note = (
        f"{name} is {low:g} throughout the samples, so it was also tried from {least:g} to {most:g}. "
        "Give real samples, or --val-range (val_range= in Python)."
    )
    return Input(name, dtype.name, "values", shape, least, most), note


def _mask_values(arrays: Sequence[Array]) -> tuple[float, float] | None:
    """The values that mark a position as left out and as kept. Some masks keep by 0, as those that are added do."""
    values = {float(value) for array in arrays for value in np.unique(array)[:3]}
    if len(values) == 2 and 0 in values and min(values) < 0:
        return min(values), 0
    if not values <= {0, 1}:
        return None
    rows = [array.reshape(-1, array.shape[-1]) for array in arrays]
    # No row is left out entirely, and the longest row is not padded. Failing that, padding is on the right.
    whole = {float(row[0]) for each in rows for row in each[(each == each[:, :1]).all(axis=1)]}
    kept = whole.pop() if len(whole) == 1 else float(np.concatenate([each[:, 0] for each in rows]).mean() >= 0.5)
    return 1 - kept, kept
