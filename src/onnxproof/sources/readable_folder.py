"""Checkpoints whose JSON files were saved with a byte order mark, or as UTF-16."""

import json
from pathlib import Path


def as_plain_utf8(path: Path) -> bytes | None:
    """The same text in UTF-8 without a mark. None if the file is so already, or is not JSON."""
    if path.suffix != ".json":
        return None
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return None if encoding == "utf-8" else path.read_bytes().decode(encoding, errors="replace").encode()


def readable_folder(folder: Path, files: tuple[str, ...], scratch: Path) -> Path:
    """The libraries read only plain UTF-8. Where a JSON file is otherwise, link the folder, with that file mended."""
    present = [name for name in files if (folder / name).is_file()]
    mended = {name: text for name in present if (text := as_plain_utf8(folder / name)) is not None}
    if not mended:
        return folder
    view = scratch / "checkpoint"
    for name in present:
        (view / name).parent.mkdir(parents=True, exist_ok=True)
        (view / name).unlink(missing_ok=True)
        if name in mended:
            (view / name).write_bytes(mended[name])
        else:
            (view / name).symlink_to((folder / name).resolve())
    return view
