"""What `config=` and `inputs=` add to an export or a verification."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from onnxproof.cases.fit import sample_case
from onnxproof.comparison.tolerance import Tolerances
from onnxproof.compat.arguments import (
    Samples,
    atol_for_task,
    dummy_inputs,
    read_arrays,
    read_samples,
    require_usable,
    with_output_tolerances,
    with_task,
)
from onnxproof.compat.configs import ExporterConfig, bare_task, is_set
from onnxproof.compat.dummy_inputs import DEFAULT_SHAPES
from onnxproof.core.case import Arrays, Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Signature
from onnxproof.core.tasks import canonical_task
from onnxproof.verifier.settings import CheckOptions

DUMMY_CASE = "dummy_inputs"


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
        cases = []
        config = with_task(self.config, signature.task)
        # The standard generator alone would add nothing to the built-in cases.
        if config.DUMMY_INPUT_GENERATOR_CLASSES or is_set(config, "generate_dummy_inputs"):
            cases.append(_dummy_case(config, signature, options.seed))
        tolerances = _tolerances(config, options.tolerances, signature)
        return replace(options, cases=(*options.cases, *cases), tolerances=tolerances)


def _dummy_case(config: ExporterConfig, signature: Signature, seed: int) -> Case:
    """Only fixed axes dictate a size: elsewhere the generators keep their own."""
    fixed = {name: axis.size for name, axis in signature.axes.items() if not axis.dynamic and name in DEFAULT_SHAPES}
    arrays = read_arrays(DUMMY_CASE, dummy_inputs(config, fixed, seed))
    return replace(sample_case(signature, DUMMY_CASE, arrays, seed), real=False)


def _tolerances(config: ExporterConfig, given: Tolerances, signature: Signature) -> Tolerances:
    if given.atol is None and is_set(config, "ATOL_FOR_VALIDATION"):
        given = replace(given, atol=atol_for_task(config.ATOL_FOR_VALIDATION, config.task))
    return with_output_tolerances(given, config, [output.name for output in signature.outputs])
