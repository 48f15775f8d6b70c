"""The gamma function's relatives and the inverse error function, which probability distributions need."""

from collections.abc import Sequence
from math import inf, log, pi

import torch
from torch import Tensor

_SHIFT = 6  # from here on the asymptotic series are as exact as float32
_OF_LOG_GAMMA = (-1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
_OF_DIGAMMA = (-1 / 240, 1 / 252, -1 / 120, 1 / 12)
# From M. Giles, "Approximating the erfinv function" (2010).
_IN_THE_MIDDLE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 2.1858087e-04),
    *(-1.25372503e-03, -4.17768164e-03, 0.246640727, 1.50140941),
)
_IN_THE_TAILS = (
    *(-2.00214257e-04, 1.00950558e-04, 1.34934322e-03, -3.67342844e-03, 5.73950773e-03),
    *(-7.6224613e-03, 9.43887047e-03, 1.00167406, 2.83297682),
)


def lgamma(input: Tensor) -> Tensor:
    """In float64, since large terms cancel near its zeros. Negative arguments are mirrored."""
    x = input.double()
    positive = torch.where(x < 0, 1 - x, x)
    far = positive + _SHIFT
    series = (far - 0.5) * far.log() - far + log(2 * pi) / 2 + _polynomial(_OF_LOG_GAMMA, 1 / (far * far)) / far
    value = series - torch.stack([positive + step for step in range(_SHIFT)]).log().sum(0)
    mirrored = log(pi) - _angle(x).sin().abs().double().log() - value
    return torch.where(x < 0, mirrored, value).to(torch.result_type(input, 1.0))


def digamma(input: Tensor) -> Tensor:
    x = input.double()
    positive = torch.where(x < 0, 1 - x, x)
    far = positive + _SHIFT
    series = far.log() - 0.5 / far - _polynomial(_OF_DIGAMMA, 1 / (far * far)) / (far * far)
    value = series - torch.stack([positive + step for step in range(_SHIFT)]).reciprocal().sum(0)
    mirrored = (value - pi / _angle(x).tan().double()).masked_fill(x == x.round(), torch.nan)
    return torch.where(x < 0, mirrored, value).to(torch.result_type(input, 1.0))


def erfinv(input: Tensor) -> Tensor:
    depth = -((1 - input) * (1 + input)).log()
    factor = torch.where(
        depth < 5, _polynomial(_IN_THE_MIDDLE, depth - 2.5), _polynomial(_IN_THE_TAILS, depth.sqrt() - 3)
    )
    return input * factor.masked_fill(input.abs() == 1, inf)


def _angle(x: Tensor) -> Tensor:
    """Pi times x, within a quarter turn of 0. In float32, the one type in which runtimes have every sine."""
    return ((x - x.round()) * pi).float()


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """The highest power's comes first."""
    value = torch.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value
