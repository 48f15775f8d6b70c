"""Standard output, in a terminal or a pipe."""

import os
import sys

from rich.console import Console


class _Stdout(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, which means `fail`. A reader that leaves early must not change the verdict."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def stdout_console(piped_width: int) -> Console:
    console = _Stdout(highlight=False)
    if not console.is_terminal:
        console.width = piped_width
    return console
