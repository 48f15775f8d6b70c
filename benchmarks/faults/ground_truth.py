"""Confirms, without onnxproof, that each fault is a fault and each correct export is correct."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.coverage.cross_check_multimodal import three_graphs

from . import models
from .subjects import Export, Fault, Symptom
from .witness import Arrays, Witness, run_export, run_original

# Largest difference over the RMS of the output. The first is between two graphs on one runtime, which round alike.
_FAULT_ABOVE = 1e-5
_CORRECT_BELOW = 1e-4

_CORRECT_ON: dict[models.Family, list[Witness]] = {
    "text": [Witness(1, 1), Witness(3, 21, padding="right"), Witness(1, 230)],
    "vision": [Witness(1), Witness(3, image=(97, 160))],
    "audio": [Witness(1, 2000), Witness(3, 40_001)],
    "decoder": [Witness(1, 1, steps=(1, 1)), Witness(3, 21, padding="left", steps=(1, 4)), Witness(1, 130, steps=(1,))],
    "encoder-decoder": [Witness(1, 1), Witness(3, 130, padding="right", steps=(1, 1, 1))],
}


class MislabelledError(Exception):
    """A subject is not what the benchmark says that it is."""


def confirm_correct(export: Export, folder: Path) -> None:
    model = models.load(export.model)
    if (family := models.MODELS[export.model].family) == "multimodal":
        actual, desired = three_graphs(model, folder)["logits"]
        if symptom := _difference({"logits": actual}, {"logits": desired.numpy()}, _CORRECT_BELOW):
            raise MislabelledError(f"{export.name} differs from PyTorch ({symptom}) on four images.")
        return
    for witness in _CORRECT_ON[family]:
        symptom = _difference(run_export(folder, model, witness), run_original(model, witness), _CORRECT_BELOW)
        if symptom:
            raise MislabelledError(f"{export.name} differs from PyTorch ({symptom}) on {witness}.")


def confirm_fault(fault: Fault, folder: Path, clean: Path) -> None:
    """The symptom must be the declared one, or a botched edit that merely crashes would count as a subtle fault."""
    model = models.load(fault.model)
    if fault.module and fault.module not in dict(model.named_modules()):
        raise MislabelledError(f"{fault.name} names {fault.module}, which is no module of {fault.model}.")
    for witness, expected in _expectations(fault):
        right = run_export(clean, model, witness)
        try:
            seen, detail = _difference(run_export(folder, model, witness), right, _FAULT_ABOVE), ""
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            seen, detail = "error", f" {error}"
        if seen != expected:
            raise MislabelledError(f"{fault.name} should show {expected} on {witness}, and shows {seen}.{detail}")


def _expectations(fault: Fault) -> list[tuple[Witness, Symptom | None]]:
    if fault.threshold:
        size, last_good = "rows" if fault.threshold.axis == "batch_size" else "length", fault.threshold.last_good
        below, above = (replace(fault.witness, **{size: each}) for each in (last_good, last_good + 1))
        return [(above, fault.symptom), (below, None)]
    return [(fault.witness, fault.symptom), *([(fault.hidden_on, None)] if fault.hidden_on else [])]


def _difference(actual: Arrays, desired: Arrays, limit: float) -> Symptom | None:
    if actual.keys() != desired.keys():
        return "outputs"
    for name, right in desired.items():
        if actual[name].shape != right.shape:
            return "shape"
        if not np.isfinite(actual[name]).all():
            return "not_finite"
        if not np.abs(actual[name] - right).max() <= limit * np.sqrt(np.square(right).mean()):
            return "values"
    return None
