"""Checks the keys and values of one entry of a manifest, and makes a job of it."""

import math
import os
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from onnxproof.batch.job import Job, is_usable
from onnxproof.batch.options import Option, key_of, keywords_of
from onnxproof.core.errors import OnnxproofError, SeveralMistakesError
from onnxproof.workflows.option_records import option_records

SOURCE_KEYS = {"export": ("model",), "verify": ("model", "onnx")}
SHARED_KEYS = ("token", "timeout", "memory_gb")
_OPTIMUM_KEYS = {"model_name_or_path": "model", "do_validation": "verify", "use_auth_token": "token"}
_DECIDED = ("output", "overwrite", "report", "save_cases", "verbose")


class Mistakes:
    """All that is wrong with a manifest, so that its author need not find out one run at a time."""

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._messages)

    def add(self, message: str) -> None:
        self._messages[message] = None

    def raise_any(self) -> None:
        if self._messages:
            raise SeveralMistakesError(*self._messages)


def checked(
    table: Mapping[str, Any], options: Mapping[str, Option], own: Collection[str], place: str, mistakes: Mistakes
) -> dict[str, Any]:
    """The table's known keys, in one spelling, whose values have the right type. `own` are allowed besides options."""
    settings: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for spelling, value in table.items():
        key = canonical_key(spelling)
        if key in _DECIDED:
            mistakes.add(
                f"{place}: '{spelling}' is for single commands. Remove it: a batch writes each job's files and "
                "reports to a folder in OUTPUT, which 'name' chooses."
            )
        elif key not in own and key not in options:
            mistakes.add(f"{place}: {unknown_key(spelling, [*own, *options])}")
        elif (earlier := spellings.setdefault(key if key in own else options[key].parameter, spelling)) != spelling:
            mistakes.add(f"{place}: '{earlier}' and '{spelling}' are the same option. Keep one.")
        else:
            try:
                if key in own:
                    _check_own(key, value)
                else:
                    options[key].flags(value)
                settings[key] = value
            except OnnxproofError as error:
                mistakes.add(f"{place}: '{spelling}' {error}. Correct it.")
    return settings


def canonical_key(spelling: str) -> str:
    return _OPTIMUM_KEYS.get(key_of(spelling), key_of(spelling))


def unknown_key(spelling: str, known: Collection[str]) -> str:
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
