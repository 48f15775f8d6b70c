"""The cores and memory that a process has, what one step of a child may take, and the watchdog that enforces it."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from onnxproof.processes.messages import LimitError, MemoryLimitError, TimeLimitError

user_time_limit: ContextVar[float | None] = ContextVar("user_time_limit", default=None)

_BASE_SECONDS, _SLOW_BASE_SECONDS = 60, 1800
_FLOPS_PER_SECOND = 5e8  # about a hundredth of what one core does
_WEIGHT_BYTES_PER_SECOND = 1e6  # enough for dozens of runs whose work nobody has estimated
_LIBRARY_BYTES = 600 << 20  # resident once a framework is imported, whatever the model
_LEAST_CHARGED_SHARE = 0.1  # so that a process that hangs on a dead disk ends too
_POLL_SECONDS = 0.1
# Shares of the total memory.
_MOST_MEMORY, _RESERVE, _LARGE_PROCESS = 0.9, 0.03, 0.1
_ROOT = Path("/")
# For cgroups 2 and 1.
_MEMORY_FILES = (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes"))
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


@dataclass(frozen=True)
class Effort:
    """The estimated size of a step. `slow` is for loading, tracing and rewriting, which take long for any model."""

    flops: float = 0
    weight_bytes: int = 0
    slow: bool = False

    @property
    def seconds(self) -> float:
        """The default time limit."""
        base = _SLOW_BASE_SECONDS if self.slow else _BASE_SECONDS
        return round(base + self.flops / _FLOPS_PER_SECOND + self.weight_bytes / _WEIGHT_BYTES_PER_SECOND, 0)


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Give each step of the hosts that are made or used inside this many seconds. None leaves the defaults."""
    token = user_time_limit.set(seconds)
    try:
        yield
    finally:
        user_time_limit.reset(token)


@dataclass(frozen=True)
class Allowance:
    """What decides one step's time limit: the user's seconds, else its effort, else the size of its host."""

    seconds: float | None = None
    effort: Effort | None = None
    host_bytes: int = 0

    def time_limit(self, peak_resident: int) -> float:
        effort = self.effort or Effort(weight_bytes=peak_resident - _LIBRARY_BYTES)
        return self.seconds or replace(effort, weight_bytes=max(effort.weight_bytes, self.host_bytes)).seconds


@contextmanager
def watchdog(pid: int, allowance: Allowance, stop: Callable[[LimitError], None]) -> Iterator[None]:
    """Watch a process during one step, and call `stop` from another thread if it passes a limit."""
    done = threading.Event()

    def watch() -> None:
        with suppress(psutil.Error):  # it has died, which the step finds out by itself
            if not done.wait(_POLL_SECONDS) and (error := _passed_limit(psutil.Process(pid), allowance, done)):
                stop(error)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _passed_limit(process: psutil.Process, allowance: Allowance, done: threading.Event) -> LimitError | None:
    total, charged, peak, anonymous = total_memory(), 0.0, 0, 0
    clock, processor = time.monotonic(), sum(process.cpu_times()[:2])
    while not done.wait(_POLL_SECONDS):
        last_clock, last_processor, last_anonymous = clock, processor, anonymous
        with process.oneshot():
            clock, processor = time.monotonic(), sum(process.cpu_times()[:2])
            status, memory = process.status(), process.memory_info()
        # Memory-mapped weights do not count: the kernel can drop them and read them again.
        peak, anonymous = max(peak, memory.rss), memory.rss - getattr(memory, "shared", 0)
        is_large_and_growing = anonymous > max(last_anonymous, _LARGE_PROCESS * total)
        if anonymous > _MOST_MEMORY * total or (is_large_and_growing and unclaimed_memory() < _RESERVE * total):
            return MemoryLimitError(f"it ran out of memory, with {anonymous / 1e9:.1f} of {total / 1e9:.1f} GB in use")
        # A long gap means that this process was itself suspended.
        charged += _charge(status, min(clock - last_clock, 10 * _POLL_SECONDS), processor - last_processor)
        if charged > (seconds := allowance.time_limit(peak)):
            return TimeLimitError(f"it did not finish within {seconds:g} s")
    return None


def _charge(status: str, elapsed: float, processor_seconds: float) -> float:
    """The part of an interval that counts: a process is not to blame for waiting for a core, or for being stopped."""
    if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return 0
    if status == psutil.STATUS_SLEEPING:
        return elapsed
    return min(elapsed, max(processor_seconds, _LEAST_CHARGED_SHARE * elapsed))


def total_memory(root: Path = _ROOT) -> int:
    """The machine's memory, or the container's limit."""
    return min([int(psutil.virtual_memory().total), *(limit for limit, _, _ in _memory_groups(root))])


def available_memory(root: Path = _ROOT) -> int:
    """What can be taken without evicting files that are in use."""
    rooms = (limit - used + stat.get("inactive_file", 0) for limit, used, stat in _memory_groups(root))
    return max(0, min([int(psutil.virtual_memory().available), *rooms]))


def unclaimed_memory(root: Path = _ROOT) -> int:
    """What can be taken before the kernel kills a process: it evicts all files and fills the swap space first."""
    groups = _memory_groups(root)
    rooms = (limit - used + stat.get("inactive_file", 0) + stat.get("active_file", 0) for limit, used, stat in groups)
    return min([int(psutil.virtual_memory().available + psutil.swap_memory().free), *rooms])


def available_cores(root: Path = _ROOT) -> int:
    """The cores that this process may use. In a container they are fewer than the machine's."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _control_groups("cpu", root):
        for files in _CPU_FILES:
            with suppress(OSError, ValueError):
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                if quota > 0:
                    counts.append(math.ceil(quota / period))
    return min(counts)


def _memory_groups(root: Path) -> Iterator[tuple[int, int, dict[str, int]]]:
    """The limit, the use and the statistics of each group that has a limit."""
    for group in _control_groups("memory", root):
        stat = {}
        with suppress(OSError, ValueError):  # cgroups 1 count the groups below in "total_" lines, which come last
            lines = map(str.split, (group / "memory.stat").read_text().splitlines())
            stat = {name.removeprefix("total_"): int(value) for name, value in lines}
        for limit, used in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # no such file, or the limit is "max"
                yield int((group / limit).read_text()), int((group / used).read_text()), stat


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's group and all above it, since any of them may set the limit."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / each for each in (group, *group.parents))
