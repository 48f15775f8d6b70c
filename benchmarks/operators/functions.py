"""The rows that are functions of torch and torch.nn.functional."""

from functools import partial

import torch
from torch import Tensor, fft, linalg, nn
from torch.nn import functional as f

from benchmarks.operators.rows import (
    IMAGE,
    INDICES,
    MATRIX,
    MEMORY,
    PADDING,
    SIGNAL,
    STEPS,
    TOKENS,
    UNIT,
    VECTORS,
    Given,
    Row,
    each_of,
)

torch.manual_seed(0)
_WINDOWS = (torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window, torch.kaiser_window)
_GRID, _SQUARES = Given(("batch", "length", "other", 2)), Given(("batch", 3, 3))


def _sound(x: Tensor) -> Tensor:
    return x.flatten(1)


def _spectrum(x: Tensor, size: int = 16) -> Tensor:
    return torch.stft(_sound(x), size, 4, window=torch.hann_window(size), return_complex=True)


def _assigned(x: Tensor) -> Tensor:
    y = x.clone()
    y[:, 1::2] = y[:, 1::2] * 2
    y[:, 0] += 1
    y[y > 1] = 0.5
    return y


def _scattered(how: str, x: Tensor, index: Tensor) -> list[Tensor]:
    start = x.new_full((x.shape[0], 6), 0.5)
    return [start.scatter_reduce(1, index, x, how, include_self=own) for own in (True, False)]


class _LowModes(nn.Module):
    """The layer of a Fourier neural operator, which has complex weights."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4, 3, dtype=torch.cfloat))

    def forward(self, x: Tensor) -> Tensor:
        kept = torch.zeros(x.shape[0], 4, x.shape[-1] // 2 + 1, dtype=torch.cfloat)
        kept[:, :, :3] = torch.einsum("bim,iom->bom", fft.rfft(x)[:, :, :3].to(torch.cfloat), self.weight)
        return torch.as_tensor(fft.irfft(kept, n=x.shape[-1]))


def _rotated(x: Tensor) -> Tensor:
    angles = torch.outer(torch.arange(x.shape[1]).float(), torch.tensor([1.0, 0.3, 0.1, 0.03]))
    turns = torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(torch.view_as_complex(x.reshape(*x.shape[:2], -1, 2)) * turns[None]).flatten(2)


def _of_complex(*functions: object) -> Row:
    def apply(real: Tensor, imaginary: Tensor) -> list[Tensor]:
        results = [function(torch.complex(real, imaginary)) for function in functions if callable(function)]
        return [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in results]

    return Row(apply, MATRIX, MATRIX)


FUNCTIONS = {
    "sin, cos, atan, sinh, cosh, asinh": Row(
        each_of(torch.sin, torch.cos, torch.atan, torch.sinh, torch.cosh, torch.asinh), MATRIX
    ),
    "tan, asin, acos, atanh, logit": Row(each_of(torch.tan, torch.asin, torch.acos, torch.atanh, torch.logit), UNIT),
    "log, log2, log10, log1p, sqrt, rsqrt": Row(
        each_of(torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt, torch.rsqrt), UNIT
    ),
    "exp, exp2, expm1, erf, erfc, sinc": Row(
        each_of(torch.exp, torch.exp2, torch.expm1, torch.erf, torch.erfc, torch.sinc), MATRIX
    ),
    "floor, ceil, round, trunc, frac, sign": Row(
        each_of(torch.floor, torch.ceil, torch.round, torch.trunc, torch.frac, torch.sign), MATRIX
    ),
    "erfinv": Row(torch.erfinv, UNIT),
    "lgamma": Row(torch.lgamma, UNIT),
    "digamma": Row(torch.special.digamma, MATRIX),
    "atan2": Row(torch.atan2, STEPS, STEPS),
    "hypot": Row(torch.hypot, STEPS, STEPS),
    "copysign": Row(torch.copysign, MATRIX, MATRIX),
    "logaddexp": Row(lambda x, y: torch.logaddexp(x * 60, y * 60), MATRIX, MATRIX),
    "xlogy, pow, lerp": Row(each_of(torch.xlogy, torch.pow, partial(torch.lerp, weight=0.3)), UNIT, UNIT),
    "maximum, minimum, fmax, fmin": Row(each_of(torch.maximum, torch.minimum, torch.fmax, torch.fmin), MATRIX, MATRIX),
    "remainder, fmod, floor_divide": Row(
        lambda x: [(y % 3, y.fmod(3), y // 3, y.div(2, rounding_mode="trunc")) for y in (x - 2, x - 2.5)], INDICES
    ),
    "clamp": Row(lambda x, y: (x.clamp(-0.5, 0.5), x.clamp(min=y), x.clamp(max=x.shape[1] / 20)), MATRIX, MATRIX),
    "nan_to_num, isnan, isinf": Row(
        lambda x: (x.log().nan_to_num(1.0, 2.0, 3.0), x.log().isnan(), x.log().isinf()), STEPS
    ),
    "where, masked_fill": Row(lambda x, mask: (torch.where(mask, x, 2), x.masked_fill(~mask, -1)), MATRIX, PADDING),
    "logical operators": Row(
        lambda x, y: ((x > 0) & (y > 0), (x > 0) ^ (y >= x), torch.logical_or(x, y)), STEPS, STEPS
    ),
    "isin": Row(lambda x: torch.isin(x, torch.tensor([1, 3])), INDICES),
    "sum, mean, prod": Row(lambda x: (x.sum(1), x.mean(), x.mean(0, keepdim=True), x[:, :3].prod(1)), MATRIX),
    "var, std": Row(lambda x: (x.var(1), x.std(1, correction=0), torch.std_mean(x, 1)), MATRIX),
    "max, min, argmax, aminmax": Row(lambda x: (tuple(x.max(1)), x.min(), x.argmax(1), tuple(x.aminmax(dim=1))), STEPS),
    "all, any, count_nonzero": Row(lambda x: (x.all(0), x.any(1), x.count_nonzero(1)), STEPS),
    "logsumexp": Row(lambda x: (x * 60).logsumexp(1), MATRIX),
    "nanmean, nansum": Row(lambda x: (x.sqrt().nansum(1), f.pad(x, (1, 0)).sqrt().nanmean(1)), MATRIX),
    "norm, normalize": Row(lambda x: (x.norm(dim=1), x.norm(1), linalg.norm(x, torch.inf, 1), f.normalize(x)), MATRIX),
    "median": Row(lambda x: (x.median(1).values, x.median()), MATRIX),
    "quantile": Row(lambda x: x.quantile(0.3, dim=1), MATRIX),
    "kthvalue": Row(lambda x: x.kthvalue(2, 1).values, MATRIX),
    "cumsum": Row(lambda x, mask: (x.cumsum(1), mask.cumsum(1)), MATRIX, PADDING),
    "cumprod": Row(lambda x: (x / 2).cumprod(1), STEPS),
    "cummax, cummin": Row(lambda x: (tuple(x.cummax(1)), tuple(x.cummin(0))), STEPS),
    "logcumsumexp": Row(lambda x: x.logcumsumexp(1), MATRIX),
    "diff": Row(lambda x: x.diff(dim=1, prepend=x[:, :1]), MATRIX),
    "sort, argsort": Row(lambda x: (tuple(x.sort(1)), x.argsort(dim=0, descending=True, stable=True)), MATRIX),
    "topk": Row(lambda x: (tuple(x.topk(3)), x.topk(x.shape[1] // 2, largest=False).values), MATRIX),
    "unique": Row(lambda x: x.unique(return_inverse=True, return_counts=True), INDICES),
    "bincount": Row(lambda x: x.flatten().bincount(minlength=6), INDICES),
    "bucketize": Row(lambda x: torch.bucketize(x, torch.linspace(-1, 1, 5)), STEPS),
    "searchsorted": Row(lambda x, y: torch.searchsorted(x.sort().values, y, right=True), STEPS, STEPS),
    "nonzero, masked_select": Row(lambda x: (x.nonzero(), x[x > 0], x.masked_select(x < 0)), STEPS),
    "masked_scatter": Row(lambda x, y: x.masked_scatter(x > 0, y), MATRIX, MATRIX),
    "one_hot": Row(lambda x: f.one_hot(x, 5), INDICES),
    "one_hot, free classes": Row(lambda x: f.one_hot(x.argmax(1), x.shape[1]), MATRIX),
    "gather, take_along_dim": Row(lambda x, i: (x.gather(1, i), x.take_along_dim(i, 1)), MATRIX, INDICES),
    "index_select, indexing": Row(
        lambda x, i: (x.index_select(1, i[0]), x[torch.arange(x.shape[0]), i[:, 0]]), TOKENS, INDICES
    ),
    "assignment to slices": Row(_assigned, MATRIX),
    "scatter": Row(lambda x, i: (x.scatter(1, i[:, :1], 2.0), x.scatter(1, i[:, :1], x)), MATRIX, INDICES),
    "scatter_add": Row(lambda x, i: x.new_zeros(x.shape[0], 4).scatter_add_(1, i, x), MATRIX, INDICES),
    **{
        f"scatter_reduce, {how}": Row(partial(_scattered, how), MATRIX, INDICES)
        for how in ("sum", "prod", "mean", "amax", "amin")
    },
    "index_add": Row(lambda x, i: x.new_zeros(4, 8).index_add_(0, i.flatten(), x.flatten(0, 1)), TOKENS, INDICES),
    "index_reduce": Row(
        lambda x, i: x.new_zeros(6, 8).index_reduce_(0, i[0], x[0], "mean", include_self=False), TOKENS, INDICES
    ),
    "index_put": Row(lambda x, i: x.new_zeros(4).index_put_((i,), x, accumulate=True), MATRIX, INDICES),
    "index_fill, index_copy": Row(
        lambda x, i: (x.index_fill(2, i[0], 1.0), x.index_copy(2, i[0, :1], x[..., :1])), TOKENS, INDICES
    ),
    "cat, stack": Row(lambda x, y: (torch.cat([x, y], 1), torch.stack([x, x], -1)), TOKENS, MEMORY),
    "split, chunk, unbind": Row(lambda x: (x.split([2, x.shape[1] - 2], 1), x.chunk(3, -1), x.unbind(-1)[1]), TOKENS),
    "chunk, free axis": Row(lambda x: x.chunk(2, 1), MATRIX),
    "tensor_split": Row(lambda x: x.tensor_split(3, 1), MATRIX),
    "flip, roll, rot90": Row(lambda x: (x.flip(2, 3), x.roll((2, -3), (2, 3)), x.rot90(1, (2, 3))), IMAGE),
    "roll, by a size": Row(lambda x: x.roll(-(x.shape[1] // 2), 1), MATRIX),
    "repeat, tile, expand": Row(
        lambda x: (x.repeat(2, 1, 3), x.tile(2), x[:, None].expand(-1, x.shape[1], -1)), MATRIX
    ),
    "repeat_interleave": Row(lambda x: (x.repeat_interleave(2, 1), x.repeat_interleave(3)), MATRIX),
    "repeat_interleave, by counts": Row(lambda x, counts: x[0].repeat_interleave(counts[0], dim=0), TOKENS, INDICES),
    "Tensor.unfold": Row(lambda x: x.unfold(1, 4, 2), TOKENS),
    "tril, triu": Row(lambda x: (x.tril(1), x.triu(-1)), IMAGE),
    "diagonal, diag_embed, eye": Row(
        lambda x: (x.diagonal(1, 1, 2), x[:, 0].diag_embed(), torch.eye(x.shape[1]) @ x), TOKENS
    ),
    "arange, linspace, meshgrid": Row(
        lambda x: (
            x + sum(torch.meshgrid(torch.arange(x.shape[2]).float(), torch.linspace(-1, 1, x.shape[3]), indexing="ij"))
        ),
        IMAGE,
    ),
    "matmul, einsum, baddbmm": Row(
        lambda x, y: (torch.einsum("bld,bmd->blm", x, y), (x @ y.mT).baddbmm(x, y.mT, beta=0.5, alpha=2)),
        TOKENS,
        MEMORY,
    ),
    "outer, kron, tensordot": Row(
        lambda x: (x[0].outer(x[:, 0]), x.kron(x[:, :2].contiguous()), torch.tensordot(x, x, ([1], [1]))), MATRIX
    ),
    "cdist": Row(each_of(torch.cdist, partial(torch.cdist, p=1)), TOKENS, MEMORY),
    "cross, det": Row(lambda x: (linalg.cross(x, x.flip(1)), linalg.det(x)), _SQUARES),
    "inverse": Row(lambda x: linalg.inv(x @ x.mT + torch.eye(3)), _SQUARES),
    "solve": Row(lambda x, y: linalg.solve(x @ x.mT + torch.eye(3), y), _SQUARES, _SQUARES),
    "svdvals": Row(linalg.svdvals, _SQUARES),
    "scaled_dot_product_attention": Row(lambda x, y: f.scaled_dot_product_attention(x, y, y), TOKENS, MEMORY),
    "scaled_dot_product_attention, causal": Row(
        lambda x: f.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
        Given(("batch", 4, "length", 8)),
    ),
    "pad, to a multiple": Row(lambda x: f.pad(x, (0, -x.shape[3] % 8, 0, -x.shape[2] % 8), mode="replicate"), IMAGE),
    "adaptive_avg_pool2d": Row(lambda x: f.adaptive_avg_pool2d(x, (5, 3)), IMAGE),
    "avg_pool2d, whole image": Row(lambda x: f.avg_pool2d(x, x.shape[2:]), IMAGE),
    "max_pool1d, whole length": Row(lambda x: f.max_pool1d(x, x.size(2)), SIGNAL),
    "interpolate, to a size": Row(lambda x, y: f.interpolate(x, y.shape[1:3], mode="bilinear"), IMAGE, _GRID),
    "interpolate, nearest": Row(lambda x, y: f.interpolate(x, y.shape[1:3]), IMAGE, _GRID),
    "interpolate, nearest-exact": Row(lambda x: f.interpolate(x, scale_factor=2, mode="nearest-exact"), IMAGE),
    "interpolate, by a fraction": Row(lambda x: f.interpolate(x, scale_factor=0.75, mode="bilinear"), IMAGE),
    "interpolate, area": Row(lambda x: f.interpolate(x, (5, 7), mode="area"), IMAGE),
    "interpolate, antialiased": Row(
        lambda x: [f.interpolate(x, (5, 7), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")], IMAGE
    ),
    "grid_sample": Row(partial(f.grid_sample, padding_mode="border", align_corners=False), IMAGE, _GRID),
    "affine_grid": Row(
        lambda x, theta: f.affine_grid(theta[:, :2], list(x.shape), align_corners=False), IMAGE, _SQUARES
    ),
    "fft, ifft": Row(lambda x: torch.view_as_real(fft.ifft(fft.fft(x)[:, 1:])), MATRIX),
    "rfft, irfft": Row(lambda x: fft.irfft(fft.rfft(x, 2 * x.shape[1]) ** 2)[:, : x.shape[1]], MATRIX),
    "rfft2, irfft2": Row(lambda x: fft.irfft2(fft.rfft2(x, norm="ortho") * 1j, x.shape[2:], norm="ortho"), IMAGE),
    "fft2, fftshift": Row(lambda x: fft.fftshift(fft.fft2(x), (2, 3)).abs(), IMAGE),
    "window functions": Row(
        lambda x: [x * each(8, periodic) for each in _WINDOWS for periodic in (True, False)], VECTORS
    ),
    "stft": Row(lambda x: _spectrum(x).abs(), SIGNAL),
    "istft": Row(
        lambda x: torch.istft(
            _spectrum(x) * _spectrum(x).abs().sigmoid(), 16, 4, window=torch.hann_window(16), length=_sound(x).shape[1]
        ),
        SIGNAL,
    ),
    "istft, of magnitude and phase": Row(
        lambda x, y: torch.istft(x.exp() * torch.exp(1j * y), 6, 2, 4, torch.hamming_window(4), normalized=True),
        SIGNAL,
        SIGNAL,
    ),
    "complex arithmetic": _of_complex(lambda z: (z * z.conj() - 2j) / (z.abs() + 1 + 1j), lambda z: 1 - z * z.real),
    "complex functions": _of_complex(torch.exp, torch.log, torch.sqrt, torch.angle, torch.sgn, lambda z: z**0.3),
    "complex shapes": _of_complex(
        lambda z: f.pad(z, (1, 2)).mT.flatten()[None],
        lambda z: torch.cat([z, z.sum(0, True)])[:, -1],
        lambda z: z.where(z.real > 0, 0).cumsum(-1),
    ),
    "complex weights": Row(_LowModes(), SIGNAL),
    "polar, view_as_complex": Row(_rotated, TOKENS),
}
