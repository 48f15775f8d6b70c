"""Finds the folders of cases under the one that the user named."""

import os
from pathlib import Path

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import FAILING_CASES, MANIFEST_NAME
from onnxproof.core.text import some_of
from onnxproof.saved_cases.manifest import SAVE_AGAIN, read_manifest
from onnxproof.saved_cases.our_folder import OurFolder
from onnxproof.saved_cases.plain_folder import PlainFolder, data_sets
from onnxproof.saved_cases.recorded import SavedFolder


def open_saved(folder: Path) -> list[SavedFolder]:
    """A network's first check comes before its variants."""
    wanted = "Give the folder that --save-cases wrote, or one that holds test_data_set_0."
    if not folder.is_dir():
        raise OnnxproofError(f"{folder} {'is a file' if folder.exists() else 'does not exist'}. {wanted}")
    if (folder / MANIFEST_NAME).exists():
        return _with_its_others(OurFolder(folder), folder)
    if data_sets(folder):
        return [PlainFolder(folder)]
    inner = sorted(path.parent for path in folder.glob(f"*/{MANIFEST_NAME}"))
    if inner and all(read_manifest(each).network == each.name for each in inner):  # the networks of one pipeline
        found = _with_its_others(OurFolder(inner[0]), folder)
        if set(inner) <= {each.folder for each in found}:
            return found
    inner = inner or [path.parent.parent for path in folder.glob(f"{FAILING_CASES}/*/{MANIFEST_NAME}")][:1]
    advice = f"Replay each folder inside it: {some_of(map(str, inner))}." if inner else wanted
    raise OnnxproofError(f"{folder} holds no cases. {advice}")


def _with_its_others(first: OurFolder, top: Path) -> list[SavedFolder]:
    """A pass must not rest on a network or a variant whose folder was lost."""
    found: list[SavedFolder] = [first]
    for name in first.saved_with:
        place = Path(os.path.normpath(first.folder.relative_to(top) / name))
        if place.parts[:1] != ("..",) and not place.anchor and place.parts:
            if not (top / place / MANIFEST_NAME).exists():
                raise OnnxproofError(f"{top / place} is missing, and was saved with {first.folder}. {SAVE_AGAIN}")
            found.append(OurFolder(top / place))
    return sorted(found, key=lambda each: each.folder)
