"""Where a large weight's bytes are. Reading it needs no `onnx`, which is slow to import."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxproof.core.case import Array


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    def mapped(self) -> Array:
        return np.memmap(self.path, self.dtype, "r", self.offset, self.shape)
