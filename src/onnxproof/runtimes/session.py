"""What every runtime offers, whoever wrote it, and the check that it does."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Protocol

import numpy as np

from onnxproof.core.case import Array, Arrays
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.values import boxed, unboxed
from onnxproof.processes.messages import WorkError


class Session(Protocol):
    """One loaded graph."""

    def run(self, outputs: list[str], feeds: Arrays, /) -> Sequence[Array]:
        """One array for each name in `outputs`, in that order."""
        ...


Opener = Callable[[Path], Session]


class UnsupportedError(WorkError):
    """The runtime lacks an operator or a type, which says nothing against the graph."""


class UnreadError(UnsupportedError):
    """The runtime does not know a version or a domain, and so has not looked whether the graph is valid."""


class CheckedSession:
    """A session that is held to its contract, so that a broken runtime cannot make a graph look wrong, or right."""

    def __init__(self, runtime: str, opener: Opener, path: Path) -> None:
        self._runtime = runtime
        try:
            self._session = opener(path)
        except NotImplementedError as error:
            raise UnsupportedError(first_line(error)) from error
        if not callable(getattr(self._session, "run", None)):
            raise self._broken(f"it made a {type(self._session).__name__}, which has no method run(outputs, feeds)")

    def run(self, outputs: list[str], feeds: Arrays) -> list[Array]:
        # Copies both ways: a runtime may write into its inputs, or use an output's buffer again.
        copies = {name: deepcopy(unboxed(array)) for name, array in feeds.items()}
        try:
            results: object = self._session.run(list(outputs), copies)
        except NotImplementedError as error:
            raise UnsupportedError(first_line(error)) from error
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next is None:
                raise self._broken(f"run(outputs, feeds) cannot be called ({first_line(error)})") from error
            raise
        if not isinstance(results, list | tuple):
            raise self._broken(f"run() gave a {type(results).__name__}, not a list of arrays")
        if len(results) != len(outputs):
            raise self._broken(f"run() gave {len(results)} arrays for {len(outputs)} outputs")
        for name, result in zip(outputs, results, strict=True):
            is_sequence = isinstance(result, list) and all(isinstance(each, np.ndarray | dict) for each in result)
            if not (is_sequence or isinstance(result, np.ndarray | np.generic)):
                raise self._broken(f"run() gave a {type(result).__name__} for {name}, not a NumPy array")
        return [boxed(deepcopy(result)) for result in results]

    def _broken(self, fault: str) -> OnnxproofError:
        return OnnxproofError(
            f"The runtime {self._runtime} breaks the contract of a runtime: {fault}. "
            "Correct or upgrade its package, or choose another --runtime."
        )
