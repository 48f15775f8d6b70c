"""Saved arrays: NumPy's and safetensors files, and ONNX's test data folders."""

import re
import zipfile
from pathlib import Path

from onnxproof.cases.readers.intake import Intake, require_content
from onnxproof.comparison.array_files import read_arrays
from onnxproof.core.case import Arrays
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.samples import ArraySample

_TEST_INPUT = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)


def read_array_file(path: Path, name: str, intake: Intake) -> None:
    arrays = _read(path, intake)
    unnamed = list(arrays) in ([path.stem], [f"arr_{index}" for index in range(len(arrays))])
    intake.add(path, ArraySample(name, arrays, unnamed))


def is_test_input(path: Path) -> bool:
    return bool(_TEST_INPUT.fullmatch(path.name))


def read_test_data_set(files: list[Path], name: str, intake: Intake) -> None:
    """`files` are the `input_N.pb` of one folder, in order."""
    folder = files[0].parent
    arrays: Arrays = {}
    for index, path in enumerate(files):
        if path.stem.lower() != f"input_{index}":
            raise OnnxproofError(f"{folder} has {path.name} and no input_{index}.pb. Copy the folder again.")
        arrays |= _read(path, intake)
    if len(arrays) < len(files):
        raise OnnxproofError(f"{folder} holds two tensors of the same name. Give each its input's name, or none.")
    intake.add(folder, ArraySample(name, arrays, positional=list(arrays) == [path.stem for path in files]))


def unpacked_size(archive: zipfile.ZipFile) -> int:
    return sum(member.file_size for member in archive.infolist())


def _read(path: Path, intake: Intake) -> Arrays:
    require_content(path)
    try:
        with zipfile.ZipFile(path) as archive:
            size = unpacked_size(archive)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):  # not packed, or damaged, as reading it will say
        size = 0
    intake.reserve(path, max(size, path.stat().st_size))
    # Copied, since each mapped file holds a descriptor open.
    return {name: array.copy() for name, array in read_arrays(path).items()}
