"""The wall time and peak memory of a command, with all the processes that it starts."""

import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int


def cost_of(command: Sequence[object], environment: Mapping[str, str]) -> Cost:
    """Raises if the command fails: a quick failure is no result."""
    with tempfile.TemporaryFile("w+") as log:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        while process.returncode is None:
            peak = max(peak, _anonymous_bytes(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} ended with {process.returncode}:\n{log.read()[-2000:]}")
    return Cost(seconds, peak)


def _anonymous_bytes(pid: int) -> int:
    """Pages that forks share are counted once for each of them, which errs against onnxproof."""
    total = 0
    with suppress(psutil.Error):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            with suppress(OSError):
                lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                total += sum(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon"))
    return total
