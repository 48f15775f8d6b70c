"""What travels between a parent and its children, and the short message that a child's error becomes."""

import pickle
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, ClassVar, Literal

from onnxproof.core.errors import OnnxproofError, first_line

UNREADABLE_REQUEST = 70  # a child's exit code
_MEMORY_PHRASES = ("bad_alloc", "failed to allocate", "can't allocate memory", "out of memory", "not enough memory")


class WorkError(Exception):
    """A library raised an exception while doing a piece of work. Only its text crosses between processes."""

    def __init__(self, summary: str, details: str = "") -> None:
        super().__init__(summary, details)
        self.summary = summary
        self.details = details

    def __str__(self) -> str:
        return self.summary


class StoppedError(WorkError):
    """The process did not finish the work, and the host may be gone."""


class ChildDiedError(StoppedError):
    """The process ended in the middle of the work."""


class LimitError(StoppedError):
    """The work needed more time or memory than it could have."""

    resource: ClassVar[Literal["time", "memory"]]

    @property
    def advice(self) -> str:
        if self.resource == "time":
            return "If it is slow and not stuck, allow more seconds with --timeout."
        return "Use a machine with more memory."


class TimeLimitError(LimitError):
    """The watchdog stopped the process at the step's time limit."""

    resource = "time"


class OutOfMemoryError(LimitError):
    """An allocation failed, or the process was killed as the kernel kills when memory runs out."""

    resource = "memory"


class MemoryLimitError(OutOfMemoryError):
    """The watchdog stopped the process before the machine's memory ran out."""


def portable(error: Exception) -> Exception:
    """The error in a form that the parent can read without importing the library that raised it."""
    if isinstance(error, WorkError):
        return error
    details = "".join(traceback.format_exception(error))
    if isinstance(error, OnnxproofError):
        error.add_note(details)
        return error
    if isinstance(error, OSError) and error.errno is not None:
        return OSError(error.errno, error.strerror, error.filename)
    exhausted = isinstance(error, MemoryError) or any(phrase in str(error).lower() for phrase in _MEMORY_PHRASES)
    return (OutOfMemoryError if exhausted else WorkError)(f"{type(error).__name__}: {first_line(error)}", details)


def exit_error(code: int, last_words: str) -> Exception:
    """The error of a child that ended in the middle of its work."""
    if code == UNREADABLE_REQUEST:  # our own fault, which must not become a verdict on a graph
        cause = last_words.strip().rpartition("\n")[2]
        return OnnxproofError(f"A child process cannot import what it needs ({cause}). Reinstall onnxproof.")
    if code >= 0:
        return ChildDiedError(f"the process ended with exit code {code}", last_words)
    if signal.Signals(-code).name == "SIGKILL":
        return OutOfMemoryError("the process was killed, as happens when memory runs out")
    return ChildDiedError(f"the process died of {signal.Signals(-code).name}", last_words)


@dataclass(frozen=True)
class Reply:
    value: Any = None
    error: Exception | None = None


def send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message, protocol=pickle.HIGHEST_PROTOCOL))
    pipe.flush()


class LimitReachedError(OnnxproofError):
    """A child was stopped at its time or memory limit, or by one of its runtime, outside the running of the cases."""

    def __init__(self, message: str, resource: Literal["time", "memory", "runtime"]) -> None:
        super().__init__(message)
        self.resource = resource


@contextmanager
def reported_as(activity: str, kind: type[OnnxproofError] = OnnxproofError) -> Iterator[None]:
    """Raise what a child raises in the block as a `kind` of error that begins with `activity`."""
    try:
        yield
    except (TimeLimitError, MemoryLimitError) as error:
        raise LimitReachedError(f"{activity} was stopped: {error}. {error.advice}", error.resource) from None
    except WorkError as error:
        advice = error.advice if isinstance(error, LimitError) else "--verbose shows the whole error."
        explanation = kind(f"{activity} failed: {str(error).removeprefix('RuntimeError: ').rstrip('.')}. {advice}")
        explanation.add_note(error.details)
        raise explanation from None
