"""Reads a manifest into jobs. All its mistakes are found here, before any work."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onnxproof.batch.entries import (
    SHARED_KEYS,
    SOURCE_KEYS,
    Mistakes,
    canonical_key,
    checked,
    make_job,
    refused_values,
    unknown_key,
)
from onnxproof.batch.job import FolderNames, Job, without_hub_tokens
from onnxproof.batch.options import Option, options_of
from onnxproof.cases.readers.intake import Intake
from onnxproof.cases.readers.texts import read_text
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.detection.listing import suggest_path

Commands = Mapping[str, type]
_FORMS = "Give a text file with one model a line, or a .toml file."
# Word processors curl quotes, and web pages add spaces of no width.
_CLOSING = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_MARGINS = re.compile(r"^[\s\u200b\ufeff]+|[\s\u200b\ufeff]+$")
_MISTAKES = {
    r"^\[.*\]$|^[\w-]+\s+=\s": "looks like TOML. End the manifest's name with .toml",
    r"\s--?[a-z]{2}": "has options. They need a TOML manifest; if this is a path, put it in quotes",
    r"[\t,;]": "has several columns. Give one model a line; if this is one path, put it in quotes",
}


def read_manifest(path: Path, commands: Commands) -> list[Job]:
    """The jobs of a manifest. `commands` are the keywords of `export` and `verify`, which its entries may have."""
    text, mistakes = _text(path), Mistakes()
    if path.suffix.lower() == ".toml":
        options = {name: options_of(command) for name, command in commands.items()}
        jobs = list(_toml_jobs(_parsed(text, path), options, path, mistakes))
    else:
        jobs = list(_listed_jobs(text, path, mistakes))
    mistakes.raise_any()
    if not jobs:
        raise OnnxproofError(f"{path} names no model. Add one a line or, in TOML, an [[export]] or [[verify]] entry.")
    # An entry that repeats another exactly is one job.
    return list({(job.name, job.command, job.sources, job.flags): job for job in jobs}.values())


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
    document: Mapping[str, Any], options: Mapping[str, Mapping[str, Option]], path: Path, mistakes: Mistakes
) -> Iterator[Job]:
    every_option = {key: option for each in options.values() for key, option in each.items()}
    for key in document:
        if key in ("defaults", *options):
            continue
        if key in ("model", "models"):
            mistakes.add(f"{path}: '{key}' is outside an entry. Start each with [[export]] or [[verify]].")
        elif key in every_option or key in SHARED_KEYS:
            mistakes.add(f"{path}: '{key}' is outside a table. Put it under [defaults], or in an entry.")
        else:
            mistakes.add(f"{path}: {unknown_key(key, ['defaults', *options])}")
    shared, shared_place = document.get("defaults", {}), f"{path}, [defaults]"
    if not isinstance(shared, dict):
        mistakes.add(f"{path}: 'defaults' must be one table. Write [defaults], in single brackets.")
        shared = {}
    defaults, names = checked(shared, every_option, SHARED_KEYS, shared_place, mistakes), FolderNames()
    for command, allowed in options.items():
        entries = document.get(command, [])
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
            table = {"model": entry} if isinstance(entry, str) else entry
            place = f"{path}, [[{command}]] entry {number}"
            if not isinstance(table, dict):
                mistakes.add(f"{place} is not a table. Write [[{command}]], with its keys on the next lines.")
                continue
            if isinstance(table.get("model"), str):
                place += f" ({without_hub_tokens(table['model'])})"
            own = checked(table, allowed, ("name", *SOURCE_KEYS[command], *SHARED_KEYS), place, mistakes)
            settings = {key: value for key, value in defaults.items() if key not in own} | own
            for key, error in refused_values(settings, allowed).items():
                mistakes.add(f"{place if key in own else shared_place}: '{key}': {error}")
            if "name" in own and not names.take(own["name"]):
                mistakes.add(f"{place}: an earlier entry is also named '{own['name']}'. Give each its own name.")
            for key in SOURCE_KEYS[command]:
                if key not in map(canonical_key, table):
                    mistakes.add(f"{place} has no '{key}'. Add {key} = \"...\", with a path or a Hub name.")
            if not mistakes:
                yield make_job(command, settings, allowed, path.absolute().parent)


def _listed_jobs(text: str, manifest: Path, mistakes: Mistakes) -> Iterator[Job]:
    """The jobs of a manifest with one model a line."""
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if model := _model(_MARGINS.sub("", line), manifest.parent, f"{manifest}, line {number}"):
                yield make_job("export", {"model": model}, {}, manifest.absolute().parent)
        except OnnxproofError as error:
            mistakes.add(str(error))


def _model(line: str, base: Path, place: str) -> str:
    if not line or line.startswith("#"):
        return ""
    if closing := _CLOSING.get(line[0]):
        quoted = re.fullmatch(rf".(.*?){closing}[\s,;]*(#.*)?", line)
        if not quoted:
            raise OnnxproofError(f"{place}: the quote does not close at the end of the line. Give one model a line.")
        return quoted[1]
    if os.path.lexists(base / line):
        return line
    model = re.split(r"\s#", line)[0].rstrip().rstrip(",;").rstrip()  # spreadsheets add empty cells
    if not os.path.lexists(base / model):
        for pattern, mistake in _MISTAKES.items():
            if re.search(pattern, model):
                raise OnnxproofError(f"{place} {mistake}.")
    return model
