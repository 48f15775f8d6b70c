"""Reading JSON as editors, Windows and interrupted downloads leave it."""

import json
from pathlib import Path
from typing import Any

from onnxproof.core.errors import OnnxproofError, first_line

LFS_POINTER = b"version https://git-lfs."


def lfs_pointer_error(path: Path) -> OnnxproofError:
    return OnnxproofError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in that clone.")


def read_json(path: Path) -> Any:
    """The value in a JSON file: UTF-8, -16 or -32, with or without a byte order mark."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise OnnxproofError(f"Cannot read {path}: {error.strerror}.") from error
    if content.startswith(LFS_POINTER):
        raise lfs_pointer_error(path)
    if not content.strip():
        raise OnnxproofError(f"{path} is empty, and should hold JSON. Copy or download it again.")
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        raise OnnxproofError(f"{path} is not valid JSON: {problem}. Correct it, or copy it again.") from error
    except UnicodeDecodeError as error:
        raise OnnxproofError(f"{path} is not Unicode text (byte {error.start}). Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise OnnxproofError(f"{path} is not usable JSON: {first_line(error, 80)}. Copy it again.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    """Like `read_json`, for a file that must hold an object, as every config does."""
    value = read_json(path)
    if not isinstance(value, dict):
        raise OnnxproofError(f"{path} should hold a JSON object, in braces. Correct it, or copy it again.")
    return value


def read_json_object_if_present(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.exists() else {}


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def as_plain_utf8(path: Path) -> bytes | None:
    """The same text in UTF-8 without a mark. None if the file is so already, or is not JSON."""
    if path.suffix != ".json":
        return None
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return None if encoding == "utf-8" else path.read_bytes().decode(encoding, errors="replace").encode()
