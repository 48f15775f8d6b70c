"""Texts in CSV and TSV files, as spreadsheets, pandas, R and data sets write them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from onnxproof.cases.readers.columns import NAMING_ADVICE, names_texts, text_columns
from onnxproof.cases.readers.intake import Intake
from onnxproof.cases.readers.texts import add_texts, note_empty, read_text
from onnxproof.core.errors import OnnxproofError

Row = tuple[int, list[str]]  # the line where it starts, and its cells

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20
_EXCEL_HINT = re.compile(r'\A"?sep=.*', re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line: int
    names: list[str]
    has_title: bool


def read_table(path: Path, name: str, intake: Intake) -> None:
    text = _EXCEL_HINT.sub("", read_text(path, intake))
    header = _find_header(path, text, intake.columns)
    columns = text_columns(header.names, intake.columns, f"{path}, line {header.line}")
    rows = _data_rows(path, text, header, intake)
    if _has_row_numbers(rows, header, columns[0]):
        rows = [(line, cells[1:]) for line, cells in rows]
        intake.notes.append(f"The rows of {name} start with a number that the header has no name for.")
    empty = []
    for line, cells in rows:
        if any(cells[len(header.names) :]):
            raise OnnxproofError(
                f"{path}, line {line}, has {len(_trimmed(cells))} cells, and the header has {len(header.names)}. "
                f"Put quotes around a text that holds {header.delimiter!r}, or give each column a name."
            )
        if not add_texts(path, name, line, [cells[index] if index < len(cells) else "" for index in columns], intake):
            empty.append(line)
    note_empty(name, empty, intake)
    title = f", below the header in line {header.line}" if header.has_title else ""
    chosen = " and ".join(header.names[index] for index in columns)
    intake.notes.append(f"The texts of {name} are those under {chosen}{title}.")


def _data_rows(path: Path, text: str, header: _Header, intake: Intake) -> list[Row]:
    """Many TSV files have no quoting, so that a quote in one text would swallow the lines up to the next quote."""

    def read(quoted: bool) -> list[Row]:  # files that were joined repeat their header
        rows = _rows(path, text, header.delimiter, quoted)
        return [(line, cells) for line, cells in rows if line > header.line and _trimmed(cells) != header.names]

    if header.delimiter != "\t":
        return read(quoted=True)
    lines = read(quoted=False)
    with suppress(OnnxproofError):
        rows = read(quoted=True)
        if len(rows) == len(lines) or any(len(cells) < len(header.names) for _, cells in lines):
            return rows
    intake.notes.append(f"Each line of {path.name} was read as one row, with its quotes as part of the texts.")
    return lines


def _has_row_numbers(rows: Sequence[Row], header: _Header, column: int) -> bool:
    """As R writes them. A delimiter too many in each row looks alike, but leaves no number in the place of the text."""
    return bool(rows) and all(
        len(cells) > len(header.names) and cells[0].isdecimal() and not re.search(r"[^\d.+-]", cells[column])
        for _, cells in rows
    )


def _find_header(path: Path, text: str, chosen: Sequence[str]) -> _Header:
    """The header, under the delimiter that splits it into most names, which the texts below cannot upset."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    headers = [header for each in dict.fromkeys(usual + _DELIMITERS) if (header := _header(path, text, each, chosen))]
    if not headers:
        start = text.strip().partition("\n")[0][:60]
        wanted = f"a column {chosen[0]}" if chosen else "a column of texts"
        advice = "Check --column." if chosen else NAMING_ADVICE
        raise OnnxproofError(f"{path} has no header that names {wanted}: it starts with {start!r}. {advice}")
    return max(headers, key=lambda header: len(header.names))


def _header(path: Path, text: str, delimiter: str, chosen: Sequence[str]) -> _Header | None:
    widest_above = 0
    with suppress(OnnxproofError):  # quotes make no sense with the wrong delimiter
        for line, cells in islice(_rows(path, text, delimiter), _MOST_TITLE_ROWS):
            filled = sum(map(bool, cells))
            # Below a row as wide as itself, it is data that happens to hold a word such as "text".
            if any(names_texts(cell, chosen) for cell in cells) and widest_above < max(filled, 2):
                return _Header(delimiter, line, _trimmed(cells), has_title=widest_above > 0)
            widest_above = max(widest_above, filled)
    return None


def _rows(path: Path, text: str, delimiter: str, quoted: bool = True) -> Iterator[Row]:
    """Each row that is not empty."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise OnnxproofError(
            f"{path}, line {line}, has a quote that is not closed at the end of its cell ({error}). "
            "Put quotes around the whole cell, and double those inside it."
        ) from error


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]
