import json

from detection.checkpoint_folders import write

from onnxproof.targets.hub import complete_for_transformers_js


def test_settings_for_other_graphs_are_dropped(tmp_path):
    inherited = {"dtype": "q4", "kv_cache_dtype": "float16", "use_external_data_format": {"model.onnx": 3}}
    complete_for_transformers_js(write(tmp_path, {"config.json": {"a": 1, "transformers.js_config": inherited}}))
    assert json.loads((tmp_path / "config.json").read_text()) == {"a": 1}


def test_the_data_files_of_other_variants_stay_listed(tmp_path):
    listed = {"use_external_data_format": {"model_q4.onnx": 2, "model_w8.onnx": 1}}
    write(tmp_path, {"config.json": {"transformers.js_config": listed}, "onnx/model_w8.onnx": b""})
    complete_for_transformers_js(tmp_path)
    written = json.loads((tmp_path / "config.json").read_text())["transformers.js_config"]
    assert written == {"use_external_data_format": {"model_q4.onnx": 2}}
