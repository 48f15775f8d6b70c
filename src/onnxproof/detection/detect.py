"""A model's framework, library and task, with the evidence for each."""

import os

from onnxproof.core.checkpoint import Checkpoint, Evidence, Framework, HubOptions, Library
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.tasks import canonical_task
from onnxproof.detection.framework import WeightsNotFoundError, canonical_framework, framework_of
from onnxproof.detection.library import FRAMEWORK_OF_LIBRARY, canonical_library, library_of
from onnxproof.detection.listing import Listing
from onnxproof.detection.locate import locate
from onnxproof.detection.plain import detect_plain, plain_file
from onnxproof.detection.task import task_of
from onnxproof.detection.weights import choose_weights

_GIVEN = "given by the user"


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
        return detect_plain(os.fspath(model), named)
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
