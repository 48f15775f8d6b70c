"""The cores and the memory that this process may really use. In a container they are fewer than the machine's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")
# For cgroups 2 and 1: the limit, the use, and the part of that which is file cache and can be reclaimed.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def available_memory(root: Path = _ROOT) -> int:
    amounts = [int(psutil.virtual_memory().available)]
    for group in _control_groups("memory", root):
        cache = {}
        with suppress(OSError, ValueError):
            cache = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        for limit, used, reclaimable in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # no such file, or the limit is "max"
                room = int((group / limit).read_text()) - int((group / used).read_text())
                amounts.append(max(0, room + int(cache.get(reclaimable, 0))))
    return min(amounts)


def available_cores(root: Path = _ROOT) -> int:
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _control_groups("cpu", root):
        for files in _CPU_FILES:
            with suppress(OSError, ValueError):
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                if quota > 0:
                    counts.append(math.ceil(quota / period))
    return min(counts)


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
