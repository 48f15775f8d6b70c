"""Output for people: short lists of names, users' text made safe to show, progress, and streams that cannot fail."""

import errno
import io
import os
import re
import sys
import unicodedata
from collections.abc import Iterable
from typing import Any, Protocol

# Controls, format characters (bidi overrides, zero widths), surrogates, and line and paragraph separators.
HIDDEN_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def some_of(names: Iterable[str], limit: int = 3) -> str:
    """A few names for a message."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def printable(text: str) -> str:
    """`text` on one line, with every character that moves the cursor or hides itself written as an escape."""
    return "".join(
        char.encode("unicode_escape").decode("ascii") if unicodedata.category(char) in HIDDEN_CATEGORIES else char
        for char in text
    )


def printable_lines(text: str) -> str:
    """A library's messages without their colours, and with only tabs and line feeds left as controls."""
    return re.sub(r"[^\t\n]+", lambda part: printable(part[0]), re.sub(r"\x1b\[[\d;]*m|\r(?=\n)", "", text))


def encodable(value: Any) -> Any:
    """`value` with lone surrogates spelled out. File names that are not UTF-8 have them, and JSON forbids them."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {encodable(key): encodable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [encodable(each) for each in value]
    return value


class Progress(Protocol):
    """How a long job tells its caller what it is doing."""

    def __call__(self, activity: str, done: int | None = None, total: int | None = None) -> None: ...


def silent(activity: str, done: int | None = None, total: int | None = None) -> None:
    """Show nothing: the default in Python."""


class _Forgiving(io.FileIO):
    """Discards all that follows a failed write, so that a lost reader or a full disk never changes a verdict."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            _discard(self.fileno())
            if self.fileno() == 1 and error.errno != errno.EPIPE:  # a reader may leave early, as `head` does
                print(f"warning: Cannot write to standard output: {error.strerror}.", file=sys.stderr)
            return len(data)


def protect_streams() -> None:
    """Call this first in a process: a closed descriptor would go to the next file that is opened."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream is None:
            _discard(descriptor)
        elif stream is not getattr(sys, f"__{name}__"):
            continue
        elif stream.isatty():
            stream.reconfigure(errors="backslashreplace")
            continue
        file = io.BufferedWriter(_Forgiving(descriptor, "w", closefd=False))
        encoding = stream.encoding if stream else "utf-8"
        setattr(sys, name, io.TextIOWrapper(file, encoding, "backslashreplace", line_buffering=True))


def _discard(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    if null == descriptor:
        os.set_inheritable(null, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)
