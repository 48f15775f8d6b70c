"""Puts an outcome and its circumstances together as a Report."""

import hashlib
import os
import platform
from collections.abc import Iterable, Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from onnxproof.cases.plan import GIGA
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.report import FileRecord, Report, Subject
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.suite import Suite
from onnxproof.verifier.tally import Outcome

_PACKAGES = ("onnxproof", "torch", "transformers", "onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu", "numpy")


def make_report(outcome: Outcome, checkpoint: Checkpoint, reference: str | None, **fields: Any) -> Report:
    subject = Subject(
        source=checkpoint.source,
        framework=checkpoint.framework,
        library=checkpoint.library,
        task=checkpoint.task,
        commit=checkpoint.commit,
        reference=reference,
    )
    return Report(**vars(outcome), model=subject, environment=_environment(), **fields)


def recorded_options(options: CheckOptions, suite: Suite | None) -> dict[str, Any]:
    options = suite.options if suite else options
    budget = round(suite.budget / GIGA, 1) if suite else options.budget
    tolerances = {name: _for_json(value) for name, value in vars(options.tolerances).items() if value not in (None, {})}
    return {"seed": options.seed, "budget_gflop": budget, "thorough": options.thorough, **tolerances}


def _for_json(limit: object) -> object:
    """JSON has no infinity, and null would say that no tolerance was set."""
    if isinstance(limit, Mapping):
        return {name: _for_json(value) for name, value in limit.items()}
    return "inf" if limit == float("inf") else limit


def file_records(root: Path, paths: Iterable[Path]) -> tuple[FileRecord, ...]:
    return tuple(
        FileRecord(path=Path(os.path.relpath(path, root)).as_posix(), bytes=path.stat().st_size, sha256=sha256(path))
        for path in sorted(set(paths))
    )


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _environment() -> dict[str, Any]:
    packages = {}
    for name in _PACKAGES:
        try:
            packages[name] = version(name)
        except PackageNotFoundError:
            continue
    return {"python": platform.python_version(), "system": platform.system(), "machine": platform.machine(), **packages}
