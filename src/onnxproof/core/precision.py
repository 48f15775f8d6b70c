"""The precisions that a graph can be held to, and the variants of an export that have them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from onnxproof.core.errors import OnnxproofError

Precision = Literal["fp32", "fp16", "bf16", "int8", "q4", "approximate"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
FLOAT32_BITS = 23  # of the mantissa
MANTISSA_BITS: dict[Precision, int] = {"fp16": 10, "bf16": 7}

_CHOICES = {"--dtype": ("fp32", "fp16", "bf16"), "--quantize": ("int8", "q4"), "--optimize": ("O1", "O2", "O3")}


@dataclass(frozen=True)
class AgreementLimits:
    """What a quantised or approximate graph must keep to on real samples. None stands for the default."""

    min_top1: float | None = None
    min_cosine: float | None = None
    max_kl: float | None = None
    max_error: float | None = None

    def __post_init__(self) -> None:
        for name, value in self.given.items():
            is_share = name.startswith("min_")
            if not (0 <= value <= 1 if is_share else 0 <= value < float("inf")):
                wanted = "from 0 to 1" if is_share else "of 0 or more"
                raise OnnxproofError(f"--{name.replace('_', '-')} is {value}. Give a number {wanted}.")

    @property
    def given(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def require_use(self, precisions: Sequence[Precision]) -> None:
        """A limit that is silently ignored would let the user believe that it held."""
        if self.given and not any(map(is_judged_by_agreement, precisions)):
            flag = "--" + next(iter(self.given)).replace("_", "-")
            raise OnnxproofError(
                f"{flag} is for quantised and approximate graphs, and this run checks none. "
                "Drop it, or use --atol and --rtol."
            )


def is_judged_by_agreement(precision: Precision) -> bool:
    return precision in ("int8", "q4", "approximate")


@dataclass(frozen=True)
class Variant:
    """The passes that are applied to the float32 graphs, in this order."""

    optimize: str | None = None
    quantize: str | None = None
    dtype: str | None = None

    @property
    def passes(self) -> list[str]:
        return [name for name in (self.optimize, self.quantize, self.dtype) if name]

    @property
    def name(self) -> str:
        return "+".join(self.passes)

    @property
    def precision(self) -> Precision:
        """The coarsest step decides. Half precision rounds about as coarsely as O3 approximates."""
        coarsest = self.quantize or self.dtype or ("approximate" if self.optimize == "O3" else "fp32")
        return next(each for each in PRECISIONS if each == coarsest)


def plan_variants(
    dtype: Sequence[str], quantize: Sequence[str], optimize: Sequence[str], *, side_by_side: bool
) -> tuple[Variant, ...]:
    """Side by side, each value makes a variant of its own. Otherwise all go into the one that takes the file names."""
    if "O4" in optimize:
        raise OnnxproofError(
            "--optimize O4 is O3 in float16 with fusions that only CUDA runs, and onnxproof does not make it. "
            "Use --optimize O3 --dtype fp16."
        )
    asked = {"--dtype": dtype, "--quantize": quantize, "--optimize": optimize}
    for flag, values in asked.items():
        if unknown := [value for value in values if value not in _CHOICES[flag]]:
            raise OnnxproofError(f"{flag} is '{unknown[0]}'. Choose from: {', '.join(_CHOICES[flag])}.")
    halves = [each for each in dict.fromkeys(dtype) if each != "fp32"]
    if side_by_side:
        return (
            *(Variant(dtype=each) for each in halves),
            *(Variant(quantize=each) for each in dict.fromkeys(quantize)),
            *(Variant(optimize=each) for each in dict.fromkeys(optimize)),
        )
    advice = "Give one, or add --layout hub to get each as a file of its own."
    if repeated := [flag for flag, values in asked.items() if len(set(values)) > 1]:
        raise OnnxproofError(f"{repeated[0]} has several values, and only one can take the file names. {advice}")
    variant = Variant(*(next(iter(values), None) for values in (optimize, quantize, halves)))
    if variant.quantize == "int8" and variant.dtype:
        raise OnnxproofError(f"--quantize int8 computes its scales in float32, so not in {variant.dtype}. {advice}")
    return (variant,) if variant.name else ()
