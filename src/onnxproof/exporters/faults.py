"""What stands between a model's code and a right graph, as records that remedies can decide by."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from onnxproof.core.errors import OnnxproofError

FaultKind = Literal["branch", "loop", "value", "foreign", "operator", "opset", "other"]
_LONGEST_CODE = 100


@dataclass(frozen=True)
class SourceLine:
    """A line of the model's own code, and the path of the module that ran it."""

    file: str
    number: int
    code: str
    module: str = ""

    def __str__(self) -> str:
        code = self.code if len(self.code) <= _LONGEST_CODE else f"{self.code[: _LONGEST_CODE - 3]}..."
        return f"{Path(self.file).name}, line {self.number}" + (f" (`{code}`)" if code else "")


@dataclass(frozen=True)
class Pin:
    """Where the code ties a graph to the traced size of an axis."""

    kind: Literal["loop", "number", "branch"]
    line: SourceLine

    def said_of(self, axis: str) -> str:
        does = {
            "loop": "loops in Python over {}",
            "number": "turns {} into a Python number",
            "branch": "branches on {}",
        }
        return f"{does[self.kind].format(axis)} at {self.line}"


@dataclass(frozen=True)
class Fault:
    """The code may `branch` or `loop` on a tensor's values, take a `value` out of one, or give it to `foreign` code.

    An `operator` has no right translation, or one only from a later `opset`.
    """

    kind: FaultKind = "other"
    line: SourceLine | None = None
    operator: str | None = None
    opset: int | None = None
    can_be_decomposed: bool = False


class TraceError(OnnxproofError):
    """The model's code cannot be captured or translated as the recipe asks."""

    fault = Fault()

    @classmethod
    def of(cls, message: str, fault: Fault) -> "TraceError":
        error = cls(message)
        error.fault = fault
        return error
