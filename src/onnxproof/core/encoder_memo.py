"""Many cases of an encoder-decoder differ only in what the decoder gets, and the encoder is most of the work."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from onnxproof.core.case import Case

Result = TypeVar("Result")
_CAPACITY = 8


class EncoderMemo(Generic[Result]):
    """An encoder's latest results, by its exact inputs."""

    def __init__(self) -> None:
        self._results: dict[tuple[object, ...], Result] = {}

    def recall(self, case: Case, names: Iterable[str], compute: Callable[[], Result]) -> Result:
        key = tuple((case.inputs[name].shape, case.inputs[name].tobytes()) for name in names)
        result = self._results.pop(key) if key in self._results and not case.fresh else compute()
        self._results[key] = result
        if len(self._results) > _CAPACITY:
            del self._results[next(iter(self._results))]
        return result
