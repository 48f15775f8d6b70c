"""Confirms, without onnxproof, that a pair's fault is a fault and its twin is sound."""

import hashlib
import inspect
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..ground_truth import MislabelledError
from .pairs import Pair
from .witnesses import Checkpoint, Use

_SOUND_BELOW, _FAULT_ABOVE = 1e-4, 1e-3
# Rounding is itself an error, so there the fault must add to its twin's.
_QUANTISED_BELOW, _QUANTISED_FAULT_RATIO = 0.3, 1.1


@dataclass(frozen=True)
class Errors:
    """Of the answers on the witness, against the original's."""

    fault: float
    twin: float


def confirm(pair: Pair, fault: Path, twin: Path, cache: Path) -> Errors:
    """The answers are asked for again only if the witness or a byte of either folder has changed."""
    record = cache / "witnessed" / f"{pair.name}.{_digest(pair, fault, twin)}.json"
    if not record.exists():
        original = Checkpoint(pair.export.original.files(cache), pair.export.original.loader)
        right = pair.witness.of_original(original)
        answers = (pair.witness.of_folder(original, folder, pair.export.graph) for folder in (fault, twin))
        errors = Errors(*(error_of(answer, right) for answer in answers))
        record.parent.mkdir(exist_ok=True)
        record.write_text(json.dumps(asdict(errors)))
    errors = Errors(**json.loads(record.read_text()))
    quantised = pair.export.quantised
    if not errors.twin <= (_QUANTISED_BELOW if quantised else _SOUND_BELOW):
        raise MislabelledError(f"{pair.twin_name} is not sound on {pair.witness}: {errors}.")
    if not errors.fault >= max(_FAULT_ABOVE, _QUANTISED_FAULT_RATIO * errors.twin):
        raise MislabelledError(f"{pair.name} does not show on {pair.witness}: {errors}.")
    return errors


def error_of(answer: Any, right: Any) -> float:
    """For arrays, the norm of the difference over that of the right answer. Other answers are right, 0, or wrong, 1."""
    if isinstance(right, np.ndarray):
        return float(np.linalg.norm(answer - right) / np.linalg.norm(right)) if answer.shape == right.shape else 1.0
    return float(answer != right)


def _digest(pair: Pair, *folders: Path) -> str:
    digest = hashlib.sha256(repr((pair.witness, pair.export.original)).encode())
    if isinstance(pair.witness, Use):
        digest.update(inspect.getsource(pair.witness.call).encode())
    for folder in folders:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            with path.open("rb") as file:
                digest.update(bytes(path.relative_to(folder)) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
