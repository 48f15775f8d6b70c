"""Reads a user's ExporterConfig in the engine's terms."""

import copy
import random
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxproof.comparison.tolerance import Tolerances
from onnxproof.compat.configs import ExporterConfig, bare_task
from onnxproof.compat.versions import require_version
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.tasks import TASKS


def require_usable(config: object) -> None:
    """The checks that cost nothing, and so come first."""
    if not isinstance(config, ExporterConfig):
        given = f"the class {config.__name__}" if isinstance(config, type) else f"a {type(config).__name__}"
        raise OnnxproofError(
            f"config is {given}. Give an instance of an OnnxConfig subclass, such as MyConfig(model.config)."
        )
    require_version("torch", config.MIN_TORCH_VERSION, type(config).__name__)
    require_version("transformers", config.MIN_TRANSFORMERS_VERSION, type(config).__name__)


def with_task(config: ExporterConfig, models_task: str | None) -> ExporterConfig:
    """`config`, or where it names no task, a copy that has the model's."""
    if config._given_task or not models_task:
        return config
    completed = copy.copy(config)
    completed.task = models_task
    return completed


def atol_for_task(atol: float | Mapping[str, float] | None, task: str) -> float | None:
    """None if there is none for this task."""
    if not isinstance(atol, Mapping):
        return Tolerances.parse(atol).atol
    by_task = {bare_task(name): limit for name, limit in Tolerances.parse(atol).atol_by_output.items()}
    if task not in by_task and (unknown := [name for name in by_task if name not in TASKS]):
        raise OnnxproofError(
            f"A dict of tolerances is keyed by task, and '{unknown[0]}' is none. "
            "For one output, use ATOL_FOR_VALIDATION_FOR_EACH_OUTPUT."
        )
    return by_task.get(task)


def with_output_tolerances(tolerances: Tolerances, config: ExporterConfig, outputs: Collection[str]) -> Tolerances:
    """Adds the config's own for those of `outputs` that have none. One for `attentions` covers `attentions.0`."""
    limits = Tolerances.parse(config.ATOL_FOR_VALIDATION_FOR_EACH_OUTPUT).atol_by_output
    found = {name: limits[key] for name in outputs for key in (name.partition(".")[0], name) if key in limits}
    return replace(tolerances, atol_by_output=found | dict(tolerances.atol_by_output))


def dummy_inputs(config: ExporterConfig, shapes: Mapping[str, int], seed: int) -> Mapping[str, Any]:
    """Users' generators draw from the global random streams. Seed these, and hand them back as they were."""
    import torch

    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        return config.generate_dummy_inputs(framework="pt", **shapes)
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
