"""Does the work of child processes in the test's own, since starting them costs far more than a small graph."""

import pytest

from onnxproof.diagnosis import diagnose
from onnxproof.processes import hosts
from onnxproof.sources import opening
from onnxproof.verifier import candidate_runs


def _here(factory, *arguments, effort=None):
    return hosts.ThisProcess(factory(*arguments))


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(opening, "child_with_head_start", _here)
    monkeypatch.setattr(candidate_runs, "Child", _here)
    monkeypatch.setattr(diagnose, "Child", _here)
