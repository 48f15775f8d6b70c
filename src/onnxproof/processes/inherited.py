"""What a run sets once, and holds in every child that it starts."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TypeVar

Held = TypeVar("Held")

# Whatever opens the user's graph needs them: the runtime, a diagnosis, the quantiser, an original that is ONNX.
operator_libraries: ContextVar[tuple[Path, ...]] = ContextVar("operator_libraries", default=())


def inheriting(factory: Callable[..., Held]) -> Callable[..., Held]:
    """The factory of a child's object, which first brings that child up to date."""
    return partial(_made_with, operator_libraries.get(), factory)


def _made_with(libraries: tuple[Path, ...], factory: Callable[..., Held], *arguments: object) -> Held:
    operator_libraries.set(libraries)
    return factory(*arguments)
