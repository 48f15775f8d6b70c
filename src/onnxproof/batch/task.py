"""Runs one job to its end under supervision. The same function serves a local thread and a Ray worker."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from onnxproof.batch import job_process
from onnxproof.batch.job import Job, Survey
from onnxproof.batch.output_folder import JobFolder
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.folders import clear_leftovers, scratch_folder
from onnxproof.core.report import EXIT_CODES, JobResult, Report

_POLL_SECONDS = 1


@dataclass(frozen=True)
class JobTask:
    """A job that has to run, with what the survey found."""

    job: Job
    output: Path
    survey: Survey

    @property
    def folder(self) -> JobFolder:
        return JobFolder(self.output / self.job.name)

    def tidy(self) -> None:
        """Clear up after a job or a worker that was killed."""
        for place in (Path(tempfile.gettempdir()), self.folder.path):
            clear_leftovers(place)

    def unjudged(self, reason: str) -> JobResult:
        folder = self.folder
        return self.job.result("error", reason, log=folder.link(folder.log) if folder.record() else None)


def run_task(task: JobTask, threads: int | None = None, stop: threading.Event | None = None) -> JobResult:
    """Whatever happens to the job becomes a result. `threads` is its share of the cores."""
    try:
        replaceable = task.folder.begin()
        try:
            with scratch_folder() as scratch:
                code = _supervise(task, _arguments(task, replaceable), scratch, threads, stop or threading.Event())
        finally:
            task.tidy()
        result, lasting = _result(task, code)
        task.folder.finish(result, task.survey, lasting)
    except OnnxproofError as error:
        return task.unjudged(str(error))
    except OSError as error:
        return task.unjudged(f"{error.strerror}: {error.filename or task.folder.path}. Check that path and its disk.")
    except Exception as error:  # such as a name that the locale cannot encode
        return task.unjudged(f"The job could not be run ({type(error).__name__}: {first_line(error)}).")
    return result


def _arguments(task: JobTask, replaceable: bool) -> list[str]:
    job, folder = task.job, task.folder
    flags = [*job.flags, f"--report={folder.html}", f"--report={folder.report}"]
    if job.command != "export":
        return [job.command, *flags, "--", *job.sources]
    if replaceable:
        flags.append("--overwrite")
    return [job.command, *flags, "--", *job.sources, str(folder.model)]


def _supervise(
    task: JobTask, arguments: list[str], scratch: Path, threads: int | None, stop: threading.Event
) -> int | None:
    """The exit code; None if the job had to be stopped."""
    environment = {"OMP_NUM_THREADS": str(threads)} if threads else {}
    environment |= {**os.environ, "TMPDIR": str(scratch), "PYTHONIOENCODING": "utf-8"}
    environment |= {"HF_TOKEN": task.job.token} if task.job.token else {}
    deadline = time.monotonic() + (task.job.timeout or float("inf"))
    with (
        task.folder.log.open("wb") as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", job_process.__name__, *arguments],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=task.job.base,
            env=environment,
            start_new_session=True,  # Ctrl-C reaches only the batch, which then stops its jobs in order
        ) as process,
    ):
        # Noted as they appear, since nothing leads to them once the job itself has crashed.
        descendants: set[psutil.Process] = set()
        try:
            while not stop.is_set() and (left := deadline - time.monotonic()) > 0:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(min(left, _POLL_SECONDS))
                with suppress(psutil.Error):
                    descendants.update(psutil.Process(process.pid).children(recursive=True))
            return None
        finally:
            _end(process, descendants)


def _end(process: "subprocess.Popen[bytes]", descendants: set[psutil.Process]) -> None:
    """First so that it can clean up, then by force, with every process that it started."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(job_process.GRACE_SECONDS)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.Error):  # psutil refuses an id that another process has taken since
            descendant.kill()


def _result(task: JobTask, code: int | None) -> tuple[JobResult, bool]:
    """The result, and whether it lasts: another run may have the memory or the time that this one lacked."""
    folder = task.folder
    # Python itself exits with 1 on a crash, so a code is a verdict only if the report says the same.
    with suppress(OnnxproofError):
        report = Report.load(folder.report)
        if code == EXIT_CODES[report.verdict]:
            exported = folder.path / Path(report.folder).name if report.export and report.folder else None
            paths = {"folder": exported, "report": folder.report, "html": folder.html, "log": folder.log}
            links = {name: folder.link(path) for name, path in paths.items() if path}
            result = task.job.result(report.verdict, report.reason, **links)
            return result, not any(check.obstacle in ("memory", "time") for check in report.checks)
    return task.unjudged(_cause(task, code)), False


def _cause(task: JobTask, code: int | None) -> str:
    if code is None:
        limit = task.job.timeout
        return f"Stopped at the time limit of {limit:g} s. Raise --timeout, or its timeout." if limit else "Stopped."
    if code < 0 and signal.Signals(-code).name == "SIGKILL":
        return "The job was killed, as happens when memory runs out. Raise its memory_gb, or lower --jobs."
    if code < 0:
        return f"The job died of {signal.Signals(-code).name}. Its log shows how far it got."
    lines = task.folder.log.read_text(encoding="utf-8", errors="replace").splitlines()
    messages = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return messages[-1] if messages else f"The job ended with exit code {code} and no verdict. See its log."
