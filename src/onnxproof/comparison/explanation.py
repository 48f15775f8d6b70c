"""Puts a failed measurement into words."""

from onnxproof.comparison.closeness import Closeness


def explain_mismatch(closeness: Closeness, *, rtol: float, atol: float) -> list[str]:
    """The count, the worst element, and the tolerance that would pass. No lines if the arrays agree."""
    worst = closeness.worst
    if worst is None:
        return []
    share = 100 * closeness.mismatched / closeness.size
    where = f" at index {list(worst.index)}" if worst.index else ""
    return [
        f"Mismatched elements: {closeness.mismatched} / {closeness.size} ({share:.3g}%)",
        f"Worst{where}: actual {worst.actual!s}, desired {worst.desired!s}",
        *_advice(closeness, float(rtol), float(atol)),
    ]


def _advice(closeness: Closeness, rtol: float, atol: float) -> list[str]:
    if closeness.not_finite:
        return [f"No tolerance would pass: NaN or infinity in {closeness.not_finite} of the mismatched elements"]
    choices = [
        f"rtol={_in_full(new_rtol)}, atol={_in_full(new_atol)}"
        for new_rtol, new_atol in ((rtol, closeness.passing_atol), (closeness.passing_rtol, atol))
        if new_rtol is not None and new_atol is not None
    ]
    return [f"Would pass with {' or with '.join(choices)}"] if choices else []


def _in_full(tolerance: float) -> str:
    """Every digit, since a rounded tolerance might not pass."""
    return repr(tolerance).removesuffix(".0")
