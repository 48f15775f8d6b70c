"""The cores and the memory that this process may really use. In a container they are fewer than the machine's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")
# For cgroups 2 and 1.
_MEMORY_FILES = (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes"))
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def total_memory(root: Path = _ROOT) -> int:
    """The machine's memory, or the container's limit."""
    return min([int(psutil.virtual_memory().total), *(limit for limit, _, _ in _memory_groups(root))])


def available_memory(root: Path = _ROOT) -> int:
    """What can be taken without evicting files that are in use."""
    rooms = (limit - used + stat.get("inactive_file", 0) for limit, used, stat in _memory_groups(root))
    return max(0, min([int(psutil.virtual_memory().available), *rooms]))


def unclaimed_memory(root: Path = _ROOT) -> int:
    """What can be taken before the kernel kills a process: it evicts all files and fills the swap space first."""
    rooms = (
        limit - used + stat.get("inactive_file", 0) + stat.get("active_file", 0)
        for limit, used, stat in _memory_groups(root)
    )
    return min([int(psutil.virtual_memory().available + psutil.swap_memory().free), *rooms])


def available_cores(root: Path = _ROOT) -> int:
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
