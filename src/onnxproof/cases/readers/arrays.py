"""Saved arrays: NumPy's and safetensors files, ONNX's test data folders, and Polygraphy's JSON."""

import base64
import io
import re
import zipfile
from pathlib import Path

import numpy as np
from numpy.lib import format as npy_format

from onnxproof.cases.readers.intake import MIB, Intake, require_content
from onnxproof.comparison.arrays import read_arrays
from onnxproof.core.case import Array, Arrays, ArraySample
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.json_files import read_json

_TEST_INPUT = re.compile(r"input_(\d+)\.pb", re.IGNORECASE)
_MOST_JSON_BYTES = 256 * MIB
_NPY, _NPZ = "\x93NUMPY", "PK\x03\x04"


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


def _unpacked_size(archive: zipfile.ZipFile) -> int:
    return sum(member.file_size for member in archive.infolist())


def _read(path: Path, intake: Intake) -> Arrays:
    require_content(path)
    try:
        with zipfile.ZipFile(path) as archive:
            size = _unpacked_size(archive)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):  # not packed, or damaged, as reading it will say
        size = 0
    intake.reserve(path, max(size, path.stat().st_size))
    if path.suffix.lower() == ".pb":
        from onnxproof.comparison.container_files import read_value  # imports onnx, which the others do without

        return read_value(path)
    # Copied, since each mapped file holds a descriptor open.
    return {name: array.copy() for name, array in read_arrays(path).items()}


def read_polygraphy(path: Path, name: str, intake: Intake) -> None:
    """Reads what Polygraphy's `--save-inputs` writes: one object for each run, each array an encoded file."""
    require_content(path, _MOST_JSON_BYTES)
    content = read_json(path)
    runs = content if isinstance(content, list) else [content]
    intake.require_room(path, len(runs))
    for number, run in enumerate(runs, 1):
        if not isinstance(run, dict) or not run or not any(isinstance(each, dict | list) for each in run.values()):
            raise OnnxproofError(f"{path} holds no arrays by input name. Texts go in a .txt, .jsonl or .csv file.")
        if "lst" in run:
            raise OnnxproofError(f"{path} holds Polygraphy's outputs. Give the file that --save-inputs wrote.")
        arrays = {key: _array(path, f"{key} in run {number} of {path}", value, intake) for key, value in run.items()}
        intake.add(path, ArraySample(f"{name}:{number}" if len(runs) > 1 else name, arrays))


def _array(path: Path, where: str, value: object, intake: Intake) -> Array:
    while isinstance(value, dict) and "values" in value:  # a lazy array, under any of its class names
        value = value["values"]
    if isinstance(value, dict) and "tensor" in value:
        raise OnnxproofError(f"{where} is a pickled PyTorch tensor, which is never read. Save NumPy arrays instead.")
    try:
        if isinstance(value, dict):
            return _decoded(path, value["array"], intake)
        return np.asarray(value)
    except OnnxproofError:
        raise
    except Exception as error:  # a damaged header surfaces as anything from SyntaxError to zlib.error
        raise OnnxproofError(f"{where} is not an array of numbers ({first_line(error, 80)}). Save it again.") from error


def _decoded(path: Path, text: str, intake: Intake) -> Array:
    """One encoded array. Early releases wrote latin-1 in place of base64, and .npz in place of .npy."""
    data = text.encode("latin-1") if text.startswith((_NPY, _NPZ)) else base64.b64decode(text, validate=True)
    if not data.startswith(_NPZ.encode()):
        intake.reserve(path, len(data))
        return npy_format.read_array(io.BytesIO(data), allow_pickle=False)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        intake.reserve(path, _unpacked_size(archive))
        with archive.open(archive.infolist()[0]) as member:
            return npy_format.read_array(member, allow_pickle=False)
