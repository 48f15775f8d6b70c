import copy
import hashlib
import shutil
import subprocess
import sys

import pytest
import torch

import onnxproof
from onnxproof import AtolError, OnnxproofError, Report


def test_a_failed_export_is_set_aside_and_the_callers_model_is_untouched(qa_model, tmp_path):
    model = copy.deepcopy(qa_model).half().train()
    weights = copy.deepcopy(model.state_dict())
    with pytest.raises(AtolError) as raised:
        onnxproof.export(model, tmp_path / "out", atol=1e-12, budget=0)
    assert [path.name for path in tmp_path.iterdir()] == ["out.failed"]
    assert raised.value.report.folder == str(tmp_path / "out.failed")
    assert Report.load(tmp_path / "out.failed" / "onnxproof.json").verdict == "fail"
    assert all(module.training for module in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_the_report_holds_the_hash_of_every_file(qa_export):
    files = [path for path in qa_export.iterdir() if path.name != "onnxproof.json"]
    recorded = {record.path: record.sha256 for record in Report.load(qa_export / "onnxproof.json").files}
    assert recorded == {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def test_overwrite_is_asked_for_before_the_model_is_looked_at(qa_export):
    with pytest.raises(OnnxproofError, match="--overwrite"):
        onnxproof.export(qa_export / "no such checkpoint", qa_export)


def test_an_unguarded_script_exports_into_the_checkpoints_own_folder(qa_checkpoint, tmp_path):
    folder = shutil.copytree(qa_checkpoint, tmp_path / "checkpoint")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    script = tmp_path / "script.py"
    script.write_text("import onnxproof\nprint('start')\nprint(onnxproof.export('checkpoint', 'checkpoint').verdict)")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.stdout, result.stderr) == ("start\npass\n", "")
    assert {path: path.read_bytes() for path in before} == before
    assert {path.name for path in set(folder.iterdir()) - set(before)} == {
        "model.onnx",
        "onnxproof.json",
        "tokenizer.json",
    }
    assert not any("real text" in each.what for each in Report.load(folder / "onnxproof.json").untested)
