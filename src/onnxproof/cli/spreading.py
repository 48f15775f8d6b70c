"""Polygraphy takes several values after one flag, and typer takes one, so the flag is repeated for each."""

import re
from collections.abc import Iterable

# Only what looks like a value is taken, so MODEL and OUTPUT may follow.
_VALUES = {
    "--input-shapes": re.compile(r"(?!-).+:(\[.*|\d+(x\d+)*)", re.IGNORECASE),
    "--val-range": re.compile(r"[^-].*:\[.*|\[.*"),
}


def spread_values(arguments: Iterable[str]) -> list[str]:
    spread: list[str] = []
    flag = None
    for argument in arguments:
        if argument.startswith("--"):
            flag = next((each for each in _VALUES if argument.partition("=")[0] == each), None)
        elif flag and spread[-1] != flag:
            if spread[-1].endswith(","):  # the shell splits [1, 16] in two
                argument = spread.pop() + argument
            elif _VALUES[flag].fullmatch(argument):
                spread.append(flag)
            else:
                flag = None
        spread.append(argument)
    return spread
