"""Weightless graphs that passed verification, kept so that the next fine-tune of an architecture is not traced.

An entry is one file: a SHA-256 of the rest, a line of JSON, and the graphs. It appears by a rename, so concurrent runs
see it whole or not at all. Any trouble with the cache only makes it miss.
"""

import hashlib
import io
import json
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from onnxproof.core.report import Fusion
from onnxproof.exporters.recipe import Recipe, Traced, TracedPart

_DIGEST_BYTES = 32


@dataclass(frozen=True)
class GraphCache:
    folder: Path
    limit: int = 256 << 20  # bytes in all

    @classmethod
    def of_user(cls) -> "GraphCache":
        base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")  # noqa: PTH111
        return cls(Path(base, "onnxproof", "graphs-v1"))

    def knows(self, fingerprint: str) -> bool:
        return any(self.folder.glob(f"{fingerprint}-*.graph"))

    def get(self, fingerprint: str, recipe: Recipe, part: TracedPart) -> Traced | None:
        path = self._path(fingerprint, recipe, part)
        try:
            content = path.read_bytes()
            if hashlib.sha256(content[_DIGEST_BYTES:]).digest() != content[:_DIGEST_BYTES]:
                return None
            stream = io.BytesIO(content[_DIGEST_BYTES:])
            header = json.loads(stream.readline())
            fusion = Fusion(**header["fusion"]) if header.get("fusion") else None
            traced = Traced(tuple(map(stream.read, header["sizes"])), tuple(header["repeated"]), fusion=fusion)
        except (OSError, ValueError):
            return None
        with suppress(OSError):
            os.utime(path)
        return traced

    def put(self, fingerprint: str, recipe: Recipe, part: TracedPart, traced: Traced) -> None:
        header = {"repeated": traced.repeated, "sizes": list(map(len, traced.graphs))}
        content = json.dumps(header | {"fusion": traced.fusion and traced.fusion.model_dump()}).encode()
        content += b"".join([b"\n", *traced.graphs])
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".part", delete=False) as file:
                file.write(hashlib.sha256(content).digest() + content)
            Path(file.name).replace(self._path(fingerprint, recipe, part))
            self._evict()

    def _evict(self) -> None:
        """Remove the least recently used entries that are beyond the limit."""
        entries = []
        for path in (*self.folder.glob("*.graph"), *self.folder.glob("*.part")):
            with suppress(FileNotFoundError):
                entries.append((path.stat(), path))
        total = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            total += status.st_size
            if total > self.limit:
                path.unlink(missing_ok=True)

    def _path(self, fingerprint: str, recipe: Recipe, part: TracedPart) -> Path:
        signature = recipe.signature
        # Token ids and value ranges only fill the example inputs.
        inputs = [replace(spec, vocabulary=None, low=0, high=1) for spec in signature.inputs]
        axes = [(name, axis.size, axis.dynamic) for name, axis in signature.axes.items()]
        asked: tuple[object, ...] = (
            signature.task,
            inputs,
            signature.outputs,
            axes,
            signature.decoding,
            recipe.opset,
            recipe.parts,
            part,
        )
        asked += ((recipe.fuse or bool(signature.media)) and recipe.target.name,)
        return self.folder / f"{fingerprint}-{hashlib.sha256(repr(asked).encode()).hexdigest()[:32]}.graph"
