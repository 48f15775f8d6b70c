"""What `config=` and `inputs=` add to an export or a verification, read as tolerances and arrays."""

import copy
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxproof.cases.fit import numbers, sample_case
from onnxproof.comparison.arrays import as_array
from onnxproof.comparison.tolerance import Tolerances
from onnxproof.compat.configs import ExporterConfig, bare_task, is_set, require_version
from onnxproof.compat.dummy_inputs import DEFAULT_SHAPES
from onnxproof.core.case import Array, Arrays
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.signature import Signature
from onnxproof.core.tasks import TASKS, canonical_task
from onnxproof.core.values import is_text
from onnxproof.verifier.settings import CheckOptions

Samples = Mapping[str, Any] | Sequence[Mapping[str, Any]]
DUMMY_CASE = "dummy_inputs"


def require_usable(config: object) -> None:
    """Refuses anything but a config whose minimum versions are met."""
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
    """A tolerance, or a mapping's tolerance for the task if it has one."""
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
    """The config's dummy inputs. Its generators use the global random streams, which are seeded and then restored."""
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


def read_samples(inputs: Samples | None) -> dict[str, Arrays]:
    """Each sample's arrays, under the name of its case."""
    if inputs is None:
        return {}
    samples = inputs if isinstance(inputs, Sequence) else [inputs]
    named = {f"sample_{number}": sample for number, sample in enumerate(samples, 1)}
    return {name: read_arrays(name, sample) for name, sample in named.items()}


def read_arrays(name: str, sample: object) -> Arrays:
    if not isinstance(sample, Mapping) or not sample:
        found = "empty" if isinstance(sample, Mapping) else f"a {type(sample).__name__}"
        raise OnnxproofError(
            f"{name} is {found}. Give a mapping of input name to array or tensor, such as a tokenizer returns."
        )
    return {key: _numbers(f"{key} in {name}", value) for key, value in sample.items()}


def _numbers(what: str, value: object) -> Array:
    try:
        array = as_array(value)
    except ValueError as error:
        raise OnnxproofError(f"{what} is not an array ({first_line(error)}). Pad its rows to one length.") from error
    if (isinstance(value, np.ndarray) and array.size and is_text(array)) or isinstance(value, dict):
        return array  # for a graph that takes strings or a map; any other model refuses them
    array = numbers(what, array)
    return np.array(array, np.float32 if array.dtype.kind == "f" else array.dtype)


@dataclass(frozen=True)
class Additions:
    config: ExporterConfig | None
    samples: Mapping[str, Arrays]

    @classmethod
    def read(cls, config: ExporterConfig | None, inputs: Samples | None) -> "Additions":
        """Refuses what can be refused without the model."""
        if config is not None:
            require_usable(config)
        return cls(config, read_samples(inputs))

    def task(self, asked: str | None) -> str | None:
        """The task to load: the one asked for, else the config's."""
        configured = self.config._given_task if self.config else None
        if asked in (None, "auto"):
            return configured
        if configured and bare_task(configured) != canonical_task(str(asked)):
            raise OnnxproofError(f"task is {asked}, and the config was made for {configured}. Drop either.")
        return asked

    @property
    def completion(self) -> Callable[[CheckOptions, Signature], CheckOptions] | None:
        return self._complete if self.config is not None else None

    def _complete(self, options: CheckOptions, signature: Signature) -> CheckOptions:
        assert self.config is not None
        config, cases, tolerances = with_task(self.config, signature.task), options.cases, options.tolerances
        # The standard generator alone would add nothing to the built-in cases.
        if config.DUMMY_INPUT_GENERATOR_CLASSES or is_set(config, "generate_dummy_inputs"):
            # Only fixed axes dictate a size: elsewhere the generators keep their own.
            fixed = {name: a.size for name, a in signature.axes.items() if not a.dynamic and name in DEFAULT_SHAPES}
            arrays = read_arrays(DUMMY_CASE, dummy_inputs(config, fixed, options.seed))
            cases = (*cases, replace(sample_case(signature, DUMMY_CASE, arrays, options.seed), real=False))
        if tolerances.atol is None and is_set(config, "ATOL_FOR_VALIDATION"):
            tolerances = replace(tolerances, atol=atol_for_task(config.ATOL_FOR_VALIDATION, config.task))
        tolerances = with_output_tolerances(tolerances, config, [output.name for output in signature.outputs])
        return replace(options, cases=cases, tolerances=tolerances)
