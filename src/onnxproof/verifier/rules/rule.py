"""What every rule is: a value that judges each output of each case, and then all of them together."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any

from onnxproof.comparison.distance import Distance, Pair, Sums, least_cosine, matched_boxes, top_choices
from onnxproof.core.case import Case
from onnxproof.core.options import Precision
from onnxproof.core.report import Agreement, Finding, Kind, Measurement, Neighbours, Untested
from onnxproof.core.signature import Output
from onnxproof.processes.spool import Spooled
from onnxproof.verifier.pairing import pair_up, with_classes_last
from onnxproof.verifier.reference import Expectations


@dataclass(frozen=True)
class Observation:
    """One output of one case, from one program on one runtime. `pairs` line it up with the original's, by step."""

    case: Case
    output: Output
    route: str
    runtime: str
    actual: Spooled
    pairs: list[Pair]

    def fault(self, kind: Kind, message: str, step: int | None = None) -> Finding:
        step = step if self.case.steps else None
        when = "" if step is None else ", first in the prompt" if step == 0 else f", first at step {step}"
        text = f"{self.output.name} {message} in the case {self.case.name}{when}."
        return Finding(kind=kind, message=text, case=self.case.name, step=step, **self._place)

    def measurement(self, rule: str, *, agrees: bool, **fields: Any) -> Measurement:
        finite = {key: None if isinstance(each, float) and not isfinite(each) else each for key, each in fields.items()}
        return Measurement.model_validate({"rule": rule, "agrees": agrees, **self._place, **finite})

    def bounded(
        self, expected: Expectations, rule: str, measured: Distance, step: int | None, allowed: float, **numbers: float
    ) -> Measurement:
        """The measurement against a limit on each element, of which `step` is the first beyond it."""
        return self.measurement(
            rule,
            agrees=step is None,
            first_differing_step=step if self.case.steps else None,
            max_abs_difference=measured.max_abs_difference,
            task_metrics=self._task_metrics(expected, 2 * allowed),
            **numbers,
        )

    @property
    def _place(self) -> dict[str, Any]:
        return {"output": self.output.name, "route": self.route, "runtime": self.runtime}

    def _task_metrics(self, expected: Expectations, margin: float) -> dict[str, float]:
        """The agreement that the task cares about. It is reported beside the error, and never excuses it."""
        kind = expected.signature.kind_of(self.output)
        if kind == "boxes":
            scores = pair_up(expected.signature, self.case, Output("logits"), self.actual, expected.result(self.case))
            return matched_boxes(self.pairs[0], scores[0]) if scores else {}
        if kind == "embeddings":
            return least_cosine(self.pairs)
        pairs = with_classes_last(self.pairs, kind)
        return {} if kind == "values" or pairs[0].desired.shape[-1:] == (1,) else top_choices(pairs, margin)


@dataclass(frozen=True)
class Doubt:
    """Why an output gives no evidence either way. Cases with one `cause` are listed together."""

    cause: str
    detail: str = ""


@dataclass(frozen=True)
class Judgement:
    """Agreement, a fault, or a doubt. `blank` marks an output that is all zeros.

    A rule that judges several cases together leaves its `sums` for that, one for each step, and any `embeddings`,
    one for each row. A `remark` is for the report's notes, or its list of what was not tested.
    """

    measurement: Measurement | None = None
    finding: Finding | None = None
    doubt: Doubt | None = None
    blank: bool = False
    sums: tuple[Sums, ...] | None = None
    remark: str | Untested | None = None
    embeddings: Pair | None = None
    has_media: bool = False


@dataclass(frozen=True)
class Conclusion:
    """What a rule makes of all its judgements together. `obstacle` keeps agreement from being a pass."""

    agreement: tuple[Agreement, ...] = ()
    findings: tuple[Finding, ...] = ()
    obstacle: str | None = None
    untested: tuple[Untested, ...] = ()
    pass_reason: str | None = None
    neighbours: tuple[Neighbours, ...] = ()


@dataclass(frozen=True)
class Rule(ABC):
    """The limits for graphs of one precision. It holds no state, and is saved with the cases."""

    precision: Precision

    @property
    @abstractmethod
    def module_error(self) -> float:
        """The error that this precision explains in any one module, beyond float32's noise."""

    @abstractmethod
    def judge_floats(
        self, seen: Observation, measured: Distance, expected: Expectations, confirmed: Sequence[float]
    ) -> Judgement:
        """`confirmed` are the limits that this output has already exceeded in other cases."""

    @abstractmethod
    def judge_labels(self, seen: Observation, expected: Expectations) -> Judgement:
        """For an output of integers or booleans."""

    def conclude(self, judged: Sequence[tuple[Case, Output, Judgement]]) -> Conclusion:
        return Conclusion()
