"""Telling whether the ONNX side of a verification is a path or is on the Hub."""

import os
from pathlib import Path

from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.errors import OnnxproofError
from onnxproof.detection.listing import Listing
from onnxproof.detection.local import nearest_path, suggest_path
from onnxproof.detection.locate import locate

_HUB_STARTS = ("hf://", "huggingface.co/", "hf.co/")


def list_hub_graphs(onnx: str | os.PathLike[str], hub: HubOptions) -> Listing | None:
    """The Hub repository that `onnx` names. None for a path, even a mistyped one, whose name must not leave here."""
    text = os.fspath(onnx)
    if not text.strip() or "\0" in text:
        raise OnnxproofError("The name of the ONNX model is empty or unusable. Give a file, a folder or a Hub name.")
    if not isinstance(onnx, str) or os.path.lexists(text):
        return None
    if "://" not in text and not text.startswith(_HUB_STARTS):
        if text.count("/") != 1 or text.startswith(("/", ".", "~")) or text.lower().endswith(("/", ".onnx", "/onnx")):
            return None
        if nearest_path(Path(text).parent, cutoff=0.8):
            advice = suggest_path(Path(text)) or "Check the path."
            raise OnnxproofError(f"{text} does not exist. {advice} For the Hub's model of that name, write hf://{text}")
    return locate(text, hub)
