"""Small checkpoint folders, written without any framework."""

import io
import json
import zipfile

import numpy as np
from safetensors.numpy import save

from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.text import silent
from onnxproof.detection.detect import detect_checkpoint
from onnxproof.detection.fetch import fetch

SAFETENSORS = save({"weight": np.arange(64, dtype=np.float32)})
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1000\n"
BERT = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
PLAIN = {"config.json": BERT, "model.safetensors": SAFETENSORS}
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")
SHARDED = {
    "config.json": BERT,
    "model.safetensors.index.json": {"weight_map": {"a": SHARDS[0], "b": SHARDS[1]}},
    **dict.fromkeys(SHARDS, SAFETENSORS),
}
CUSTOM = {
    "config.json": {
        "model_type": "homemade",
        "architectures": ["Homemade"],
        "auto_map": {"AutoModelForMaskedLM": "modeling_homemade.Homemade"},
    },
    "model.safetensors": SAFETENSORS,
    "modeling_homemade.py": "from .layers import Block\nraise SystemExit('ran')\n",
    "layers.py": "from . import (kernels)\n",
    "kernels.py": "",
}
SENTENCE = {
    "config.json": {"model_type": "mpnet", "architectures": ["MPNetForMaskedLM"]},
    "model.safetensors": SAFETENSORS,
    "config_sentence_transformers.json": {},
    "modules.json": [
        {"path": "", "type": "sentence_transformers.models.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
        {"path": "2_Dense", "type": "sentence_transformers.models.Dense"},
    ],
    "1_Pooling/config.json": {},
    "2_Dense/config.json": {},
    "2_Dense/model.safetensors": SAFETENSORS,
}


def torch_archive():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("archive/data.pkl", b"\x80\x02}." * 100)
    return buffer.getvalue()


def as_bytes(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode()


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return folder


def stubs(*names):
    return dict.fromkeys(names, b"")


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


def fetched(model, progress=silent, framework=None, **options):
    hub = HubOptions(**options)
    return fetch(detect_checkpoint(model, hub, framework=framework, progress=progress), hub, progress)
