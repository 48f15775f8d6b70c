"""The rule for quantised and approximate graphs: stated limits on task agreement, over real samples.

Noise drives such graphs to errors that say nothing of their use, so on other cases only a float twin is judged.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from onnxproof.comparison.distance import Distance, Sums, sums_of, sums_of_labels
from onnxproof.comparison.neighbours import neighbour_overlap, pooled
from onnxproof.core.case import Case
from onnxproof.core.options import AgreementLimits, Precision
from onnxproof.core.report import Agreement, Finding, Measurement, Neighbours, Untested
from onnxproof.core.signature import Output, OutputKind
from onnxproof.verifier.pairing import with_classes_last
from onnxproof.verifier.reference import Expectations
from onnxproof.verifier.rules.rule import Conclusion, Doubt, Judgement, Observation, Rule

# Between what sound quantisations of published models reach, and what they reach with one matrix's scales doubled.
DEFAULT_LIMITS: dict[Precision, AgreementLimits] = {
    "int8": AgreementLimits(min_top1=0.95, min_cosine=0.95, max_kl=0.05, max_error=0.3),
    "q4": AgreementLimits(min_top1=0.9, min_cosine=0.9, max_kl=0.2, max_error=0.45),
    "approximate": AgreementLimits(min_top1=0.99, min_cosine=0.9999, max_kl=1e-3, max_error=0.02),
}
FEWEST_ROWS = 8
_NEAR_MISS = 2
_WORDS = {"top1": "top-1 agreement", "cosine": "mean cosine", "kl": "mean KL divergence", "error": "relative error"}
_ON_CACHE = "on the cache"
_UPPER_LIMITS = ("kl", "error")
GENERATED_VALUES = Untested(
    what="values on generated cases",
    why="only real samples can judge such a graph; the other cases checked shapes, crashes and finiteness",
)


@dataclass(frozen=True)
class AgreementRule(Rule):
    """Each of the cases named in `samples` is held to the limit on the error, and their pool to the other `limits`.

    On synthetic samples, such as a denoiser's generated latents, any change moves a model more than on real ones. A
    near miss of a `lenient` limit then decides nothing, nor does another top choice.
    """

    limits: dict[str, float]
    samples: tuple[str, ...]
    lenient: tuple[str, ...] = ()
    name: Literal["agreement"] = "agreement"

    def __post_init__(self) -> None:
        if missing := {_option(metric) for metric in _WORDS} - set(self.limits):
            raise ValueError(f"the rule lacks the limit {min(missing)}")

    @classmethod
    def of(
        cls, precision: Precision, given: AgreementLimits, samples: Collection[str], *, synthetic: bool
    ) -> "AgreementRule":
        defaults = DEFAULT_LIMITS[precision].given
        lenient = tuple(name for name in defaults if synthetic and name not in given.given)
        return cls(precision, defaults | given.given, tuple(samples), lenient)

    @property
    def module_error(self) -> float:
        return self.limits["max_error"] / 3

    def judge_floats(
        self, seen: Observation, measured: Distance, expected: Expectations, confirmed: Sequence[float]
    ) -> Judgement:
        if seen.case.name not in self.samples:
            return Judgement(sums=())
        kind = expected.signature.kind_of(seen.output)
        embeddings = pooled(seen.pairs[0]) if kind == "embeddings" and not seen.case.steps else None
        has_media = expected.signature.has_media(seen.case)
        return replace(self._judge_sample(seen, measured, kind), embeddings=embeddings, has_media=has_media)

    def _judge_sample(self, seen: Observation, measured: Distance, kind: OutputKind) -> Judgement:
        are_scores = kind in ("scores", "pixel_scores")
        steps = tuple(sums_of([pair], are_scores=are_scores) for pair in with_classes_last(seen.pairs, kind))
        total, limit = sum(steps, Sums()), self.limits["max_error"]
        if total.rows < FEWEST_ROWS:  # one row may be near 0 by chance, and any error would then look large
            return Judgement(self._measurement(seen, total, agrees=True), blank=not measured.scale, sums=steps)
        measurement = self._measurement(seen, total, agrees=total.error <= limit, error=total.error, limit=limit)
        if measurement.agrees:
            return Judgement(measurement, blank=not measured.scale, sums=steps)
        if self._is_near_miss("error", total.error):
            return Judgement(measurement, doubt=Doubt("a synthetic sample misses a limit narrowly"), sums=steps)
        return Judgement(measurement, seen.fault("tolerance", f"{self._excess(total.error)},"), sums=steps)

    def judge_labels(self, seen: Observation, expected: Expectations) -> Judgement:
        if seen.case.name not in self.samples:
            return Judgement(sums=())
        total = sums_of_labels(seen.pairs)
        return Judgement(self._measurement(seen, total, agrees=True), sums=(total,))

    def conclude(self, judged: Sequence[tuple[Case, Output, Judgement]]) -> Conclusion:
        rows = {output.name: 0 for _, output, each in judged if each.sums is not None}
        if not rows:  # the user's tolerances judged every output
            return Conclusion()
        # A sound runtime or program must not dilute a faulty one.
        pools: dict[tuple[str, str, str | None], list[tuple[Case, Judgement]]] = {}
        narrow = []
        for case, output, each in judged:
            if each.sums and (measurement := each.measurement):
                pools.setdefault((output.name, measurement.route, measurement.runtime), []).append((case, each))
                if each.doubt and measurement.error is not None:
                    narrow.append(f"{output.name} {self._excess(measurement.error)}, in the case {case.name}.")
        agreement, findings, neighbours = [], [], []
        for (name, route, runtime), pool in pools.items():
            rows[name] = sum(step.rows for _, each in pool for step in each.sums or ())
            if overlap := neighbour_overlap([each.embeddings for _, each in pool if each.embeddings]):
                neighbours.append(Neighbours(output=name, route=route, **overlap._asdict()))
            for held in self._pooled(name, route, [each for _, each in pool]):
                agreement.append(held)
                if not held.agrees and held.rows >= FEWEST_ROWS:
                    finding = _finding(held, runtime, pool)
                    if self._is_near_miss(held.metric, held.value):
                        narrow.append(finding.message)
                    else:
                        findings.append(finding)
        # A miss on too few rows is no finding, and no pass either.
        fewest = min([*rows.values(), *(each.rows for each in agreement if not each.agrees)])
        reason = "On the samples, agreement with the original is within the limits."
        obstacle = _obstacle(narrow, fewest)
        return Conclusion(tuple(agreement), tuple(findings), obstacle, (GENERATED_VALUES,), reason, tuple(neighbours))

    def _pooled(self, output: str, route: str, pool: Sequence[Judgement]) -> Iterator[Agreement]:
        def held(metric: str, value: float, rows: int, part: str = "") -> Agreement:
            limit = self.limits[_option(metric)]
            return Agreement(
                output=output,
                route=f"{route}, {part}" if part else route,
                metric=metric,
                value=value,
                limit=limit,
                rows=rows,
                agrees=value <= limit if metric in _UPPER_LIMITS else value >= limit,
                on_cache=part == _ON_CACHE,
            )

        cases = [sum(each.sums or (), Sums()) for each in pool]
        total = sum(cases, Sums())
        yield from (held(metric, value, total.rows) for metric, value in total.metrics().items())
        if total.squared_size + total.squared_error and any(each.rows < FEWEST_ROWS for each in cases):
            yield held("error", total.error, total.rows)
        # Beside a long prompt's rows, those of a broken cache would hardly count.
        later = sum((step for each in pool for step in (each.sums or ())[1:]), Sums())
        if later.distributions:
            yield held("kl", later.metrics()["kl"], later.rows, _ON_CACHE)
        # Nor would those of a damaged encoder, beside many texts.
        with_media = sum((sums for sums, each in zip(cases, pool, strict=True) if each.has_media), Sums())
        if 0 < with_media.distributions < total.distributions:
            yield held("kl", with_media.metrics()["kl"], with_media.rows, "with images or audio")

    def _excess(self, error: float) -> str:
        return f"differs by {error:.3g} of its size, where --max-error allows {self.limits['max_error']:g}"

    def _is_near_miss(self, metric: str, value: float) -> bool:
        """KL divergence and the cosine's distance from 1 grow with the square of the error."""
        if _option(metric) not in self.lenient:
            return False
        if metric == "top1":
            return True
        limit = self.limits[_option(metric)]
        excess = (1 - value) / (1 - limit) if metric == "cosine" else value / limit
        return excess <= (_NEAR_MISS if metric == "error" else _NEAR_MISS**2)

    def _measurement(self, seen: Observation, sums: Sums, *, agrees: bool, **numbers: float) -> Measurement:
        counts = {"choices": sums.choices, "choices_differing": sums.differing, "near_ties": sums.near_ties}
        metrics = sums.metrics() | (counts if sums.choices else {})
        return seen.measurement(self.name, agrees=agrees, task_metrics=metrics, **numbers)


def _option(metric: str) -> str:
    return f"max_{metric}" if metric in _UPPER_LIMITS else f"min_{metric}"


def _finding(missed: Agreement, runtime: str | None, pool: Sequence[tuple[Case, Judgement]]) -> Finding:
    message = (
        f"{missed.output} has a {_WORDS[missed.metric]} of {missed.value:.4g} on the samples, "
        f"where --{_option(missed.metric).replace('_', '-')} is {missed.limit:g}."
    )
    cases = tuple(case.name for case, each in sorted(pool, key=lambda entry: -sum(entry[1].sums or (), Sums()).error))
    place = {"output": missed.output, "route": missed.route, "runtime": runtime}
    return Finding.model_validate({"kind": "tolerance", "message": message, "case": cases[0], "cases": cases, **place})


def _obstacle(narrow_misses: Sequence[str], fewest_rows: int) -> str | None:
    if narrow_misses:
        return f"{narrow_misses[0]} The samples are synthetic, and cannot decide this. Give real ones with --inputs."
    if fewest_rows >= FEWEST_ROWS:
        return None
    return (
        f"A quantised or approximate graph is judged on real samples, at least {FEWEST_ROWS}, "
        f"and there were {f'only {fewest_rows}' if fewest_rows else 'none'}. Give some with --inputs."
    )
