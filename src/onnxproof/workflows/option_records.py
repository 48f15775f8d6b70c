"""Turns options, from Python, the command line or a manifest, into the records that the workflows take."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from onnxproof.cases.given import GivenInputs
from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.options import AgreementLimits, ExportOptions, LoadOptions, plan_variants
from onnxproof.keywords import AllKeywords, Names, PathLike, load_options, with_defaults
from onnxproof.runtimes.registry import RunOptions
from onnxproof.targets.table import target_named
from onnxproof.verifier.settings import CheckOptions


def option_records(given: Mapping[str, object]) -> tuple[ExportOptions, LoadOptions, CheckOptions]:
    """Build, and so validate, all records. Nothing is read or run.

    `given` has any of the declared keywords, with only lists of paths under `inputs` and `calibration`.
    """
    values = with_defaults(given)
    steps = map(_listed, (values["dtype"], values["quantize"], values["optimize"]))
    columns, calibration = tuple(_listed(values["column"])), cast(Sequence[PathLike], values["calibration"])
    export = ExportOptions(
        opset=values["opset"],
        opset_is_named="opset" in given,
        tracer=values["tracer"],
        dynamic_axes=values["dynamic_axes"] is not False,
        monolith=values["monolith"],
        fuse=values["fuse"],
        layout=values["layout"],
        overwrite=values["overwrite"],
        verify=values["verify"],
        full_trace=values["full_trace"],
        cache=values["cache"],
        variants=plan_variants(*steps, side_by_side=target_named(values["layout"]).side_by_side),
        search=values["search"],
        calibration=GivenInputs(calibration, columns=columns) if calibration else None,
        keep_float=tuple(_listed(values["keep_float"])),
        max_size=values["max_size"],
    )
    files = cast(Sequence[PathLike], values["inputs"] or ())
    if len(columns) > 2:
        raise OnnxproofError(f"--column is given {len(columns)} times. Name one column, or the two of a pair.")
    if columns and not (files or calibration):
        raise OnnxproofError("--column chooses among the columns of a file. Give that file with --inputs.")
    check = CheckOptions(
        tolerances=Tolerances.parse(values["atol"], values["rtol"]),
        seed=values["seed"],
        budget=values["budget"],
        thorough=values["thorough"],
        run=_run_options(values),
        given=GivenInputs(files, values["input_shapes"] or (), values["val_range"] or (), columns=columns),
        diagnose=values["diagnose"],
        save_cases=None if values["save_cases"] is None else Path(values["save_cases"]),
        precision=values["precision"],
        limits=AgreementLimits(values["min_top1"], values["min_cosine"], values["max_kl"], values["max_error"]),
        timeout=values["timeout"],
    )
    return export, load_options(given), check


def _run_options(values: AllKeywords) -> RunOptions:
    libraries, options = values["custom_ops"] or (), values["provider_option"] or ()
    return RunOptions(
        _listed(values["runtime"]),
        values["provider"],
        values["device"],
        values["name_map"] or (),
        provider_options=[options] if isinstance(options, str) else options,
        custom_ops=tuple(map(Path, [libraries] if isinstance(libraries, str | os.PathLike) else libraries)),
        ort_web=None if values["ort_web"] is None else Path(values["ort_web"]),
    )


def _listed(names: Names | None) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or ()
