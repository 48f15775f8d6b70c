"""Standard output, and progress on standard error: one live line in a terminal, and a line per stage elsewhere."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from onnxproof.core.text import Progress, printable


def stdout_console(piped_width: int = 160) -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = piped_width
    return console


@contextmanager
def shown_progress(plain: bool) -> Iterator[Progress]:
    if plain or not sys.stderr.isatty():
        yield _Lines()
        return
    label = bars.TextColumn("{task.description}", markup=False)
    columns = bars.SpinnerColumn(), label, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn()
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as display:
        yield _Bar(display)


class _Lines:
    def __init__(self) -> None:
        self._last = ""

    def __call__(self, activity: str, done: int | None = None, total: int | None = None) -> None:
        if activity != self._last:
            print(f"{printable(activity)}...", file=sys.stderr, flush=True)
        self._last = activity


class _Bar:
    def __init__(self, display: bars.Progress) -> None:
        self._display, self._last = display, "Detecting"
        self._task = display.add_task(self._last, total=None)

    def __call__(self, activity: str, done: int | None = None, total: int | None = None) -> None:
        if activity != self._last:
            self._display.remove_task(self._task)
            self._task, self._last = self._display.add_task(printable(activity), total=total), activity
        self._display.update(self._task, completed=done or 0, total=total)
