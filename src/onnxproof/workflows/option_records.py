"""The options that `export` and `verify` share, from Python or the command line, as the records that travel."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxproof.cases.given import GivenInputs
from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.options import LoadOptions
from onnxproof.core.precision import AgreementLimits
from onnxproof.runtimes.choices import RunOptions
from onnxproof.verifier.settings import CheckOptions


def option_records(given: Mapping[str, Any]) -> tuple[LoadOptions, CheckOptions]:
    """`given` has the keywords of the Python functions, with only files under `inputs`."""
    hub = HubOptions(*(given[name] for name in ("revision", "subfolder", "cache_dir", "token", "trust_remote_code")))
    load = LoadOptions(
        hub, given["framework"], given["library_name"], given["task"], given["shapes"] or {}, given["pad_token_id"]
    )
    runtimes = [given["runtime"]] if isinstance(given["runtime"], str) else given["runtime"] or ()
    return load, CheckOptions(
        Tolerances.parse(given["atol"], given["rtol"]),
        given["seed"],
        given["budget"],
        given["thorough"],
        RunOptions(runtimes, given["provider"], given["device"], given.get("name_map") or ()),
        GivenInputs(given["inputs"] or (), given["input_shapes"] or (), given["val_range"] or ()),
        diagnose=given["diagnose"],
        save_cases=None if given["save_cases"] is None else Path(given["save_cases"]),
        precision=given.get("precision"),
        limits=AgreementLimits(given["min_top1"], given["min_cosine"], given["max_kl"], given["max_error"]),
    )
