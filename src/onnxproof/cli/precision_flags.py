"""The options for variants of an export, and for the rules that judge them."""

from typing import Annotated, Any

import typer

from onnxproof.core.precision import Precision


def _option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Precision")


Dtype = Annotated[list[str] | None, _option("--dtype", "TYPE", "fp32, fp16 or bf16.")]
Quantize = Annotated[list[str] | None, _option("--quantize", "KIND", "int8 (dynamic) or q4 (weights only).")]
Optimize = Annotated[list[str] | None, _option("--optimize", "LEVEL", "O1, O2 (fusions) or O3 (approximate GELU).")]
Rule = Annotated[
    Precision | None,
    _option("--precision", "RULE", "fp32, fp16, bf16, int8, q4 or approximate. Default: as the weights are stored."),
]
MinTop1 = Annotated[float | None, _option("--min-top1", "SHARE", "Quantised graphs: the least top-1 agreement.")]
MinCosine = Annotated[float | None, _option("--min-cosine", "VALUE", "Quantised graphs: the least mean cosine.")]
MaxKl = Annotated[float | None, _option("--max-kl", "NATS", "Quantised graphs: the most mean KL divergence.")]
MaxError = Annotated[float | None, _option("--max-error", "VALUE", "Quantised graphs: the most relative error.")]
