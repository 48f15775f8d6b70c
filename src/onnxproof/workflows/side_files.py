"""The files that go beside the graphs."""

import json
import shutil
from pathlib import Path

from onnxproof.core import graph_names as names
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.json_files import read_json_object
from onnxproof.detection.side_files import side_files
from onnxproof.sources.readable_folder import as_plain_utf8

_JS_CONFIG, _JS_EXTERNAL_DATA = "transformers.js_config", "use_external_data_format"


def copy_side_files(checkpoint: Checkpoint, folder: Path) -> None:
    """As they are, since older libraries cannot read what newer ones save. Only an encoding is mended."""
    for name in side_files(checkpoint):
        assert checkpoint.folder
        source, target = checkpoint.folder / name, folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if (mended := as_plain_utf8(source)) is not None:
            target.write_bytes(mended)
        else:
            shutil.copyfile(source, target)


def declare_external_data(folder: Path) -> None:
    """transformers.js fetches a data file only if config.json says that there is one, and fails if there is none."""
    data_files = sorted((folder / names.HUB_GRAPH_FOLDER).glob(f"*.onnx{names.DATA_SUFFIX}"))
    path = folder / "config.json"
    config = read_json_object(path) if path.exists() else {}
    if data_files or _JS_EXTERNAL_DATA in config.get(_JS_CONFIG, {}):
        chunks = {file.name.removesuffix(names.DATA_SUFFIX): 1 for file in data_files}
        config[_JS_CONFIG] = config.get(_JS_CONFIG, {}) | {_JS_EXTERNAL_DATA: chunks}
        path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
