"""Texts on which tokenizers that look alike part ways, and the search for the shortest that shows it."""

import string
from collections.abc import Callable, Iterable, Iterator, Sequence

from onnxproof.core.case import Sample, TextSample

# One text, or a pair.
Row = tuple[str, ...]

_WORDS_A_LINE = 200
_TEXTS = (
    "the night train was two hours late",
    "Maria Okafor moved to TORONTO, and McKay's iPhone didn't.",
    "Größe, déjà vu, São Paulo, Łódź, İstanbul, Ångström, naïve façade",
    "cafe\u0301 is caf\u00e9, \ufb01ne is fine, \uff21\uff22\uff23 is ABC, x\u00b2 + \u00bd",
    "東京では売っていません。北京欢迎你，한국어 텍스트",  # noqa: RUF001
    "Привет, мир! Γειά σου. مرحبا بالعالم שלום नमस्ते สวัสดี",  # noqa: RUF001
    "Call 0123456789 by 2024-03-15 at 9:30, and pay $1,234.56 or €19.99 (15%).",
    "I'm sure they've said it's fine, we'll see; DON'T you'd",
    "\u201cQuoted\u201d \u2018words\u2019 \u2014 and ``others'' \u2026 wait...?!",
    "🙂 thumbs 👍🏽 family 👨\u200d👩\u200d👧 flag 🇳🇴 𝔘𓀀",
    "https://example.org/a_b?x=1&y=2#top user@example.org",
    "def f(x):\n    return {'a': x[0]}  # note\n\n\tpass\r\n",
    " leading and trailing ",
    "two  spaces,   three\u00a0no-break\u3000wide",
    "zero\u200bwidth soft\u00adhyphen bell\x07 mark\ufeff",
    "pneumonoultramicroscopicsilicovolcanoconiosis " + "ab" * 40 + " " + "ab" * 80,
    string.punctuation,
    " ".join(string.ascii_letters + string.digits + string.punctuation),
    "",
    " ",
    " ".join(f"In year {year} the river rose, and the town built its wall higher." for year in range(1900, 2000)),
)
_PAIRS = (("where does it end?", "it ends by the sea."), ("Is it Raining? ", " No, the streets are dry."))


def built_in_rows() -> list[Row]:
    return [*((text,) for text in _TEXTS), *_PAIRS]


def users_rows(samples: Iterable[Sample]) -> list[Row]:
    texts = (each for each in samples if isinstance(each, TextSample))
    return [(each.text,) if each.pair is None else (each.text, each.pair) for each in texts]


def rows_around(tokens: Sequence[str]) -> Iterator[Row]:
    """Each token between spaces, inside a word and in another case, since added tokens have a flag for each."""
    return lines_of([f"a {token} b{token}c {token.swapcase()}" for token in tokens])


def lines_of(words: Sequence[str]) -> Iterator[Row]:
    return (("\n".join(words[start : start + _WORDS_A_LINE]),) for start in range(0, len(words), _WORDS_A_LINE))


def shortest(row: Row, differs: Callable[[Row], bool]) -> Row:
    """The row, less every stretch of characters without which it still differs."""
    for index in range(len(row)):
        step = len(row[index]) // 2
        while step:
            start = 0
            while start < len(text := row[index]):
                shorter = (*row[:index], text[:start] + text[start + step :], *row[index + 1 :])
                if shorter[index].strip() and differs(shorter):
                    row = shorter
                else:
                    start += step
            step //= 2
    return row
