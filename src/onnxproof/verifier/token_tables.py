"""Finds the token ids whose embedding in the graph is not the original's, so that a case can use them."""

from collections.abc import Sequence

import numpy as np

from onnxproof.core.case import Array
from onnxproof.core.stored_tensor import StoredTensor
from onnxproof.sources.original import Original

_MOST_IDS = 64
_BLOCK_ROWS = 2048


def changed_token_ids(original: Original, tables: Sequence[StoredTensor]) -> list[int]:
    """Runs in the original's process. The most changed come first."""
    ids: list[int] = []
    own = list(original.token_tables().values())
    for table in tables:
        changes = [_row_changes(table.mapped(), weights) for weights in own if weights.shape == table.shape]
        if changes:
            closest = min(changes, key=np.count_nonzero)
            ids += np.argsort(-closest, kind="stable")[: min(np.count_nonzero(closest), _MOST_IDS)].tolist()
    return list(dict.fromkeys(ids))


def _row_changes(table: Array, weights: Array) -> Array:
    changes = np.zeros(len(weights))
    for start in range(0, len(weights), _BLOCK_ROWS):
        ours, theirs = table[start : start + _BLOCK_ROWS], weights[start : start + _BLOCK_ROWS]
        if not np.array_equal(ours, theirs):
            changes[start : start + _BLOCK_ROWS] = np.nan_to_num(abs(ours - theirs).max(axis=1), nan=np.inf)
    return changes
