"""Gathers the checks of one run, and puts them together with its circumstances as a Report."""

import os
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, Self

from onnxproof.cases.plan import GIGA
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import file_state, sha256
from onnxproof.core.report import Check, FileRecord, OriginalRecord, Report, Untested, original_record
from onnxproof.core.text import Progress
from onnxproof.graphs.bundle import Bundle
from onnxproof.processes.messages import LimitReachedError
from onnxproof.runtimes.onnx_runtime import cpu_features
from onnxproof.runtimes.readiness import library_files
from onnxproof.runtimes.registry import Runtime, choose_runtimes
from onnxproof.sources.network import Network, Source
from onnxproof.sources.opening import OpenNetwork, open_network
from onnxproof.verifier.checked import Checked
from onnxproof.verifier.generated_suite import GeneratedSuite
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.verdict import stopped
from onnxproof.workflows.summary import summed_up

_PACKAGES = ("onnxproof", "torch", "transformers", "onnx", "onnxscript", "onnxruntime", "onnxruntime-gpu", "numpy")
_ONNX_RUNTIME_BUILDS = [f"onnxruntime{build}" for build in ("-gpu", "-directml", "-openvino", "-qnn", "-migraphx")]


class RunRecord:
    """The checks of a source's networks so far. Their files lie under `root`, and are hashed beside the work."""

    def __init__(self, source: Source, root: Path, options: CheckOptions, progress: Progress) -> None:
        _refuse_unsuited_options(source, options)
        self._source, self._root, self._options, self._progress = source, root, options, progress
        self._checks: list[Check] = []
        self._references: list[str] = []
        self._suite: GeneratedSuite | None = None
        self._hashing = ThreadPoolExecutor(1)
        self._hashes: dict[tuple[Path, str], Future[str]] = {}
        cached = (each for each in (source.checkpoint, source.checkpoint.base) if each and each.is_from_cache)
        self.notes = [f"The original is from {each.evidence[0].reason}." for each in cached]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._hashing.shutdown(cancel_futures=True)

    def progress_of(self, network: Network) -> Progress:
        def named(activity: str, done: int | None = None, total: int | None = None) -> None:
            self._progress(f"{network.name}: {activity}", done, total)

        return named if network.name else self._progress

    @contextmanager
    def opened(self, network: Network) -> Iterator[tuple[OpenNetwork, CheckOptions]]:
        """A loaded network with its own options. If a child meets a limit inside the block, that is its verdict."""
        self.progress_of(network)("Loading the model")
        with open_network(network) as opened:
            try:
                yield opened, replace(self._options, tolerances=self._options.tolerances.of_network(network.name))
            except LimitReachedError as error:
                self._checks.append(stopped(error).model_copy(update={"network": network.name}))

    def start_hashing(self, bundle: Bundle) -> None:
        for path in bundle.files:
            self._hashes[path, str(file_state(path))] = self._hashing.submit(sha256, path)

    def add(
        self,
        network: Network | OpenNetwork,
        checked: Checked,
        suite: GeneratedSuite | None = None,
        has_files: bool = True,
    ) -> None:
        if isinstance(network, OpenNetwork):
            self._references.append(network.description.reference)
            network = network.network
        self._suite = None if self._source.has_several_networks else suite
        files = tuple(relative(path, self._root) for path in checked.bundle.files if has_files)
        self._checks.append(checked.updated(network=network.name, files=files).check)

    @property
    def has_checks(self) -> bool:
        return bool(self._checks)

    def report(self, files: Iterable[Path], **fields: Any) -> Report:
        def hash_of(path: Path) -> str:
            started = self._hashes.get((path, str(file_state(path))))
            return started.result() if started else sha256(path)

        original = original_record(self._source.checkpoint, "; ".join(dict.fromkeys(self._references)) or None)
        suite = self._suite
        options = recorded_options(suite.options if suite else self._options, suite.work_budget if suite else None)
        records = file_records(self._root, files, hash_of)
        return make_report(
            self._checks, original, self._source.untested, self.notes, files=records, options=options, **fields
        )


def _refuse_unsuited_options(source: Source, options: CheckOptions) -> None:
    """With several networks, each sample and tolerance must be meant for one of them."""
    if not source.has_several_networks:
        return
    name, networks, given = source.checkpoint.source, [each.name for each in source.networks], options.given.read()
    if given.shapes or given.ranges or options.run.names or options.complete:
        raise OnnxproofError(
            f"--input-shapes, --val-range, --map and config= are for one network, and {name} has "
            f"{', '.join(networks)}. Drop them, or check one network as a PyTorch module."
        )
    for sample in given.samples:
        if not any(network.takes(sample) for network in source.networks):
            raise OnnxproofError(
                f"No network of {name} ({', '.join(networks)}) takes {sample.source}. Give texts for a text encoder, "
                "images for the autoencoder, or all the inputs of one network as named arrays in a .npz file."
            )
    options.tolerances.check_networks(networks)


def make_report(
    checks: Sequence[Check],
    original: OriginalRecord,
    untested: Sequence[Untested] = (),
    notes: Sequence[str] = (),
    **fields: Any,
) -> Report:
    """`untested` and `notes` are those that belong to no one check."""
    checks = list(map(_with_uncompared_cases_marked, checks))
    summary = summed_up(checks)
    summary["untested"] += tuple(untested)
    summary["notes"] += tuple(notes)
    return Report(**summary, checks=tuple(checks), model=original, environment=environment(), **fields)


def _with_uncompared_cases_marked(check: Check) -> Check:
    """Task agreement leaves the values of generated cases alone, and what was not compared has not agreed."""
    unjudged = {"status": "no_evidence", "detail": "only its shapes and finiteness were checked"}
    is_uncompared = (check.rule == "agreement" and x.status == "agreed" and not x.measurements for x in check.cases)
    cases = (
        case.model_copy(update=unjudged) if marked else case
        for case, marked in zip(check.cases, is_uncompared, strict=True)
    )
    return check.model_copy(update={"cases": tuple(cases)})


def recorded_options(options: CheckOptions, work_budget: float | None = None) -> dict[str, Any]:
    tolerances = {name: _for_json(value) for name, value in vars(options.tolerances).items() if value not in (None, {})}
    libraries = [{"path": str(path), "sha256": sha256(path)} for path in library_files(options.run)]
    return {
        "seed": options.seed,
        "budget_gflop": options.budget if work_budget is None else round(work_budget / GIGA, 1),
        "thorough": options.thorough,
        "runtimes": [_runtime_record(runtime) for runtime in choose_runtimes(options.run)],
        **({"timeout": _for_json(options.timeout)} if options.timeout else {}),
        **({"custom_ops": libraries} if libraries else {}),
        **tolerances,
        **options.limits.given,
        **options.given.recorded(),
    }


def _runtime_record(runtime: Runtime) -> dict[str, Any]:
    record: dict[str, Any] = {"name": runtime.name, "package": runtime.package}
    if runtime.web:
        return record | {"version": runtime.web.version}
    if runtime.provider is None:
        return record | {"version": _version(runtime.package)}
    # Each build of ONNX Runtime is a package of another name.
    package = next((name for name in _ONNX_RUNTIME_BUILDS if _version(name)), runtime.package)
    provider = {"provider": runtime.provider.name, "device_id": runtime.provider.device_id}
    return record | {"package": package, "version": _version(package)} | provider | runtime.provider.settings


def _for_json(limit: object) -> object:
    """JSON has no infinity, and null would say that no tolerance was set."""
    if isinstance(limit, Mapping):
        return {name: _for_json(value) for name, value in limit.items()}
    return "inf" if limit == float("inf") else limit


def file_records(root: Path, paths: Iterable[Path], hash_of: Callable[[Path], str] = sha256) -> tuple[FileRecord, ...]:
    return tuple(
        FileRecord(path=relative(path, root), bytes=path.stat().st_size, sha256=hash_of(path))
        for path in sorted(set(paths))
    )


def relative(path: Path, root: Path) -> str:
    return Path(os.path.relpath(path, root)).as_posix()


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def environment() -> dict[str, Any]:
    packages = {name: found for name in _PACKAGES if (found := _version(name))}
    machine = {"system": platform.system(), "machine": platform.machine(), "cpu_features": cpu_features()}
    return {"python": platform.python_version(), **machine, **packages}
