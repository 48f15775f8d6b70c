"""What a file of torch.save or torch.jit.save holds, told without unpickling it."""

import pickletools
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal

from onnxproof.core.errors import ExampleError

Content = Literal["torchscript", "module", "lightning", "weights"]
SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".jit", ".torchscript", ".ts", ".ptl", ".pkl", ".tar")
_MOST_STRINGS = 200_000
_PICKLES_BEFORE_THE_CONTENT = 3  # in the format before PyTorch 1.6
# Where training scripts put the weights, beside the optimiser and the epoch.
_WEIGHT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "params")
_STATE_DICT = "collections OrderedDict"


def content_of(path: Path) -> Content:
    if is_torchscript(path):
        return "torchscript"
    strings = set(_strings(path))
    if "pytorch-lightning_version" in strings:
        return "lightning"
    return "module" if {"_modules", "_parameters"} <= strings and not strings & set(_WEIGHT_KEYS[:2]) else "weights"


def is_torchscript(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist())
    return False


def bare_weights_error(path: Path) -> ExampleError:
    """For a file without its model's code: what it is, and the function to write for it."""
    name = str(path.absolute())
    if path.suffix == ".safetensors":
        kind, load = "a bare state dict", f"module.load_state_dict(safetensors.torch.load_file({name!r}))"
        lines = ["module = Net()", load]
    elif content_of(path) == "lightning":
        kind = "a Lightning checkpoint"
        lines = [f"module = Net.load_from_checkpoint({name!r}, map_location='cpu')"]
    else:
        key = _key_of_weights(_strings(path))
        kind = f"a training checkpoint, with its weights under {key!r}" if key else "a bare state dict"
        lines = [
            "module = Net()",
            f"saved = torch.load({name!r}, map_location='cpu', weights_only=True)",
            f"module.load_state_dict(saved{f'[{key!r}]' if key else ''})",
        ]
    library = "safetensors.torch" if path.suffix == ".safetensors" else "torch"
    script = [
        f"import {library}" + ("" if library == "torch" else ", torch"),
        "from my_model import Net  # your own class",
        "def build():",
        *(f"    {line}" for line in lines),
        "    sample = torch.randn(2, 3, 224, 224)  # what forward takes",
        "    return module, sample, {'x': {0: 'batch_size'}}",
    ]
    return ExampleError(
        f"{path} is {kind}: it holds weights, and no code that runs them. Write this as net.py beside your class, and "
        "give net.py:build as the model:",
        *script,
    )


def _key_of_weights(strings: list[str]) -> str | None:
    """A state dict also names its modules, after their weights, and an optimiser has `params` in its groups."""
    for key in (key for key in _WEIGHT_KEYS if key in strings):
        earlier = strings[: strings.index(key)]
        if not any(each.startswith(f"{key}.") or (key, each) == ("params", "param_groups") for each in earlier):
            return key
    before = strings[: strings.index(_STATE_DICT)] if _STATE_DICT in strings else []
    return before[-1] if before and "storage" not in before else None


def _strings(path: Path) -> list[str]:
    """The texts in its pickle, in order. Reading the opcodes runs none of them."""
    with suppress(OSError, ValueError, zipfile.BadZipFile, StopIteration):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                name = next(name for name in archive.namelist() if name.partition("/")[2] == "data.pkl")
                with archive.open(name) as entry:
                    return _next_pickle(entry)
        with path.open("rb") as file:
            return [_next_pickle(file) for _ in range(_PICKLES_BEFORE_THE_CONTENT + 1)][-1]
    return []


def _next_pickle(file: IO[bytes]) -> list[str]:
    found: list[str] = []
    for _, value, _ in pickletools.genops(file):
        if isinstance(value, str) and len(found) < _MOST_STRINGS:
            found.append(value)
    return found
