"""The options that an entry may have, read from the commands' own signatures so that there is no second list."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from typer.models import OptionInfo

from onnxproof.core.errors import OnnxproofError

# The batch decides where files go, and a token must not appear on a command line.
_NOT_FLAGS = ("model_flag", "overwrite", "report", "save_cases", "verbose", "token")
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", Path: "a path in quotes"}


@dataclass(frozen=True)
class Option:
    """`negated` is for a key such as `verify`, whose flag is `--no-verify`."""

    parameter: str
    flag: str
    kind: Any
    choices: tuple[Any, ...] = ()
    repeatable: bool = False
    metavar: str = ""
    negated: bool = False

    def flags(self, value: object) -> list[str]:
        """Raises with the end of a sentence that starts with the key."""
        if self.kind is bool and isinstance(value, bool):
            return [self.flag] if value != self.negated else []
        return [f"{self.flag}={word}" for word in self.words(value)]

    def words(self, value: object) -> list[str]:
        separator = next((each for each in "=:" if each in self.metavar), None)
        if self.repeatable and separator and isinstance(value, dict):
            value = [f"{name}{separator}{_cell(each)}" for name, each in value.items()]
        return [self._word(each) for each in (value if self.repeatable and isinstance(value, list) else [value])]

    def _word(self, value: object) -> str:
        if self.choices and value not in self.choices:
            raise OnnxproofError(f"must be one of {', '.join(map(str, self.choices))}")
        # A tolerance is text to the command, since it may name an output.
        kind = float if self.metavar.endswith("]VALUE") and not isinstance(value, str) else self.kind
        accepted: dict[type, tuple[type, ...]] = {bool: (), int: (int,), float: (int, float)}
        if not self.choices and (type(value) not in accepted.get(kind, (str,)) or "\0" in str(value)):
            raise OnnxproofError(f"must be {_WANTED.get(kind, 'text in quotes')}")
        return str(value)


def options_of(command: Callable[..., object]) -> dict[str, Option]:
    """By key: the parameter's name and every spelling of its flag, with underscores."""
    options: dict[str, Option] = {}
    for option, flags in _declared(command):
        for key in (option.parameter, *map(key_of, flags)):
            options[key] = option
            if option.kind is bool and key.startswith("no_"):
                options.setdefault(key.removeprefix("no_"), replace(option, negated=True))
    return options


def key_of(spelling: str) -> str:
    return spelling.lstrip("-").replace("-", "_")


def _declared(command: Callable[..., object]) -> Iterator[tuple[Option, list[str]]]:
    for name, hint in get_type_hints(command, include_extras=True).items():
        if get_origin(hint) is not Annotated or name in _NOT_FLAGS:
            continue
        kind, info = get_args(hint)[:2]
        if not isinstance(info, OptionInfo):
            continue
        # Inside Annotated, typer keeps the first flag as the default.
        declared = (info.default, *(info.param_decls or ()))
        flags = [each.partition("/")[0] for each in declared if isinstance(each, str) and each.startswith("--")]
        flags = flags or [f"--{name.replace('_', '-')}"]
        if get_origin(kind) in (Union, UnionType):
            kind = next(each for each in get_args(kind) if each is not NoneType)
        repeatable = get_origin(kind) is list
        kind = get_args(kind)[0] if repeatable else kind
        yield Option(name, flags[0], kind, _choices(kind), repeatable, info.metavar or ""), flags


def _choices(kind: Any) -> tuple[Any, ...]:
    if isinstance(kind, type) and issubclass(kind, Enum):
        return tuple(member.value for member in kind)
    return get_args(kind) if get_origin(kind) is Literal else ()


def _cell(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_cell, value))}]"
    if type(value) not in (str, int, float):
        raise OnnxproofError("must map names to numbers, lists or text")
    return str(value)
