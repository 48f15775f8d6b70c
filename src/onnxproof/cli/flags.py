"""Turns the declared options into typer's flags, and the flags' values back into keywords."""

import inspect
import re
from collections.abc import Callable, Iterable
from functools import wraps
from types import GenericAlias
from typing import Annotated, Any, Literal

import typer

from onnxproof.core.options import Flag, flags_of, keywords_from

Command = Callable[..., None]

# Only what looks like a value is taken, so MODEL and OUTPUT may follow.
_SPREAD = {
    "--input-shapes": re.compile(r"(?!-).+:(\[.*|\d+(x\d+)*)", re.IGNORECASE),
    "--val-range": re.compile(r"[^-].*:\[.*|\[.*"),
}


def with_flags(keywords: type) -> Callable[[Command], Command]:
    """Give a command the flags of `keywords`. It gets their values in its `**options`, as Python callers give them."""
    flags = flags_of(keywords)

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(*arguments: object, **values: object) -> None:
            options = keywords_from([(flag, values.pop(flag.name, None)) for flag in flags])
            command(*arguments, **values, **options)

        *own, _ = inspect.signature(command).parameters.values()
        parameters = [*own, *map(_parameter, flags)]
        vars(run)["__signature__"] = inspect.Signature(parameters)
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def _parameter(flag: Flag) -> inspect.Parameter:
    declared = flag.declared
    kind: Any = Literal[declared.choices] if declared.choices else flag.kind
    default, text = declared.default, declared.help
    if flag.repeatable:
        kind, default, text = GenericAlias(list, kind), None, f"{text} Repeatable."
    elif flag.kind is bool:
        default = False
    option = typer.Option(
        *flag.spellings,
        metavar=declared.metavar or None,
        help=text,
        hidden=not text,
        rich_help_panel=declared.panel,
        callback=_if_given if flag.kind is int else None,
    )
    return inspect.Parameter(
        flag.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def _if_given(context: typer.Context, parameter: typer.CallbackParam, value: int | None) -> int | None:
    """Naming a default can mean something: a named opset never rises."""
    source = context.get_parameter_source(str(parameter.name))
    return None if source and source.name == "DEFAULT" else value


def spread_values(arguments: Iterable[str]) -> list[str]:
    """Repeat a flag for each of the values after it: Polygraphy takes several, and typer takes one."""
    spread: list[str] = []
    flag = None
    for argument in arguments:
        if argument.startswith("--"):
            flag = next((each for each in _SPREAD if argument.partition("=")[0] == each), None)
        elif flag and spread[-1] != flag:
            if spread[-1].endswith(","):  # the shell splits [1, 16] in two
                argument = spread.pop() + argument
            elif _SPREAD[flag].fullmatch(argument):
                spread.append(flag)
            else:
                flag = None
        spread.append(argument)
    return spread
