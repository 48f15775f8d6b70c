"""Which columns of a table, or keys of a record, hold the texts: those that the user chose, or the usual names."""

import re
from collections.abc import Sequence

from onnxproof.core.errors import OnnxproofError

_NUMBERED = (("sentence1", "sentence2"), ("text1", "text2"), ("texta", "textb"), ("question1", "question2"))
_QUESTIONS = (("question", "context"), ("question", "sentence"), ("query", "passage"), ("query", "document"))
_PAIRS = (*_NUMBERED, *_QUESTIONS, ("premise", "hypothesis"))
_SINGLES = ("text", "sentence", "prompt", "question", "query", "review", "content", "document", "input", "inputs")
_KNOWN = {*_SINGLES, *(name for pair in _PAIRS for name in pair), "textpair"}
NAMING_ADVICE = "Choose it with --column, or name the texts `text`, and the second of each pair `text_pair`."


def names_texts(name: str, chosen: Sequence[str]) -> bool:
    return _plain(name) in ({*map(_plain, chosen)} or _KNOWN) and bool(name)


def text_columns(names: Sequence[str], chosen: Sequence[str], where: str) -> list[int]:
    """The position of the text, and for pairs that of the second text."""
    shown = ", ".join(name.strip()[:30] for name in names[:12])
    plain = [_plain(name) for name in names]
    if chosen:
        for name in chosen:
            if (count := names.count(name) or plain.count(_plain(name))) != 1:
                problem = "several columns are" if count else "no column is"
                raise OnnxproofError(f"{where}: {problem} named {name}, among {shown}. Check --column.")
        return [names.index(name) if name in names else plain.index(_plain(name)) for name in chosen]
    found = sorted(name for name in plain if name in _KNOWN)
    choices: list[tuple[str, ...]] = [each for each in (*_PAIRS, *zip(_SINGLES)) if sorted(each) == found]
    if found.count("text") == 1 and found.count("textpair") <= 1:
        choices = [("text", "textpair") if "textpair" in found else ("text",)]
    if not choices:
        raise OnnxproofError(f"{where}: it is not clear which of these is the text: {shown}. {NAMING_ADVICE}")
    return [plain.index(name) for name in choices[0]]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
