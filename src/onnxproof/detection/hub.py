"""Listing and downloading from the Hub, or from its cache when it does not answer."""

import errno
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelInfo, constants, errors, get_cached_repo_tree, hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from onnxproof.core.checkpoint import Evidence, HubLocation, HubOptions
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.text import Progress, silent, some_of
from onnxproof.detection.hub_requests import (
    LOG_IN,
    TIMEOUT_SECONDS,
    announced_wait,
    asked,
    discreet,
    failure,
    is_busy,
    remedy,
    status_of,
)
from onnxproof.detection.hub_tree import Tree, is_intact, keep_tree, kept_tree, request_tree
from onnxproof.detection.listing import (
    Listing,
    cached_snapshot,
    files_under,
    framework_of_file,
    is_hidden,
    joined,
    names_in,
    subfolders,
    walk,
)

_CHECKPOINTS = ("pt", "tf")


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, as far as it is in the Hub cache."""

    location: HubLocation
    commit: str
    options: HubOptions

    @property
    def repo_folder(self) -> Path:
        return _repo_folder(self.location, self.options)

    @property
    def folder(self) -> Path:
        return self.repo_folder / "snapshots" / self.commit / self.location.subfolder

    @cached_property
    def tree(self) -> Tree:
        return kept_tree(self.repo_folder, self.commit)

    def path_of(self, file: str, progress: Progress = silent) -> Path:
        """The file on disk, downloaded if need be. Files of a commit never change, so cached ones cost no request."""
        path, name = self.folder / file, joined(self.location.subfolder, file)
        checksum = self.tree.get(name)
        was_cached = path.exists() or (checksum and (self.repo_folder / "blobs" / checksum).exists())
        if not path.exists():
            self._download(file, progress)
        if not checksum or is_intact(path, checksum, self.repo_folder):
            return path
        if was_cached:  # someone may have edited it, so it is not ours to replace
            raise OnnxproofError(
                f"{path} is damaged or edited: it lacks the Hub's checksum. To replace it, run `hf download "
                f"{self.location.repo} {name} --revision {self.commit} --cache-dir {_cache_folder(self.options)} "
                "--force-download`. To use it as it is, give its folder."
            )
        for again in (True, False):
            for each in (path.resolve(), path):
                each.unlink(missing_ok=True)
            if again:
                self._download(file, progress)
                if is_intact(path, checksum, self.repo_folder):
                    return path
        raise OnnxproofError(
            f"{file} of {self.location.repo} arrived damaged twice: it lacked the Hub's checksum, and was not kept. "
            "Check any proxy or mirror, and run again."
        )

    def remember_revision(self) -> None:
        """Record which commit the revision is, for offline use: the client does not when it is asked for a commit."""
        reference = self.repo_folder / "refs" / self.location.revision
        if self.location.revision == self.commit or ".." in self.location.revision:
            return
        with suppress(OSError):  # a shared cache may be read-only
            if not reference.is_file() or reference.read_text() != self.commit:
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(self.commit)

    def _download(self, file: str, progress: Progress) -> None:
        if self.location.offline:
            raise OnnxproofError(
                f"The cached copy of {_name(self.location)} lacks {file}, and the Hub was not reached. Run again "
                f"when it answers, or give the folder {self.folder} to use only what is there."
            )
        activity = f"Downloading {file}"
        progress(activity)
        try:
            # The client asks again by itself, and waits out a rate limit.
            with discreet(), announced_wait(progress, f"Waiting for the Hub to send {file}") as arrived:
                hf_hub_download(
                    self.location.repo,
                    joined(self.location.subfolder, file),
                    revision=self.commit,
                    cache_dir=_cache_folder(self.options),
                    token=self.options.token,
                    tqdm_class=_reporting_bar(activity, progress, arrived),
                )
        except Exception as error:  # the network errors' classes change with the client's HTTP library
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
                raise OnnxproofError(
                    f"Cannot store {file} in {_cache_folder(self.options)}: {error.strerror}. "
                    "Make room there, or choose another folder with --cache_dir."
                ) from error
            if isinstance(error, errors.GatedRepoError):
                raise _gated(self.location) from error
            raise OnnxproofError(
                f"Could not download {file} from {self.location.repo}: {failure(error)}. {remedy(error)}."
            ) from error


def list_hub(location: HubLocation, chosen: str | None, options: HubOptions, progress: Progress) -> Listing:
    """List a repository, or its cached snapshot if the Hub does not answer."""
    request = partial(HfApi(token=options.token).model_info, revision=location.revision, timeout=TIMEOUT_SECONDS)
    try:
        info = asked(partial(request, location.repo), progress)
        tree = _tree(location, info, options, progress) if info.sha else {}
    except Exception as error:  # the network errors' classes change with the client's HTTP library
        if refusal := _refusal(location, error):
            raise refusal from error
        return _list_cached(location, chosen, options, error)
    if not info.sha:
        raise OnnxproofError(f"{location.repo} has no commit at '{location.revision}'. Check --revision.")
    files = tuple(sorted(file for file in tree if not is_hidden(file)))
    if location.subfolder and not files_under(files, location.subfolder):
        known = subfolders(files)
        near = get_close_matches(location.subfolder, known, n=1)
        advice = f"Did you mean '{near[0]}'?" if near else f"Check --subfolder; it has {some_of(known, 6) or 'none'}."
        raise OnnxproofError(f"{location.repo} has no subfolder '{location.subfolder}'. {advice}")
    snapshot = Snapshot(location, info.sha, options)
    if cached_snapshot(snapshot.repo_folder, location.revision) is None:
        # An older snapshot may be complete, so its reference moves only once this one has been fetched.
        snapshot.remember_revision()
    reason = f"the Hub's listing of {location.repo} at {location.revision} (commit {info.sha[:7]})"
    listing = _listing(snapshot, files_under(files, location.subfolder), chosen, reason)
    return listing if location.subfolder else replace(listing, pipeline_tag=info.pipeline_tag)


def _tree(location: HubLocation, info: ModelInfo, options: HubOptions, progress: Progress) -> Tree:
    """The `siblings` of a large repository are only some of its files. They serve where a mirror has no trees."""
    folder, commit = _repo_folder(location, options), str(info.sha)
    if (kept := kept_tree(folder, commit)) and all(kept.values()):  # a gated repository hides checksums until a login
        return kept
    tree = dict.fromkeys((file.rfilename for file in info.siblings or ()), "") | kept
    try:
        tree |= asked(partial(request_tree, location.repo, commit, options.token), progress)
    except Exception as error:
        if is_busy(error):
            raise
    keep_tree(folder, commit, tree)
    return tree


def _list_cached(location: HubLocation, chosen: str | None, options: HubOptions, error: Exception) -> Listing:
    root = cached_snapshot(_repo_folder(location, options), location.revision)
    if root is None or not (root / location.subfolder).is_dir():
        raise OnnxproofError(
            f"{_name(location)} is not a local path, nor in the cache at {_cache_folder(options)} "
            f"(revision '{location.revision}'), and {failure(error)}. {remedy(error)}, or give --cache_dir or the "
            "model's folder."
        ) from error
    snapshot = Snapshot(replace(location, offline=True), root.name, options)
    present, known = walk(snapshot.folder), files_under(_known_files(snapshot), location.subfolder)
    if not known and is_busy(error):
        raise OnnxproofError(
            f"The cached copy of {_name(location)} may be only a part of the model, and {failure(error)}. "
            f"{remedy(error)}, or set HF_HUB_OFFLINE=1 to use only what is cached."
        ) from error
    reason = f"the cached snapshot of {location.repo} (commit {root.name[:7]}), because {failure(error)}"
    reason += "" if location.revision == root.name else f"; {location.revision} may have moved on"
    reason += "" if known else "; nothing says whether that copy is complete"
    # A file that is listed and missing stops the run once it is needed. Left out, it would make another model.
    missing = [file for file in set(known) - set(present) if not (is_hidden(file) or _has_stand_in(file, present))]
    return _listing(snapshot, tuple(sorted((*present, *missing))), chosen, reason)


def _known_files(snapshot: Snapshot) -> list[str]:
    """The files of the commit, if an earlier run or the client's `snapshot_download` has listed them."""
    if snapshot.tree:
        return list(snapshot.tree)
    cache = _cache_folder(snapshot.options)
    with discreet(), suppress(errors.CachedRepoTreeNotFoundError, ValueError):
        return [
            each.path
            for each in get_cached_repo_tree(snapshot.location.repo, revision=snapshot.commit, cache_dir=cache)
        ]
    return []


def _has_stand_in(file: str, present: Collection[str]) -> bool:
    """Whether the cache has the same thing in another form: other weights, or a vocabulary inside tokenizer.json."""
    folder, _, name = file.rpartition("/")
    beside = names_in(present, folder)
    if framework_of_file(name) in _CHECKPOINTS:
        return any(framework_of_file(each) in _CHECKPOINTS for each in beside)
    return "tokenizer.json" in beside and name.endswith((".txt", ".model", "vocab.json"))


def _listing(snapshot: Snapshot, files: tuple[str, ...], chosen: str | None, reason: str) -> Listing:
    location = snapshot.location
    name = f"The cached copy of {_name(location)}" if location.offline else _name(location)
    if chosen and chosen not in files:
        raise OnnxproofError(f"{name} has no file {chosen}. Check the URL.")
    evidence = (Evidence("source", reason),)
    return Listing(name, files, snapshot.path_of, evidence, chosen, location=location, commit=snapshot.commit)


def _refusal(location: HubLocation, error: Exception) -> OnnxproofError | None:
    """The error for a definite no; None when the Hub merely failed to answer."""
    if isinstance(error, errors.HFValidationError):
        return OnnxproofError(f"{location.repo} is neither an existing path nor a valid Hub name. Check the spelling.")
    if isinstance(error, errors.LocalTokenNotFoundError):
        return OnnxproofError(f"A token was asked for, and none is stored: {LOG_IN}.")
    if isinstance(error, errors.GatedRepoError):
        return _gated(location)
    if isinstance(error, errors.RevisionNotFoundError):
        return OnnxproofError(f"{location.repo} has no branch, tag or commit '{location.revision}'. Check --revision.")
    if (status := status_of(error)) in (401, 403, 404):
        # A mirror may not say whether it lacks the repository or the revision.
        revision = "" if location.revision == "main" else f" at revision '{location.revision}'"
        return OnnxproofError(
            f"{location.repo} is not a local path, and was not found on the Hub{revision} "
            f"(HTTP {status}). Check the spelling; if it is private, {LOG_IN}."
        )
    return None


def _gated(location: HubLocation) -> OnnxproofError:
    return OnnxproofError(f"{location.repo} is gated. Accept its terms on its Hub page, then {LOG_IN}.")


def _name(location: HubLocation) -> str:
    return f"{location.repo}/{location.subfolder}".rstrip("/")


def _cache_folder(options: HubOptions) -> Path:
    return Path(options.cache_dir or constants.HF_HUB_CACHE).expanduser().absolute()


def _repo_folder(location: HubLocation, options: HubOptions) -> Path:
    return _cache_folder(options) / "--".join(["models", *location.repo.split("/")])


def _reporting_bar(activity: str, progress: Progress, arrived: Callable[[], None]) -> type[tqdm]:
    """A progress bar class for the Hub client that draws nothing and tells `progress` instead."""

    class ReportingBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            arrived()
            progress(activity, int(self.n), int(self.total) if self.total else None)

        def update_transfer(self, *args: Any, **kwargs: Any) -> None:
            """Without this, a chunked download opens a second bar, for network bytes, and the counts jump about."""
            arrived()

        set_transfer_postfix_str = update_transfer

    return ReportingBar
