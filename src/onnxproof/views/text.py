"""Keeps text from users' files from acting on the terminal."""

import unicodedata

# Controls, format characters (bidi overrides, zero widths), surrogates, and line and paragraph separators.
HIDDEN_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Zl", "Zp"})


def printable(text: str) -> str:
    """`text` on one line, with every character that moves the cursor or hides itself written as an escape."""
    return "".join(
        char.encode("unicode_escape").decode("ascii") if unicodedata.category(char) in HIDDEN_CATEGORIES else char
        for char in text
    )
