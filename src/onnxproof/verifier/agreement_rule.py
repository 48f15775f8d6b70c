"""The rule for quantised and approximate graphs: stated limits on task agreement, over real samples.

Noise drives such graphs to errors that say nothing of their use, so other cases check only shapes and finiteness.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from math import isfinite

import numpy as np

from onnxproof.comparison.agreement import Sums, sums_of, sums_of_labels
from onnxproof.comparison.distance import Distance, Pair
from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.precision import AgreementLimits, Precision
from onnxproof.core.report import Agreement, Finding, Measurement, Untested
from onnxproof.processes.spool import Spooled
from onnxproof.verifier.judge import Judgement, Subject
from onnxproof.verifier.reference import Expectations
from onnxproof.verifier.tally import Outcome
from onnxproof.verifier.widening import WideningJudge

# benchmarks/precision.py measures what sound and broken graphs reach.
DEFAULT_LIMITS: dict[Precision, AgreementLimits] = {
    "int8": AgreementLimits(min_top1=0.95, min_cosine=0.95, max_kl=0.05, max_error=0.3),
    "q4": AgreementLimits(min_top1=0.9, min_cosine=0.9, max_kl=0.2, max_error=0.45),
    "approximate": AgreementLimits(min_top1=0.99, min_cosine=0.9999, max_kl=1e-3, max_error=0.02),
}
FEWEST_ROWS = 8
_NEAR_MISS = 2
_WORDS = {"top1": "top-1 agreement", "cosine": "mean cosine", "kl": "mean KL divergence", "error": "relative error"}
_UPPER_LIMITS = ("kl", "error")


class AgreementJudge(WideningJudge):
    """Each sample case is held to the limit on the error as it comes, and `conclude` holds their pool to the rest."""

    def __init__(
        self,
        reference: Expectations,
        samples: Collection[str],
        precision: Precision,
        limits: AgreementLimits,
        tolerances: Tolerances,
        computed: bool = False,
    ) -> None:
        """On `computed` images or audio a model is undecided, and any change moves it more than on real ones.

        A near miss of a default limit then decides nothing, nor does another top choice.
        """
        super().__init__(reference, tolerances)
        self._lenient = set(DEFAULT_LIMITS[precision].given) - set(limits.given) if computed else set()
        self._near_misses: list[str] = []
        self._samples = samples
        self._limits = DEFAULT_LIMITS[precision].given | limits.given
        self._by_agreement: set[str] = set()
        self._turns: Counter[tuple[str, str, str]] = Counter()
        self._pools: dict[tuple[str, str, int], Sums] = defaultdict(Sums)
        self._on_cache: dict[tuple[str, str], Sums] = defaultdict(Sums)
        self._error_is_pooled: set[str] = set()

    def _by_noise(self, subject: Subject, pairs: Sequence[Pair], measured: Distance) -> Judgement:
        name = subject.output.name
        self._by_agreement.add(name)
        if subject.case.name not in self._samples:
            return Judgement()
        if "logits" in name and pairs[0].desired.ndim == 4 and "segmentation" in str(self._reference.signature.task):
            pairs = [Pair(np.moveaxis(pair.actual, 1, -1), np.moveaxis(pair.desired, 1, -1)) for pair in pairs]
        sums, limit = self._pooled(subject, sums_of(pairs, are_scores="logits" in name)), self._limits["max_error"]
        if len(pairs) > 1:  # beside a long prompt's rows, those of a broken cache would hardly count
            self._on_cache[name, subject.route] += sums_of(pairs[1:], are_scores="logits" in name)
        if sums.rows < FEWEST_ROWS:  # one row may be near 0 by chance, and any error would then look large
            self._error_is_pooled.add(name)
            return Judgement(_measurement(subject, sums, agrees=True), blank=not measured.scale)
        error = sums.error if isfinite(sums.error) else None
        measurement = _measurement(subject, sums, agrees=sums.error <= limit, error=error, limit=limit)
        if measurement.agrees:
            return Judgement(measurement, blank=not measured.scale)
        message = f"differs by {sums.error:.3g} of its size, where --max-error allows {limit:g},"
        fault = subject.fault("tolerance", message)
        if self._is_near_miss("error", sums.error):
            self._near_misses.append(fault.message)
            return Judgement(measurement, doubt="a computed sample misses a limit narrowly")
        return Judgement(measurement, fault)

    def _is_near_miss(self, metric: str, value: float) -> bool:
        """KL divergence and the cosine's distance from 1 grow with the square of the error."""
        if _option(metric) not in self._lenient:
            return False
        if metric == "top1":
            return True
        limit = self._limits[_option(metric)]
        excess = (1 - value) / (1 - limit) if metric == "cosine" else value / limit
        return excess <= (_NEAR_MISS if metric == "error" else _NEAR_MISS**2)

    def _exact(self, subject: Subject, pairs: Sequence[Pair], desired: Spooled) -> Judgement:
        self._by_agreement.add(subject.output.name)
        if subject.case.name not in self._samples:
            return Judgement()
        return Judgement(_measurement(subject, self._pooled(subject, sums_of_labels(pairs)), agrees=True))

    def _pooled(self, subject: Subject, sums: Sums) -> Sums:
        """A case comes once for each runtime, and a sound runtime must not dilute a faulty one."""
        key = subject.case.name, subject.output.name, subject.route
        self._pools[subject.output.name, subject.route, self._turns[key]] += sums
        self._turns[key] += 1
        return sums

    def conclude(self, outcome: Outcome) -> Outcome:
        agreement = tuple(
            self._held(output, route, sums.rows, metric, value)
            for (output, route, _), sums in self._pools.items()
            for metric, value in self._pooled_metrics(output, sums).items()
        )
        agreement += tuple(
            self._held(output, f"{route}, on the cache", sums.rows, "kl", sums.metrics()["kl"])
            for (output, route), sums in self._on_cache.items()
            if "kl" in sums.metrics()
        )
        outcome = replace(outcome, agreement=agreement)
        if not self._by_agreement:
            return outcome
        why = "only real samples can judge such a graph; the other cases checked shapes, crashes and finiteness"
        outcome = replace(outcome, untested=(*outcome.untested, Untested(what="values on generated cases", why=why)))
        rows = dict.fromkeys(sorted(self._by_agreement), 0)
        rows |= {output: sums.rows for (output, _, _), sums in self._pools.items()}
        missed = [each for each in agreement if not each.agrees and each.rows >= FEWEST_ROWS]
        faults = [_finding(each) for each in missed if not self._is_near_miss(each.metric, each.value)]
        if findings := (*outcome.findings, *faults):
            return replace(outcome, verdict="fail", reason=findings[0].message, findings=findings)
        if near := [*self._near_misses, *(_finding(each).message for each in missed)]:
            reason = f"{near[0]} The samples are computed, and cannot decide this. Give real ones with --inputs."
            return replace(outcome, verdict="inconclusive", reason=reason)
        # A miss on too few rows is no finding, and no pass either.
        fewest = min([*rows.values(), *(each.rows for each in agreement if not each.agrees)])
        if fewest < FEWEST_ROWS and (outcome.verdict == "pass" or not self._samples):
            had = f"only {fewest}" if fewest else "none"
            reason = (
                f"A quantised or approximate graph is judged on real samples, at least {FEWEST_ROWS}, "
                f"and there were {had}. Give some with --inputs."
            )
            return replace(outcome, verdict="inconclusive", reason=reason)
        if outcome.verdict == "pass":
            outcome = replace(outcome, reason="On the samples, agreement with the original is within the limits.")
        return outcome

    def _pooled_metrics(self, output: str, sums: Sums) -> dict[str, float]:
        return sums.metrics() | ({"error": sums.error} if output in self._error_is_pooled else {})

    def _held(self, output: str, route: str, rows: int, metric: str, value: float) -> Agreement:
        limit = self._limits[_option(metric)]
        agrees = value <= limit if metric in _UPPER_LIMITS else value >= limit
        return Agreement(output=output, route=route, metric=metric, value=value, limit=limit, rows=rows, agrees=agrees)


def _option(metric: str) -> str:
    return f"max_{metric}" if metric in _UPPER_LIMITS else f"min_{metric}"


def _measurement(
    subject: Subject, sums: Sums, *, agrees: bool, error: float | None = None, limit: float | None = None
) -> Measurement:
    counts = {"choices": sums.choices, "choices_differing": sums.differing, "near_ties": sums.near_ties}
    return Measurement(
        output=subject.output.name,
        route=subject.route,
        rule="agreement",
        agrees=agrees,
        error=error,
        limit=limit,
        task_metrics=sums.metrics() | (counts if sums.choices else {}),
    )


def _finding(agreement: Agreement) -> Finding:
    message = (
        f"{agreement.output} has a {_WORDS[agreement.metric]} of {agreement.value:.4g} on the samples, "
        f"where --{_option(agreement.metric).replace('_', '-')} is {agreement.limit:g}."
    )
    return Finding(kind="tolerance", message=message, output=agreement.output, route=agreement.route)
