"""Shows a Comparison in the terminal."""

from rich.table import Table
from rich.text import Text

from onnxproof.comparison.closeness import explain_mismatch
from onnxproof.comparison.compare import ArrayComparison, Comparison
from onnxproof.core.text import printable, some_of
from onnxproof.views.console import stdout_console

ARRAYS_SHOWN = 20
PIPED_WIDTH = 1000  # wide enough that a row stays on one line, for grep
VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}


def print_comparison(comparison: Comparison) -> None:
    """A table of the arrays, what is wrong with each that differs, and the verdict, on stdout."""
    console = stdout_console(PIPED_WIDTH)
    shown = sorted(comparison.arrays, key=bool)[:ARRAYS_SHOWN]  # those that differ come first
    if shown:
        console.print(_table(shown))
    lines = [line for array in shown for line in _details(array)]
    if len(comparison.arrays) > len(shown):
        lines.insert(0, f"... and {len(comparison.arrays) - len(shown)} more")
    lines += _unpaired("Missing from actual", comparison.missing) + _unpaired("Only in actual", comparison.extra)
    for line in lines:
        console.print(Text(printable(line)), soft_wrap=True)
    verdict = (comparison.verdict.upper(), VERDICT_STYLES[comparison.verdict])
    console.print(Text.assemble(verdict, f": {_summary(comparison)}"), soft_wrap=True)


def _table(arrays: list[ArrayComparison]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("array", "shape"):
        table.add_column(heading, overflow="fold")
    for heading in ("worst error", "atol", "rtol", "mismatched"):
        table.add_column(heading, justify="right", overflow="fold")
    for array in arrays:
        error = mismatched = "-"
        if closeness := array.closeness:
            error = "NaN/inf" if closeness.not_finite else f"{closeness.largest_difference:.3g}"
            mismatched = str(closeness.mismatched)
        cells = (array.name, str(list(array.desired_shape)), error, f"{array.atol:g}", f"{array.rtol:g}", mismatched)
        table.add_row(*(Text(printable(cell)) for cell in cells), style=None if array else "red")
    return table


def _details(array: ArrayComparison) -> list[str]:
    lines = []
    if array.actual_shape != array.desired_shape:
        lines.append(f"Shapes differ: actual {list(array.actual_shape)}, desired {list(array.desired_shape)}")
    if array.actual_dtype != array.desired_dtype:
        lines.append(f"Types: actual {array.actual_dtype}, desired {array.desired_dtype}")
    if array.closeness is not None:
        lines += explain_mismatch(array.closeness, rtol=array.rtol, atol=array.atol)
        if array.closeness.both_nan:
            lines.append(f"NaN on both sides: {array.closeness.both_nan} / {array.closeness.size}")
    return [f"{array.name}:", *(f"  {line}" for line in lines)] if lines else []


def _unpaired(heading: str, names: tuple[str, ...]) -> list[str]:
    return [f"{heading}: {some_of(names, ARRAYS_SHOWN)}"] if names else []


def _summary(comparison: Comparison) -> str:
    if comparison.verdict == "inconclusive":
        return "nothing to compare, since every array is empty or all NaN"
    total = len(comparison.arrays) + len(comparison.missing) + len(comparison.extra)
    if total == 1:
        return "the arrays agree" if comparison else "the arrays differ"
    return f"{sum(map(bool, comparison.arrays))} of {total} arrays agree"
