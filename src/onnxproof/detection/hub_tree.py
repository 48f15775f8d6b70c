"""Every file of a commit, with its checksum. A commit never changes, so its tree is kept beside its snapshot."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from onnxproof.core.folders import sha256, write_whole
from onnxproof.detection.hub_requests import TIMEOUT_SECONDS

Tree = dict[str, str]  # a checksum is empty where the Hub gave none

_OWN_FOLDER = ".onnxproof"
_SHA256_DIGITS = 64
_CHECKSUM = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def request_tree(repo: str, commit: str, token: str | bool | None) -> Tree:
    """The client's own `list_repo_tree` has no timeout, and waits out a rate limit in silence."""
    url: str | None = f"{constants.ENDPOINT}/api/models/{repo}/tree/{commit}?recursive=true"
    tree = {}
    while url:
        page = get_session().get(url, headers=build_hf_headers(token=token), timeout=TIMEOUT_SECONDS)
        hf_raise_for_status(page)
        for entry in (entry for entry in page.json() if entry["type"] == "file"):
            checksum = str((entry.get("lfs") or entry).get("oid"))  # a gated repository shows asterisks
            tree[entry["path"]] = checksum if _CHECKSUM.fullmatch(checksum) else ""
        url = page.links.get("next", {}).get("url")
    return tree


def kept_tree(repo_folder: Path, commit: str) -> Tree:
    """Empty if none was kept."""
    with suppress(OSError, ValueError):
        tree = json.loads((repo_folder / _OWN_FOLDER / f"{commit}.json").read_bytes())
        if isinstance(tree, dict) and all(each == "" or _CHECKSUM.fullmatch(str(each)) for each in tree.values()):
            return tree
    return {}


def keep_tree(repo_folder: Path, commit: str, tree: Tree) -> None:
    _keep(repo_folder / _OWN_FOLDER / f"{commit}.json", json.dumps(tree))


def is_intact(path: Path, checksum: str, repo_folder: Path) -> bool:
    """Whether a file has that checksum. It is read once, and trusted while its size and time of writing stay."""
    found, record = path.stat(), repo_folder / _OWN_FOLDER / checksum
    stamp = f"{found.st_size} {found.st_mtime_ns}"
    with suppress(OSError, ValueError):
        if record.read_text() == stamp:
            return True
    if checksum != (sha256(path) if len(checksum) == _SHA256_DIGITS else _git_hash(path)):
        return False
    _keep(record, stamp)
    return True


def _git_hash(path: Path) -> str:
    start = hashlib.sha1(b"blob %d\0" % path.stat().st_size, usedforsecurity=False)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: start).hexdigest()


def _keep(path: Path, text: str) -> None:
    with suppress(OSError):  # a shared cache may be read-only
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, text)
