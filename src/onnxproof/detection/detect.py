"""Where a model is, and its framework, library and task, with the evidence for each.

A path is told from a Hub name without asking the Hub.
"""

import os
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from onnxproof.core.checkpoint import Checkpoint, Evidence, Framework, HubLocation, HubOptions, Library
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.tasks import canonical_task, task_for
from onnxproof.core.text import Progress, silent
from onnxproof.detection.files import check_weights_file, choose_weights
from onnxproof.detection.library import (
    FRAMEWORK_OF_LIBRARY,
    WeightsNotFoundError,
    canonical_framework,
    canonical_library,
    framework_of,
    library_of,
)
from onnxproof.detection.listing import (
    Listing,
    clean_subfolder,
    entry_names,
    holds_checkpoint,
    is_model_file,
    joined,
    list_local,
    nearest_path,
    suggest_path,
)
from onnxproof.detection.task import task_of
from onnxproof.detection.torch_files import SUFFIXES, content_of

_GIVEN = "given by the user"
_PLAIN_FILE = re.compile(r"(?P<script>.+\.py)(?::(?P<function>\w*))?|.+\.pt2", re.IGNORECASE)
_REPO = r"(?:\w[\w.-]*/)??\w[\w.-]*"
_HUB_URL = re.compile(
    rf"(?:hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)(?P<repo>{_REPO})"
    r"(?:/(?P<view>tree|blob|resolve)/(?P<revision>refs/pr/\d+|[^/?#]+)(?P<path>/[^?#]*)?)?/?(?:[?#].*)?",
    re.ASCII,
)
# As huggingface_hub's file system writes it: hf://[models/]owner/name@revision/path.
_HUB_PATH = re.compile(
    r"hf://(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>refs/pr/\d+|[^/]+))?(?P<path>/.*)?", re.ASCII
)
_OTHER_REPO = re.compile(r"hf://(datasets|spaces|buckets|kernels)/")
_HUB_STARTS = ("hf://", "huggingface.co/", "hf.co/")


def detect_checkpoint(
    model: str | os.PathLike[str],
    hub: HubOptions,
    *,
    framework: str | None = None,
    library: str | None = None,
    task: str | None = None,
    progress: Progress = silent,
) -> Checkpoint:
    """Look at a folder, a weights file, a Hub name or a Hub URL. Only small JSON files are read or downloaded."""
    given_framework = canonical_framework(framework) if framework else None
    given_library = canonical_library(library) if library else None
    given_task = canonical_task(task) if task and task.strip().lower() != "auto" else None

    if named := plain_file(model):
        return _detect_plain(os.fspath(model), named)
    listing = locate(model, hub, progress)
    if given_framework:
        found_framework, framework_reason = given_framework, _GIVEN
    elif given_library in FRAMEWORK_OF_LIBRARY:
        found_framework = FRAMEWORK_OF_LIBRARY[given_library]
        framework_reason = f"it follows from the library given, {given_library}"
    else:
        found_framework, framework_reason = framework_of(listing)
    found_library, library_reason = (given_library, _GIVEN) if given_library else library_of(listing, found_framework)
    found_task, task_reason = (given_task, _GIVEN) if given_task else task_of(listing, found_library)
    if task and given_task == "feature-extraction" and found_library == "transformers":
        found_task = task_for(task, listing.config())
    weights = choose_weights(listing, found_framework, found_library)
    why = Evidence("framework", framework_reason), Evidence("library", library_reason), Evidence("task", task_reason)
    return Checkpoint(
        source=os.fspath(model),
        framework=found_framework,
        library=found_library,
        task=found_task,
        has_given_task=bool(given_task),
        weights=weights.files,
        evidence=(*listing.evidence, *why),
        files=listing.files,
        folder=listing.folder,
        variant=weights.variant,
        commit=listing.commit,
        location=listing.location,
    )


def detect_framework(model: str | os.PathLike[str], hub: HubOptions, *, framework: str | None = None) -> Framework:
    """The framework alone, from file names. With `framework` given, the model is not looked at."""
    return canonical_framework(framework) if framework else framework_of(locate(model, hub))[0]


def detect_library(model: str | os.PathLike[str], hub: HubOptions) -> Library:
    """The library alone, which configs show even where there are no weights."""
    listing = locate(model, hub)
    try:
        return library_of(listing, framework_of(listing)[0])[0]
    except WeightsNotFoundError as error:
        library = library_of(listing, "pt")[0]
        if library == "torch":
            raise OnnxproofError(
                f"{listing.name} has no config.json and no weights, so its library is unknown. "
                "Specify it with --library-name (library_name= in Python)."
            ) from error
        return library


@dataclass(frozen=True)
class PlainFile:
    """A PyTorch model that is one file: `file.py:function`, a `.pt2` program, TorchScript or a pickled module."""

    path: Path
    function: str | None  # None for all but the first


def plain_file(model: str | os.PathLike[str]) -> PlainFile | None:
    text = os.fspath(model)
    match = _PLAIN_FILE.fullmatch(text)
    if "://" in text or "\0" in text:
        return None
    if match is None:
        path = Path(os.path.expanduser(text)).absolute()  # noqa: PTH111
        holds_code = (
            path.suffix.lower() in SUFFIXES and path.is_file() and content_of(path) in ("torchscript", "module")
        )
        return PlainFile(path, None) if holds_code else None
    # Path.expanduser raises for an unknown user.
    path = Path(os.path.expanduser(match["script"] or text)).absolute()  # noqa: PTH111
    return None if path.is_dir() else PlainFile(path, (match["function"] or "") if match["script"] else None)


def _detect_plain(source: str, named: PlainFile) -> Checkpoint:
    """The checkpoint of a plain file, which is neither imported nor unpickled."""
    path, is_program = named.path, named.function is None
    if not path.is_file():
        raise OnnxproofError(f"{path} does not exist. {suggest_path(path) or 'Check the path.'}")
    if named.function == "":
        raise OnnxproofError(f"{path} is Python code. Name the function that returns the module: {path.name}:FUNCTION")
    is_program = is_program and path.suffix.lower() == ".pt2"
    if is_program:
        check_weights_file(path)
        if not zipfile.is_zipfile(path):
            raise OnnxproofError(f"{path} is not an archive of torch.export.save. Save the program again.")
    reason = "a .pt2 file holds a program of torch.export" if is_program else f"{named.function} gives a PyTorch module"
    if named.function is None and not is_program:
        reason = f"the file holds {'TorchScript' if content_of(path) == 'torchscript' else 'a pickled PyTorch module'}"
    evidence = (
        Evidence("source", f"the local file {path}"),
        Evidence("framework", reason),
        Evidence("library", "no other library describes it"),
        Evidence("task", "a plain module needs none"),
    )
    weights = () if named.function else (path.name,)
    return Checkpoint(source, "pt", "torch", None, weights, evidence, (path.name,), path.parent)


def locate(model: str | os.PathLike[str], hub: HubOptions, progress: Progress = silent) -> Listing:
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

    return list_hub(location, chosen, hub, progress)


def _hub_location(text: str, hub: HubOptions) -> tuple[HubLocation | None, str | None]:
    """Where the text points on the Hub, and the weights file if it names one."""
    if other := _OTHER_REPO.match(text):
        raise OnnxproofError(f"{text} is among the Hub's {other[1]}, not its models. Download it, and give its folder.")
    text = re.sub("^hf://models/", "hf://", text)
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


def list_hub_graphs(onnx: str | os.PathLike[str], hub: HubOptions, progress: Progress = silent) -> Listing | None:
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
    return locate(text, hub, progress)


def _mistyped_path(text: str) -> OnnxproofError:
    advice = suggest_path(Path(text)) or "Check the path."
    return OnnxproofError(f"{text} does not exist. {advice} For the Hub's model of that name, write hf://{text}")
