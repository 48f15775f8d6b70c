"""A job: what an entry asks for, the name of its folder, and a survey of what it reads and the memory it needs."""

import hashlib
import json
import os
import platform
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import chdir, suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

from onnxproof.core.checkpoint import Checkpoint, HubOptions
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.folders import sha256
from onnxproof.core.report import JobResult, JobVerdict, Record
from onnxproof.detection.detect import detect_checkpoint, list_hub_graphs
from onnxproof.detection.fetch import base_of
from onnxproof.detection.files import side_file_names
from onnxproof.detection.listing import MAX_DEPTH, joined, list_local, walk
from onnxproof.targets.discovery import find_bundle
from onnxproof.targets.side_files import client_files, places_around

_HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}|(?<=[?&]token=)[^&\s]+|(?<=://)[^/@\s]+(?=@)")
_MOST_BYTES = 120
_RESERVED = re.compile(r"summary\.(json|html)|(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_HUB_SITE = re.compile(r"^(hf://|(https?://)?(www\.)?(huggingface|hf)\.co/)([^?#]*).*")
_GB = 10**9
_DEEPEST_SAMPLE = 32  # links may form a loop
# The original, the graph and the runtime each hold the weights, which double if they are stored in 16 bits.
_MEMORY_FOR_LIBRARIES, _COPIES_OF_WEIGHTS = _GB, 6
_PACKAGES = (
    *("onnxproof", "numpy", "onnx", "onnx-ir", "onnxscript", "onnxruntime", "onnxruntime-gpu", "openvino"),
    *("torch", "transformers", "tokenizers", "timm", "sentence-transformers", "diffusers", "peft"),
    *("tensorflow", "keras", "tf-keras", "tf2onnx"),
)


@dataclass(frozen=True)
class Job:
    """One `export` or `verify` command of a batch.

    `sources` are MODEL, and ONNX for a pair. They and `paths` are relative to `base`, the manifest's folder.

    `flags` are the options as the command takes them, and `values` the same by parameter name, where single.
    `name` is empty until it is derived, if the entry gives none.
    """

    name: str
    command: str
    sources: tuple[str, ...]
    base: Path
    flags: tuple[str, ...] = ()
    values: Mapping[str, Any] = field(default_factory=dict)
    paths: tuple[str, ...] = ()
    token: str | None = field(default=None, repr=False)
    timeout: float | None = None
    memory_gb: float | None = None

    def result(self, verdict: JobVerdict, reason: str, **links: Any) -> JobResult:
        model, *onnx = map(self.shareable, self.sources)
        return JobResult(
            name=self.name,
            command=self.command,
            model=model,
            onnx=onnx[0] if onnx else None,
            options=tuple(map(self.shareable, self.flags)),
            verdict=verdict,
            reason=self.shareable(reason),
            **links,
        )

    def shareable(self, text: str) -> str:
        """Without tokens, and without the lone surrogates of odd file names, which JSON readers refuse."""
        for token in filter(None, (self.token, os.environ.get("HF_TOKEN"))):
            text = text.replace(token, "***")
        return without_hub_tokens(text).encode(errors="backslashreplace").decode()


def without_hub_tokens(text: str) -> str:
    return _HUB_TOKEN.sub("***", text)


class FolderNames:
    """Names for jobs' folders: readable, unique even where case is ignored, and never more than one path part."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, name: str) -> bool:
        """False if another job has it."""
        folded = unicodedata.normalize("NFC", name).casefold()
        free = folded not in self._taken
        self._taken.add(folded)
        return free

    def derive(self, source: str) -> str:
        """From the last two parts of a path, or the owner and name of a Hub model."""
        source = unicodedata.normalize("NFC", without_hub_tokens(source))  # macOS stores accents apart
        url = _HUB_SITE.match(source)
        parts = url[5].split("/")[:2] if url else re.split(r"[/\\]", source.removesuffix(".onnx"))
        words = [word for part in parts if (word := re.sub(r"[^\w.-]+", "-", part).strip(".-"))]
        stem = "--".join(words[-2:]).encode()[: _MOST_BYTES - 10].decode(errors="ignore").rstrip(".-") or "model"
        stem = stem if is_usable(stem) else f"job-{stem}"
        candidates = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        return next(name for name in candidates if self.take(name))


def is_usable(name: str) -> bool:
    well_formed = re.fullmatch(r"\w([\w.-]*[\w-])?", name) and len(name.encode()) <= _MOST_BYTES
    return bool(well_formed) and not _RESERVED.fullmatch(name)


# On Windows st_ctime is the time of creation, so a copy that keeps the time of writing would go unseen.
_HAS_CHANGE_TIME = os.name != "nt"


class Stamp(Record):
    """A file's hash, which is trusted while `status` stays: its size and the times of its last write and change."""

    sha256: str
    status: tuple[int, int, int]


def stamp(path: Path, known: Stamp | None = None) -> Stamp:
    found = path.stat()
    status = found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return known if _HAS_CHANGE_TIME and known and known.status == status else Stamp(sha256=sha256(path), status=status)


def all_intact(folder: Path, stamps: Mapping[str, Stamp]) -> bool:
    try:
        return all(stamp(folder / name, known).sha256 == known.sha256 for name, known in stamps.items())
    except OSError:
        return False


@dataclass(frozen=True)
class Survey:
    """What a job reads, and the memory that it is expected to need.

    `fingerprint` is None if a source is unusable. The job then runs, and its command says what is wrong.
    """

    fingerprint: str | None
    memory: int
    inputs: dict[str, Stamp]


@dataclass
class _Sources:
    commits: list[str] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    weight_bytes: int = 0


def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "system": platform.system(), "machine": platform.machine()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def survey(job: Job, output: Path, versions: Mapping[str, str], known: Mapping[str, Stamp]) -> Survey:
    """`known` are the stamps of the inputs at the last run."""
    sources, inputs, fingerprint = _Sources(), {}, None
    with suppress(Exception), chdir(job.base):
        _find(job, sources, output)
        for path in filter(Path.is_file, sources.files):
            name = quote(os.fsencode(os.path.relpath(path)))
            inputs[name] = stamp(path, known.get(name))
        contents = {name: each.sha256 for name, each in inputs.items()}
        facts = [job.command, job.sources, job.flags, sources.commits, contents, versions]
        fingerprint = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()
    estimate = _MEMORY_FOR_LIBRARIES + _COPIES_OF_WEIGHTS * sources.weight_bytes
    return Survey(fingerprint, int(job.memory_gb * _GB) if job.memory_gb else estimate, inputs)


def _find(job: Job, sources: _Sources, output: Path) -> None:
    value = job.values.get
    hub = HubOptions(value("revision"), value("subfolder", ""), value("cache_dir"), job.token)
    at_root = replace(hub, revision=None, subfolder="")
    model, *graphs = job.sources
    chosen: dict[str, Any] = {"framework": value("framework"), "library": value("library_name"), "task": value("task")}
    checkpoint = detect_checkpoint(model, hub, **chosen)
    _add_checkpoint(checkpoint, hub, sources, output)
    if ".py:" in model:
        raise OnnxproofError("a script may read any file, so its last result cannot be trusted")
    if checkpoint.is_adapter:
        _add_checkpoint(base_of(checkpoint, hub), at_root, sources, output)
    for onnx in graphs:
        if listing := list_hub_graphs(onnx, hub if onnx == model else at_root):
            sources.commits.append(str(listing.commit))
        else:
            sources.files += _model_files(_expanded(onnx), output) + _side_files(_expanded(onnx))
    for path in map(_expanded, job.paths):
        sources.files += _files_under(path, output, _DEEPEST_SAMPLE) if path.is_dir() else [path]


def _add_checkpoint(checkpoint: Checkpoint, hub: HubOptions, sources: _Sources, output: Path) -> None:
    if checkpoint.folder is None:
        sources.commits.append(str(checkpoint.commit))
        sources.weight_bytes += _bytes_on_hub(checkpoint, hub)
        return
    named = _expanded(checkpoint.source)
    weights = [file for name in checkpoint.weights for file in _with_data(checkpoint.folder / name)]
    sources.weight_bytes += sum(file.stat().st_size for file in weights if file.is_file())
    sources.files += weights + _model_files(named if named.is_file() else checkpoint.folder, output)


def _model_files(path: Path, output: Path) -> list[Path]:
    """Of a single file's neighbours only those count that go with it, since a folder may hold a whole zoo."""
    if path.is_dir():
        return [each for file in _files_under(path, output) for each in _with_data(file)]
    listing = list_local(path, "")
    companions = find_bundle(path, with_companions=True).paths if path.suffix.lower() == ".onnx" else []
    beside = [*side_file_names(listing), *(name for name in listing.files if name.endswith(".py"))]
    graphs = [each for graph in (path, *companions) if graph.is_file() for each in _with_data(graph)]
    return graphs + [listing.path_of(name) for name in beside]


def _side_files(onnx: Path) -> list[Path]:
    """Those that are verified with the graphs, which may lie in the folder above."""
    places = places_around(onnx if onnx.is_dir() else onnx.parent)
    return [file for place in places for file in client_files(place).values()]


def _with_data(file: Path) -> list[Path]:
    if file.suffix.lower() != ".onnx":
        return [file]
    from onnxproof.graphs.graph_file import external_locations

    try:
        return [file, *(file.parent / location for location in external_locations(file))]
    except OnnxproofError:  # a damaged graph gets its verdict from the job
        return [file]


def _files_under(folder: Path, output: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    """OUTPUT may lie inside a model's folder, and is no part of the model."""
    root, written = folder.resolve(), output.resolve()
    for name in walk(folder, depth):
        if root.is_relative_to(written) or not (root / name).is_relative_to(written):
            yield folder / name


def _bytes_on_hub(checkpoint: Checkpoint, hub: HubOptions) -> int:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    from onnxproof.detection.hub import Snapshot

    location, total = checkpoint.location, 0
    assert location and checkpoint.commit
    for name in checkpoint.weights:
        cached = Snapshot(location, checkpoint.commit, hub).folder / name
        if cached.exists():
            total += cached.stat().st_size
        elif not location.offline:
            # File by file, since a mirror's listing may lack the sizes.
            url = hf_hub_url(location.repo, joined(location.subfolder, name), revision=checkpoint.commit)
            with suppress(Exception):  # the errors' classes change with the client's HTTP library
                total += get_hf_file_metadata(url, token=hub.token).size or 0
    return total


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
