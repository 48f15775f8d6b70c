"""Puts an outcome and its circumstances together as a Report."""

import os
import platform
from collections.abc import Iterable, Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from onnxproof.cases.plan import GIGA
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.folders import sha256
from onnxproof.core.report import FileRecord, OriginalRecord, Report
from onnxproof.runtimes.cpu_features import cpu_features
from onnxproof.runtimes.registry import Runtime, choose_runtimes
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.suite import Suite
from onnxproof.verifier.tally import Outcome

_PACKAGES = ("onnxproof", "torch", "transformers", "onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu", "numpy")
_ONNX_RUNTIME_BUILDS = [f"onnxruntime{build}" for build in ("-gpu", "-directml", "-openvino", "-qnn", "-migraphx")]


def make_report(outcome: Outcome, checkpoint: Checkpoint, reference: str | None, **fields: Any) -> Report:
    subject = OriginalRecord(
        source=checkpoint.source,
        framework=checkpoint.framework,
        library=checkpoint.library,
        task=checkpoint.task,
        commit=checkpoint.commit,
        reference=reference,
    )
    return Report(**vars(outcome), model=subject, environment=environment(), **fields)


def recorded_options(options: CheckOptions, suite: Suite | None) -> dict[str, Any]:
    options = suite.options if suite else options
    budget = round(suite.budget / GIGA, 1) if suite else options.budget
    tolerances = {name: _for_json(value) for name, value in vars(options.tolerances).items() if value not in (None, {})}
    runtimes = [_runtime_record(runtime) for runtime in choose_runtimes(options.run)]
    return {
        "seed": options.seed,
        "budget_gflop": budget,
        "thorough": options.thorough,
        "runtimes": runtimes,
        **tolerances,
        **options.limits.given,
        **options.given.recorded(),
    }


def _runtime_record(runtime: Runtime) -> dict[str, Any]:
    record: dict[str, Any] = {"name": runtime.name, "package": runtime.package}
    if runtime.provider is None:
        return record | {"version": _version(runtime.package)}
    # Each build of ONNX Runtime is a package of another name.
    package = next((name for name in _ONNX_RUNTIME_BUILDS if _version(name)), runtime.package)
    provider = {"provider": runtime.provider.name, "device_id": runtime.provider.device_id}
    return record | {"package": package, "version": _version(package)} | provider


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


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def environment() -> dict[str, Any]:
    packages = {name: found for name in _PACKAGES if (found := _version(name))}
    machine = {"system": platform.system(), "machine": platform.machine(), "cpu_features": cpu_features()}
    return {"python": platform.python_version(), **machine, **packages}
