"""A running original as the baseline of checks."""

from dataclasses import dataclass

from onnxproof.core.options import Precision, is_judged_by_agreement
from onnxproof.core.signature import Signature
from onnxproof.graphs.bundle import Bundle
from onnxproof.graphs.candidate import Candidate, bind_candidate
from onnxproof.graphs.matching import GivenNames
from onnxproof.processes.messages import reported_as
from onnxproof.sources.opening import OpenNetwork
from onnxproof.verifier.generated_suite import GeneratedSuite
from onnxproof.verifier.judge import AnyRule
from onnxproof.verifier.rules.noise import NoiseRule
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.suite import Suite


class Suites:
    """The suite of one original. It is kept, with the original's results, for as long as the signature stays."""

    def __init__(self, network: OpenNetwork, options: CheckOptions) -> None:
        self.network, self.options = network, options
        self.latest: GeneratedSuite | None = None
        options.tolerances.check_names([output.name for output in network.description.signature.outputs])

    def start(self, signature: Signature) -> GeneratedSuite:
        """Set the original to work, without waiting for it."""
        if self.latest is None or self.latest.signature != signature:
            with reported_as(f"Running {self.network.source}"):
                self.latest = GeneratedSuite(self.network, signature, self.options)
        return self.latest


@dataclass(frozen=True)
class LiveBaseline:
    """An original, the signature that its graphs must have, and the precision that they are held to."""

    suites: Suites
    signature: Signature
    precision: Precision = "fp32"

    def bind(self, bundle: Bundle, names: GivenNames) -> Candidate:
        return bind_candidate(bundle, self.signature, names)

    def suite(self, signature: Signature) -> GeneratedSuite:
        return self.suites.start(signature)

    def rule(self, suite: Suite) -> AnyRule:
        if not is_judged_by_agreement(self.precision):
            return NoiseRule.of(self.precision)
        with reported_as(f"Running {self.suites.network.source}"):
            return self.suite(suite.signature).agreement_rule(self.precision)
