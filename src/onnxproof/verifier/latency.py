"""How long a graph takes at a size that people use, and whether a variant is slower than float32."""

from contextlib import suppress
from pathlib import Path
from statistics import quantiles
from typing import Any

from onnxproof.cases.plan import default_budget
from onnxproof.cases.probes import Probe, one_row, token_inputs
from onnxproof.core.case import Case
from onnxproof.core.report import BrowserRun, Check, Finding, Timing
from onnxproof.core.signature import Signature
from onnxproof.core.text import Progress
from onnxproof.graphs.program import Program
from onnxproof.processes.messages import LimitError, WorkError
from onnxproof.runtimes.registry import RunOptions, Runtime, choose_runtimes
from onnxproof.verifier.candidate_runs import CandidateRuns
from onnxproof.verifier.checked import Checked
from onnxproof.verifier.generated_suite import GeneratedSuite
from onnxproof.verifier.suite import Suite

_BESIDE_TOKENS = ("mask", "segments", "positions")
_TOKENS, _STEPS, _AUDIO_SAMPLES = 128, 16, 5 * 16_000
# Graphs are timed minutes apart, and a machine drifts by more than the spread of one graph's runs shows.
_DRIFT, _LEAST_MILLISECONDS = 1.1, 1.0


class Stopwatch:
    """Times one network's float32 graphs and their variants on one case a runtime, while nothing else of ours runs.

    A browser is always timed. Of the other runtimes only the first is, and only if there are variants to compare.
    """

    def __init__(self, options: RunOptions, spool: Path, progress: Progress, *, has_variants: bool = False) -> None:
        self._spool, self._progress = spool, progress
        self._first, *others = choose_runtimes(options)
        self._runtimes = [each for each in (self._first, *others) if each.web or (has_variants and each is self._first)]
        self._cases: dict[str, Case] = {}
        self._float32: dict[str, Check | BrowserRun] = {}

    def timed(self, checked: Checked) -> Checked:
        """The check with its latencies, if it has passed. The one without a variant must come first."""
        for runtime in self._runtimes:
            if checked.check.verdict == "pass":
                with suppress(LimitError):  # the verdict does not rest on the time or memory that timing takes
                    checked = self._timed_on(runtime, checked)
        return checked

    def _timed_on(self, runtime: Runtime, checked: Checked) -> Checked:
        assert checked.ran
        self._progress("Timing")
        suite, candidate = checked.ran.suite, checked.ran.candidate
        with CandidateRuns(runtime, candidate, self._spool) as runs:
            if runtime.name not in self._cases:
                slowness = _slowness(runtime, checked.check)
                self._cases[runtime.name] = _timed_case(suite, runs, candidate.programs[0], slowness)
            case = self._cases[runtime.name]
            try:
                lower, median, upper = quantiles(runs.milliseconds(case), method="inclusive")
            except LimitError:
                raise
            except WorkError as error:
                message = f"The graph failed while it was timed on {case.shapes}, which the original takes: {error}"
                return checked.amended([Finding(kind="crash", message=message, runtime=runtime.label)])
        shown = {each.name for each in suite.signature.inputs if each.role not in _BESIDE_TOKENS}
        shapes = {name: shape for name, shape in case.shapes.items() if name in shown}
        timing = Timing(shapes=shapes, steps=case.steps, quartiles_ms=(round(lower, 3), round(upper, 3)))
        figures: dict[str, Any] = {"latency_ms": round(median, 3), "timing": timing}
        browsers = [x.model_copy(update=figures) if x.runtime == runtime.name else x for x in checked.check.browsers]
        checked = checked.updated(browsers=tuple(browsers), **(figures if runtime is self._first else {}))
        timed = next((each for each in browsers if each.runtime == runtime.name), checked.check)
        if not checked.check.variant:
            self._float32[runtime.name] = timed
        return checked.noted(*remarks_on_speed(timed, self._float32.get(runtime.name)))


def remarks_on_speed(timed: Check | BrowserRun, float32: Check | BrowserRun | None) -> list[str]:
    """A note if most runs of `timed` were clearly slower than most of `float32`."""
    if not (float32 and float32.timing and float32.latency_ms and timed.timing and timed.latency_ms):
        return []
    ours, theirs = timed.timing.quartiles_ms[0], float32.timing.quartiles_ms[1]
    if ours <= max(_DRIFT * theirs, theirs + _LEAST_MILLISECONDS):
        return []
    where = f"on {timed.runtime}" if isinstance(timed, BrowserRun) else "here"
    return [
        f"It is slower than float32 {where}: {timed.latency_ms:.1f} ms against {float32.latency_ms:.1f} ms. "
        "If speed matters more than size, time both on the hardware that will run them."
    ]


def realistic_probe(signature: Signature) -> Probe | None:
    """One row of a paragraph, a native picture or five seconds of sound, and for a generator the start of an answer.

    None for a model of plain arrays, whose example is all that is known of its use.
    """
    wanted = {spec.shape[-1]: _TOKENS for spec in token_inputs(signature)}
    wanted |= {spec.shape[-1]: _AUDIO_SAMPLES for spec in signature.inputs if spec.role == "waveform"}
    has_native_size = any(axis.native or axis.kind == "side" for axis in signature.axes.values())
    if not (wanted or has_native_size or any(spec.role == "pixels" for spec in signature.inputs)):
        return None
    sizes = {name: axis.native or max(axis.size, wanted.get(name, 0)) for name, axis in signature.axes.items()}
    decoding, decoded = signature.decoding, str(signature.decoded_axis)
    if decoding and decoded in sizes:
        prompt = 1 if decoding.has_encoder else sizes[decoded]
        sizes[decoded] = prompt + _STEPS
    sizes = {name: signature.axes[name].nearest(size) for name, size in sizes.items()} | one_row(signature)
    steps = min(_STEPS, sizes[decoded] - 1) if decoding and decoding.cached else 0
    return Probe("realistic_size", sizes, steps=(1,) * steps)


def _slowness(runtime: Runtime, check: Check) -> float:
    """WebGPU's is that of a GPU in software, and by now the adapter is known."""
    adapters = (each.adapter for each in check.browsers if each.runtime == runtime.name)
    return 1 if any(each and not each.is_software for each in adapters) else runtime.slowness


def _timed_case(suite: Suite, runs: CandidateRuns, program: Program, slowness: float) -> Case:
    """The usual shape stands in where the realistic one costs too much, or either side refuses it."""
    signature, cases = suite.signature, [*suite.essential, *suite.cases]
    probe = realistic_probe(signature)
    is_affordable = probe and slowness * signature.estimate_work(probe.sizes, calls=0) <= default_budget(signature)
    if probe and is_affordable and isinstance(suite, GeneratedSuite):
        cases.insert(0, suite.case_of(probe))
    return next(case for case in cases if not runs.why_left_out(program, case) and suite.expected.accepts(case))
