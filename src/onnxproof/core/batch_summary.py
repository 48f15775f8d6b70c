"""The record of one batch. Its JSON form is a versioned format: add fields, never change one."""

from collections import Counter
from pathlib import Path
from typing import Any, Literal

from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.report import Record

# `error` is a job that could not be judged, and `pending` one that the batch has not finished.
JobVerdict = Literal["fail", "error", "pending", "inconclusive", "pass", "unverified"]

# In the order in which they decide the verdict of the whole batch.
EXIT_CODES: dict[JobVerdict, int] = {"fail": 1, "error": 2, "pending": 2, "inconclusive": 3, "pass": 0, "unverified": 0}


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
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise OnnxproofError(
                f"{path} is not a summary that this release can read ({first_line(error)}). "
                "Move it away, give another OUTPUT, or upgrade onnxproof."
            ) from error
