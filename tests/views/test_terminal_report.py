import io

from rich.console import Console
from support.sample_reports import CULPRIT, check, diagnosed_failure, pipeline, quantised, report, report_of

from onnxproof.views.terminal import print_report


def printed(result, width=160):
    stream = io.StringIO()
    print_report(result, Console(file=stream, width=width, force_terminal=False))
    return stream.getvalue().splitlines()


def test_the_diagnosis_comes_just_before_the_verdict():
    assert printed(diagnosed_failure())[-11:] == [
        "  - " + "".join(f"batch_size={size}, " for size in range(7)) + "...: over the budget",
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


def test_a_passing_pipeline_has_a_row_for_each_check_and_little_else():
    result = pipeline()
    lines = printed(result)
    assert [line.split()[:2] for line in lines[3:15]] == [[each.name, "pass"] for each in result.checks]
    assert len(lines) <= 20


def test_failed_checks_get_their_own_outputs_and_diagnosis():
    lines = printed(pipeline(failing=True))
    assert [line for line in lines if line.endswith((": fail", ": pass"))] == ["unet/fp16: fail", "unet/int8: fail"]
    assert "4/6" in lines[lines.index("unet/fp16: fail") + 3]
    assert "top-1 0.8 (must be at least 0.95)" in lines[lines.index("unet/int8 on the real samples:") + 1]
    assert lines[lines.index("Diagnosis of unet/fp16:") + 1].split() == ["Where", CULPRIT]


def test_a_few_passing_checks_are_shown_in_full():
    assert "int8 on the real samples:" in printed(report_of(check(), quantised()))


def test_a_narrow_terminal_keeps_each_check_on_one_line():
    row = printed(pipeline(failing=True), width=80)[8]
    assert row.split() == ["unet/int8", "fail", "top-1", "0.8", "0.95", "2", "pooled", "250.0", "MB", "12.5", "ms"]


def test_the_failing_cases_of_all_checks_are_rerun_by_one_command():
    def commands(*paths):
        files = [{"path": path, "bytes": 1, "sha256": ""} for path in paths]
        result = report("fail", folder="my out", export={"route": "full_trace", "opset": 18}, files=files)
        return [line.partition(": ")[2] for line in printed(result) if line.startswith("To rerun")]

    manifests = [f"failing_cases/{name}/onnxproof-cases.json" for name in ("unet/fp16", "vae_decoder")]
    assert commands("model.onnx", *manifests) == ["onnxproof replay 'my out/failing_cases'"]
    assert commands("model.onnx") == []
