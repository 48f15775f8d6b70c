"""Standard output and error that cannot fail, so that a lost reader or a full disk never changes a verdict."""

import errno
import io
import os
import sys
from typing import Any


class _Forgiving(io.FileIO):
    """Discards all that follows a failed write."""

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
