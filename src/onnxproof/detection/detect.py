"""A model's framework, library and task, with the evidence for each."""

import os
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

from onnxproof.core.checkpoint import Checkpoint, Evidence, Framework, HubOptions, Library
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.tasks import canonical_task
from onnxproof.detection.framework import WeightsNotFoundError, canonical_framework, framework_of
from onnxproof.detection.library import FRAMEWORK_OF_LIBRARY, canonical_library, library_of
from onnxproof.detection.listing import Listing
from onnxproof.detection.local import suggest_path
from onnxproof.detection.locate import locate
from onnxproof.detection.task import task_of
from onnxproof.detection.weights import check_weights_file, choose_weights

_GIVEN = "given by the user"
_PLAIN_FILE = re.compile(r"(?P<script>.+\.py)(?::(?P<function>\w*))?|.+\.pt2", re.IGNORECASE)


def detect_checkpoint(
    model: str | os.PathLike[str],
    hub: HubOptions,
    *,
    framework: str | None = None,
    library: str | None = None,
    task: str | None = None,
) -> Checkpoint:
    """Look at a folder, a weights file, a Hub name or a Hub URL. Only small JSON files are read or downloaded."""
    given_framework = canonical_framework(framework) if framework else None
    given_library = canonical_library(library) if library else None
    given_task = canonical_task(task) if task and task.strip().lower() != "auto" else None

    if named := plain_file(model):
        return _detect_plain(os.fspath(model), named)
    listing = locate(model, hub)
    found_framework, framework_reason = _framework(listing, given_framework, given_library)
    found_library, library_reason = (given_library, _GIVEN) if given_library else library_of(listing, found_framework)
    found_task, task_reason = (given_task, _GIVEN) if given_task else task_of(listing, found_library)
    weights = choose_weights(listing, found_framework, found_library)
    return Checkpoint(
        source=os.fspath(model),
        framework=found_framework,
        library=found_library,
        task=found_task,
        weights=weights.files,
        evidence=(
            *listing.evidence,
            Evidence("framework", framework_reason),
            Evidence("library", library_reason),
            Evidence("task", task_reason),
        ),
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


def _framework(listing: Listing, framework: Framework | None, library: Library | None) -> tuple[Framework, str]:
    if framework:
        return framework, _GIVEN
    if library in FRAMEWORK_OF_LIBRARY:
        return FRAMEWORK_OF_LIBRARY[library], f"it follows from the library given, {library}"
    return framework_of(listing)


@dataclass(frozen=True)
class PlainFile:
    """A PyTorch model that is one file: `file.py:function`, or a program saved as `.pt2`."""

    path: Path
    function: str | None  # None for a program


def plain_file(model: str | os.PathLike[str]) -> PlainFile | None:
    text = os.fspath(model)
    match = _PLAIN_FILE.fullmatch(text)
    if match is None or "://" in text or "\0" in text:
        return None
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
    if is_program:
        check_weights_file(path)
        if not zipfile.is_zipfile(path):
            raise OnnxproofError(f"{path} is not an archive of torch.export.save. Save the program again.")
    reason = "a .pt2 file holds a program of torch.export" if is_program else f"{named.function} gives a PyTorch module"
    evidence = (
        Evidence("source", f"the local file {path}"),
        Evidence("framework", reason),
        Evidence("library", "no other library describes it"),
        Evidence("task", "a plain module needs none"),
    )
    weights = (path.name,) if is_program else ()
    return Checkpoint(source, "pt", "torch", None, weights, evidence, (path.name,), path.parent)
