"""How a long job tells its caller what it is doing."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, activity: str, done: int | None = None, total: int | None = None) -> None: ...


def silent(activity: str, done: int | None = None, total: int | None = None) -> None:
    """Show nothing: the default in Python."""
