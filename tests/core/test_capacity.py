import pytest

from onnxproof.batch.run import fitting
from onnxproof.processes.limits import available_cores, available_memory, total_memory, unclaimed_memory

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "700\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 200\nactive_file 100\n",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "500\n",
    "sys/fs/cgroup/memory/memory.stat": "active_file 0\ntotal_active_file 100\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_containers_limits_count(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (available_memory(tmp_path), available_cores(tmp_path)) == (500, 1)
    assert (total_memory(tmp_path), unclaimed_memory(tmp_path)) == (1000, 600)


@pytest.mark.parametrize(
    ("waiting", "running", "starting"),
    [
        ([1, 1, 1, 1], [], [0, 1, 2]),
        ([6, 6, 4], [], [0, 2]),
        ([6, 2], [5], [1]),
        ([50, 1], [], [0]),
        ([50], [1], []),
    ],
)
def test_jobs_start_while_cores_and_memory_last(waiting, running, starting):
    assert fitting(waiting, running, slots=3, memory=10) == starting
