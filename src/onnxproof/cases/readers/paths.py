"""Finds the reader for each file or folder that the user names."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path

from onnxproof.cases.readers.arrays import is_test_input, read_array_file, read_polygraphy, read_test_data_set
from onnxproof.cases.readers.intake import Intake
from onnxproof.cases.readers.media import AUDIO_SUFFIXES, IMAGE_SUFFIXES, read_audio, read_image, reserve_image
from onnxproof.cases.readers.tables import read_table
from onnxproof.cases.readers.texts import read_json_lines, read_lines
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.text import some_of

_READERS: dict[str, Callable[[Path, str, Intake], None]] = {
    **dict.fromkeys((".npz", ".npy", ".safetensors", ".pb"), read_array_file),
    ".json": read_polygraphy,
    ".txt": read_lines,
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_lines),
    **dict.fromkeys((".csv", ".tsv"), read_table),
    **dict.fromkeys(AUDIO_SUFFIXES, read_audio),
    **dict.fromkeys(IMAGE_SUFFIXES, read_image),
}
_CONVERSIONS = {
    **dict.fromkeys((".m4a", ".aac", ".wma", ".webm"), "WAV or FLAC"),
    **dict.fromkeys((".heic", ".heif", ".avif", ".jxl", ".svg"), "PNG or JPEG"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".parquet"), "CSV"),
    **dict.fromkeys((".pt", ".pth", ".pkl", ".pickle"), ".npz or .safetensors"),
}
_MEDIA = (*AUDIO_SUFFIXES, *IMAGE_SUFFIXES)
_OTHER_MEDIA = [suffix for suffix, wanted in _CONVERSIONS.items() if wanted in ("WAV or FLAC", "PNG or JPEG")]
_LITTER = re.compile(r"\..*|~\$.*|__MACOSX|@eaDir|(eh)?thumbs\.db|desktop\.ini|Icon\r", re.IGNORECASE)
_MOST_ENTRIES = 10_000


def read_paths(paths: Iterable[str | os.PathLike[str]], columns: Sequence[str] = ()) -> Intake:
    intake = Intake(columns)
    for path in dict.fromkeys(Path(each).expanduser() for each in paths):
        try:
            if path.is_dir():
                _read_folder(path, intake)
            else:
                _read_files({path.name: path}, intake)
        except OSError as error:
            raise OnnxproofError(f"Cannot read {error.filename or path}: {error.strerror}. Check the path.") from error
    return intake


def _read_files(files: dict[str, Path], intake: Intake) -> None:
    for path in files.values():
        _require_readable(path)
        if path.suffix.lower() in IMAGE_SUFFIXES:
            reserve_image(path, intake)
    for name, path in files.items():
        before = len(intake.samples)
        _READERS[path.suffix.lower()](path, name, intake)
        if len(intake.samples) == before:
            raise OnnxproofError(f"{path} holds no samples. Add some, or leave it out.")


def _require_readable(path: Path) -> None:
    suffix = path.suffix.lower()
    if not path.exists():
        hint = " Shapes go after --input-shapes." if re.search(r":(\[.*\]|[\dx]+)$", str(path)) else ""
        raise OnnxproofError(f"The input file {path} does not exist. Check the path.{hint}")
    if not path.is_file():
        raise OnnxproofError(f"{path} is a pipe or a device. Save its content to a file.")
    if suffix in _CONVERSIONS:
        raise OnnxproofError(f"{path} is in a format that onnxproof does not read. Save it as {_CONVERSIONS[suffix]}.")
    if suffix not in _READERS:
        raise OnnxproofError(f"{path} is no known kind of input. Give a folder, or one of: {', '.join(_READERS)}.")


def _read_folder(folder: Path, intake: Intake) -> None:
    entries = list(islice(_entries(folder), _MOST_ENTRIES + 1))
    if len(entries) > _MOST_ENTRIES:
        raise OnnxproofError(f"{folder} holds over {_MOST_ENTRIES:,} files and folders. Give a part of them.")
    files = sorted((path for path in entries if not path.is_dir()), key=lambda path: _natural_order(path, folder))

    def name(path: Path) -> str:
        return f"{folder.resolve().name}/{path.relative_to(folder).as_posix()}".removesuffix(".")

    # Beside test data lie a model and its outputs, and beside images or audio their labels.
    if tensors := list(filter(is_test_input, files)):
        for parent, group in groupby(tensors, key=lambda path: path.parent):
            read_test_data_set(list(group), name(parent), intake)
        return
    media = [path for path in files if path.suffix.lower() in (*_MEDIA, *_OTHER_MEDIA)]
    chosen = media or [path for path in files if path.suffix.lower() in (*_READERS, *_CONVERSIONS)]
    if not chosen:
        raise OnnxproofError(f"{folder} holds no images, audio, texts or arrays. Check the path.")
    intake.require_room(folder, len(chosen))
    _read_files({name(path): path for path in chosen}, intake)
    if others := [name(path) for path in sorted(set(files) - set(chosen))]:
        intake.notes.append(f"Not read as samples: {some_of(others)}.")


def _entries(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, except back up the tree."""
    parents = (*parents, folder.resolve())
    for path in folder.iterdir():
        if not _LITTER.fullmatch(path.name):
            yield path
            if path.is_dir() and path.resolve() not in parents:
                yield from _entries(path, parents)


def _natural_order(path: Path, folder: Path) -> tuple[str, ...]:
    """Folder by folder, with 2 before 10."""
    parts = (path.parent.relative_to(folder).as_posix(), path.name.casefold(), path.name)
    return tuple(re.sub(r"\d+", lambda digits: digits[0].zfill(20), part) for part in parts)
