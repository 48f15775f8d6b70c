"""The cases of one verification. Making them needs only the original, so it can start before the graph exists."""

from collections.abc import Iterable
from dataclasses import replace

from onnxproof.cases import probes
from onnxproof.cases.build import build_case
from onnxproof.cases.built_in import built_in_batches
from onnxproof.cases.fit import fit_sample, shapes_case
from onnxproof.cases.plan import GIGA, Plan, default_budget
from onnxproof.cases.ranges import ValueRanges
from onnxproof.core.case import Arrays, Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.report import Untested
from onnxproof.core.samples import ArraySample, RawBatch
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.suspects import compared_numbers, lookup_tables
from onnxproof.processes.messages import ChildDiedError, OutOfMemoryError, WorkError
from onnxproof.sources import original
from onnxproof.verifier.given_cases import GivenCases
from onnxproof.verifier.reference import CALIBRATION_CASES, Reference, RejectedError
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.token_tables import changed_token_ids


class Suite:
    """`required` names the cases that the user asked for: each must give evidence for a pass."""

    def __init__(self, reference: Reference, options: CheckOptions) -> None:
        self.reference, self.signature = reference, reference.signature
        known = len(options.cases)
        self.options = options = options.complete(options, self.signature) if options.complete else options
        given = options.given.read()
        self._ranges = ValueRanges(self.signature, given.ranges)
        from_files = GivenCases(self.signature, given.samples, self.preprocess, options.seed)
        asked = from_files.cases
        if given.shapes:
            asked.append(self._ranges.bound(shapes_case(self._ranges.signature, given.shapes, options.seed)))
        _require_accepted(reference, [*options.cases[known:], *asked])
        self.required = {case.name for case in (*options.cases[known:], *asked)}
        self._has_raw_samples = any(not isinstance(sample, ArraySample) for sample in given.samples)
        self.notes = [*given.notes, *from_files.notes]
        self.budget = default_budget(self.signature) if options.budget is None else options.budget * GIGA
        self._plan = Plan(self.signature, self.budget, options.thorough, [*self._ranges.untested, *from_files.untested])
        self.may_be_rejected: set[str] = set()
        generated = not options.only_given_cases
        self.essential = self._build(self._plan.essential()) if generated else list(options.cases)
        self.cases = list(self.essential)
        if generated:
            self.cases += [*self._real_samples(), *options.cases, *asked, *self._build(self._plan.optional())]
        self.calibration = calibration = self._calibration_cases()
        self.repeated = calibration[0]
        self.repetition = replace(self.repeated, name=probes.REPEAT, fresh=True)
        if any(options.tolerances.for_output(output.name) is None for output in self.signature.outputs):
            reference.calibrate_on(calibration, lazily=options.save_cases is None)  # saving needs every run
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

    def case_of(self, probe: probes.Probe) -> Case:
        """Within the ranges that the user gave."""
        return self._ranges.bound(build_case(self._ranges.signature, probe, self.options.seed))

    def _build(self, planned: Iterable[probes.Probe]) -> list[Case]:
        cases = []
        for probe in planned:
            cases.append(self.case_of(probe))
            if probe.beyond_limit:
                self.may_be_rejected.add(probe.name)
        return cases

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        return self.reference.host.call(original.preprocess, batch)

    def _real_samples(self) -> list[Case]:
        cases, why = [], "the checkpoint has no tokenizer or processor that can be loaded"
        for batch in built_in_batches():
            try:
                if arrays := self.preprocess(batch):
                    cases.append(fit_sample(self.signature, batch.name, arrays, self.options.seed))
            except (ChildDiedError, OutOfMemoryError):
                raise
            except (WorkError, ValueError, IndexError) as error:
                why = f"its processor's result is unusable: {error}"
        if cases and not (cases := list(filter(self._ranges.admit, cases))):
            why = "the built-in samples lie outside --val-range"
        if not cases and not self._has_raw_samples:
            self.untested.append(Untested(what="real text, images or audio", why=why))
        return cases

    def _calibration_cases(self) -> list[Case]:
        """The cheapest that are still of an ordinary size: tiny inputs have less noise than others."""
        signature = self.signature

        def work(case: Case) -> float:
            return signature.estimate_work(signature.sizes_of(case.shapes), calls=0)

        def is_tiny(case: Case) -> bool:
            sizes = signature.sizes_of(case.shapes).items()
            return any(
                3 * size < signature.axes[name].size for name, size in sizes if signature.axes[name].kind != "batch"
            )

        ranked = sorted(self.essential, key=lambda case: (bool(case.steps), is_tiny(case), work(case)))
        return ranked[:CALIBRATION_CASES]


def _require_accepted(reference: Reference, cases: Iterable[Case]) -> None:
    """A pass must not rest on leaving out what the user asked to have checked."""
    for case in cases:
        try:
            reference.result(case)
        except RejectedError as error:
            raise OnnxproofError(
                f"The original model rejects {case.name}: {str(error).rstrip('.')}. Correct it, or leave it out."
            ) from error
