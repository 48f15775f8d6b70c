"""What one entry of a manifest asks for."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxproof.core.batch_summary import JobResult, JobVerdict

_HUB_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}|(?<=[?&]token=)[^&\s]+|(?<=://)[^/@\s]+(?=@)")


@dataclass(frozen=True)
class Job:
    """`sources` are MODEL, and ONNX for a pair. They and `paths` are relative to `base`, the manifest's folder.

    `flags` are the options as the command takes them, and `values` the same by parameter name, where single.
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
    named_by_user: bool = False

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
