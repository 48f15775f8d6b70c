"""Checks the keys and values of one entry of a manifest, and makes a job of it."""

import math
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from onnxproof.batch.job import Job
from onnxproof.batch.names import is_usable
from onnxproof.batch.options import Option, key_of
from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.errors import OnnxproofError

SOURCE_KEYS = {"export": ("model",), "verify": ("model", "onnx")}
SHARED_KEYS = ("token", "timeout", "memory_gb")
_OPTIMUM_KEYS = {"model_name_or_path": "model", "do_validation": "verify", "use_auth_token": "token"}
_DECIDED = ("output", "overwrite", "report", "save_cases", "verbose")


def checked(
    table: Mapping[str, Any], options: Mapping[str, Option], own: Collection[str], place: str
) -> dict[str, Any]:
    """The table with one spelling for its keys. `own` are the keys, besides the options, that it may have."""
    settings: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for spelling, value in table.items():
        key = _OPTIMUM_KEYS.get(key_of(spelling), key_of(spelling))
        if key in _DECIDED:
            raise OnnxproofError(
                f"{place}: '{spelling}' is for single commands. Remove it: a batch writes each job's files and "
                "reports to a folder in OUTPUT, which 'name' chooses."
            )
        if key not in own and key not in options:
            raise unknown_key(spelling, [*own, *options], place)
        meaning = key if key in own else options[key].parameter
        if (earlier := spellings.setdefault(meaning, spelling)) != spelling:
            raise OnnxproofError(f"{place}: '{earlier}' and '{spelling}' are the same option. Keep one.")
        with _blaming(f"{place}: '{spelling}' ", ". Correct it."):
            if key in own:
                _check_own(key, value)
            else:
                options[key].flags(value)
        if key in ("atol", "rtol"):
            with _blaming(f"{place}: "):
                Tolerances.parse(*(options[key].words(value) if key == each else None for each in ("atol", "rtol")))
        settings[key] = value
    return settings


def unknown_key(spelling: str, known: Collection[str], place: str) -> OnnxproofError:
    nearest = get_close_matches(key_of(spelling).lower(), known, n=1, cutoff=0)[0]
    return OnnxproofError(f"{place}: unknown key '{spelling}'. The nearest that is allowed here is '{nearest}'.")


def make_job(command: str, settings: Mapping[str, Any], options: Mapping[str, Option], base: Path, place: str) -> Job:
    """Of two settings for one option, the later holds. The name is empty if the entry gives none."""
    if missing := [key for key in SOURCE_KEYS[command] if key not in settings]:
        raise OnnxproofError(f"{place} has no '{missing[0]}'. Add {missing[0]} = \"...\", with a path or a Hub name.")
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
        named_by_user="name" in settings,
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


@contextmanager
def _blaming(before: str, after: str = "") -> Iterator[None]:
    try:
        yield
    except OnnxproofError as error:
        raise OnnxproofError(f"{before}{error}{after}") from None
