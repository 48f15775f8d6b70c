"""Text for people: short lists of names, and users' text made safe to show."""

import unicodedata
from collections.abc import Iterable


def some_of(names: Iterable[str], limit: int = 3) -> str:
    """A few names for a message."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


# Controls, format characters (bidi overrides, zero widths), surrogates, and line and paragraph separators.
HIDDEN_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def printable(text: str) -> str:
    """`text` on one line, with every character that moves the cursor or hides itself written as an escape."""
    return "".join(
        char.encode("unicode_escape").decode("ascii") if unicodedata.category(char) in HIDDEN_CATEGORIES else char
        for char in text
    )
