"""Finds the model's own lines among those of the libraries, on the stack and in tracebacks."""

import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import FrameType

import torch

from onnxproof.exporters.faults import SourceLine

ROOT = "root"  # a wrapper's name for the original, with which all captured names begin
_OURS = Path(__file__).parents[2]
_TORCH = Path(torch.__file__).parent
_LIBRARIES = ("onnxscript", "onnx_ir", "sympy", "numpy")
_STANDARD = Path(sysconfig.get_path("stdlib"))
_LOOP = re.compile(r"\bfor\b.*\bin\b|^while\b")
_CONVERSION = re.compile(r"\b(int|float)\(")


@cache
def is_own(file: str) -> bool:
    """Whether a file is the model's, as those of transformers and torchvision are, and not the tracer's."""
    path = Path(file)
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
    folders = (_OURS, _TORCH, *(Path(each).parent for each in files if each))
    is_standard = path.is_relative_to(_STANDARD) and not {"site-packages", "dist-packages"} & set(path.parts)
    return not (file.startswith(("<frozen", "<eval_with_key")) or is_standard or any(map(path.is_relative_to, folders)))


@cache
def is_model_code(file: str) -> bool:
    """The model's own, or a layer of PyTorch's."""
    return is_own(file) or any(Path(file).is_relative_to(_TORCH / name) for name in ("nn", "distributions"))


def is_loop(line: SourceLine) -> bool:
    return bool(_LOOP.search(line.code)) and ("range(" in line.code or not _CONVERSION.search(line.code))


class OwnCode:
    """The lines of one model."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._paths = {id(module): path for path, module in root.named_modules()}

    def running(self, frame: FrameType, outermost: FrameType) -> SourceLine | None:
        """The innermost own line on the stack between two frames."""
        return self._innermost(takewhile(lambda entry: entry[0] is not outermost, traceback.walk_stack(frame)))

    def raising(self, error: BaseException) -> SourceLine | None:
        return self._innermost(reversed(list(traceback.walk_tb(error.__traceback__))))

    def _innermost(self, frames: Iterable[tuple[FrameType, int]]) -> SourceLine | None:
        """Where the model is all PyTorch's own layers, the line of the innermost one."""
        entries = [entry for entry in frames if is_model_code(entry[0].f_code.co_filename)]
        start = next((index for index, (frame, _) in enumerate(entries) if is_own(frame.f_code.co_filename)), 0)
        if not entries:
            return None
        owners = (self._paths.get(id(frame.f_locals.get("self"))) for frame, _ in entries[start:])
        module = next((path for path in owners if path is not None), "")
        return _line(entries[start][0].f_code.co_filename, entries[start][1], module)


def line_of_node(node: torch.fx.Node) -> SourceLine | None:
    """Where a captured operator was called."""
    places = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [place for place in places if is_own(place[0])] or [place for place in places if is_model_code(place[0])]
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values() if path.startswith(f"{ROOT}.")]
    return _line(own[-1][0], int(own[-1][1]), paths[-1].removeprefix(f"{ROOT}.") if paths else "") if own else None


def _line(file: str, number: int, module: str) -> SourceLine:
    return SourceLine(file, number, linecache.getline(file, number).strip(), module)
