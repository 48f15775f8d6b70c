"""Chats in JSON Lines files: messages as transformers and the OpenAI API spell them, with paths of images and audio."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from onnxproof.cases.readers.intake import Intake
from onnxproof.cases.readers.media import decoded_audio, decoded_image, reserve_image
from onnxproof.core.case import Array, Audio, Message
from onnxproof.core.errors import OnnxproofError

_CHAT_KEYS = ("messages", "conversation", "conversations")
_KINDS = {"image": "image", "image_url": "image", "input_image": "image", "audio": "audio", "audio_url": "audio"}
_EXAMPLE = '{"role": "user", "content": [{"type": "image", "path": "a.png"}, {"type": "text", "text": "..."}]}'


def is_chat(record: object) -> bool:
    if isinstance(record, list):
        return bool(record) and all(isinstance(each, dict) for each in record)
    return isinstance(record, dict) and any(key in record for key in _CHAT_KEYS)


def read_messages(
    record: Any, folder: Path, where: str, intake: Intake, text_of: Callable[[str], str]
) -> tuple[Message, ...]:
    """Paths are relative to `folder`. A part without one takes the next of the record's `images` or `audios`."""
    fields = record if isinstance(record, dict) else {"messages": record}
    turns = next(fields[key] for key in _CHAT_KEYS if key in fields)
    listed = {kind: _listed(fields, kind) for kind in ("image", "audio")}
    malformed = OnnxproofError(f"{where}, has a message that cannot be read. Write each as {_EXAMPLE}.")

    def read(part: Any) -> str | Array | Audio:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        kind = str(part.get("type")) if isinstance(part, dict) else None
        if kind in ("text", "input_text") and isinstance(part.get("text"), str):
            return text_of(part["text"])
        if kind not in _KINDS:
            raise malformed if kind in (None, "None", "text", "input_text") else _unknown(where, kind)
        return _read_file(
            _location(part, kind) or next(listed[_KINDS[kind]], None), _KINDS[kind], folder, where, intake
        )

    def message(turn: Any) -> Message:
        if not (isinstance(turn, dict) and isinstance(turn.get("role"), str) and turn.get("content")):
            raise malformed
        content = turn["content"]
        return Message(
            turn["role"].strip().lower(), tuple(map(read, content if isinstance(content, list) else [content]))
        )

    if not (isinstance(turns, list) and turns):
        raise malformed
    messages = tuple(map(message, turns))
    if kind := next((kind for kind, rest in listed.items() if next(rest, None)), None):
        raise OnnxproofError(
            f'{where}, lists an {kind} file that no message has a place for. Add {{"type": "{kind}"}}.'
        )
    return messages


def _unknown(where: str, kind: object) -> OnnxproofError:
    return OnnxproofError(f"{where}, has a part of the type {kind}. Keep only text, image and audio.")


def _listed(fields: dict[str, Any], kind: str) -> Iterator[object]:
    value = fields.get(f"{kind}s") or fields.get(kind) or []
    return iter(value if isinstance(value, list) else [value])


def _location(part: dict[str, Any], kind: str) -> object:
    value = next(filter(None, map(part.get, ("path", "url", kind, _KINDS[kind], f"{_KINDS[kind]}_url"))), None)
    return value.get("url") or value.get("path") if isinstance(value, dict) else value


def _read_file(location: object, kind: str, folder: Path, where: str, intake: Intake) -> Array | Audio:
    if not isinstance(location, str):
        raise OnnxproofError(f'{where}, has an {kind} part without a file. Add its "path".')
    if location.startswith(("http://", "https://", "data:")):
        raise OnnxproofError(f"{where}, has a URL, and onnxproof reads only files. Save the {kind}, and give its path.")
    path = folder / location.removeprefix("file://").replace("\\", "/")
    if not path.is_file():
        raise OnnxproofError(f"{where}, names {path}, which is no file. Give its path from {folder}, or in full.")
    if kind == "audio":
        return decoded_audio(path, intake)
    reserve_image(path, intake)
    return decoded_image(path)
