"""Everything about a model that its weightless graph depends on: settings, shapes, code and library versions."""

import hashlib
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from onnxproof.sources.pytorch.private_api import attributes_of, hook_counts

_LIBRARIES = ("torch", "transformers", "onnx", "onnxscript", "onnx-ir")
# These differ between fine-tunes, and no graph depends on them.
_INCIDENTAL = {
    *("_name_or_path", "name_or_path", "_commit_hash", "transformers_version", "architectures", "dtype", "torch_dtype"),
    *("id2label", "label2id", "finetuning_task", "problem_type"),
    *("generation_config", "warnings_issued", "pretrained_cfg"),
}


class _UnknownError(Exception):
    """Something whose effect on the graph cannot be told, such as code with no file."""


def fingerprint(root: torch.nn.Module) -> str | None:
    """A digest of those facts, or None for a model that must not be cached."""
    digest = hashlib.sha256()
    try:
        for fact in _facts(root):
            digest.update(repr(fact).encode())
    except (_UnknownError, OSError, RecursionError):
        return None
    return digest.hexdigest()[:32]


def _facts(root: torch.nn.Module) -> Iterator[object]:
    yield [version(name) for name in _LIBRARIES]
    classes: set[type] = set()
    first_names: dict[object, str] = {}
    described: dict[int, object] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        if any(hook_counts(module)):
            raise _UnknownError
        classes.update(type(module).__mro__)
        yield path, type(module).__qualname__, _plain(attributes_of(module), described)
        for name, weight in module.named_parameters(path, recurse=False):
            yield first_names.setdefault(weight.data_ptr(), name)  # which weights are tied
    own = Path(__file__).parents[2]
    sources = {_source_file(each) for each in classes if each.__module__.partition(".")[0] not in ("torch", "builtins")}
    sources.update(path for package in ("exporters", "sources") for path in (own / package).rglob("*.py"))
    yield sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in sources)


def _source_file(code: Any) -> Path:
    file = getattr(sys.modules.get(code.__module__), "__file__", None)
    if file is None:
        raise _UnknownError
    return Path(file)


def _plain(value: Any, described: dict[int, object]) -> object:
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), value.dtype
    if isinstance(value, dict):
        kept = (key for key in value if key not in _INCIDENTAL)
        return sorted((str(key), repr(_plain(value[key], described))) for key in kept)
    if isinstance(value, list | tuple):
        return [_plain(item, described) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, torch.nn.Module):
        return type(value).__qualname__
    if callable(value) and hasattr(value, "__qualname__"):
        library = str(getattr(value, "__module__", None) or "torch").partition(".")[0]
        is_method = isinstance(getattr(value, "__self__", None), torch.nn.Module)
        if library not in ("torch", "transformers", "timm", "diffusers") and not is_method:
            raise _UnknownError
        return value.__qualname__
    if hasattr(value, "to_dict"):  # a config, which most modules share
        if id(value) not in described:
            described[id(value)] = hashlib.sha256(repr(_plain(vars(value), described)).encode()).hexdigest()
        return described[id(value)]
    if " at 0x" in repr(value):
        attributes = _plain(getattr(value, "__dict__", {}), described)
        return type(value).__qualname__, attributes, getattr(value, "keywords", None)
    return value
