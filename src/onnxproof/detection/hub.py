"""Listing and downloading from the Hub, or from its cache when it does not answer."""

import errno
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from onnxproof.core.checkpoint import Evidence, HubLocation, HubOptions
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.text import Progress, silent, some_of
from onnxproof.detection.listing import Listing, cached_snapshot, files_under, is_hidden, joined, subfolders, walk

LISTING_TIMEOUT_SECONDS = 10
_LOG_IN = "pass --token, set HF_TOKEN or run `hf auth login`"


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, as far as it is in the Hub cache."""

    location: HubLocation
    commit: str
    options: HubOptions

    @property
    def folder(self) -> Path:
        return _repo_folder(self.location, self.options) / "snapshots" / self.commit / self.location.subfolder

    def path_of(self, file: str, progress: Progress = silent) -> Path:
        """The file on disk, downloaded if need be. Files of a commit never change, so cached ones cost no request."""
        if not (self.folder / file).exists():
            with _discreet():
                self._download(file, progress)
        return self.folder / file

    def download(self, files: list[str], progress: Progress) -> None:
        for file in files:
            self.path_of(file, progress)

    def remember_revision(self) -> None:
        """Record which commit the revision is, for offline use: the client does not when it is asked for a commit."""
        reference = _repo_folder(self.location, self.options) / "refs" / self.location.revision
        if self.location.revision == self.commit or ".." in self.location.revision:
            return
        with suppress(OSError):  # a shared cache may be read-only
            if not reference.is_file() or reference.read_text() != self.commit:
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(self.commit)

    def _download(self, file: str, progress: Progress) -> None:
        activity = f"Downloading {file}"
        progress(activity)
        try:
            hf_hub_download(
                self.location.repo,
                joined(self.location.subfolder, file),
                revision=self.commit,
                cache_dir=_cache_folder(self.options),
                token=self.options.token,
                local_files_only=self.location.offline,
                tqdm_class=_reporting_bar(activity, progress),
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
                f"Could not download {file} from {self.location.repo}: {first_line(error.__cause__ or error, 160)} "
                "Check the connection, and run again."
            ) from error


def list_hub(location: HubLocation, chosen: str | None, options: HubOptions) -> Listing:
    """List a repository with one request, which is not retried: the cache is the quicker remedy."""
    try:
        with _discreet():
            info = HfApi(token=options.token).model_info(
                location.repo, revision=location.revision, timeout=LISTING_TIMEOUT_SECONDS
            )
    except Exception as error:  # the network errors' classes change with the client's HTTP library
        if refusal := _refusal(location, error):
            raise refusal from error
        return _list_cached(location, chosen, options, error)
    if not info.sha:
        raise OnnxproofError(f"{location.repo} has no commit at '{location.revision}'. Check --revision.")
    files = tuple(sorted(file.rfilename for file in info.siblings or () if not is_hidden(file.rfilename)))
    if location.subfolder and not files_under(files, location.subfolder):
        known = subfolders(files)
        near = get_close_matches(location.subfolder, known, n=1)
        advice = f"Did you mean '{near[0]}'?" if near else f"Check --subfolder; it has {some_of(known, 6) or 'none'}."
        raise OnnxproofError(f"{location.repo} has no subfolder '{location.subfolder}'. {advice}")
    snapshot = Snapshot(location, info.sha, options)
    if cached_snapshot(_repo_folder(location, options), location.revision) is None:
        # An older snapshot may be complete, so its reference moves only once this one has been fetched.
        snapshot.remember_revision()
    reason = f"the Hub's listing of {location.repo} at {location.revision} (commit {info.sha[:7]})"
    listing = _listing(snapshot, files_under(files, location.subfolder), chosen, reason)
    return listing if location.subfolder else replace(listing, pipeline_tag=info.pipeline_tag)


def _list_cached(location: HubLocation, chosen: str | None, options: HubOptions, error: Exception) -> Listing:
    offline_mode = isinstance(error, errors.OfflineModeIsEnabled)
    why = "HF_HUB_OFFLINE is set" if offline_mode else f"the Hub did not answer ({first_line(error, 100)})"
    root = cached_snapshot(_repo_folder(location, options), location.revision)
    if root is None or not (root / location.subfolder).is_dir():
        raise OnnxproofError(
            f"{_name(location)} is not a local path, nor in the cache at {_cache_folder(options)} "
            f"(revision '{location.revision}'), and {why}. Go online, or give --cache_dir or the model's folder."
        ) from error
    snapshot = Snapshot(replace(location, offline=True), root.name, options)
    reason = f"the cached snapshot of {location.repo} (commit {root.name[:7]}), because {why}"
    return _listing(snapshot, walk(snapshot.folder), chosen, reason)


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
        return OnnxproofError(f"A token was asked for, and none is stored: {_LOG_IN}.")
    if isinstance(error, errors.GatedRepoError):
        return _gated(location)
    if isinstance(error, errors.RevisionNotFoundError):
        return OnnxproofError(f"{location.repo} has no branch, tag or commit '{location.revision}'. Check --revision.")
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        # A mirror may not say whether it lacks the repository or the revision.
        revision = "" if location.revision == "main" else f" at revision '{location.revision}'"
        return OnnxproofError(
            f"{location.repo} is not a local path, and was not found on the Hub{revision} "
            f"(HTTP {error.response.status_code}). Check the spelling; if it is private, {_LOG_IN}."
        )
    return None


def _gated(location: HubLocation) -> OnnxproofError:
    return OnnxproofError(f"{location.repo} is gated. Accept its terms on its Hub page, then {_LOG_IN}.")


def _name(location: HubLocation) -> str:
    return f"{location.repo}/{location.subfolder}".rstrip("/")


def _cache_folder(options: HubOptions) -> Path:
    return Path(options.cache_dir or constants.HF_HUB_CACHE).expanduser().absolute()


def _repo_folder(location: HubLocation, options: HubOptions) -> Path:
    return _cache_folder(options) / "--".join(["models", *location.repo.split("/")])


def _reporting_bar(activity: str, progress: Progress) -> type[tqdm]:
    """A progress bar class for the Hub client that draws nothing and tells `progress` instead."""

    class ReportingBar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            progress(activity, int(self.n), int(self.total) if self.total else None)

        def update_transfer(self, *args: Any, **kwargs: Any) -> None:
            """Without this, a chunked download opens a second bar, for network bytes, and the counts jump about."""

        set_transfer_postfix_str = update_transfer

    return ReportingBar


@contextmanager
def _discreet() -> Iterator[None]:
    """No telemetry, warnings or log lines from the Hub client; a caller's own settings come back afterwards."""
    logger = logging.getLogger("huggingface_hub")
    level, telemetry_disabled = logger.level, constants.HF_HUB_DISABLE_TELEMETRY
    if logger.getEffectiveLevel() >= logging.WARNING:
        logger.setLevel(logging.CRITICAL)
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
        constants.HF_HUB_DISABLE_TELEMETRY = telemetry_disabled
