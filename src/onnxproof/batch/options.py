"""The keys that an entry of a manifest may have: the flags of its command."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import Flag, flags_of, keywords_from

# The batch decides where files go, and a token must not appear on a command line.
_NOT_KEYS = ("overwrite", "report", "save_cases", "token")
_RENAMED = {"timeout": "step_timeout"}  # an entry's `timeout` limits the whole job
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", Path: "a path in quotes"}


@dataclass(frozen=True)
class Option:
    """A flag as a key of a manifest. `negated` is for a key such as `verify`, whose flag is `--no-verify`."""

    parameter: str
    flag: Flag
    negated: bool = False

    def flags(self, value: object) -> list[str]:
        """The command's arguments for a value. Raises with the end of a sentence that starts with the key."""
        spelling = self.flag.spellings[0]
        if self.flag.kind is bool and isinstance(value, bool):
            return [spelling] if value != self.negated else []
        return [f"{spelling}={word}" for word in self.words(value)]

    def words(self, value: object) -> list[str]:
        if self.flag.separator and isinstance(value, dict):
            value = [f"{name}{self.flag.separator}{_cell(each)}" for name, each in value.items()]
        return [self._word(each) for each in (value if self.flag.repeatable and isinstance(value, list) else [value])]

    def parsed(self, value: object) -> object:
        """The value as the command has it once it has read `flags(value)`."""
        if self.flag.kind is bool:
            return value != self.negated
        values = [self.flag.kind(word) for word in self.words(value)]
        return values if self.flag.repeatable else values[0]

    def _word(self, value: object) -> str:
        declared = self.flag.declared
        if declared.choices and value not in declared.choices:
            raise OnnxproofError(f"must be one of {', '.join(declared.choices)}")
        # A tolerance is text to the command, since it may name an output.
        kind = float if declared.metavar.endswith("]VALUE") and not isinstance(value, str) else self.flag.kind
        accepted: dict[type, tuple[type, ...]] = {bool: (), int: (int,), float: (int, float)}
        if type(value) not in accepted.get(kind, (str,)) or "\0" in str(value):
            raise OnnxproofError(f"must be {_WANTED.get(kind, 'text in quotes')}")
        return str(value)


def options_of(keywords: type) -> dict[str, Option]:
    """A command's options by key: the keyword and every spelling of its flag, with underscores."""
    options: dict[str, Option] = {}
    for flag in flags_of(keywords):
        if flag.name in _NOT_KEYS:
            continue
        parameter = f"no_{flag.name}" if flag.turns_off else flag.name
        keys = [_RENAMED.get(key, key) for key in (parameter, *map(key_of, flag.spellings))]
        options |= dict.fromkeys(keys, Option(keys[0], flag))
        if flag.turns_off:
            options[flag.name] = replace(options[parameter], negated=True)
    return options


def keywords_of(chosen: Iterable[tuple[Option, object]]) -> dict[str, Any]:
    """An entry's options and their values as keyword arguments, which `option_records` checks."""
    return keywords_from((option.flag, option.parsed(value)) for option, value in chosen)


def key_of(spelling: str) -> str:
    return spelling.lstrip("-").replace("-", "_")


def _cell(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_cell, value))}]"
    if type(value) not in (str, int, float):
        raise OnnxproofError("must map names to numbers, lists or text")
    return str(value)
