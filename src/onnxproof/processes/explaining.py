"""Turns what went wrong in a child into one short message."""

from collections.abc import Iterator
from contextlib import contextmanager

from onnxproof.core.errors import OnnxproofError
from onnxproof.processes.messages import LimitError, MemoryLimitError, TimeLimitError, WorkError


class LimitReachedError(OnnxproofError):
    """A child was stopped at its time or memory limit, outside the running of the cases."""

    def __init__(self, message: str, limit: LimitError) -> None:
        super().__init__(message)
        self.resource = limit.resource


@contextmanager
def reported_as(activity: str, kind: type[OnnxproofError] = OnnxproofError) -> Iterator[None]:
    """Raise what a child raises in the block as a `kind` of error that begins with `activity`."""
    try:
        yield
    except (TimeLimitError, MemoryLimitError) as error:
        raise LimitReachedError(f"{activity} was stopped: {error}. {error.advice}", error) from None
    except WorkError as error:
        advice = error.advice if isinstance(error, LimitError) else "--verbose shows the whole error."
        explanation = kind(f"{activity} failed: {str(error).removeprefix('RuntimeError: ').rstrip('.')}. {advice}")
        explanation.add_note(error.details)
        raise explanation from None
