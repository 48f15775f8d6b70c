"""Runs the float32 graphs on the calibration cases, and keeps what each layer was given."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxproof.core.case import Array, Case
from onnxproof.core.signature import Signature
from onnxproof.graphs.program import Program
from onnxproof.graphs.recording import Recorder
from onnxproof.graphs.stepper import Stepper
from onnxproof.passes.quantising.forms import Range
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession

_MOST_ROWS, _MOST_ROWS_OF_A_CASE = 6144, 1536
_REPLY_TOKENS = 18
_CLIPS = (1.0, 0.85, 0.7, 0.55, 0.4, 0.3, 0.2)


def with_own_replies(cases: Sequence[Case], program: Program, signature: Signature) -> list[Case]:
    """The cases of an encoder-decoder, with tokens that the model draws itself as the decoder's input."""
    decoding = signature.decoding
    if not (decoding and decoding.has_encoder):
        return list(cases)
    spec = signature.input(decoding.tokens)
    axis = signature.axes.get(str(spec.shape[-1]))
    if not (spec.vocabulary and spec.vocabulary.prefix and axis and axis.dynamic):
        return list(cases)
    stepper, generator, replied = Stepper(OnnxRuntimeSession).open(program), np.random.default_rng(0), []
    for case in cases:
        tokens = np.tile(spec.vocabulary.prefix, (len(case.inputs[spec.name]), 1))
        while tokens.shape[1] < axis.nearest(_REPLY_TOKENS):
            scores = next(stepper.run(replace(case, inputs={**case.inputs, spec.name: tokens})))["logits"][:, -1]
            tokens = np.column_stack([tokens, (scores + generator.gumbel(size=scores.shape)).argmax(1)])
        replied.append(replace(case, inputs={**case.inputs, spec.name: tokens}))
    return replied


class Activations:
    """Rows of the layers' inputs, which wait on disk, and the ranges and shapes of activations."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, tuple[Path, int]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}

    def collect_rows(
        self,
        program: Program,
        cases: Sequence[Case],
        wanted: Mapping[Path, Mapping[str, str]],
        kernels: Mapping[str, tuple[int, ...]],
    ) -> None:
        """`wanted` has, for each graph, the name of each layer's input by the layer's key.

        The rows of a convolution, whose key is in `kernels` with its kernel's size, are patches of its input.
        """
        files: dict[tuple[Path, str, tuple[int, ...]], Path] = {}
        counts: dict[Path, int] = defaultdict(int)
        for _, call in Recorder(program, self._folder).each_call(cases, lambda graph: _names(wanted)):
            done = set()  # several layers may read one value
            for key, name in wanted[call.path].items():
                if (values := call.feeds.get(name, call.value(name))) is not None:
                    kernel = kernels.get(key, ())
                    file = files.setdefault((call.path, name, kernel), self._folder / f"rows_{len(files)}")
                    self._files.setdefault(key, (file, values.shape[1] * prod(kernel) if kernel else values.shape[-1]))
                    if file not in done and counts[file] < _MOST_ROWS:
                        rows = _patches(values, kernel, -(-_MOST_ROWS // len(cases))) if kernel else _rows(values)
                        counts[file] += len(rows)
                        with file.open("ab") as opened:
                            rows.tofile(opened)
                    done.add(file)
            call.values.discard()

    def rows(self, key: str) -> Array | None:
        file, width = self._files.get(key, (None, 0))
        return np.fromfile(file, np.float32).reshape(-1, width) if file else None

    def ranges(
        self, program: Program, cases: Sequence[Case], wanted: Mapping[Path, Mapping[str, str]]
    ) -> dict[str, Range]:
        """The ranges that lose least, by the keys of `wanted`. They may leave out a few far values."""
        samples: dict[str, list[tuple[Array, Array]]] = defaultdict(list)
        for _, call in Recorder(program, self._folder).each_call(cases, lambda graph: _names(wanted)):
            for key, name in wanted[call.path].items():
                if (values := call.feeds.get(name, call.value(name))) is not None and values.size:
                    samples[key].append(_sample(values.ravel()))
                    self.shapes[key] = values.shape
            call.values.discard()
        return {key: _best_range(*map(np.concatenate, zip(*each, strict=True))) for key, each in samples.items()}


def _rows(values: Array) -> Array:
    rows = values.reshape(-1, values.shape[-1])
    return rows[:: -(-len(rows) // _MOST_ROWS_OF_A_CASE) or 1]


def _patches(maps: Array, kernel: tuple[int, ...], most: int) -> Array:
    """What a kernel covers at some places of [rows, channels, ...], in the order of its own values."""
    padded = np.pad(maps, [(0, 0), (0, 0), *((size // 2, (size - 1) // 2) for size in kernel)])
    windows = np.moveaxis(sliding_window_view(padded, kernel, tuple(range(2, maps.ndim))), 1, maps.ndim - 1)
    places = windows.shape[: maps.ndim - 1]
    chosen = np.random.default_rng(0).choice(prod(places), min(most, prod(places)), replace=False)
    return windows[np.unravel_index(chosen, places)].reshape(len(chosen), -1)


def _names(wanted: Mapping[Path, Mapping[str, str]]) -> Collection[str]:
    return {name for names in wanted.values() for name in names.values()}


def _sample(values: Array) -> tuple[Array, Array]:
    """A histogram: the middles of its bins, with the least and the largest value, and their counts."""
    counts, edges = np.histogram(values[np.isfinite(values)], 1024)
    return np.r_[edges[0], (edges[:-1] + edges[1:]) / 2, edges[-1]], np.r_[0, counts, 0]


def _best_range(values: Array, counts: Array) -> Range:
    def loss(span: Range) -> float:
        return float(
            (counts * (values - values.clip(span.low, span.high)) ** 2).sum() + counts.sum() * span.scale**2 / 12
        )

    low, high = min(float(values.min()), 0), max(float(values.max()), 0)
    return min((Range(low * one, high * other) for one in _CLIPS for other in _CLIPS), key=loss)
