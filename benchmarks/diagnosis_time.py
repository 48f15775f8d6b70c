"""How long BERT takes to fail and be diagnosed, over how long it takes to pass. The target is at most 3."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

import onnxproof

MODEL = "google-bert/bert-base-uncased"
MODULE = "bert.encoder.layer.7.intermediate.dense"


def seconds_to_verify(folder: Path, exit_code: int, *flags: object) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "onnxproof", "verify", MODEL, folder, *flags]
    if subprocess.run(list(map(str, command)), capture_output=True).returncode != exit_code:
        raise RuntimeError(f"{command} did not end with {exit_code}")
    return time.perf_counter() - start


def scale_one_weight(path: Path) -> None:
    model = onnx.load(path)
    tensor = next(each for each in model.graph.initializer if each.name.startswith(f"{MODULE}.weight"))
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * 1.01, tensor.name))
    onnx.save(model, path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder, report = Path(scratch, "bert"), Path(scratch, "report.json")
        onnxproof.export(MODEL, folder)
        verifying = seconds_to_verify(folder, 0)
        scale_one_weight(folder / "model.onnx")
        diagnosing = seconds_to_verify(folder, 1, "--report", report)
        found = onnxproof.Report.load(report).findings[0].module
    print(
        f"Verifying: {verifying:.1f} s. Failing and diagnosing: {diagnosing:.1f} s, {diagnosing / verifying:.2f} times."
    )
    print(f"Planted in {MODULE}, found in {found}.")
    sys.exit(found != MODULE or diagnosing > 3 * verifying)
