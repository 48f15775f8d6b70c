"""The shell command that repeats a run, from the command line or from a Python call. It never holds the Hub token."""

import inspect
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real

from onnxproof.core.text import printable

_TOKEN_FLAG = "--token"
_MAPPINGS_WITHOUT_A_FLAG = ("inputs", "dynamic_axes")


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
    if words[:1] == ["export"] and "--overwrite" not in words:  # the first run has filled the folder
        words.insert(words.index("--") if "--" in words else len(words), "--overwrite")
    return " ".join(map(_quoted, ["onnxproof", *words]))


def command_from_call(function: Callable[..., object], arguments: Mapping[str, object]) -> str | None:
    """`function` has a subcommand's name, and its keywords are that command's flags. None if no command can do it."""
    words = [function.__name__]
    try:
        for name, parameter in inspect.signature(function).parameters.items():
            value = arguments[name]
            if parameter.kind is not parameter.KEYWORD_ONLY:
                word = _word(value)
                words.append(f"./{word}" if word.startswith("-") else word)
            elif name != "token" and not _is_default(value, parameter.default):
                words += _flags(name, value)
    except _InMemoryError:
        return None
    return command_from_arguments(words)


def _is_default(value: object, default: object) -> bool:
    return value is None or (type(value) is type(default) and value == default)


def _flags(name: str, value: object) -> Iterator[str]:
    flag = "map" if name == "name_map" else name.replace("_", "-")
    if isinstance(value, bool):
        yield f"--{flag}" if value else f"--no-{flag}"
    elif isinstance(value, Mapping):
        if name in _MAPPINGS_WITHOUT_A_FLAG:
            raise _InMemoryError
        separator = "=" if name == "name_map" else ":"
        for key, each in value.items():
            if name == "shapes":
                yield from (f"--{key}", _word(each))
            else:
                yield from (f"--{flag}", f"{key}{separator}{_value(each)}")
    else:
        for each in value if isinstance(value, list | tuple) else [value]:
            yield from (f"--{flag}", _word(each))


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
    return "".join(
        f"\\{byte:03o}" for byte in char.encode(errors="surrogateescape" if undecodable else "surrogatepass")
    )
