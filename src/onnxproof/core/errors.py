"""Every error that onnxproof raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self


class OnnxproofError(ValueError):
    """Base of all errors. Raised as itself, it means that nothing was judged (exit code 2).

    `report` is the Report behind the error, where a verification was reached, and else None.
    """

    report: Any = None


class GraphError(OnnxproofError):
    """The graph is invalid, or crashes on an input that the original accepts."""


class ShapeError(OnnxproofError):
    """An output's shape differs from the original's, or an axis that should be dynamic is fixed."""


class AtolError(OnnxproofError):
    """An output differs from the original's by more than the tolerance."""


class OutputMatchError(OnnxproofError):
    """Outputs differ in name, order, type or integer value, are not finite, or change from run to run."""


class NumberOfInputsMatchError(OnnxproofError):
    """The graph takes more or fewer inputs than expected."""


class NumberOfOutputsMatchError(OnnxproofError):
    """The graph gives more or fewer outputs than expected."""


class MinimumVersionError(OnnxproofError):
    """The installed PyTorch or transformers is older than the export needs."""


class InconclusiveError(OnnxproofError):
    """The evidence does not show whether the graph is right."""


class SeveralMistakesError(OnnxproofError):
    """Input with a message for each of its mistakes."""

    def __init__(self, *messages: str) -> None:
        super().__init__("\n".join(messages))
        self.messages = messages


class ExampleError(OnnxproofError):
    """A message that ends with lines of code to copy."""

    def __init__(self, message: str, *code: str) -> None:
        super().__init__(message, *code)
        self.lines = (message, *(f"    {line}" for line in code))

    def __str__(self) -> str:
        return "\n".join(self.lines)


class MissingExtraError(OnnxproofError):
    """An optional package is needed and not installed."""

    @classmethod
    def of(cls, extra: str, needed_by: str) -> Self:
        advice = f"Install it with: pip install 'onnxproof[{extra}]' (in a clone: pip install '.[{extra}]')"
        return cls(f"{needed_by} needs the '{extra}' extra, which is not installed. {advice}")


def not_installed(module: str) -> MissingExtraError:
    """For a package that a plain install brings, and one with `--no-deps` may have left out."""
    part = "onnxruntime" if module == "onnxruntime" else "export"
    return MissingExtraError(f"{module} is not installed. In the clone, run: pip install -r requirements/{part}.txt")


def first_line(error: BaseException, limit: int = 300) -> str:
    """The gist of a library's exception, whose own text can run to pages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = lines[0] if lines else type(error).__name__
    return text if len(text) <= limit else text[: limit - 3] + "..."


@contextmanager
def explained(problem: str, advice: str, limit: int = 300) -> Iterator[None]:
    """Turns whatever a library raises, but for lack of memory, into "`problem`: its gist. `advice`"."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise OnnxproofError(f"{problem}: {first_line(error, limit).rstrip('.')}. {advice}") from error
