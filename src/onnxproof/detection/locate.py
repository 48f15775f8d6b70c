"""Tells a path from a Hub name, without asking the Hub."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from onnxproof.core.checkpoint import HubLocation, HubOptions
from onnxproof.core.errors import OnnxproofError
from onnxproof.detection.listing import Listing, clean_subfolder, holds_checkpoint, is_model_file, joined
from onnxproof.detection.local import entry_names, list_local, nearest_path, suggest_path

_REPO = r"(?:\w[\w.-]*/)??\w[\w.-]*"
_HUB_URL = re.compile(
    rf"(?:hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)(?P<repo>{_REPO})"
    r"(?:/(?P<view>tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/?#]+)(?P<path>/[^?#]*)?)?/?(?:[?#].*)?",
    re.ASCII,
)
# As huggingface_hub's file system writes it: hf://owner/name@revision/path.
_HUB_PATH = re.compile(
    r"hf://(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>refs/pr/\d+|[^/]+))?(?P<path>/.*)?", re.ASCII
)
_HUB_STARTS = ("hf://", "huggingface.co/", "hf.co/")


def locate(model: str | os.PathLike[str], hub: HubOptions) -> Listing:
    """List the model that a path, a Hub name or a Hub URL stands for."""
    text = os.fspath(model)
    if not text.strip() or "\0" in text:
        raise OnnxproofError("The model's name is empty or unusable. Give a folder, a weights file or a Hub name.")
    # Path.expanduser raises for an unknown user, and a folder may really be called `~old`.
    path = Path(os.path.expanduser(text))  # noqa: PTH111
    if os.path.lexists(path):
        return list_local(path, hub.subfolder)
    location, chosen = _hub_location(text.strip(), hub) if isinstance(model, str) else (None, None)
    if location is None:
        raise OnnxproofError(f"{text} does not exist. {suggest_path(path) or 'Check the path.'}")

    from onnxproof.detection.hub import list_hub

    return list_hub(location, chosen, hub)


def _hub_location(text: str, hub: HubOptions) -> tuple[HubLocation | None, str | None]:
    """Where the text points on the Hub, and the weights file if it names one."""
    if url := _HUB_URL.fullmatch(text) or _HUB_PATH.fullmatch(text):
        inside, chosen = clean_subfolder(unquote(url["path"] or "")), None
        parent, _, name = inside.rpartition("/")
        names_a_file = url["view"] in ("blob", "resolve") if url.re is _HUB_URL else is_model_file(name)
        if names_a_file:
            inside = parent
            chosen = name if is_model_file(name) else None
            if chosen and inside == "onnx":
                inside, chosen = "", joined(inside, chosen)
        revision = hub.revision or unquote(url["revision"] or "main")
        return HubLocation(url["repo"].removesuffix(".git"), revision, clean_subfolder(hub.subfolder) or inside), chosen
    if "://" in text:
        raise OnnxproofError(f"{text} is not the URL of a model on the Hub. Download it, and give its folder.")
    if not re.fullmatch(_REPO, text, re.ASCII) or is_model_file(text) or text.endswith(".json"):
        return None, None
    if _resembles_local_model(Path(text)):
        raise _mistyped_path(text)
    return HubLocation(text, hub.revision or "main", clean_subfolder(hub.subfolder)), None


def _resembles_local_model(path: Path) -> bool:
    """Whether a checkpoint lies near the path. Exports do not count: they are often named after a Hub model."""
    nearest = nearest_path(path, cutoff=0.8)
    if nearest and abs(len(str(nearest)) - len(str(path))) <= 2 and _is_checkpoint(nearest):
        return True
    if len(path.parts) == 1:
        return False
    return _is_checkpoint(path.parent) or any(_is_checkpoint(path.parent / name) for name in entry_names(path.parent))


def _is_checkpoint(folder: Path) -> bool:
    names = entry_names(folder)
    return holds_checkpoint(names) or any(name.startswith("checkpoint-") for name in names)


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
            raise _mistyped_path(text)
    return locate(text, hub)


def _mistyped_path(text: str) -> OnnxproofError:
    advice = suggest_path(Path(text)) or "Check the path."
    return OnnxproofError(f"{text} does not exist. {advice} For the Hub's model of that name, write hf://{text}")
