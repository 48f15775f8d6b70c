import operator
import signal
import sys
import threading
import time

import psutil
import pytest
from support.child_work import die, print_and_append, process_id, wait_for_file

from onnxproof import OnnxproofError
from onnxproof.processes.hosts import Child
from onnxproof.processes.messages import ChildDiedError, OutOfMemoryError, WorkError, reported_as


def test_a_child_keeps_its_object_through_errors_and_prints_nothing(capfd):
    with Child(list) as child:
        assert child.call(print_and_append, 1) == [1]
        with pytest.raises(WorkError, match="IndexError"):
            child.call(operator.getitem, 5)
        with pytest.raises(OutOfMemoryError):
            child.call(operator.mul, sys.maxsize // 2)
        assert child.call(print_and_append, 2) == [1, 2]
        pid = child.call(process_id)
    assert not psutil.pid_exists(pid)
    assert capfd.readouterr() == ("", "")


def test_a_clone_dies_alone_and_its_death_becomes_a_message():
    with Child(list, "ab") as child:
        with child.clone() as clone, pytest.raises(ChildDiedError, match="SIGSEGV"):
            clone.call(die, signal.SIGSEGV)
        with (
            child.clone() as clone,
            pytest.raises(OnnxproofError, match=r"Tracing failed: .*killed.*more memory"),
            reported_as("Tracing"),
        ):
            clone.call(die, signal.SIGKILL)
        assert child.call(len) == 2


def test_a_failure_to_build_the_object_is_the_answer_to_every_call():
    with Child(int, "no number") as child:
        for ask in (lambda: child.call(str), lambda: child.clone().call(str)):
            with pytest.raises(WorkError, match="no number"):
                ask()


def test_a_call_goes_before_submitted_work_that_has_not_begun(tmp_path):
    with Child(list) as child:
        busy = child.submit(wait_for_file, tmp_path / "go")
        waiting = child.submit(print_and_append, "submitted")
        while not (tmp_path / "go.awaited").exists():
            time.sleep(0.01)
        threading.Timer(0.5, (tmp_path / "go").touch).start()

        assert child.call(print_and_append, "called") == ["called"]
        assert (busy.done(), waiting.result()) == (True, ["called", "submitted"])
