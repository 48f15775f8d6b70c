"""The files of one model, on this machine or on the Hub, and what their names say about the weights in them."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxproof.core.checkpoint import Evidence, Framework, HubLocation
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


def is_model_file(name: str) -> bool:
    return framework_of_file(name) is not None or name.lower().endswith(UNREADABLE_SUFFIXES)


def pytorch_markers(names: Iterable[str]) -> list[str]:
    """The names that settle on PyTorch by themselves; `.bin` and `.safetensors` alone could be anyone's."""
    patterns = r"(diffusion_)?pytorch_model.*\.bin|(model|diffusion_pytorch_model).*\.safetensors"
    return [
        name
        for name in names
        if re.fullmatch(patterns, name) or (standard_name(name) and framework_of_file(name) == "pt")
    ]


def tensorflow_markers(names: Iterable[str]) -> list[str]:
    return [name for name in names if framework_of_file(name) == "tf"]


def onnx_graphs(files: tuple[str, ...]) -> list[str]:
    """The graphs in the model's own folder, else under `onnx/`, else in the parts of a diffusion pipeline."""
    graphs = [file for file in files if file.lower().endswith(".onnx")]
    in_onnx_folder = [joined("onnx", name) for name in names_in(graphs, "onnx")]
    return names_in(graphs) or in_onnx_folder or (graphs if "model_index.json" in files else [])


def holds_checkpoint(names: Iterable[str]) -> bool:
    """Whether the names of one folder's files are those of a PyTorch or TensorFlow model."""
    listed = list(names)
    return bool(pytorch_markers(listed) or tensorflow_markers(listed) or "model_index.json" in listed)
