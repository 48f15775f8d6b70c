import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import onnx
import psutil
import pytest
from support.child_work import allocate, process_id, read_mapped, sleep

from onnxproof.processes import limits
from onnxproof.processes.hosts import Child, child_with_head_start, head_start
from onnxproof.processes.limits import Allowance, Effort, time_limit
from onnxproof.processes.messages import MemoryLimitError, TimeLimitError
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession

ENDLESS = """
<ir_version: 10, opset_import: ["" : 18]>
endless (float[2] x) => (float[2] y) <bool yes = {1}> {
    y = Loop("", yes, x) <body = body (int64 i, bool go, float[2] v) => (bool on, float[2] w) {
        on = Identity(go)
        w = Tanh(v)
    }>
}
"""
STUCK_PARENT = """
import sys, time
from pathlib import Path
from support.child_work import hold_the_gil
from onnxproof.processes.hosts import Child

child = Child(list)
fork = child.clone()
fork.submit(hold_the_gil, Path(sys.argv[1], "fork"))
child.submit(hold_the_gil, Path(sys.argv[1], "child"))
time.sleep(600)
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs forks and /proc")


def test_an_endless_graph_is_stopped(tmp_path):
    onnx.save(onnx.parser.parse_model(ENDLESS), tmp_path / "endless.onnx")
    with Child(OnnxRuntimeSession, tmp_path / "endless.onnx") as child, time_limit(0.2):
        with pytest.raises(TimeLimitError, match=r"^it did not finish within 0\.2 s$") as stopped:
            child.call(OnnxRuntimeSession.run, ["y"], {"x": np.ones(2, np.float32)})
        assert stopped.value.resource == "time" and "--timeout" in stopped.value.advice


def test_the_default_limit_follows_the_effort_or_the_size_of_the_host():
    tiny, large = 300 << 20, 12 << 30
    assert Allowance().time_limit(tiny) == Allowance(effort=Effort(flops=1e6)).time_limit(large) == 60
    assert Allowance(effort=Effort(slow=True)).time_limit(tiny) > 1000
    assert Allowance(effort=Effort(flops=1e12)).time_limit(tiny) > 1000
    assert Allowance(effort=Effort(flops=1), host_bytes=large).time_limit(tiny) > 10_000
    assert Allowance().time_limit(large) > 10_000
    assert Allowance(5, Effort(flops=1e12, slow=True)).time_limit(large) == 5


def test_the_users_limit_reaches_a_head_start_its_clone_and_another_thread():
    with head_start("support.child_work"), time_limit(1), child_with_head_start(list) as child:
        with child.clone() as clone, ThreadPoolExecutor(1) as thread, pytest.raises(TimeLimitError, match="within 1 s"):
            thread.submit(clone.call, sleep, 600).result()
        assert child.call(len) == 0


def test_time_in_the_queue_or_stopped_does_not_count():
    with Child(list) as child:
        pid = child.call(process_id)
        child.submit(sleep, 1)
        with time_limit(0.5):
            assert child.submit(len).result() == 0
            os.kill(pid, signal.SIGSTOP)
            threading.Timer(1.2, os.kill, (pid, signal.SIGCONT)).start()
            assert child.call(len) == 0


@linux_only
@pytest.mark.parametrize(("total", "unclaimed"), [(150 << 20, 150 << 20), (1 << 30, 0)], ids=["alone", "crowded"])
def test_a_fork_that_keeps_allocating_is_stopped_alone(monkeypatch, tmp_path, total, unclaimed):
    monkeypatch.setattr(limits, "total_memory", lambda: total)
    monkeypatch.setattr(limits, "unclaimed_memory", lambda: unclaimed)
    with (tmp_path / "weights").open("wb") as weights:
        weights.truncate(160 << 20)
    with Child(list) as child:
        with child.clone() as fork, pytest.raises(MemoryLimitError, match="ran out of memory"):
            fork.call(allocate, 400)
        assert child.call(read_mapped, tmp_path / "weights") > 0


@linux_only
def test_no_child_or_fork_that_holds_the_gil_outlives_a_killed_parent(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", STUCK_PARENT, tmp_path], env=environment) as parent:
        while len(list(tmp_path.iterdir())) < 2:
            assert parent.poll() is None
            time.sleep(0.05)
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(family) == 2
    for process in family:
        with suppress(psutil.NoSuchProcess):
            for _ in range(600):
                if process.status() == psutil.STATUS_ZOMBIE:
                    break
                time.sleep(0.05)
            else:
                process.kill()
                pytest.fail("a child outlived its parent")
