"""Texts, one to a line: plain, or as JSON Lines."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onnxproof.cases.readers.columns import text_columns
from onnxproof.cases.readers.decoding import read_text
from onnxproof.cases.readers.intake import Intake
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.samples import TextSample

_MOST_CHARACTERS = 100_000
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")


def read_lines(path: Path, name: str, intake: Intake) -> None:
    for line, text in _lines(path, intake):
        add_texts(path, name, line, [text], intake)


def read_json_lines(path: Path, name: str, intake: Intake) -> None:
    keys: dict[str, None] = {}
    for line, text in _lines(path, intake):
        where = f"{path}, line {line}"
        record = _record(text, where)
        if isinstance(record, dict):
            chosen = [list(record)[index] for index in text_columns(list(record), where)]
            keys[" and ".join(chosen)] = None
            record = [record[key] for key in chosen]
        texts: list[Any] = record if isinstance(record, list) else [record]
        if len(texts) not in (1, 2) or not all(isinstance(each, str) for each in texts):
            raise OnnxproofError(f'{where}, holds neither a text nor a pair of texts. Write {{"text": "..."}}.')
        add_texts(path, name, line, texts, intake)
    if keys:
        intake.notes.append(f"The texts of {name} are those under {', or '.join(keys)}.")


def add_texts(path: Path, name: str, line: int, texts: Sequence[str], intake: Intake) -> None:
    """One text, or the two of a pair."""
    first, *second = texts = [text.strip() for text in texts]
    if not all(texts):
        raise OnnxproofError(f"{path}, line {line}, has an empty text. Fill it in, or remove that line.")
    if max(map(len, texts)) > _MOST_CHARACTERS:
        raise OnnxproofError(f"{path}, line {line}, has a text of over {_MOST_CHARACTERS:,} characters. Shorten it.")
    if any(map(_HALF_A_CHARACTER.search, texts)):
        raise OnnxproofError(f"{path}, line {line}, has half of a character, such as a cut emoji. Remove it.")
    intake.add(path, TextSample(name, line, first, second[0] if second else None))


def _lines(path: Path, intake: Intake) -> Iterator[tuple[int, str]]:
    for line, text in enumerate(read_text(path, intake).split("\n"), 1):
        if stripped := text.strip():
            yield line, stripped


def _record(text: str, where: str) -> object:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        cause = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else first_line(error, 80)
        raise OnnxproofError(f"{where}, is not valid JSON ({cause}). Put one whole record on each line.") from error
