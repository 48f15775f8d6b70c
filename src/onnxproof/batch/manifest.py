"""Reads a manifest into jobs. Whatever is wrong with it is found here, before any work."""

import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxproof.batch.entries import SHARED_KEYS, SOURCE_KEYS, checked, make_job, unknown_key
from onnxproof.batch.job import Job, without_hub_tokens
from onnxproof.batch.names import Names
from onnxproof.batch.options import Option, options_of
from onnxproof.batch.text_manifest import listed_models
from onnxproof.cases.readers.intake import Intake
from onnxproof.cases.readers.texts import read_text
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.detection.local import suggest_path

Commands = Mapping[str, type]
_FORMS = "Give a text file with one model a line, or a .toml file."


def read_manifest(path: Path, commands: Commands) -> list[Job]:
    """`commands` are the keywords of `export` and `verify`, which the entries may have."""
    text, base = _text(path), path.absolute().parent
    if path.suffix.lower() == ".toml":
        options = {name: options_of(command) for name, command in commands.items()}
        placed = list(_toml_jobs(_parsed(text, path), options, path))
    else:
        placed = [
            (place, make_job("export", {"model": model}, {}, base, place)) for place, model in listed_models(text, path)
        ]
    if not placed:
        raise OnnxproofError(f"{path} names no model. Add one a line or, in TOML, an [[export]] or [[verify]] entry.")
    return _named(placed)


def _text(path: Path) -> str:
    if path.is_dir() or path.suffix.lower() in (".json", ".yaml", ".yml"):
        raise OnnxproofError(f"{path} is not a manifest. {_FORMS}")
    if path.exists() and not path.is_file():
        raise OnnxproofError(f"{path} is a pipe or a device. Save its content to a file.")
    try:
        return read_text(path, Intake())
    except OSError as error:
        advice = suggest_path(path) or _FORMS
        raise OnnxproofError(f"Cannot read the manifest {path}: {error.strerror}. {advice}") from error


def _parsed(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        advice = "Put paths that hold a backslash in single quotes." if "\\" in text else "Correct it."
        raise OnnxproofError(f"{path} is not valid TOML: {first_line(error, 120)}. {advice}") from error


def _toml_jobs(
    document: Mapping[str, Any], options: Mapping[str, Mapping[str, Option]], path: Path
) -> Iterator[tuple[str, Job]]:
    every_option = {key: option for each in options.values() for key, option in each.items()}
    for key in document:
        if key in ("model", "models"):
            raise OnnxproofError(f"{path}: '{key}' is outside an entry. Start each with [[export]] or [[verify]].")
        if key not in ("defaults", *options):
            if key in every_option or key in SHARED_KEYS:
                raise OnnxproofError(f"{path}: '{key}' is outside a table. Put it under [defaults], or in an entry.")
            raise unknown_key(key, ["defaults", *options], str(path))
    if not isinstance(document.get("defaults", {}), dict):
        raise OnnxproofError(f"{path}: 'defaults' must be one table. Write [defaults], in single brackets.")
    defaults = checked(document.get("defaults", {}), every_option, SHARED_KEYS, f"{path}, [defaults]")
    for command, allowed in options.items():
        entries = document.get(command, [])
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
            table = {"model": entry} if isinstance(entry, str) else entry
            place = f"{path}, [[{command}]] entry {number}"
            if not isinstance(table, dict):
                raise OnnxproofError(f"{place} is not a table. Write [[{command}]], with its keys on the next lines.")
            if isinstance(table.get("model"), str):
                place += f" ({without_hub_tokens(table['model'])})"
            settings = checked(table, allowed, ("name", *SOURCE_KEYS[command], *SHARED_KEYS), place)
            inherited = {key: value for key, value in defaults.items() if key not in settings}
            yield place, make_job(command, inherited | settings, allowed, path.absolute().parent, place)


def _named(placed: list[tuple[str, Job]]) -> list[Job]:
    """An entry that repeats another exactly is one job."""
    names = Names()
    for place, job in placed:
        if job.name and not names.take(job.name):
            raise OnnxproofError(f"{place}: an earlier entry is also named '{job.name}'. Give each its own name.")
    distinct = {(job.name, job.command, job.sources, job.flags): job for _, job in placed}
    return [replace(job, name=job.name or names.derive(job.sources[-1])) for job in distinct.values()]
