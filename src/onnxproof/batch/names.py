"""The names of the jobs' folders: readable, unique even where case is ignored, and never more than one path part."""

import re
import unicodedata
from itertools import count

from onnxproof.batch.job import without_hub_tokens

_MOST_BYTES = 120
_RESERVED = re.compile(r"summary\.(json|html)|(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
_HUB_SITE = re.compile(r"^(hf://|(https?://)?(www\.)?(huggingface|hf)\.co/)([^?#]*).*")


class Names:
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
