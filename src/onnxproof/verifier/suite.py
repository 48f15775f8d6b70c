"""The cases of one verification. Making them needs only the original, so it can start before the graph exists."""

from collections.abc import Iterable
from dataclasses import replace

from onnxproof.cases import probes
from onnxproof.cases.build import build_case
from onnxproof.cases.built_in import built_in_batches
from onnxproof.cases.fit import fit_sample
from onnxproof.cases.plan import GIGA, Plan, default_budget
from onnxproof.core.case import Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.processes.messages import ChildDiedError, OutOfMemoryError, WorkError
from onnxproof.core.report import Untested
from onnxproof.runtimes.graph_file import GraphFile
from onnxproof.runtimes.suspects import compared_numbers, lookup_tables
from onnxproof.sources import original
from onnxproof.verifier.reference import Reference, RejectedError
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.token_tables import changed_token_ids

_CALIBRATION_CASES = 3


class Suite:
    def __init__(self, reference: Reference, options: CheckOptions) -> None:
        if options.complete:
            completed = options.complete(options, reference.signature)
            _require_accepted(reference, completed.cases[len(options.cases) :])
            options = completed
        self.reference, self.options, self.signature = reference, options, reference.signature
        self.budget = default_budget(self.signature) if options.budget is None else options.budget * GIGA
        self._plan = Plan(self.signature, self.budget, options.thorough)
        self.may_be_rejected: set[str] = set()
        generated = not options.only_given_cases
        self.essential = self._build(self._plan.essential()) if generated else list(options.cases)
        self.cases = list(self.essential)
        if generated:
            self.cases += [*self._real_samples(), *options.cases, *self._build(self._plan.optional())]
        calibration = self._calibration_cases()
        self.repeated = calibration[0]
        self.repetition = replace(self.repeated, name=probes.REPEAT, fresh=True)
        if any(options.tolerances.for_output(output.name) is None for output in self.signature.outputs):
            reference.calibrate_on(calibration)
        self.cases.append(self.repetition)
        reference.start(self.cases)

    @property
    def untested(self) -> list[Untested]:
        return self._plan.untested

    def add_suspects(self, graphs: list[GraphFile]) -> None:
        """Cases at the sizes and token ids that these graphs single out."""
        if self.options.only_given_cases:
            return
        tables = lookup_tables(graphs) if probes.token_inputs(self.signature) else []
        token_ids = self.reference.host.call(changed_token_ids, tables) if tables else []
        suspects = self._build(self._plan.suspects(compared_numbers(graphs), token_ids))
        self.may_be_rejected |= {case.name for case in suspects}
        self.cases += suspects
        self.reference.start(suspects)

    def _build(self, planned: Iterable[probes.Probe]) -> list[Case]:
        cases = []
        for probe in planned:
            cases.append(build_case(self.signature, probe, self.options.seed))
            if probe.beyond_limit:
                self.may_be_rejected.add(probe.name)
        return cases

    def _real_samples(self) -> list[Case]:
        cases, why = [], "the checkpoint has no tokenizer or processor that can be loaded"
        for batch in built_in_batches():
            try:
                if arrays := self.reference.host.call(original.preprocess, batch):
                    cases.append(fit_sample(self.signature, batch.name, arrays, self.options.seed))
            except (ChildDiedError, OutOfMemoryError):
                raise
            except (WorkError, ValueError, IndexError) as error:
                why = f"its processor's result is unusable: {error}"
        if not cases:
            self.untested.append(Untested(what="real text, pictures or sound", why=why))
        return cases

    def _calibration_cases(self) -> list[Case]:
        """The cheapest that are still of an ordinary size: tiny inputs have less noise than others."""
        signature = self.signature

        def work(case: Case) -> float:
            return signature.estimate_work(signature.sizes_of(case.shapes), calls=0)

        ordinary = 0.4 * signature.estimate_work(probes.one_row(signature), calls=0)
        ranked = sorted(self.essential, key=lambda case: (bool(case.steps), work(case) < ordinary, work(case)))
        return ranked[:_CALIBRATION_CASES]


def _require_accepted(reference: Reference, cases: Iterable[Case]) -> None:
    """A pass must not rest on leaving out what the user asked to have checked."""
    for case in cases:
        try:
            reference.result(case)
        except RejectedError as error:
            raise OnnxproofError(
                f"The original model rejects {case.name}: {str(error).rstrip('.')}. Correct it, or leave it out."
            ) from error
