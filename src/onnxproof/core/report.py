"""The records of a verification and of a batch. Their JSON forms are versioned: add fields, never change one."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, model_validator

from onnxproof.core import errors
from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.graph_names import STATE_OPERATORS
from onnxproof.core.options import Precision, Storage
from onnxproof.core.text import printable

REPORT_NAME = "onnxproof.json"
MANIFEST_NAME = "onnxproof-cases.json"  # of a folder of saved cases
FAILING_CASES = "failing_cases"  # such a folder, inside a failed export

Verdict = Literal["pass", "unverified", "fail", "inconclusive"]
FaultStage = Literal["capture", "translation", "optimization", "runtime"]
# Why a check is inconclusive. Another run may have the memory or the time that this one lacked.
Obstacle = Literal["memory", "time", "runtime", "evidence"]
Status = Literal["agreed", "differed", "crashed", "rejected", "no_evidence"]
_InterfaceKind = Literal["invalid_graph", "input_count", "output_count", "output_mismatch", "frozen_axis", "shape"]
_FileKind = Literal["declared_shape", "weights", "side_files"]
Kind = Literal[_InterfaceKind, _FileKind, "crash", "not_finite", "not_repeatable", "tolerance"]

# Worst first: a fault of the interface explains the faults of value that follow from it.
ERRORS: dict[Kind, type[errors.OnnxproofError]] = {
    "invalid_graph": errors.GraphError,
    "input_count": errors.NumberOfInputsMatchError,
    "output_count": errors.NumberOfOutputsMatchError,
    "output_mismatch": errors.OutputMatchError,
    "frozen_axis": errors.ShapeError,
    "shape": errors.ShapeError,
    "crash": errors.GraphError,
    "not_finite": errors.OutputMatchError,
    "not_repeatable": errors.OutputMatchError,
    "tolerance": errors.AtolError,
    "weights": errors.AtolError,
    "declared_shape": errors.ShapeError,
    "side_files": errors.OutputMatchError,
}

# `error` is a job that could not be judged, and `pending` one that the batch has not finished.
JobVerdict = Literal["fail", "error", "pending", "inconclusive", "pass", "unverified"]
# In the order in which they decide the verdict of a whole batch.
EXIT_CODES: dict[JobVerdict, int] = {"fail": 1, "error": 2, "pending": 2, "inconclusive": 3, "pass": 0, "unverified": 0}
_Stored = TypeVar("_Stored", bound=BaseModel)


class Record(BaseModel):
    # Fields from a later release are kept, so that a report survives being read and written again.
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)


class Finding(Record):
    """One fault. `cases` lists every case that showed it, and `case` is the worst of them.

    `route` names the graphs that ran it. A fault that was found by reading one file names that `graph`, or that
    side `file`.

    Diagnosis adds `module` and its `nodes`, `stage`, what it found there in words (`cause`), which inputs show the
    fault (`condition`), and the smallest of those.
    """

    kind: Kind
    message: str
    case: str | None = None
    output: str | None = None
    module: str | None = None
    stage: FaultStage | None = None
    route: str | None = None
    runtime: str | None = None
    step: int | None = None
    cases: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    cause: str | None = None
    condition: str | None = None
    smallest_case: str | None = None
    axis: str | None = None
    graph: str | None = None
    weight: str | None = None  # the checkpoint's key
    in_twin: bool = False  # shown by a quantised graph's float twin
    file: str | None = None


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: list(ERRORS).index(finding.kind)))


class Measurement(Record):
    """One output in one case. A number that is not finite is None.

    `rule` says what `error` and `limit` are: a relative distance against the original's noise (`calibrated`), the
    worst element's absolute difference against the user's tolerance (`user`), a count of unequal elements (`exact`),
    or the relative RMS difference of a real sample against its stated limit (`agreement`).
    """

    output: str
    route: str
    rule: str
    agrees: bool
    runtime: str | None = None
    error: float | None = None
    limit: float | None = None
    noise: float | None = None
    max_abs_difference: float | None = None
    first_differing_step: int | None = None
    task_metrics: dict[str, float] = {}

    @property
    def ratio(self) -> float:
        """Error over limit: above 1 is a fault."""
        if self.error is None or not self.limit:
            return 0.0 if self.agrees else float("inf")
        return self.error / self.limit


class CaseResult(Record):
    name: str
    shapes: dict[str, tuple[int, ...]]
    status: Status
    steps: tuple[int, ...] = ()
    measurements: tuple[Measurement, ...] = ()
    detail: str | None = None


class ModuleError(Record):
    """One module of the original, in the order in which they finish.

    `error` is the graph's at that point, and `own_error` what is left of it when the module gets the graph's inputs.
    """

    module: str
    error: float | None = None
    own_error: float | None = None
    limit: float | None = None


class Untested(Record):
    what: str
    why: str


class FileRecord(Record):
    path: str
    bytes: int
    sha256: str


class OriginalRecord(Record):
    """The original that the graph was held against."""

    source: str
    framework: str
    library: str
    task: str | None = None
    commit: str | None = None
    reference: str | None = None


def original_record(checkpoint: Checkpoint, reference: str | None) -> OriginalRecord:
    facts = {name: getattr(checkpoint, name) for name in ("source", "framework", "library", "task", "commit")}
    return OriginalRecord(**facts, reference=reference)


class Fusion(Record):
    """A fused decoder's attention layers of both kinds, and how many nodes it has of each fused operator."""

    fused_attention: int
    plain_attention: int
    why_plain: tuple[str, ...] = ()
    operators: dict[str, int]

    @property
    def state_operators(self) -> int:
        return sum(self.operators.get(kind, 0) for kind in STATE_OPERATORS)

    @property
    def summary(self) -> str:
        total, plain, states = self.fused_attention + self.plain_attention, self.plain_attention, self.state_operators
        why = f": {'; '.join(self.why_plain)}" if self.why_plain else ""
        sentences = (
            (f"Attention layers fused: {self.fused_attention} of {total}.", total or not states),
            (f"Left plain: {plain}{why}.", plain),
            (f"Convolutions and recurrences fused: {states}.", states),
        )
        return " ".join(sentence for sentence, applies in sentences if applies)


class ExportRecord(Record):
    """How the graphs were made. `remedies` names those that were tried, in their order."""

    route: str
    repeated: tuple[str, ...] = ()
    opset: int
    dynamic_axes: tuple[str, ...] = ()
    fusion: Fusion | None = None
    tracer: str | None = None
    remedies: tuple[str, ...] = ()


class Agreement(Record):
    """One task metric (`top1`, `cosine` or `kl`) over all `rows` of the real samples."""

    output: str
    route: str
    metric: str
    value: float
    limit: float
    rows: int
    agrees: bool
    on_cache: bool = False  # over the steps after the prompt alone


class WeightAudit(Record):
    """How many values the graphs' weights have, and how many of them were compared with the original's."""

    values: int
    matched: int


class Timing(Record):
    """The inputs that a latency was measured on, and the range that holds the middle half of the runs."""

    shapes: dict[str, tuple[int, ...]]
    steps: tuple[int, ...] = ()
    quartiles_ms: tuple[float, float]


class Adapter(Record):
    """The GPU that a browser offers for WebGPU."""

    name: str
    is_software: bool
    has_float16: bool


class Placement(Record):
    """How many of a graph's nodes WebGPU took and left to the CPU, and the names of the latter by their operator.

    It was not offered those in `kept_off_gpu`.
    """

    graph: str
    on_gpu: int
    on_cpu: int
    cpu_nodes: dict[str, tuple[str, ...]] = {}
    kept_off_gpu: tuple[str, ...] = ()


class BrowserRun(Record):
    """The graphs on `wasm` or `webgpu`, in that version of the `browser`. The latency is measured inside the page."""

    runtime: str
    browser: str
    threads: int
    adapter: Adapter | None = None
    placements: tuple[Placement, ...] = ()
    latency_ms: float | None = None
    timing: Timing | None = None


class Neighbours(Record):
    """Of the `nearest` other samples to each of the `samples` by the original's embeddings, the `share` that stay so.

    It is shown, and has no limit.
    """

    output: str
    route: str
    samples: int
    nearest: int
    share: float


class FloatTwin(Record):
    """The cases of quantised graphs that had the original's weights put back, under the rule for `precision`."""

    verdict: Verdict
    precision: Precision
    cases: tuple[CaseResult, ...]


class LayerChoice(Record):
    """How one weight is `stored`, and `why`: by the recipe, because it is sensitive, or as the user asked.

    `sensitivity` is the share of the limits that it uses up when it alone is quantised. Only a search measures that.
    """

    name: str
    values: int
    stored: Storage
    why: Literal["recipe", "sensitive", "asked"]
    sensitivity: float | None = None


class Compression(Record):
    """How a quantised variant was made. Its `layers` are in the order of their first use."""

    recipe: Storage
    rounds: int  # of the search; 0 for the plain recipe
    calibration: str | None = None
    work_gflop: int = 0
    layers: tuple[LayerChoice, ...] = ()


class _Result(Record):
    """The evidence on one set of files. `files` is empty where another variant took their names."""

    verdict: Verdict
    reason: str
    precision: Precision = "fp32"
    rule: str = "calibrated"
    files: tuple[str, ...] = ()
    bytes: int = 0
    latency_ms: float | None = None
    timing: Timing | None = None
    findings: tuple[Finding, ...] = ()
    agreement: tuple[Agreement, ...] = ()
    neighbours: tuple[Neighbours, ...] = ()
    untested: tuple[Untested, ...] = ()
    notes: tuple[str, ...] = ()
    cases: tuple[CaseResult, ...] = ()


class VariantResult(_Result):
    """A check, as the report's `variants` lists it."""

    name: str


class Check(_Result):
    """One network in one variant, with its verdict and the evidence for it.

    `network` is empty for a model's only network. `variant` is empty for the graphs as they were traced or given.
    """

    network: str = ""
    variant: str = ""
    obstacle: Obstacle | None = None
    depth: tuple[ModuleError, ...] = ()
    export: ExportRecord | None = None
    compression: Compression | None = None
    weights: WeightAudit | None = None
    twin: FloatTwin | None = None
    browsers: tuple[BrowserRun, ...] = ()

    @property
    def name(self) -> str:
        """Such as `fp32`, `int8` or `unet/fp16`."""
        variant = self.variant or self.precision
        return f"{self.network}/{variant}" if self.network else variant


_CHECK_FIELDS = ("verdict", "reason", "precision", "findings", "agreement", "untested", "notes", "cases", "depth")


class Report(Record):
    """The verdict and all the evidence for it. It is true only for a pass.

    `checks` has each network and variant by itself. The other fields sum them up.
    """

    format_version: Literal[1] = 1
    verdict: Verdict
    reason: str
    model: OriginalRecord
    folder: str | None = None
    export: ExportRecord | None = None
    findings: tuple[Finding, ...] = ()
    depth: tuple[ModuleError, ...] = ()
    precision: Precision = "fp32"
    agreement: tuple[Agreement, ...] = ()
    variants: tuple[VariantResult, ...] = ()
    untested: tuple[Untested, ...] = ()
    notes: tuple[str, ...] = ()
    cases: tuple[CaseResult, ...] = ()
    files: tuple[FileRecord, ...] = ()
    options: dict[str, Any] = {}
    environment: dict[str, Any] = {}
    command: str | None = None
    preexisting: tuple[str, ...] = ()  # those of `files` that were in the folder before any export, and stay
    checks: tuple[Check, ...] = ()

    @model_validator(mode="after")
    def _with_checks(self) -> Self:
        """A report that was written without `checks` gets them from its other fields."""
        if not self.checks:
            shared = {name: getattr(self, name) for name in _CHECK_FIELDS}
            first = Check(**shared, rule="agreement" if self.agreement else "calibrated")
            variants = [
                Check(**each.model_dump(exclude={"name"}), variant=each.name if index else "")
                for index, each in enumerate(self.variants)
            ]
            vars(self)["checks"] = tuple(variants or [first])
        return self

    def __bool__(self) -> bool:
        return self.verdict == "pass"

    def __str__(self) -> str:
        return f"{self.verdict.upper()}: {printable(self.reason)}"

    def __repr_args__(self) -> Iterable[tuple[str, Any]]:
        """The evidence runs to pages, and a notebook would show it all."""
        return [(name, getattr(self, name)) for name in ("verdict", "reason", "folder")]

    def raise_for_verdict(self) -> None:
        """Raise the error of the worst finding, or InconclusiveError. The error carries this report."""
        if self.verdict in ("pass", "unverified"):
            return
        error_class = ERRORS[self.findings[0].kind] if self.verdict == "fail" else errors.InconclusiveError
        error = error_class(self.reason)
        error.report = self
        raise error

    @classmethod
    def load(cls, path: str | Path) -> "Report":
        """Read a JSON report."""
        return _read(cls, path, "report", "Check the path, or upgrade onnxproof.")


class JobResult(Record):
    """Paths are relative to the summary, with forward slashes. `reused` marks the result of an earlier run."""

    name: str
    command: str
    model: str
    onnx: str | None = None
    options: tuple[str, ...] = ()
    verdict: JobVerdict
    reason: str
    folder: str | None = None
    report: str | None = None
    html: str | None = None
    log: str | None = None
    reused: bool = False


class Summary(Record):
    format_version: Literal[1] = 1
    verdict: JobVerdict
    counts: dict[str, int]
    manifest: str
    jobs: tuple[JobResult, ...]
    environment: dict[str, Any]

    @classmethod
    def of(cls, manifest: str, jobs: tuple[JobResult, ...], environment: dict[str, str]) -> "Summary":
        found = Counter(job.verdict for job in jobs)
        present = [verdict for verdict in EXIT_CODES if found[verdict]]
        counts: dict[str, int] = {verdict: found[verdict] for verdict in present}
        return cls(verdict=present[0], counts=counts, manifest=manifest, jobs=jobs, environment=environment)

    @classmethod
    def load(cls, path: Path) -> "Summary":
        return _read(cls, path, "summary", "Move it away, give another OUTPUT, or upgrade onnxproof.")


def _read(kind: type[_Stored], path: str | Path, noun: str, advice: str) -> _Stored:
    try:
        return kind.model_validate_json(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        problem = f"{path} is not a {noun} that this release can read ({errors.first_line(error)})"
        raise errors.OnnxproofError(f"{problem}. {advice}") from error
