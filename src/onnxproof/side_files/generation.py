"""Generation settings: the tokens on which generation starts and stops, and those that it forces or bans."""

import json
import re
from collections.abc import Mapping
from typing import Any

from onnxproof.core.text import some_of
from onnxproof.side_files.comparison import Comparison, Failure, Subject, attempt, setting_differences
from onnxproof.side_files.folder import CONFIG, SideFolder

_OWN_FILE = "generation_config.json"
_START, _FIRST, _STOP = "decoder_start_token_id", "bos_token_id", "eos_token_id"
_SETS = (_STOP, "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "stop_strings")
_OF_WHISPER = ("lang_to_id", "task_to_id", "language", "task", "is_multilingual", "no_timestamps_token_id")
_DECISIVE = (*_SETS, _START, _FIRST, "forced_bos_token_id", "forced_decoder_ids", "sequence_bias", *_OF_WHISPER)
# Callers set these for themselves. Each is given with the value that means the same as none.
_PREFERENCES = {
    "do_sample": False,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "num_beams": 1,
    "length_penalty": 1,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "max_length": 20,
    "max_new_tokens": None,
}


def _flat(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config's settings, over those of its decoder."""
    inner: Mapping[str, Any] = next(
        (config[key] for key in ("decoder", "generator", "text_config") if config.get(key)), {}
    )
    return {key: value for each in (inner, config) for key, value in each.items() if value is not None}


def _tokens(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Spelled in one way: a stop token may stand alone or in a list, in any order."""
    found = {key: settings[key] for key in _DECISIVE if settings.get(key) not in (None, [], {})}
    for key in found.keys() & _SETS:
        entries = found[key] if isinstance(found[key], list) else [found[key]]
        found[key] = frozenset(json.dumps(each) if isinstance(each, list) else each for each in entries)
    return found


def _in_config(folder: SideFolder) -> dict[str, Any]:
    return _tokens(_flat(folder.json(CONFIG)))


def _in_use(folder: SideFolder) -> dict[str, Any]:
    """As transformers does, config.json counts only where there is no generation_config.json."""
    return _tokens(folder.json(_OWN_FILE)) if _OWN_FILE in folder else _in_config(folder)


def _with_class_defaults(folder: SideFolder) -> dict[str, Any]:
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder.view, trust_remote_code=folder.trusted)
    return _tokens(_flat(config.to_dict())) | _in_config(folder)


def _or_stated(folder: SideFolder) -> dict[str, Any]:
    found = attempt(_with_class_defaults, folder)
    return _in_config(folder) if isinstance(found, Failure) else found


def _compare(comparison: Comparison) -> str:
    original, copy = comparison.original, comparison.copy
    file = _OWN_FILE if _OWN_FILE in copy else CONFIG
    expected, actual = comparison.both(file, _in_use)
    if file == CONFIG and _OWN_FILE in original:
        comparison.leave_out(_OWN_FILE, "the folder has none")
    if actual != expected or (_OWN_FILE in copy) != (_OWN_FILE in original):
        # A library that saves a config spells out its class's defaults, and moves settings between the two files.
        configured = _or_stated(original)
        expected = expected if _OWN_FILE in original else configured
        actual = actual if file == _OWN_FILE else _or_stated(copy)
        keys = [key for key in _DECISIVE if actual.get(key) != expected.get(key)]
        if file == CONFIG and _OWN_FILE in original:
            keys = [key for key in keys if key in actual and actual[key] != configured.get(key)]
            if _STOP not in keys and (lost := expected.get(_STOP, frozenset()) - actual.get(_STOP, frozenset())):
                comparison.fault(_OWN_FILE, f"does not stop generating at {_STOP} {min(lost)}")
        keys = [key for key in keys if key in expected or actual[key] != configured.get(key)]
        # The first token is needed only where no prompt and no start token is.
        keys = [key for key in keys if key != _FIRST or (key in actual and key in expected)]
        comparison.require_settings(file, {key: expected.get(key) for key in keys}, actual)
    if file == _OWN_FILE:
        _remark_on_preferences(comparison)
    return "start, stop, forced and suppressed tokens"


def _remark_on_preferences(comparison: Comparison) -> None:
    def preferences(folder: SideFolder) -> dict[str, Any]:
        stated = folder.json(_OWN_FILE) if _OWN_FILE in folder else _flat(folder.json(CONFIG))
        return {key: usual if stated.get(key) is None else stated[key] for key, usual in _PREFERENCES.items()}

    if differences := setting_differences(*comparison.both(_OWN_FILE, preferences)):
        comparison.remark(_OWN_FILE, f"has other defaults: {some_of(differences)}")


def require_same_tokens(comparison: Comparison, file: str, settings: Mapping[str, Any]) -> None:
    """For the start and stop tokens in another runtime's own config."""
    expected = comparison.expected(lambda folder: _in_use(folder) if _OWN_FILE in folder else _or_stated(folder))
    if isinstance(actual := attempt(_tokens, settings), Failure):
        comparison.fault(file, f"cannot be used: {actual.cause}", "Build the folder again.")
        return
    # genai's builder takes each from either config, and may stop on the tokenizer's last token too.
    configured = comparison.expected(_in_config)
    wanted = {key: expected[key] for key in (_FIRST, _START) if key in expected and key in actual}
    wanted = {key: value for key, value in wanted.items() if actual[key] != configured.get(key)}
    stops, needed = actual.get(_STOP, frozenset()), expected.get(_STOP, frozenset())
    if needed and stops != needed:
        last = attempt(lambda: comparison.original.loaded("tokenizer").eos_token_id)
        if not needed <= stops <= {*needed, *configured.get(_STOP, ()), last}:
            wanted[_STOP] = needed
    comparison.require_settings(file, wanted, actual)


def has_generation_settings(folder: SideFolder) -> bool:
    return _OWN_FILE in folder or "model_type" in folder.json(CONFIG)


GENERATION = Subject(
    "the generation settings",
    re.compile(r"(generation_)?config\.json"),
    has_generation_settings,
    _compare,
    lambda signature: signature.decoding is not None,
)
