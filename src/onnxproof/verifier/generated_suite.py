"""The cases for a running original. Making them needs no graph, so it starts before the graph exists."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from math import inf
from operator import methodcaller

import numpy as np

from onnxproof.cases import probes
from onnxproof.cases.build import build_case
from onnxproof.cases.fit import ValueRanges, fit_sample, holds_plain_numbers, shapes_case
from onnxproof.cases.initial_state import with_initial_state
from onnxproof.cases.media_probes import ESSENTIAL_MEDIA, FURTHER_MEDIA, MediaProbe
from onnxproof.cases.plan import GIGA, OVER_BUDGET, Plan, default_budget
from onnxproof.cases.samples import built_in_batches, built_in_chats, kinds_taken, sample_set
from onnxproof.core.case import Array, Arrays, ArraySample, Case, RawBatch
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.graph_walk import all_nodes
from onnxproof.core.options import Precision
from onnxproof.core.report import Untested
from onnxproof.core.signature import Signature
from onnxproof.core.wire import StoredTensor
from onnxproof.graphs.candidate import Candidate
from onnxproof.graphs.fused_attention import fused_windows
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.inspection import compared_numbers, lookup_tables
from onnxproof.processes.limits import Effort
from onnxproof.processes.messages import StoppedError, WorkError
from onnxproof.processes.spool import Misdeclared
from onnxproof.sources import original
from onnxproof.sources.onnx.original import read_original
from onnxproof.sources.opening import OpenNetwork
from onnxproof.verifier.given_cases import GivenCases
from onnxproof.verifier.judge import AnyRule
from onnxproof.verifier.reference import CALIBRATION_CASES, Reference, RejectedError
from onnxproof.verifier.rules.agreement import FEWEST_ROWS, AgreementRule
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.suite import Suite
from onnxproof.verifier.threshold_cases import ThresholdCases

_MOST_TOKEN_IDS = 64
_BLOCK_ROWS = 2048
_BUILT_IN = "Agreement was measured on a few built-in samples. Give your own with --inputs: they say more."
_FOURIER = (
    "The graph has Fourier transforms. Where their length n is no power of two, ONNX Runtime's are off by about n "
    "times float32's epsilon. The limits allow for that at each transform of a PyTorch or ONNX original."
)
_SYNTHETIC = "Agreement was measured on synthetic samples. Give real ones with --inputs: they say more."


class GeneratedSuite(Suite):
    """The planned probes, the built-in samples and the user's own cases. The original starts on them at once."""

    def __init__(self, network: OpenNetwork, signature: Signature, options: CheckOptions) -> None:
        self.reference = reference = Reference(network.reference, signature, network.scratch)
        self._checkpoint = network.network.checkpoint
        self._description, known = network.description, len(options.cases)
        self.options = options = options.complete(options, signature) if options.complete else options
        given = options.given.read()
        own_cases = self._description.own_cases
        samples = list(filter(network.network.takes, given.samples))
        samples = [each for each in samples if own_cases is None or not isinstance(each, ArraySample)]
        samples = [with_initial_state(each, signature, self._description.initial_state) for each in samples]
        self._ranges = ValueRanges(signature, given.ranges)
        from_files = GivenCases(signature, samples, self._preprocess, options.seed)
        asked = [*options.cases[known:], *([] if options.only_given_cases else self._description.samples)]
        asked += from_files.cases
        if given.shapes and own_cases is None:
            asked.append(self._ranges.bound(shapes_case(self._ranges.signature, given.shapes, options.seed)))
        _require_accepted(reference, asked)
        self.work_budget = default_budget(signature) if options.budget is None else options.budget * GIGA
        untested = [*self._description.untested, *self._ranges.untested, *from_files.untested]
        self._is_probed = not options.only_given_cases and own_cases is None
        untested += self._ranges.beyond_generated if self._is_probed else []
        self._plan = Plan(signature, self.work_budget, options.thorough, untested)
        self.expected, self.may_be_rejected = reference, set()
        further: list[Case] = []
        if options.only_given_cases:
            essential = list(options.cases)
        elif own_cases is not None:
            essential = [*asked, *map(self._ranges.bound, own_cases)]
        else:
            essential = [*self._build(self._plan.essential()), *self._with_media(ESSENTIAL_MEDIA, inf)]
            real = self._real_samples(has_own=any(not isinstance(each, ArraySample) for each in samples))
            further = [*real, *options.cases[:known], *asked, *self._build(self._plan.optional())]
            further += self._with_media(FURTHER_MEDIA, inf if options.thorough else self.work_budget)
        calibration = _calibration_cases(signature, essential)
        repetition = replace(calibration[0], name=probes.REPEAT, fresh=True)
        super().__init__(
            reference,
            options.tolerances,
            cases=[*essential, *further, repetition],
            essential=essential,
            repeated=calibration[0],
            repetition=repetition,
            required={case.name for case in asked},
            may_be_rejected=self.may_be_rejected,
            untested=untested,
            notes=[*self._description.notes, *given.notes, *from_files.notes],
            budget=None if options.thorough else self.work_budget,
        )
        if any(options.tolerances.for_output(output.name) is None for output in signature.outputs):
            reference.calibrate_on(calibration, lazily=options.save_cases is None)  # saving needs every run
        reference.start(self.cases)

    def add_suspects(self, candidate: Candidate) -> None:
        graphs = candidate.bundle.graphs
        kinds = {node.op_type for graph in graphs for node in all_nodes(graph.model.graph)}
        if kinds & {"DFT", "STFT"} and _FOURIER not in self.notes:
            self.notes.append(_FOURIER)
        if not self._is_probed:
            return
        encoders = {stage.graph.path for program in candidate.programs for stage in program.stages if stage.media}
        graphs = [graph for graph in graphs if graph.path not in encoders]  # their numbers are no lengths of text
        tables = lookup_tables(graphs) if probes.token_inputs(self.signature) else []
        token_ids = self.reference.host.call(changed_token_ids, tables) if tables else []
        suspects = self._build(self._plan.suspects(compared_numbers(graphs) | fused_windows(graphs), token_ids))
        if any(program.has_prompt_apart for program in candidate.programs):
            suspects += self._build(self._plan.long_prompts())
        self.first_layers = [(self.case_of(short), self.case_of(long)) for short, long in self._plan.first_layers]
        self.may_be_rejected |= {case.name for case in suspects}
        self.cases += suspects
        self.reference.start(suspects)

    def threshold_cases(self, candidate: Candidate, rule: AnyRule) -> list[Case]:
        # In fewer bits, a value beside a threshold rounds onto it, and one far out may overflow.
        if not self._is_probed or rule.precision != "fp32":
            return []
        cases = self._thresholds.cases_for(candidate)
        self.may_be_rejected |= {case.name for case in cases}
        self.reference.start(cases)
        return cases

    def breaks_promise(self, case: Case, output: Misdeclared) -> bool:
        """At fixed input sizes, generated values may be sizes that the original's own declaration rules out too."""
        declared = {port.shape for port in self._original_graph.outputs} if self._original_graph else set()
        return case.real or bool(self.signature.dynamic_axes) or output.declared not in declared

    @cached_property
    def _original_graph(self) -> GraphFile | None:
        return read_original(self._checkpoint).graphs[0] if self._checkpoint.framework == "onnx" else None

    @cached_property
    def _thresholds(self) -> ThresholdCases:
        original = self._original_graph if any(map(holds_plain_numbers, self.signature.inputs)) else None
        return ThresholdCases(
            self._ranges, original, self.options.seed, self.budget, self.untested, self.reference.stand_ins
        )

    def case_of(self, probe: probes.Probe) -> Case:
        """The case of a probe, within the ranges that the user gave."""
        return self._ranges.bound(build_case(self._ranges.signature, probe, self.options.seed))

    def agreement_rule(self, precision: Precision) -> AgreementRule:
        samples = [*self._own_samples, *self._built_in_samples]
        if not samples and self._description.takes_noise:
            samples = self.essential
        elif samples and self.signature.media and not any(map(self.signature.has_media, samples)):
            samples = []  # text says nothing of the encoder
        synthetic = bool(samples) and not any(case.real for case in samples)
        return AgreementRule.of(precision, self.options.limits, [case.name for case in samples], synthetic=synthetic)

    def cases_for(self, rule: AnyRule) -> list[Case]:
        return [*self.cases, *self._built_in_samples] if isinstance(rule, AgreementRule) else list(self.cases)

    def notes_for(self, rule: AnyRule) -> list[str]:
        if not isinstance(rule, AgreementRule) or self._own_samples or not rule.samples:
            return self.notes
        return [*self.notes, _BUILT_IN if self._built_in_samples else _SYNTHETIC]

    @property
    def _own_samples(self) -> list[Case]:
        return [case for case in self.cases if case.real and case.name in self.required]

    @cached_property
    def _built_in_samples(self) -> list[Case]:
        """Empty if the user's suffice, the model has no processor for them, or the user's ranges rule them out."""
        own = self._own_samples
        if (own and _suffice(own, self.signature)) or not any(case.real for case in self.cases):
            return []
        try:
            cases = GivenCases(self.signature, sample_set(self.signature), self._preprocess, self.options.seed).cases
        except OnnxproofError:
            return []
        self.reference.start(cases)
        return cases

    def _build(self, planned: Iterable[probes.Probe]) -> list[Case]:
        planned = list(planned)
        self.may_be_rejected |= {probe.name for probe in planned if probe.beyond_limit}
        return list(map(self.case_of, planned))

    def _with_media(self, planned: Sequence[MediaProbe], most_work: float) -> list[Case]:
        if not (media := self.signature.media):
            return []
        cases, seed = [], self.options.seed
        for probe in planned:
            name, making = probe.name_for(media), methodcaller("media_inputs", probe, seed, most_work)
            if arrays := self.reference.host.call(making, effort=Effort(slow=True)):
                case = fit_sample(self.signature, name, arrays, seed)
                cases.append(replace(case, real=False, steps=case.steps if probe.is_stepped else ()))
            else:
                self._plan.untested.append(Untested(what=name, why=OVER_BUDGET))
        return cases

    def _preprocess(self, batch: RawBatch) -> Arrays | None:
        arrays: Arrays | None = self.reference.host.call(methodcaller("preprocess", batch))
        return arrays

    def _real_samples(self, has_own: bool) -> list[Case]:
        cases, why = [], "the checkpoint has no tokenizer or processor that can be loaded"
        media = self.signature.media
        for batch in (*built_in_batches(), *(built_in_chats(media) if media else ())):
            try:
                if arrays := self._preprocess(batch):
                    cases.append(fit_sample(self.signature, batch.name, arrays, self.options.seed))
            except StoppedError:
                raise
            except (WorkError, ValueError, IndexError) as error:
                why = f"its processor's result is unusable: {error}"
        if cases and not (cases := list(filter(self._ranges.admit, cases))):
            why = "the built-in samples lie outside --val-range"
        is_bare = self._checkpoint.library in ("torch", "onnx", "keras", "tensorflow")  # no processor belongs to it
        if not cases and not has_own and is_bare:
            if not (self._description.samples or self.options.given.read().samples):
                self._plan.untested.append(Untested(what="real inputs", why="none were given; --inputs takes yours"))
        elif not cases and not has_own:
            self._plan.untested.append(Untested(what="real text, images or audio", why=why))
        elif media and not has_own and not any(map(self.signature.has_media, cases)):
            self._plan.untested.append(Untested(what=f"real {media.noun}", why=why))
        return cases


def _calibration_cases(signature: Signature, cases: Sequence[Case]) -> list[Case]:
    """The cheapest that are still of an ordinary size: tiny inputs have less noise than others."""

    def rank(case: Case) -> tuple[bool, bool, float]:
        sizes = [(signature.axes[name], size) for name, size in signature.sizes_of(case.shapes).items()]
        is_tiny = any(3 * size < axis.size for axis, size in sizes if axis.kind != "batch")
        return bool(case.steps), is_tiny, signature.work_of(case, with_calls=False)

    of_media = sorted(filter(signature.has_media, cases), key=signature.work_of)[:1]  # whose features need a limit too
    of_text = sorted((case for case in cases if not signature.has_media(case)), key=rank)
    return [*of_text[:CALIBRATION_CASES], *of_media]


def _require_accepted(reference: Reference, cases: Iterable[Case]) -> None:
    """A pass must not rest on leaving out what the user asked to have checked."""
    for case in cases:
        try:
            reference.result(case)
        except RejectedError as error:
            raise OnnxproofError(
                f"The original model rejects {case.name}: {str(error).rstrip('.')}. Correct it, or leave it out."
            ) from error


def _suffice(samples: Sequence[Case], signature: Signature) -> bool:
    """Whether the user's samples cover padding and cached steps. Only texts are ever added to them."""
    masks = [spec.name for spec in signature.inputs if spec.role == "mask"]
    padded = not masks or any(not case.inputs[name].all() for case in samples for name in masks)
    cached = signature.decoding if signature.decoding and signature.decoding.cached else None
    stepped = not cached or sum(len(c.inputs[cached.tokens]) * sum(c.steps[1:]) for c in samples) >= FEWEST_ROWS
    if signature.media:
        return stepped and any(map(signature.has_media, samples))
    return (padded and stepped) or not kinds_taken(signature).isdisjoint({"images", "audio"})


def changed_token_ids(model: original.Original, tables: Sequence[StoredTensor]) -> list[int]:
    """The ids whose embedding in the graph is not the original's, most changed first."""
    ids: list[int] = []
    own = list(model.token_tables().values())
    for table in tables:
        changes = [_row_changes(table.mapped(), weights) for weights in own if weights.shape == table.shape]
        if changes:
            closest = min(changes, key=np.count_nonzero)
            ids += np.argsort(-closest, kind="stable")[: min(np.count_nonzero(closest), _MOST_TOKEN_IDS)].tolist()
    return list(dict.fromkeys(ids))


def _row_changes(table: Array, weights: Array) -> Array:
    changes = np.zeros(len(weights))
    for start in range(0, len(weights), _BLOCK_ROWS):
        ours, theirs = table[start : start + _BLOCK_ROWS], weights[start : start + _BLOCK_ROWS]
        if not np.array_equal(ours, theirs):
            changes[start : start + _BLOCK_ROWS] = np.nan_to_num(abs(ours - theirs).max(axis=1), nan=np.inf)
    return changes
