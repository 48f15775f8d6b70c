"""Standard output, in a terminal or a pipe."""

from rich.console import Console


def stdout_console(piped_width: int) -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = piped_width
    return console
