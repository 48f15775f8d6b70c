"""The one way in which files reach a user's folder: locked, all or nothing, and recoverable after a kill.

A run builds in a workspace, a hidden folder that it holds a lock on:

    lock          held for the whole run; a workspace whose lock is free was left by a killed run
    new/          the staged files
    old/          the files that they replace, until the commit is complete
    journal.json  the renames of a commit that is under way

A commit takes the old report out first and puts the new one in last, so no report lies over files that it does not
describe. An error undoes the renames. After a kill, the next run in the same place completes them.
"""

import errno
import hashlib
import json
import os
import re
import shutil
import signal
import stat
import tempfile
import threading
import time
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import MANIFEST_NAME, REPORT_NAME, Report

_WORKSPACE = re.compile(r"\.?onnxproof-[0-9a-f]{16}")
# Earlier releases took no lock, so only its age shows that such a folder is abandoned.
_UNLOCKED_STAGING, _ABANDONED_SECONDS = re.compile(r"\.onnxproof-[0-9a-f]{12}"), 24 * 3600
_LOCK, _JOURNAL = "lock", "journal.json"
_LOCK_WAIT_SECONDS = 1  # another run may hold a lock for a moment, to see whether its owner is alive
_NO_LOCKS = (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_in(folder: Path) -> list[Path]:
    """Every file under `folder`, sorted, but for those in workspaces. A link to a folder counts as a file."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _WORKSPACE.fullmatch(name)]
        found += [Path(parent, name) for name in names]
        found += filter(Path.is_symlink, (Path(parent, name) for name in folders))
    return sorted(found)


def real_path(path: Path) -> Path:
    # Path.expanduser raises for an unknown user, and Path.resolve for a loop of links.
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111


def folders_holding(files: Iterable[Path]) -> set[Path]:
    """Where the files are, and where those that are links lead."""
    return {folder for path in files for folder in (real_path(path.parent), real_path(path).parent)}


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def is_writable(folder: Path) -> bool:
    return folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)


def numbered(path: Path) -> Iterator[Path]:
    """`path`, then `path.1`, `path.2` and so on."""
    yield path
    yield from (path.with_name(f"{path.name}.{number}") for number in count(1))


def unused(path: Path) -> Path:
    return next(each for each in numbered(path) if not os.path.lexists(each))


def file_state(path: Path) -> list[int] | None:
    """The size and the time of the last write, which a rename keeps. None if nothing is there."""
    try:
        found = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return [found.st_size, found.st_mtime_ns]


def unchanged_files(folder: Path, hashes: Mapping[str, str]) -> set[Path]:
    """The listed files that still have their hash. A name that leads out of `folder`, or through a link, is ignored."""
    root = real_path(folder)
    return {
        folder / name
        for name, listed in hashes.items()
        if real_path(path := root / name) == path
        and path.is_relative_to(root)
        and path.is_file()
        and sha256(path) == listed
    }


def exported_hashes(folder: Path) -> dict[str, str]:
    """The hash of each file that the export in `folder` put there, its report among them."""
    try:
        report = Report.load(folder / REPORT_NAME)
    except OnnxproofError:
        return {}
    hashes = {file.path: file.sha256 for file in report.files if file.path not in report.preexisting}
    return hashes | {REPORT_NAME: sha256(folder / REPORT_NAME)}


def holds_only_an_export(folder: Path) -> bool:
    """Whether `folder` is missing, or can be emptied without the loss of anything that a user added or changed."""
    if not os.path.lexists(folder):
        return True
    is_plain = is_writable(folder) and not folder.is_symlink()
    return is_plain and set(files_in(folder)) <= unchanged_files(folder, exported_hashes(folder))


class _Rename(NamedTuple):
    """One step of a commit. The paths are relative to the folder that holds the workspace."""

    source: str
    target: str
    state: list[int] | None


class Workspace:
    """A locked folder in which files are staged. Make one with `claim`."""

    def __init__(self, path: Path) -> None:
        self.path, self.staging, self._journal = path, path / "new", path / _JOURNAL

    @property
    def is_settled(self) -> bool:
        """False while a commit is neither complete nor undone."""
        return not self._journal.exists()

    def commit(self, folder: Path, remove: Collection[Path] = (), skip: Collection[Path] = ()) -> None:
        """Take the files `remove` out of `folder`, and move the staged files in, but for `skip`.

        No other file is replaced. After an error, `folder` and the staged files are as they were.
        """
        going = [path.relative_to(folder) for path in sorted(remove, key=_reports_last, reverse=True)]
        folder, place = real_path(folder), self.path.parent
        with _uninterrupted():
            if not folder.exists():
                folder.parent.mkdir(parents=True, exist_ok=True)
                self.staging.rename(folder)
                return
            new = sorted(set(files_in(self.staging)).difference(skip), key=_reports_last)
            moves = [(folder / path, self.path / "old" / path) for path in going]
            moves += [(path, folder / path.relative_to(self.staging)) for path in new]
            renames = [
                _Rename(str(source.relative_to(place)), str(target.relative_to(place)), file_state(source))
                for source, target in moves
            ]
            draft = self.path / "journal.draft"
            draft.write_text(json.dumps([str(folder.relative_to(place)), renames]), encoding="utf-8")
            draft.replace(self._journal)
            try:
                self._complete(folder, renames)
            except BaseException:
                self._undo(folder, renames)
                raise

    def recover(self) -> None:
        """Complete a killed run's commit. If its files were changed since, keep what is left in a visible folder."""
        if self.is_settled:
            return
        name, steps = json.loads(self._journal.read_text(encoding="utf-8"))
        renames = [_Rename(*step) for step in steps]
        paths = [Path(name), *(Path(path) for rename in renames for path in (rename.source, rename.target))]
        if any(path.anchor or ".." in path.parts for path in paths):
            raise ValueError(f"{self._journal} names a file outside its folder")
        folder = self.path.parent / name
        try:
            self._complete(folder, renames)
        except OSError:
            (kept := unused(self.beside(folder, "recovered"))).mkdir()
            for part in filter(Path.exists, (self.path / "old", self.staging)):
                part.rename(kept / part.name)
            self._journal.unlink()

    def beside(self, folder: Path, ending: str) -> Path:
        """`folder.ending`, or `folder/ending` if no rename from here can reach the folder's parent."""
        if real_path(folder) == self.path.parent:
            return folder / ending
        return (real := real_path(folder) if folder.is_symlink() else folder).with_name(f"{real.name}.{ending}")

    def _complete(self, folder: Path, renames: Sequence[_Rename]) -> None:
        for rename in renames:
            source, target = self.path.parent / rename.source, self.path.parent / rename.target
            if file_state(target) == rename.state:
                continue
            if os.path.lexists(target):
                raise FileExistsError(errno.EEXIST, "A file has appeared", str(target))
            if file_state(source) != rename.state:
                raise OSError(errno.EBUSY, "A file has changed", str(source))
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
        self._close(folder, [rename.source for rename in renames])

    def _undo(self, folder: Path, renames: Sequence[_Rename]) -> None:
        for rename in reversed(renames):
            source, target = self.path.parent / rename.source, self.path.parent / rename.target
            if file_state(target) == rename.state and not os.path.lexists(source):
                source.parent.mkdir(parents=True, exist_ok=True)
                target.rename(source)
            elif target.is_relative_to(self.path) and os.path.lexists(target):
                raise FileExistsError(errno.EEXIST, "A file has appeared", str(source))
        self._close(folder, [rename.target for rename in renames])

    def _close(self, folder: Path, vacated: Sequence[str]) -> None:
        """End a commit, and remove the subfolders that it emptied: ONNX's tools would take one for a case."""
        parents = {parent for name in vacated for parent in (self.path.parent / name).parents}
        for parent in sorted(parents, reverse=True):
            if folder in parent.parents and not parent.is_relative_to(self.path):
                with suppress(OSError):
                    parent.rmdir()
        self._journal.unlink()

    def clear(self) -> None:
        """Remove all but the lock, unless a commit still needs it."""
        if self.is_settled:
            for name in ("new", "old"):
                shutil.rmtree(self.path / name, ignore_errors=True)
            (self.path / "journal.draft").unlink(missing_ok=True)


@contextmanager
def claim(folder: Path, advice: str, purpose: str = "") -> Iterator[Workspace]:
    """A workspace on the file system of `folder`, which no other run can claim for that `purpose` meanwhile.

    Missing parents are not made yet, since a new folder could hide a Hub model of the same name.
    """
    real = real_path(folder)
    place = nearest_existing(real)
    if not place.is_dir():
        raise OnnxproofError(f"{place} is a file, where a folder must go. {advice}")
    if place == real and is_writable(real.parent) and not os.path.ismount(real):
        place = real.parent

    def workspace_in(parent: Path) -> Path:
        key = os.fsencode(f"{purpose}:{os.path.normcase(real.relative_to(parent))}")
        return parent / f".onnxproof-{hashlib.sha256(key).hexdigest()[:16]}"

    with ExitStack() as stack:
        try:
            workspace = stack.enter_context(_workspace(workspace_in(place)))
            # An earlier run chose its place when other parents existed.
            for other in map(workspace_in, (real, *real.parents)):
                if other != workspace.path and os.path.lexists(other):
                    with _locked(other, _LOCK_WAIT_SECONDS):
                        pass
        except TimeoutError:
            raise OnnxproofError(f"Another run is writing to {folder}. Wait for it to end. {advice}") from None
        except OSError as error:
            raise OnnxproofError(f"Cannot write to {place}: {error.strerror}. {advice}") from error
        yield workspace


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private temporary folder. If this run is killed, a later one removes it."""
    with _workspace(Path(tempfile.gettempdir(), f"onnxproof-{uuid.uuid4().hex[:16]}")) as workspace:
        workspace.staging.chmod(0o700)
        yield workspace.staging


def write_whole(path: Path, text: str) -> None:
    """Write a file so that a reader, or a run after a kill, finds either the old text or the new."""
    path = real_path(path)
    with _workspace(path.with_name(f".onnxproof-{uuid.uuid4().hex[:16]}")) as workspace:
        draft = workspace.staging / "draft"
        draft.write_text(text, encoding="utf-8")
        with suppress(OSError):
            shutil.copymode(path, draft)
        draft.replace(path)


def clear_leftovers(place: Path) -> None:
    """Recover and remove the workspaces that killed runs left in `place`."""
    with suppress(OSError):
        for path in list(place.glob("*onnxproof-*")):
            with suppress(OSError, OnnxproofError):
                if _WORKSPACE.fullmatch(path.name):
                    with _locked(path, 0):
                        pass
                elif _UNLOCKED_STAGING.fullmatch(path.name) and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(path)


@contextmanager
def _workspace(path: Path) -> Iterator[Workspace]:
    clear_leftovers(path.parent)
    with _locked(path, _LOCK_WAIT_SECONDS) as workspace:
        workspace.staging.mkdir()
        yield workspace


@contextmanager
def _locked(path: Path, wait: float) -> Iterator[Workspace]:
    """The workspace at `path`, recovered and empty, and removed afterwards. Raises TimeoutError if it is in use."""
    from filelock import FileLock, SoftFileLock  # slow to import, and most child processes never lock

    if os.path.lexists(path) and (path.is_symlink() or not _is_own(path)):
        raise TimeoutError
    workspace, lock = Workspace(path), FileLock(path / _LOCK, thread_local=False)
    with ExitStack() as stack:
        stack.callback(_remove_lock, path, held=False)
        path.mkdir(exist_ok=True)
        try:
            stack.enter_context(lock.acquire(wait))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            stack.enter_context(SoftFileLock(path / "soft-lock").acquire(wait))
        stack.callback(_remove_lock, path, held=True)
        try:
            workspace.recover()
        except (ValueError, TypeError) as error:
            raise OnnxproofError(f"{path} was left by an earlier run, and is damaged. Move it away.") from error
        workspace.clear()
        try:
            yield workspace
        finally:
            with _uninterrupted(), suppress(OSError):
                workspace.clear()


def _remove_lock(path: Path, held: bool) -> None:
    """Only its holder may remove a lock file on POSIX. Windows removes one only when nobody has it open."""
    with suppress(OSError):
        if held or os.name == "nt":
            (path / _LOCK).unlink(missing_ok=True)
        path.rmdir()


def _is_own(path: Path) -> bool:
    """Whether another user cannot have planted it. Shares that map owners are not sticky, as /tmp is."""
    return os.name == "nt" or path.stat().st_uid == os.geteuid() or not path.parent.stat().st_mode & stat.S_ISVTX


def _reports_last(path: Path) -> tuple[bool, bool, Path]:
    return path.name == REPORT_NAME, path.name == MANIFEST_NAME, path


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Make Ctrl-C and SIGTERM wait until the block is done."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    signals = (signal.SIGINT, signal.SIGTERM)
    handlers = {each: signal.signal(each, lambda number, frame: caught.append(number)) for each in signals}
    try:
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)
        if caught:
            signal.raise_signal(caught[0])
