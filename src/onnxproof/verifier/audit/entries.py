"""The audit's work in the original's process: matching and comparing weights, and writing the original's out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxproof.core.wire import StoredTensor
from onnxproof.graphs.weights import GraphWeight
from onnxproof.sources.original import Original
from onnxproof.verifier.audit.deviation import Deviation, deviation
from onnxproof.verifier.audit.matching import Matrix, Piece, WeightIndex, contiguous, matrices_of

_SMALL = 1 << 16
_ALIGNMENT = 64


@dataclass(frozen=True)
class Entry:
    """What the audit found of one weight. `matched` counts its values that were compared with the `keys`.

    A quantised one `is_exact` if its codes lose nothing, as those of a scalar or a mask.
    """

    keys: tuple[str, ...]
    matched: int
    deviations: tuple[Deviation, ...]
    is_exact: bool


def audit(original: Original, weights: Sequence[GraphWeight]) -> list[Entry]:
    index = WeightIndex(original.weights())
    return [_entry(weight, index) for weight in weights]


def _entry(weight: GraphWeight, index: WeightIndex) -> Entry:
    keys: dict[str, None] = {}
    deviations: list[Deviation] = []
    matched = 0
    for matrix, pieces in _matched(weight, index):
        keys |= dict.fromkeys(piece.of.key for piece in pieces)
        matched += sum(piece.values.size for piece in pieces)
        deviations += filter(None, (deviation(matrix, piece) for piece in pieces))
    is_exact = bool(weight.scaling) and weight.size <= _SMALL and len(np.unique(weight.read().values)) <= 2
    return Entry(tuple(keys), matched, tuple(deviations), is_exact)


def _matched(weight: GraphWeight, index: WeightIndex) -> Iterator[tuple[Matrix, list[Piece]]]:
    return ((matrix, index.match(matrix)) for matrix in matrices_of(weight)) if weight.size else iter(())


def restore(original: Original, weights: Sequence[GraphWeight], path: Path) -> list[StoredTensor]:
    """Write each weight to the file, with the original's values wherever it has them."""
    index, stored = WeightIndex(original.weights()), []
    with path.open("wb") as file:
        for weight in weights:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            stored.append(StoredTensor(path, file.tell(), weight.shape, weight.dtype))
            for matrix, pieces in _matched(weight, index):
                for rows, block in matrix.blocks(range(matrix.shape[0])):
                    values = block.values.copy()
                    for piece in pieces:
                        (top, left), (height, width) = piece.at, piece.values.shape
                        first, last = max(rows.start, top), min(rows.stop, top + height)
                        if first < last:
                            own = contiguous(piece.values[first - top : last - top])
                            values[first - rows.start : last - rows.start, left : left + width] = own
                    file.write(values.astype(weight.dtype).tobytes())
    return stored
