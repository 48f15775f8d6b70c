"""`onnxproof compare`."""

from pathlib import Path
from typing import Annotated

import typer

EXIT_CODES = {"fail": 1, "inconclusive": 3}


def compare(
    actual: Annotated[Path, typer.Argument(metavar="ACTUAL", help="A .npy, .npz, .safetensors or ONNX .pb file.")],
    desired: Annotated[Path, typer.Argument(metavar="DESIRED", help="The reference, in any of those formats.")],
    atol: Annotated[
        list[str] | None,
        typer.Option(metavar="VALUE", help="Absolute tolerance, as VALUE or OUTPUT:VALUE. Repeatable."),
    ] = None,
    rtol: Annotated[
        list[str] | None,
        typer.Option(metavar="VALUE", help="Relative tolerance, as VALUE or OUTPUT:VALUE. Repeatable."),
    ] = None,
) -> None:
    """Compare two files of saved arrays.

    Giving one tolerance makes the other 0. With neither, both are 1e-5 and integers must be equal.
    """
    from onnxproof.comparison.compare import compare as compare_arrays
    from onnxproof.views.comparison import print_comparison

    comparison = compare_arrays(actual, desired, atol=atol, rtol=rtol)
    print_comparison(comparison)
    if not comparison:
        raise typer.Exit(EXIT_CODES[comparison.verdict])
