"""The files of one model, what their names say about the weights in them, and listing them on this machine."""

import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from onnxproof.core.checkpoint import Evidence, Framework, HubLocation
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import read_json_object

# The names that libraries look for, in the order in which they prefer them.
FAMILIES: dict[tuple[str, str], Framework] = {
    ("model", "safetensors"): "pt",
    ("pytorch_model", "bin"): "pt",
    ("diffusion_pytorch_model", "safetensors"): "pt",
    ("diffusion_pytorch_model", "bin"): "pt",
    ("adapter_model", "safetensors"): "pt",
    ("adapter_model", "bin"): "pt",
    ("tf_model", "h5"): "tf",
}
SUFFIXES: dict[Framework, tuple[str, ...]] = {
    "pt": (".safetensors", ".bin", ".pt", ".pth", ".ckpt"),
    "tf": ("saved_model.pb", ".keras", ".h5", ".hdf5"),
    "onnx": (".onnx",),
}
UNREADABLE_SUFFIXES = (".gguf", ".ggml", ".msgpack")

_SHARD = re.compile(r"(?:\.safetensors)?-\d+-of-\d+")
_WEIGHTS = re.compile(r"(?P<stem>\w+)(?:\.(?P<variant>[\w-]+))?\.(?P<format>\w+)")
_INDEX = re.compile(r"(?P<stem>\w+)\.(?P<format>\w+)\.index(?:\.(?P<variant>[\w-]+))?\.json")
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|openvino_)")
# No layout goes deeper. The limits keep a home folder, a data set or a loop of links from being walked in full.
MAX_DEPTH = 3
MAX_FILES = 20_000


@dataclass(frozen=True)
class Listing:
    """A model's `files`, relative and with forward slashes. `path_of` gives one on disk, downloading it if need be."""

    name: str
    files: tuple[str, ...]
    path_of: Callable[[str], Path]
    evidence: tuple[Evidence, ...]
    chosen: str | None = None  # the weights file that the user pointed at
    folder: Path | None = None
    location: HubLocation | None = None
    commit: str | None = None
    pipeline_tag: str | None = None

    def config(self, name: str = "config.json") -> dict[str, Any]:
        """A JSON object of the model's; empty if there is no such file."""
        return read_json_object(self.path_of(name)) if name in self.files else {}


def is_hidden(file: str) -> bool:
    """Dot files, which include the `._*` twins that macOS leaves, and tools' own folders."""
    return any(part.startswith(".") or part in ("__MACOSX", "__pycache__") for part in file.split("/"))


def joined(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def names_in(files: Iterable[str], folder: str = "") -> list[str]:
    """The names of the files directly in a folder; "" is the model's own."""
    return [name for parent, _, name in (file.rpartition("/") for file in files) if parent == folder]


def files_under(files: Iterable[str], folder: str) -> tuple[str, ...]:
    """The files at any depth of a folder, relative to it."""
    prefix = joined(folder, "")
    return tuple(file.removeprefix(prefix) for file in files if file.startswith(prefix))


def subfolders(files: Iterable[str]) -> list[str]:
    return sorted({file.rpartition("/")[0] for file in files} - {""})


def clean_subfolder(subfolder: str) -> str:
    return "/".join(part for part in subfolder.replace("\\", "/").split("/") if part not in ("", "."))


@dataclass(frozen=True)
class StandardName:
    """What the files of one set of weights share: a single file, or shards and their index."""

    stem: str
    format: str
    variant: str | None

    @property
    def framework(self) -> Framework:
        return FAMILIES[self.stem, self.format]

    @property
    def rank(self) -> int:
        return list(FAMILIES).index((self.stem, self.format))

    @property
    def single(self) -> str:
        return ".".join(filter(None, (self.stem, self.variant, self.format)))

    @property
    def index(self) -> str:
        return ".".join(filter(None, (self.stem, self.format, "index", self.variant, "json")))


def standard_name(name: str) -> StandardName | None:
    match = _INDEX.fullmatch(name) or _WEIGHTS.fullmatch(_SHARD.sub("", name))
    if match and (match["stem"], match["format"]) in FAMILIES:
        return StandardName(match["stem"], match["format"], match["variant"])
    return None


def is_shard(name: str) -> bool:
    return _SHARD.search(name) is not None


def framework_of_file(name: str) -> Framework | None:
    """The framework that a file belongs to, if it holds weights at all."""
    if standard := standard_name(name):
        return standard.framework
    if _TRAINING_STATE.match(name):
        return None
    return next((framework for framework, ends in SUFFIXES.items() if name.lower().endswith(ends)), None)


def is_of_later_stage(file: str) -> bool:
    """The weights of a sentence-transformers stage such as Dense, which its clients apply to the graph's result."""
    return re.fullmatch(r"[1-9]\d*_\w+/(model\.safetensors|pytorch_model\.bin)", file) is not None


def is_model_file(name: str) -> bool:
    return framework_of_file(name) is not None or name.lower().endswith(UNREADABLE_SUFFIXES)


def pytorch_markers(names: Collection[str]) -> list[str]:
    """The names that settle on PyTorch by themselves; `.bin` and `.safetensors` alone could be anyone's."""
    patterns = r"(diffusion_)?pytorch_model.*\.bin|(model|diffusion_pytorch_model).*\.safetensors"
    standard = {name for name in names if standard_name(name) and framework_of_file(name) == "pt"}
    return [each for each in names if re.fullmatch(patterns, each) or each in standard]


def tensorflow_markers(names: Iterable[str]) -> list[str]:
    return [name for name in names if framework_of_file(name) == "tf"]


def onnx_graphs(files: tuple[str, ...]) -> list[str]:
    """The graphs in the model's own folder, else under `onnx/`, else in the parts of a diffusion pipeline."""
    graphs = [file for file in files if file.lower().endswith(".onnx")]
    in_onnx_folder = [joined("onnx", name) for name in names_in(graphs, "onnx")]
    return names_in(graphs) or in_onnx_folder or (graphs if "model_index.json" in files else [])


def holds_checkpoint(names: Collection[str]) -> bool:
    """Whether the names of one folder's files are those of a PyTorch or TensorFlow model."""
    return bool(pytorch_markers(names) or tensorflow_markers(names) or "model_index.json" in names)


def list_local(path: Path, subfolder: str) -> Listing:
    """List a folder, or the folder of a file. Links stay unresolved, as the Hub cache's lead to nameless blobs."""
    path = path.absolute()
    if not path.is_dir():
        return _list_beside(path)
    folder = (cached_snapshot(path, "main") or path) / clean_subfolder(subfolder)
    if not folder.is_dir():
        raise OnnxproofError(f"{path} has no subfolder '{subfolder}'. {suggest_path(folder) or 'Check --subfolder.'}")
    reason = f"the local folder {folder}"
    if latest := _latest_training_checkpoint(folder):
        folder, reason = latest, f"{latest.name}, the latest checkpoint of the training run in {folder}"
    return Listing(str(folder), walk(folder), folder.joinpath, (Evidence("source", reason),), folder=folder)


def walk(folder: Path, depth: int = MAX_DEPTH) -> tuple[str, ...]:
    files: list[str] = []
    pending = deque([""])
    while pending and len(files) < MAX_FILES:
        parent = pending.popleft()
        try:
            with os.scandir(folder / parent) as entries:
                found = [(joined(parent, entry.name), entry.is_dir()) for entry in entries if not is_hidden(entry.name)]
        except OSError as error:
            if not parent:
                raise OnnxproofError(f"Cannot read the folder {folder}: {error.strerror}.") from error
            continue
        files += [name for name, is_folder in found if not is_folder]
        pending += sorted(name for name, is_folder in found if is_folder and name.count("/") < depth)
    return tuple(sorted(files))


def entry_names(folder: Path) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir() if not is_hidden(entry.name))
    except OSError:
        return []


def cached_snapshot(repo_folder: Path, revision: str) -> Path | None:
    """The snapshot of a branch, tag or commit in a repository's folder of the Hub cache."""
    reference = repo_folder / "refs" / revision
    commit = reference.read_text(errors="replace").strip() if reference.is_file() else revision
    snapshot = repo_folder / "snapshots" / commit
    return snapshot if commit and snapshot.is_dir() else None


def nearest_path(path: Path, cutoff: float = 0.6) -> Path | None:
    """The existing path that a mistyped one most resembles, part by part."""
    nearest = Path()
    for part in path.parts:
        if not os.path.lexists(nearest / part):
            names = {name.casefold(): name for name in entry_names(nearest)}
            matches = get_close_matches(part.casefold(), names, n=1, cutoff=cutoff)
            if not matches:
                return None
            part = names[matches[0]]
        nearest /= part
    return nearest


def suggest_path(path: Path) -> str | None:
    nearest = nearest_path(path)
    return f"Did you mean {nearest}?" if nearest and nearest != path else None


def _list_beside(file: Path) -> Listing:
    if not file.exists():
        raise OnnxproofError(f"{file} is a link to something that does not exist. Restore it, or correct the link.")
    chosen = file.name if is_model_file(file.name) else None
    if not chosen and file.name not in ("config.json", "model_index.json", "modules.json"):
        raise OnnxproofError(f"{file} is not a weights file. Give the model's folder; unpack it if it is an archive.")
    folder = file.parent
    config_is_above = (folder.parent / "config.json").exists() and not (folder / "config.json").exists()
    if chosen and folder.name == "onnx" and config_is_above:
        folder, chosen = folder.parent, joined("onnx", chosen)
    files = tuple(sorted({*walk(folder), *filter(None, [chosen])}))
    evidence = (Evidence("source", f"the local file {file}"),)
    return Listing(str(folder), files, folder.joinpath, evidence, chosen=chosen, folder=folder)


def _latest_training_checkpoint(folder: Path) -> Path | None:
    names = entry_names(folder)
    if holds_checkpoint(names):
        return None
    steps = {int(match[1]): folder / name for name in names if (match := re.fullmatch(r"checkpoint-(\d+)", name))}
    saved = [step for step, path in steps.items() if holds_checkpoint(entry_names(path))]
    return steps[max(saved)] if saved else None
