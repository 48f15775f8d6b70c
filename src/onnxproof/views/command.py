"""The shell command that repeats a run, from the command line or from a Python call. It never holds the Hub token."""

import os
import shlex
from collections.abc import Mapping, Sequence
from numbers import Real

from onnxproof.core.options import Flag, declared_in, flags_of
from onnxproof.core.text import printable

_TOKEN_FLAG = "--token"


class _InMemoryError(Exception):
    """An argument is an object, such as a loaded model, that a command line cannot name."""


def command_from_arguments(arguments: Sequence[str]) -> str:
    """`arguments` are what follows the program's name."""
    words = []
    remaining = iter(arguments)
    for word in remaining:
        if word == _TOKEN_FLAG:
            next(remaining, None)
        elif not word.startswith(f"{_TOKEN_FLAG}="):
            words.append(word)
    if words[:1] in (["export"], ["compress"]) and "--overwrite" not in words:  # the first run has filled the folder
        words.insert(words.index("--") if "--" in words else len(words), "--overwrite")
    return " ".join(map(_quoted, ["onnxproof", *words]))


def command_from_call(name: str, sources: Sequence[object], keywords: type, given: Mapping[str, object]) -> str | None:
    """The command `name` for a call with the options `given`, of those in `keywords`. None if no command can do it."""
    declared, flags = declared_in(keywords), {flag.name: flag for flag in flags_of(keywords)}
    try:
        words = [name, *(f"./{word}" if word.startswith("-") else word for word in map(_word, sources))]
        for keyword, value in given.items():
            if keyword == "token" or _is_default(value, declared[keyword].default):
                continue
            parts = value if declared[keyword].sizes and isinstance(value, Mapping) else {keyword: value}
            for part, each in parts.items():
                if part not in flags:
                    return None
                words += _flag_words(flags[part], each)
    except _InMemoryError:
        return None
    return command_from_arguments(words)


def _is_default(value: object, default: object) -> bool:
    return value is None or (type(value) is type(default) and value == default)


def _flag_words(flag: Flag, value: object) -> list[str]:
    spelling = flag.spellings[0]
    if isinstance(value, Mapping):
        if not flag.separator:
            raise _InMemoryError
        value = [f"{name}{flag.separator}{_value(each)}" for name, each in value.items()]
    if flag.kind is bool:
        return [spelling] if bool(value) != flag.turns_off else []
    values = value if isinstance(value, list | tuple) else [value]
    return [word for each in values for word in (spelling, _word(each))]


def _value(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join('' if each is None else _word(each) for each in value)}]"
    return _word(value)


def _word(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Real):
        return str(value)
    raise _InMemoryError


def _quoted(word: str) -> str:
    """Characters that cannot be shown go in as bytes, in `$'...'`, so that the command can be copied from a page."""
    if printable(word) == word:
        return shlex.quote(word)
    plain = (char if printable(char) == char and char not in "\\'" else _byte_escapes(char) for char in word)
    return f"$'{''.join(plain)}'"


def _byte_escapes(char: str) -> str:
    undecodable = "\udc80" <= char <= "\udcff"  # how Python keeps a file name's stray bytes
    encoded = char.encode(errors="surrogateescape" if undecodable else "surrogatepass")
    return "".join(f"\\{byte:03o}" for byte in encoded)
