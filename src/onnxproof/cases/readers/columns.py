"""Which columns of a table, or keys of a record, hold the texts."""

import re
from collections.abc import Sequence

from onnxproof.core.errors import OnnxproofError

_PAIRS = (
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("question", "context"),
    ("question", "sentence"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("query", "passage"),
    ("query", "document"),
)
_SINGLES = ("text", "sentence", "prompt", "question", "query", "review", "content", "document", "input", "inputs")
_KNOWN = {*_SINGLES, *(name for pair in _PAIRS for name in pair), "textpair"}
NAMING_ADVICE = "Name the texts `text`, and the second of each pair `text_pair`."


def names_text(names: Sequence[str]) -> bool:
    return any(_plain(name) in _KNOWN for name in names)


def text_columns(names: Sequence[str], where: str) -> list[int]:
    """The position of the text, and for pairs that of the second text."""
    plain = [_plain(name) for name in names]
    found = sorted(name for name in plain if name in _KNOWN)
    choices: list[tuple[str, ...]] = [each for each in (*_PAIRS, *zip(_SINGLES)) if sorted(each) == found]
    if found.count("text") == 1 and found.count("textpair") <= 1:
        choices = [("text", "textpair") if "textpair" in found else ("text",)]
    if not choices:
        shown = ", ".join(name.strip()[:30] for name in names[:12])
        raise OnnxproofError(f"{where}: it is not clear which of these is the text: {shown}. {NAMING_ADVICE}")
    return [plain.index(name) for name in choices[0]]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
