import io

import pytest
from rich.console import Console
from support.sample_reports import CULPRIT, diagnosed_failure, report

from onnxproof.views.facts import shortened
from onnxproof.views.terminal import print_report


def printed(result):
    stream = io.StringIO()
    print_report(result, Console(file=stream, width=160, force_terminal=False))
    return stream.getvalue().splitlines()


def test_the_diagnosis_comes_just_before_the_verdict():
    assert printed(diagnosed_failure())[-11:] == [
        "  - batch_size=0, batch_size=1, batch_size=2, batch_size=3 and 6 more: over the budget",
        "",
        "Diagnosis:",
        f"  Where          {CULPRIT}",
        "  Nodes          node_0, node_1, node_2, node_3 and 5 more",
        "  Stage          translation (writing it as ONNX)",
        "  Cause          a weight differs from the checkpoint's",
        "  When           differs from sequence_length 129",
        "  Smallest case  input_ids [1, 129]",
        "",
        "FAIL: logits differs.",
    ]


def test_a_finding_without_a_diagnosis_gets_no_heading():
    assert "Diagnosis:" not in printed(report("fail", findings=[{"kind": "invalid_graph", "message": "Damaged."}]))


@pytest.mark.parametrize("what", ["a, b, c, d, e", "sizes around [1, 2, 3, 4, 5, 6, 7]", "a, b, c, d, e, f and 9 more"])
def test_only_long_lists_of_names_are_shortened(what):
    assert shortened(what) == what
