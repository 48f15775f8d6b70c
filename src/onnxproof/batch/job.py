"""What one entry of a manifest asks for, and the name of its folder."""

import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from onnxproof.core.batch_summary import JobResult, JobVerdict

_HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}|(?<=[?&]token=)[^&\s]+|(?<=://)[^/@\s]+(?=@)")
_MOST_BYTES = 120
_RESERVED = re.compile(r"summary\.(json|html)|(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_HUB_SITE = re.compile(r"^(hf://|(https?://)?(www\.)?(huggingface|hf)\.co/)([^?#]*).*")


@dataclass(frozen=True)
class Job:
    """One `export` or `verify` command of a batch.

    `sources` are MODEL, and ONNX for a pair. They and `paths` are relative to `base`, the manifest's folder.

    `flags` are the options as the command takes them, and `values` the same by parameter name, where single.
    `name` is empty until it is derived, if the entry gives none.
    """

    name: str
    command: str
    sources: tuple[str, ...]
    base: Path
    flags: tuple[str, ...] = ()
    values: Mapping[str, Any] = field(default_factory=dict)
    paths: tuple[str, ...] = ()
    token: str | None = field(default=None, repr=False)
    timeout: float | None = None
    memory_gb: float | None = None

    def result(self, verdict: JobVerdict, reason: str, **links: Any) -> JobResult:
        model, *onnx = map(self.shareable, self.sources)
        return JobResult(
            name=self.name,
            command=self.command,
            model=model,
            onnx=onnx[0] if onnx else None,
            options=tuple(map(self.shareable, self.flags)),
            verdict=verdict,
            reason=self.shareable(reason),
            **links,
        )

    def shareable(self, text: str) -> str:
        """Without tokens, and without the lone surrogates of odd file names, which JSON readers refuse."""
        for token in filter(None, (self.token, os.environ.get("HF_TOKEN"))):
            text = text.replace(token, "***")
        return without_hub_tokens(text).encode(errors="backslashreplace").decode()


def without_hub_tokens(text: str) -> str:
    return _HUB_TOKEN.sub("***", text)


class FolderNames:
    """Names for jobs' folders: readable, unique even where case is ignored, and never more than one path part."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def take(self, name: str) -> bool:
        """False if another job has it."""
        folded = unicodedata.normalize("NFC", name).casefold()
        free = folded not in self._taken
        self._taken.add(folded)
        return free

    def derive(self, source: str) -> str:
        """From the last two parts of a path, or the owner and name of a Hub model."""
        source = unicodedata.normalize("NFC", without_hub_tokens(source))  # macOS stores accents apart
        url = _HUB_SITE.match(source)
        parts = url[5].split("/")[:2] if url else re.split(r"[/\\]", source.removesuffix(".onnx"))
        words = [word for part in parts if (word := re.sub(r"[^\w.-]+", "-", part).strip(".-"))]
        stem = "--".join(words[-2:]).encode()[: _MOST_BYTES - 10].decode(errors="ignore").rstrip(".-") or "model"
        stem = stem if is_usable(stem) else f"job-{stem}"
        candidates = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        return next(name for name in candidates if self.take(name))


def is_usable(name: str) -> bool:
    well_formed = re.fullmatch(r"\w([\w.-]*[\w-])?", name) and len(name.encode()) <= _MOST_BYTES
    return bool(well_formed) and not _RESERVED.fullmatch(name)
