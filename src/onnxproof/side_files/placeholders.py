"""The tokens that stand for images or audio: which ids the config names, and how many the processor writes."""

import re
from typing import Any

from onnxproof.cases.samples import built_in_chats
from onnxproof.side_files.comparison import Comparison, Failure, Subject, attempt
from onnxproof.side_files.folder import CONFIG, SideFolder

_PROCESSOR = "processor_config.json"
_ID = re.compile(r"(image|audio|vision_start)_token_(id|index)")


def _settings(folder: SideFolder) -> dict[str, Any]:
    """What a client merges features and counts positions by. An id has two spellings, and it prefers `index`."""
    config = folder.json(CONFIG)
    ids = {key.replace("_index", "_id"): config[key] for key in sorted(config) if _ID.fullmatch(key)}
    return ids | {"spatial_merge_size": (config.get("vision_config") or {}).get("spatial_merge_size")}


def _compare(comparison: Comparison) -> str:
    media = comparison.signature.media
    assert media
    if CONFIG in comparison.copy:
        expected, actual = comparison.both(CONFIG, _settings)
        stated = {key: value for key, value in expected.items() if value is not None}
        if (own := f"{media.kind}_token_id") in actual:  # the original may leave it to its class's default
            stated[own] = media.placeholder
        comparison.require_settings(CONFIG, stated, actual)

    def count(folder: SideFolder) -> int | None:
        [batch] = built_in_chats(media)
        arrays = batch.chat and folder.processors.encode_chat(batch.chat, is_multimodal=True)
        return int((arrays["input_ids"] == media.placeholder).sum()) if arrays else None

    # With the original's other files, since each has a subject of its own.
    mixed = comparison.original.with_files_of(comparison.copy, _PROCESSOR)
    if _PROCESSOR in comparison.copy and comparison.differing(re.compile(_PROCESSOR)):
        wanted, found = attempt(count, comparison.original), attempt(count, mixed)
        if isinstance(wanted, int) and found != wanted:
            problem = f"fails: {found.cause}" if isinstance(found, Failure) else f"writes {found or 'no'} placeholders"
            comparison.fault(_PROCESSOR, f"gives a processor that {problem}, where the original's writes {wanted}")
    return "their ids and number"


PLACEHOLDERS = Subject(
    "the placeholder tokens",
    re.compile(r"(processor_)?config\.json"),
    lambda folder: CONFIG in folder,
    _compare,
    lambda signature: signature.media is not None,
)
