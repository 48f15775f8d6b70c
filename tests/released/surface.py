"""The public surface of the importable onnxproof as JSON: signatures, record fields, and the commands' flags."""

import dataclasses
import inspect
from typing import Literal, get_args, get_origin, get_type_hints

import pydantic
import typer

import onnxproof
from onnxproof.cli.main import app


def _parameters(function):
    """By name: the kind, the position where a caller can rely on one, and the default if there is one."""
    described = {}
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        described[each.name] = {"kind": each.kind.name}
        if each.kind <= each.POSITIONAL_OR_KEYWORD:
            described[each.name]["position"] = position
        if each.default is not each.empty:
            described[each.name]["default"] = repr(each.default)
    return described


def _member(value):
    value = getattr(value, "__func__", value)
    return {"parameters": _parameters(value)} if inspect.isfunction(value) else {}


def _class(cls):
    own = [base for base in reversed(cls.__mro__) if base.__module__.startswith("onnxproof")]
    members = {
        name: _member(value)
        for base in own
        for name, value in vars(base).items()
        if name in ("__init__", "__bool__", "__call__") or not name.startswith(("_", "model_config"))
    }
    if dataclasses.is_dataclass(cls):
        members |= {field.name: {} for field in dataclasses.fields(cls)}
    bases = {base.__name__: {} for base in cls.__mro__[1:] if base.__name__ in (*onnxproof.__all__, "ValueError")}
    return {"bases": bases, "members": members}


def _fields(schema, definitions):
    """A record's fields with their defaults and choices, down through the records that it holds."""
    if "$ref" in schema:
        return _fields(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    described = {"default": repr(schema["default"])} if "default" in schema else {}
    for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        described |= _fields(inner, definitions)
    if "enum" in schema:
        described["choices"] = {choice: {} for choice in schema["enum"]}
    if "properties" in schema:
        described["fields"] = {name: _fields(each, definitions) for name, each in schema["properties"].items()}
    return described


def _public(value):
    if not inspect.isclass(value):
        return _member(value)
    if not issubclass(value, pydantic.BaseModel):
        return _class(value)
    schema = value.model_json_schema()
    return _class(value) | _fields(schema, schema["$defs"])


def _value_type(hint):
    """The type of one value of a flag, or its choices."""
    if get_origin(hint) is Literal:
        return {"choices": {choice: {} for choice in get_args(hint)}}
    return _value_type(get_args(hint)[0]) if get_args(hint) else {"type": hint.__name__}


def _command(command):
    """Arguments by position and flags by each spelling, since the names behind them are private."""
    described, position, hints = {}, 0, get_type_hints(command.callback)
    for each in command.params:
        facts = _value_type(hints[each.name]) | {"multiple": each.multiple, "values": each.nargs}
        facts |= {"required": each.required, "default": repr(each.default)}
        if each.param_type_name == "argument":
            position += 1
            described[f"argument {position}"] = facts
        else:
            described |= dict.fromkeys((*each.opts, *each.secondary_opts), facts)
    return {"parameters": described}


def surface():
    root = typer.main.get_command(app)
    return {
        "python": {name: _public(getattr(onnxproof, name)) for name in onnxproof.__all__},
        "commands": {name: _command(command) for name, command in {"onnxproof": root, **root.commands}.items()},
    }
