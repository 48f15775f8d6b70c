"""A checkpoint as its library should see it: JSON in plain UTF-8, and large weights in float32."""

import tempfile
from pathlib import Path

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.json_files import as_plain_utf8
from onnxproof.detection.side_files import side_file_paths
from onnxproof.sources.widened_weights import widen, worth_widening

ADAPTER_FOLDER = "adapter"


def readable_folder(checkpoint: Checkpoint, scratch: Path) -> Path:
    """The checkpoint's folder, or a folder of links to it in which some files are replaced."""
    own = _own_folder(checkpoint, scratch)
    return _on_its_base(checkpoint, checkpoint.base, own, scratch) if checkpoint.base else own


def _on_its_base(adapter: Checkpoint, base: Checkpoint, own: Path, scratch: Path) -> Path:
    """The base's weights with the side files of both. Libraries fetch a base by themselves if they see the adapter."""
    view, inherited = Path(tempfile.mkdtemp(dir=scratch)), _own_folder(base, scratch)
    links = {name: inherited / name for name in base.files if name in base.weights or ".index." in name}
    links |= {name: own / name for name in adapter.weights[1:]}  # the later stages of a sentence-transformers model
    for name, path in side_file_paths(adapter).items():
        links[name] = (own if adapter.folder and path == adapter.folder / name else inherited) / name
    for name, target in (links | {ADAPTER_FOLDER: own}).items():
        (view / name).parent.mkdir(parents=True, exist_ok=True)
        (view / name).symlink_to(target.absolute(), target.is_dir())
    return view


def _own_folder(checkpoint: Checkpoint, scratch: Path) -> Path:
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
