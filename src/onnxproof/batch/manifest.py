"""Reads a manifest into jobs. An entry's keys are its command's flags, and all mistakes are found before any work."""

import math
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from onnxproof.batch.job import FolderNames, Job, is_usable, without_hub_tokens
from onnxproof.cases.readers.intake import Intake
from onnxproof.cases.readers.texts import read_text
from onnxproof.core.errors import OnnxproofError, SeveralMistakesError, first_line
from onnxproof.core.options import Flag, flags_of, keywords_from
from onnxproof.detection.listing import suggest_path
from onnxproof.workflows.option_records import option_records

# The batch decides where files go, and a token must not appear on a command line.
_NOT_KEYS = ("overwrite", "report", "save_cases", "token")
_RENAMED = {"timeout": "step_timeout"}  # an entry's `timeout` limits the whole job
_WANTED = {bool: "true or false", int: "a whole number", float: "a number", Path: "a path in quotes"}
_FORMS = "Give a text file with one model a line, or a .toml file."
# Word processors curl quotes, and web pages add spaces of no width.
_CLOSING = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_MARGINS = re.compile(r"^[\s\u200b\ufeff]+|[\s\u200b\ufeff]+$")
_MISTAKES = {
    r"^\[.*\]$|^[\w-]+\s+=\s": "looks like TOML. End the manifest's name with .toml",
    r"\s--?[a-z]{2}": "has options. They need a TOML manifest; if this is a path, put it in quotes",
    r"[\t,;]": "has several columns. Give one model a line; if this is one path, put it in quotes",
}
SOURCE_KEYS = {"export": ("model",), "verify": ("model", "onnx")}
SHARED_KEYS = ("token", "timeout", "memory_gb")
_OPTIMUM_KEYS = {"model_name_or_path": "model", "do_validation": "verify", "use_auth_token": "token"}
_DECIDED = ("output", "overwrite", "report", "save_cases", "verbose")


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


def read_manifest(path: Path, commands: Mapping[str, type]) -> list[Job]:
    """The jobs of a manifest. `commands` are the keywords of `export` and `verify`, which its entries may have."""
    text = _text(path)
    mistakes: list[str] = []  # all at once, so that the author need not find out one run at a time
    if path.suffix.lower() == ".toml":
        options = {name: options_of(command) for name, command in commands.items()}
        jobs = list(_toml_jobs(_parsed(text, path), options, path, mistakes))
    else:
        jobs = list(_listed_jobs(text, path, mistakes))
    if mistakes:
        raise SeveralMistakesError(*dict.fromkeys(mistakes))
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
    document: Mapping[str, Any], options: Mapping[str, Mapping[str, Option]], path: Path, mistakes: list[str]
) -> Iterator[Job]:
    every_option = {key: option for each in options.values() for key, option in each.items()}
    for key in document:
        if key in ("defaults", *options):
            continue
        if key in ("model", "models"):
            mistakes.append(f"{path}: '{key}' is outside an entry. Start each with [[export]] or [[verify]].")
        elif key in every_option or key in SHARED_KEYS:
            mistakes.append(f"{path}: '{key}' is outside a table. Put it under [defaults], or in an entry.")
        else:
            mistakes.append(f"{path}: {_unknown_key(key, ['defaults', *options])}")
    shared, shared_place = document.get("defaults", {}), f"{path}, [defaults]"
    if not isinstance(shared, dict):
        mistakes.append(f"{path}: 'defaults' must be one table. Write [defaults], in single brackets.")
        shared = {}
    defaults, names = _checked(shared, every_option, SHARED_KEYS, shared_place, mistakes), FolderNames()
    for command, allowed in options.items():
        entries = document.get(command, [])
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
            table = {"model": entry} if isinstance(entry, str) else entry
            place = f"{path}, [[{command}]] entry {number}"
            if not isinstance(table, dict):
                mistakes.append(f"{place} is not a table. Write [[{command}]], with its keys on the next lines.")
                continue
            if isinstance(table.get("model"), str):
                place += f" ({without_hub_tokens(table['model'])})"
            own = _checked(table, allowed, ("name", *SOURCE_KEYS[command], *SHARED_KEYS), place, mistakes)
            settings = {key: value for key, value in defaults.items() if key not in own} | own
            for key, error in refused_values(settings, allowed).items():
                mistakes.append(f"{place if key in own else shared_place}: '{key}': {error}")
            if "name" in own and not names.take(own["name"]):
                mistakes.append(f"{place}: an earlier entry is also named '{own['name']}'. Give each its own name.")
            for key in SOURCE_KEYS[command]:
                if key not in map(_canonical_key, table):
                    mistakes.append(f"{place} has no '{key}'. Add {key} = \"...\", with a path or a Hub name.")
            if not mistakes:
                yield make_job(command, settings, allowed, path.absolute().parent)


def _listed_jobs(text: str, manifest: Path, mistakes: list[str]) -> Iterator[Job]:
    """The jobs of a manifest with one model a line."""
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if model := _model(_MARGINS.sub("", line), manifest.parent, f"{manifest}, line {number}"):
                yield make_job("export", {"model": model}, {}, manifest.absolute().parent)
        except OnnxproofError as error:
            mistakes.append(str(error))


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


def _checked(
    table: Mapping[str, Any], options: Mapping[str, Option], own: Collection[str], place: str, mistakes: list[str]
) -> dict[str, Any]:
    """The table's known keys, in one spelling, whose values have the right type. `own` are allowed besides options."""
    settings: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for spelling, value in table.items():
        key = _canonical_key(spelling)
        if key in _DECIDED:
            mistakes.append(
                f"{place}: '{spelling}' is for single commands. Remove it: a batch writes each job's files and "
                "reports to a folder in OUTPUT, which 'name' chooses."
            )
        elif key not in own and key not in options:
            mistakes.append(f"{place}: {_unknown_key(spelling, [*own, *options])}")
        elif (earlier := spellings.setdefault(key if key in own else options[key].parameter, spelling)) != spelling:
            mistakes.append(f"{place}: '{earlier}' and '{spelling}' are the same option. Keep one.")
        else:
            try:
                if key in own:
                    _check_own(key, value)
                else:
                    options[key].flags(value)
                settings[key] = value
            except OnnxproofError as error:
                mistakes.append(f"{place}: '{spelling}' {error}. Correct it.")
    return settings


def _canonical_key(spelling: str) -> str:
    return _OPTIMUM_KEYS.get(key_of(spelling), key_of(spelling))


def _unknown_key(spelling: str, known: Collection[str]) -> str:
    nearest = get_close_matches(key_of(spelling).lower(), known, n=1, cutoff=0)[0]
    return f"unknown key '{spelling}'. The nearest that is allowed here is '{nearest}'."


def refused_values(settings: Mapping[str, Any], options: Mapping[str, Option]) -> dict[str, OnnxproofError]:
    """The options that the command would refuse, each with its error."""
    keys = list({options[key].parameter: key for key in settings if key in options}.values())

    def error_of(chosen: Iterable[str]) -> OnnxproofError | None:
        try:
            option_records(keywords_of((options[key], settings[key]) for key in chosen))
        except OnnxproofError as error:
            return error
        return None

    if not error_of(keys):
        return {}
    accepted: list[str] = []
    for key in keys * 2:  # twice, since a value may be valid only with a later one
        if key not in accepted and not error_of([*accepted, key]):
            accepted.append(key)
    return {key: error for key in keys if key not in accepted and (error := error_of([*accepted, key]))}


def make_job(command: str, settings: Mapping[str, Any], options: Mapping[str, Option], base: Path) -> Job:
    """The job of checked settings. Of two settings for one option, the later holds."""
    given = {options[key].parameter: (options[key], value) for key, value in settings.items() if key in options}
    chosen = [given[parameter] for parameter in sorted(given)]
    read = [(option, value) for option, value in chosen if option.flag.kind is Path and option.parameter != "cache_dir"]
    return Job(
        settings.get("name", ""),
        command,
        tuple(_native(settings[key], base) for key in SOURCE_KEYS[command]),
        base,
        flags=tuple(flag for option, value in chosen for flag in option.flags(value)),
        values={option.parameter: value for option, value in chosen if not (option.flag.repeatable or option.negated)},
        paths=tuple(word for option, value in read for word in option.words(value)),
        **{key: settings[key] for key in SHARED_KEYS if key in settings},
    )


def _check_own(key: str, value: Any) -> None:
    if key in ("timeout", "memory_gb"):
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise OnnxproofError("must be a number above 0")
    elif not isinstance(value, str) or not value.strip() or "\0" in value:
        raise OnnxproofError("must be text in quotes, and not empty")
    elif key == "name" and not is_usable(value):
        raise OnnxproofError("must be a short, plain folder name: letters and digits, with '.', '-' or '_' inside")


def _native(source: str, base: Path) -> str:
    """A manifest from Windows separates folders with backslashes."""
    forward = source.replace("\\", "/")
    return forward if not os.path.lexists(base / source) and os.path.lexists(base / forward) else source
