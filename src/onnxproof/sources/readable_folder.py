"""A checkpoint as its library should see it: JSON in plain UTF-8, and large weights in float32."""

import json
import tempfile
from pathlib import Path

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.sources.widened_weights import widen, worth_widening


def as_plain_utf8(path: Path) -> bytes | None:
    """The same text in UTF-8 without a mark. None if the file is so already, or is not JSON."""
    if path.suffix != ".json":
        return None
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return None if encoding == "utf-8" else path.read_bytes().decode(encoding, errors="replace").encode()


def readable_folder(checkpoint: Checkpoint, scratch: Path) -> Path:
    """The checkpoint's folder, or a folder of links to it in which some files are replaced."""
    folder = checkpoint.folder
    assert folder
    present = [name for name in checkpoint.files if (folder / name).is_file()]
    mended = {name: text for name in present if (text := as_plain_utf8(folder / name)) is not None}
    widened = checkpoint.weights if worth_widening([folder / name for name in checkpoint.weights], scratch) else ()
    if not mended and not widened:
        return folder
    view = Path(tempfile.mkdtemp(dir=scratch))
    for name in present:
        (view / name).parent.mkdir(parents=True, exist_ok=True)
        if name in mended:
            (view / name).write_bytes(mended[name])
        elif name in widened:
            widen(folder / name, view / name)
        else:
            (view / name).symlink_to((folder / name).resolve())
    return view
