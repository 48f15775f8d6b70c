"""One try at an export, and what its failure shows."""

from collections.abc import Callable
from dataclasses import dataclass, field

from onnxproof.core.report import CaseResult
from onnxproof.exporters.exporter import Build
from onnxproof.exporters.faults import Fault, Pin, TraceError
from onnxproof.exporters.recipe import Recipe, Tracing
from onnxproof.verifier.checked import Checked

_NOT_OF_THE_TRACE = ("weights", "not_repeatable", "side_files")


@dataclass(frozen=True)
class Freedom:
    """What the user's flags and the exporter leave to the remedies."""

    opset: bool = False
    tracing: bool = False
    tracer: bool = False


@dataclass(frozen=True)
class Attempt:
    """One recipe, and what came of it: a build and its check, or the `error` that stopped the tracer.

    `asked` is the first recipe. A variant has no `build` of its own. `mistranslated` does its work only when called.
    """

    asked: Recipe
    recipe: Recipe
    build: Build | None = None
    checked: Checked | None = None
    error: TraceError | None = None
    can_search: bool = False
    free: Freedom = field(default_factory=Freedom)
    earlier: tuple["Attempt", ...] = ()
    mistranslated: Callable[[], Fault | None] = lambda: None

    @property
    def misses_limits(self) -> bool:
        """Whether its only fault is that its rounding moves the results too far."""
        findings = self.checked.check.findings if self.checked else ()
        return bool(findings) and all(each.kind == "tolerance" and not each.in_twin for each in findings)

    @property
    def failure(self) -> str | None:
        """Why it went wrong, if it did."""
        if self.checked:
            return self.checked.check.reason if self.checked.check.verdict == "fail" else None
        return str(self.error)

    @property
    def is_final(self) -> bool:
        """Whether its failure can be reported by itself. That of a shortcut or of an unfinished search cannot."""
        is_shortcut = self.build and (self.build.from_graph_cache or self.build.record.repeated)
        return not (is_shortcut or self.recipe.variant.name)

    @property
    def fault(self) -> Fault | None:
        return self.error.fault if self.error else None

    @property
    def can_retrace(self) -> bool:
        """Whether another trace is allowed, and may help. It does not against limits that the user set."""
        if not self.free.tracing or self.recipe.variant.name:
            return False
        check = self.checked and self.checked.check
        if not check:
            return True
        rules = {each.rule for case in check.cases for each in case.measurements if not each.agrees}
        is_excused = all(each.kind in _NOT_OF_THE_TRACE for each in check.findings)
        return not (is_excused or (self.misses_limits and rules == {"user"}))

    @property
    def failed_cases(self) -> list[CaseResult]:
        cases = self.checked.check.cases if self.checked else ()
        return [case for case in cases if case.status in ("differed", "crashed")]

    @property
    def failed_share(self) -> float:
        """Of its cases. A graph that does not run, or fixes an axis, fails in all."""
        check = self.checked and self.checked.check
        if not check or any(each.kind in ("invalid_graph", "frozen_axis") for each in check.findings):
            return 1.0
        return len(self.failed_cases) / len(check.cases) if check.cases else 1.0

    @property
    def depends_on_size(self) -> bool:
        """Whether a failed graph is wrong at other sizes, and not at the usual one."""
        if not (self.checked and self.failure):
            return False
        check, usual = self.checked.check, self.checked.ran and self.checked.ran.suite.essential[0].name
        return check.findings[0].kind == "frozen_axis" or any(
            case.name == usual and case.status in ("agreed", "no_evidence") for case in check.cases
        )

    @property
    def failed_sizes(self) -> list[dict[str, int]]:
        """For each failed case, the sizes of the axes that are at fault in it."""
        signature, usual = self.recipe.signature, self.recipe.signature.usual_sizes
        cases = self.checked.check.cases if self.checked else ()

        def unusual(case: CaseResult) -> dict[str, int]:
            return {name: size for name, size in signature.sizes_of(case.shapes).items() if size != usual[name]}

        harmless = {pair for case in cases if case.status == "agreed" for pair in unusual(case).items()}
        failed = [unusual(case) for case in self.failed_cases]
        alone = {pair for sizes in failed if len(sizes) == 1 for pair in sizes.items()}
        found = [{axis: size for axis, size in sizes.items() if (axis, size) not in harmless} for sizes in failed]
        return [sizes for sizes in found if len(sizes) < 2 or not alone & set(sizes.items())]

    @property
    def axes_at_fault(self) -> list[str]:
        """None where the graph is wrong even at the sizes of its trace."""
        if not self.depends_on_size and self.recipe.tracing.sizes == Tracing().sizes:
            return []
        findings = self.checked.check.findings if self.checked else ()
        frozen = (str(each.axis) for each in findings if each.kind == "frozen_axis")
        singly = (axis for sizes in self.failed_sizes if len(sizes) == 1 for axis in sizes)
        jointly = (axis for sizes in self.failed_sizes for axis in sizes)
        return list(dict.fromkeys([*frozen, *singly] or jointly))

    @property
    def pins(self) -> dict[str, Pin]:
        """Where the code ties the graph to the traced size of the axes at fault."""
        pins = self.build.pins if self.build else {}
        return {axis: pins[axis] for axis in self.axes_at_fault if axis in pins}

    @property
    def at_usual_sizes(self) -> "Attempt":
        """Itself, or the attempt before traces at other sizes were tried."""
        return self if self.recipe.tracing.sizes == Tracing().sizes else self.earlier[-1].at_usual_sizes

    def says_more_than(self, other: "Attempt") -> bool:
        """Whether it is the more useful to report. A fallback's own troubles are not the user's."""
        tracing, asked = self.recipe.tracing, self.asked.tracing
        if self.checked and self.checked.check.verdict == "pass":
            return True
        if tracing.tracer != asked.tracer or tracing.compiled is not None:
            return bool(other.error and not self.failure)
        is_new_start = tracing == asked and self.recipe.opset == self.asked.opset
        return is_new_start or bool(other.error) or (bool(self.failure) and self.failed_share < other.failed_share)
