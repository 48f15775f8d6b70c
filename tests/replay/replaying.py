"""Replays in this process, and looks into what was saved."""

import json
from pathlib import Path

from onnxproof.comparison.tolerance import Tolerances
from onnxproof.core.report import MANIFEST_NAME
from onnxproof.core.text import silent
from onnxproof.runtimes.registry import RunOptions
from onnxproof.verifier.settings import CheckOptions
from onnxproof.workflows.replay import replay_cases

VERSION_1 = Path(__file__).parent / "version_1"


def replay(cases, onnx=None, atol=None, **run):
    check = CheckOptions(Tolerances.parse(atol), run=RunOptions(**run))
    return replay_cases(cases, onnx and str(onnx), check, silent)


def manifest_of(folder):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads((folder / MANIFEST_NAME).read_text(), parse_constant=refuse)


def faults(report):
    return [(finding.kind, finding.output, finding.case, finding.step) for finding in report.findings]
