"""Listing a model on this machine."""

import os
import re
from collections import deque
from difflib import get_close_matches
from pathlib import Path

from onnxproof.core.checkpoint import Evidence
from onnxproof.core.errors import OnnxproofError
from onnxproof.detection.listing import Listing, clean_subfolder, holds_checkpoint, is_hidden, is_model_file, joined

# No layout goes deeper. The limits keep a home folder, a data set or a loop of links from being walked in full.
MAX_DEPTH = 3
MAX_FILES = 20_000


def list_local(path: Path, subfolder: str) -> Listing:
    """List a folder, or the folder of a file. Links stay unresolved, as the Hub cache's lead to nameless blobs."""
    path = path.absolute()
    if not path.is_dir():
        return _list_beside(path)
    folder = (cached_snapshot(path, "main") or path) / clean_subfolder(subfolder)
    if not folder.is_dir():
        raise OnnxproofError(f"{path} has no subfolder '{subfolder}'. {suggest_path(folder) or 'Check --subfolder.'}")
    reason = f"the local folder {folder}"
    if latest := _latest_training_checkpoint(folder):
        folder, reason = latest, f"{latest.name}, the latest checkpoint of the training run in {folder}"
    return Listing(str(folder), walk(folder), folder.joinpath, (Evidence("source", reason),), folder=folder)


def walk(folder: Path, depth: int = MAX_DEPTH) -> tuple[str, ...]:
    files: list[str] = []
    pending = deque([""])
    while pending and len(files) < MAX_FILES:
        parent = pending.popleft()
        try:
            with os.scandir(folder / parent) as entries:
                found = [(joined(parent, entry.name), entry.is_dir()) for entry in entries if not is_hidden(entry.name)]
        except OSError as error:
            if not parent:
                raise OnnxproofError(f"Cannot read the folder {folder}: {error.strerror}.") from error
            continue
        files += [name for name, is_folder in found if not is_folder]
        pending += sorted(name for name, is_folder in found if is_folder and name.count("/") < depth)
    return tuple(sorted(files))


def entry_names(folder: Path) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir() if not is_hidden(entry.name))
    except OSError:
        return []


def cached_snapshot(repo_folder: Path, revision: str) -> Path | None:
    """The snapshot of a branch, tag or commit in a repository's folder of the Hub cache."""
    reference = repo_folder / "refs" / revision
    commit = reference.read_text(errors="replace").strip() if reference.is_file() else revision
    snapshot = repo_folder / "snapshots" / commit
    return snapshot if commit and snapshot.is_dir() else None


def nearest_path(path: Path, cutoff: float = 0.6) -> Path | None:
    """The existing path that a mistyped one most resembles, part by part."""
    nearest = Path()
    for part in path.parts:
        if not os.path.lexists(nearest / part):
            names = {name.casefold(): name for name in entry_names(nearest)}
            matches = get_close_matches(part.casefold(), names, n=1, cutoff=cutoff)
            if not matches:
                return None
            part = names[matches[0]]
        nearest /= part
    return nearest


def suggest_path(path: Path) -> str | None:
    nearest = nearest_path(path)
    return f"Did you mean {nearest}?" if nearest and nearest != path else None


def _list_beside(file: Path) -> Listing:
    if not file.exists():
        raise OnnxproofError(f"{file} is a link to something that does not exist. Restore it, or correct the link.")
    chosen = file.name if is_model_file(file.name) else None
    if not chosen and file.name not in ("config.json", "model_index.json", "modules.json"):
        raise OnnxproofError(f"{file} is not a weights file. Give the model's folder; unpack it if it is an archive.")
    folder = file.parent
    config_is_above = (folder.parent / "config.json").exists() and not (folder / "config.json").exists()
    if chosen and folder.name == "onnx" and config_is_above:
        folder, chosen = folder.parent, joined("onnx", chosen)
    files = tuple(sorted({*walk(folder), *filter(None, [chosen])}))
    evidence = (Evidence("source", f"the local file {file}"),)
    return Listing(str(folder), files, folder.joinpath, evidence, chosen=chosen, folder=folder)


def _latest_training_checkpoint(folder: Path) -> Path | None:
    names = entry_names(folder)
    if holds_checkpoint(names):
        return None
    steps = {int(match[1]): folder / name for name in names if (match := re.fullmatch(r"checkpoint-(\d+)", name))}
    saved = [step for step, path in steps.items() if holds_checkpoint(entry_names(path))]
    return steps[max(saved)] if saved else None
