import numpy as np
import onnx
import pytest
import torch
from support.graphs import interface, run_graph
from support.tiny_models import tiny_model

import onnxproof

B, S = "batch_size", "sequence_length"
TEXT = {name: [B, S] for name in ("input_ids", "attention_mask", "token_type_ids")}
FREE_IMAGE = {"pixel_values": [B, 3, "height", "width"]}
FIXED_IMAGE = {"pixel_values": [B, 3, 32, 32]}
TOWERS = {"input_ids": ["text_batch_size", S], "attention_mask": ["text_batch_size", S]} | FIXED_IMAGE
AUDIO = {"input_values": [B, S]}
INTERFACES = {
    "audio-classification": (AUDIO, ["logits"]),
    "automatic-speech-recognition": (AUDIO, ["logits"]),
    "depth-estimation": (FIXED_IMAGE, ["predicted_depth"]),
    "feature-extraction": (TEXT, ["last_hidden_state"]),
    "fill-mask": (TEXT, ["logits"]),
    "image-classification": (FREE_IMAGE, ["logits"]),
    "image-segmentation": (FREE_IMAGE, ["logits"]),
    "multiple-choice": ({name: [B, "num_choices", S] for name in TEXT}, ["logits"]),
    "object-detection": (FREE_IMAGE, ["logits", "pred_boxes"]),
    "question-answering": (TEXT, ["start_logits", "end_logits"]),
    "semantic-segmentation": (FREE_IMAGE, ["logits"]),
    "text-classification": (TEXT, ["logits"]),
    "token-classification": ({"input_ids": [B, S], "attention_mask": [B, S]}, ["logits"]),
    "zero-shot-image-classification": (TOWERS, ["logits_per_image", "logits_per_text", "text_embeds", "image_embeds"]),
    "zero-shot-object-detection": (TOWERS, ["logits", "pred_boxes", "text_embeds", "image_embeds"]),
}


@pytest.mark.parametrize("task", INTERFACES)
def test_a_small_model_exports_with_optimums_names_and_passes(task, tmp_path):
    report = onnxproof.export(tiny_model(task), tmp_path / "out", task=task)

    inputs, outputs = interface(tmp_path / "out/model.onnx")
    assert report.verdict == "pass"
    assert (inputs, list(outputs)) == INTERFACES[task]
    assert len(report.cases) >= 12
    onnx.checker.check_model(tmp_path / "out/model.onnx", full_check=True)


def test_the_graph_agrees_when_run_without_onnxproof(tmp_path):
    model = tiny_model("automatic-speech-recognition")
    onnxproof.export(model, tmp_path, verify=False)
    audio = torch.randn(3, 5000, generator=torch.Generator().manual_seed(0))

    logits = run_graph(tmp_path / "model.onnx", input_values=audio)["logits"]

    np.testing.assert_allclose(logits, model(audio).logits.detach(), atol=1e-4)
    formula = interface(tmp_path / "model.onnx")[1]["logits"][1]
    assert eval(formula, {S: 5000}) == logits.shape[1]
