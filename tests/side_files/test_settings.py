"""Processors, labels, generation settings, pooling stages and schedulers against the original's."""

import pytest
from support.side_folders import (
    CLASSIFIER,
    TRANSLATOR,
    added,
    assert_fault,
    changed,
    compared,
    comparison_of,
    edited_copy,
    removed,
    write,
)

from onnxproof.side_files.table import compare_pipeline_part

CONFIG, PROCESSOR, GENERATION = "config.json", "preprocessor_config.json", "generation_config.json"
GENAI, POOLING, READING = "genai_config.json", "1_Pooling/config.json", "sentence_bert_config.json"
PROMPTS, SCHEDULER = "config_sentence_transformers.json", "scheduler/scheduler_config.json"
PICTURES = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}, "image_std": [0.5] * 3}
STAGES = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Dense", "2_Dense"), ("Normalize", "3_Normalize")]
FOLDERS = {
    "vit": {
        CONFIG: {"model_type": "vit", "id2label": {"0": "cat", "1": "dog"}, "label2id": {"cat": 0, "dog": 1}},
        PROCESSOR: PICTURES,
    },
    "wav2vec2": {PROCESSOR: {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000}},
    "timm": {CONFIG: {"architecture": "resnet18", "label_names": ["a", "b"], "pretrained_cfg": {"crop_pct": 0.95}}},
    "t5": {
        CONFIG: {"model_type": "t5", "decoder_start_token_id": 0},
        GENERATION: {"eos_token_id": [1, 7], "decoder_start_token_id": 0, "suppress_tokens": list(range(10, 20))},
    },
    "old t5": {CONFIG: {"model_type": "t5", "decoder_start_token_id": 0}},
    "embedder": {
        "modules.json": [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in STAGES],
        POOLING: {"word_embedding_dimension": 4, "pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
        "2_Dense/config.json": {"in_features": 4, "activation_function": "torch.nn.modules.activation.Tanh"},
        READING: {"max_seq_length": 256, "do_lower_case": False},
        PROMPTS: {"prompts": {"query": "query: "}},
    },
    "pipeline": {
        "model_index.json": {"scheduler": ["diffusers", "DDIMScheduler"]},
        SCHEDULER: {"_class_name": "DDIMScheduler", "beta_schedule": "scaled_linear"},
        "vae/config.json": {"scaling_factor": 0.13025},
    },
}


def folder_of(name, tmp_path):
    return write(tmp_path / "original", FOLDERS[name]), TRANSLATOR if "t5" in name else CLASSIFIER


def genai(**ids):
    return added(GENAI, {"model": {"type": "t5", "pad_token_id": 1, "bos_token_id": 1} | ids})


@pytest.mark.parametrize(
    ("name", "edit", "file", "words"),
    [
        ("vit", changed(PROCESSOR, image_std=[0.5, 0.5, 0.49]), PROCESSOR, "it has image_std [0.5, 0.5, 0.49]"),
        ("vit", changed(PROCESSOR, resample=3), PROCESSOR, "resample 3 where the original has 2"),
        ("vit", changed(PROCESSOR, size={"height": 32, "width": 24}), PROCESSOR, "shape [1, 3, 32, 24]"),
        ("vit", changed(PROCESSOR, image_mean=[0.5, 0.5]), PROCESSOR, "fails on a picture of 240 x 272"),
        (
            "vit",
            added("processor_config.json", {"image_processor": PICTURES | {"do_rescale": False}}),
            "processor_config.json",
            "do_rescale False",
        ),
        ("vit", changed(CONFIG, id2label={"0": "dog", "1": "cat"}), CONFIG, "id2label[0] 'dog' where the original"),
        ("vit", changed(CONFIG, id2label=None), CONFIG, "has no id2label"),
        ("vit", changed(CONFIG, id2label=7), CONFIG, "cannot be used"),
        ("vit", changed(CONFIG, label2id={"cat": 1, "dog": 0}), CONFIG, "label2id['cat'] 1"),
        ("vit", changed(CONFIG, problem_type="multi_label_classification"), CONFIG, "problem_type"),
        ("wav2vec2", changed(PROCESSOR, do_normalize=False), PROCESSOR, "gives a sound of 1.5 s input_values up to"),
        ("wav2vec2", changed(PROCESSOR, sampling_rate=8000), PROCESSOR, "sampling_rate 8000"),
        ("timm", changed(CONFIG, pretrained_cfg={"crop_pct": 0.875}), CONFIG, "crop_pct 0.875"),
        ("timm", changed(CONFIG, label_names=["b", "a"]), CONFIG, "'b' where the original has 'a'"),
        ("t5", changed(GENERATION, eos_token_id=1), GENERATION, "eos_token_id 1 where the original has [1, 7]"),
        ("t5", changed(GENERATION, eos_token_id=None), GENERATION, "has no eos_token_id"),
        ("t5", changed(GENERATION, decoder_start_token_id=1), GENERATION, "decoder_start_token_id 1"),
        ("t5", changed(GENERATION, forced_bos_token_id=4), GENERATION, "where the original has none"),
        ("t5", changed(GENERATION, suppress_tokens=list(range(10, 19))), GENERATION, "suppress_tokens without 19"),
        ("t5", genai(eos_token_id=1), GENAI, "Set eos_token_id to [1, 7]"),
        ("t5", genai(eos_token_id=[1, 7, 9]), GENAI, "Set eos_token_id to [1, 7]"),
        ("old t5", changed(CONFIG, eos_token_id=2), CONFIG, "eos_token_id 2 where the original has 1"),
        ("old t5", added(GENERATION, {"decoder_start_token_id": 0}), GENERATION, "Set eos_token_id to 1"),
        ("embedder", changed(POOLING, pooling_mode="cls"), POOLING, "pooling_mode 'cls' where the original has 'mean'"),
        ("embedder", changed(POOLING, include_prompt=False), POOLING, "include_prompt False"),
        ("embedder", changed("modules.json", list.pop), "modules.json", "'Dense'] where the original has"),
        ("embedder", added("modules.json", "[{"), "modules.json", "not valid JSON"),
        ("embedder", added("modules.json", [{"path": ""}]), "modules.json", "'type' is missing"),
        (
            "embedder",
            changed("2_Dense/config.json", activation_function="torch.nn.Identity"),
            "2_Dense/config.json",
            "'Identity' where the original has 'Tanh'",
        ),
        ("embedder", changed(READING, max_seq_length=128), READING, "max_seq_length 128"),
        ("embedder", changed(READING, do_lower_case=True), READING, "do_lower_case True"),
        ("embedder", changed(PROMPTS, prompts={"query": "query:"}), PROMPTS, "prompts['query'] 'query:'"),
        ("embedder", changed(PROMPTS, default_prompt_name="query"), PROMPTS, "default_prompt_name 'query'"),
    ],
)
def test_a_setting_that_changes_the_answers(tmp_path, name, edit, file, words):
    original, signature = folder_of(name, tmp_path)
    assert_fault(original, tmp_path, edit, file, words, signature)


@pytest.mark.parametrize(
    ("name", "edits"),
    [
        ("vit", [added(PROCESSOR, {"feature_extractor_type": "ViTFeatureExtractor", "size": 32})]),
        ("vit", [changed(PROCESSOR, rescale_factor=0.00392157, image_processor_type="ViTImageProcessorFast")]),
        ("vit", [added("processor_config.json", {"image_processor": PICTURES}), removed(PROCESSOR)]),
        ("vit", [changed(CONFIG, label2id={"LABEL_0": 0, "dog": "1"}, problem_type="single_label_classification")]),
        ("wav2vec2", [changed(PROCESSOR, do_normalize=True, return_attention_mask=True)]),
        ("t5", [changed(GENERATION, eos_token_id=[7, 1], pad_token_id=1, begin_suppress_tokens=[])]),
        ("t5", [genai(eos_token_id=[7, 1])]),
        ("old t5", [added(GENERATION, {"eos_token_id": [1], "decoder_start_token_id": 0})]),
        ("old t5", [changed(CONFIG, eos_token_id=1)]),
        ("embedder", [added(POOLING, {"embedding_dimension": 4, "pooling_mode": "mean", "include_prompt": True})]),
        ("embedder", [added(READING, {}), added("tokenizer_config.json", {"model_max_length": 256})]),
        ("embedder", [changed(PROMPTS, prompts={"query": "query: ", "document": ""}, similarity_fn_name="cosine")]),
    ],
)
def test_another_spelling_of_the_same_behaviour(tmp_path, name, edits):
    original, signature = folder_of(name, tmp_path)
    outcome = compared(original, edited_copy(original, tmp_path, *edits), signature)
    assert (outcome.findings, outcome.untested, outcome.notes) == ([], [], [])
    assert outcome.alike


def test_sampling_defaults_get_a_note_and_a_missing_file_is_untested(tmp_path):
    original, signature = folder_of("t5", tmp_path)
    outcome = compared(original, edited_copy(original, tmp_path, changed(GENERATION, temperature=0.6)), signature)
    assert outcome.findings == []
    assert outcome.notes == [f"{GENERATION} has other defaults: temperature 0.6 where the original has 1."]
    original = edited_copy(original, tmp_path, changed(GENERATION, eos_token_id=1))
    outcome = compared(original, edited_copy(original, tmp_path, removed(GENERATION)), signature)
    assert (outcome.findings, [each.what for each in outcome.untested]) == ([], [GENERATION])


def test_a_missing_file_is_a_fault_if_generation_would_then_run_on(tmp_path):
    original, signature = folder_of("t5", tmp_path)
    [finding] = compared(original, edited_copy(original, tmp_path, removed(GENERATION)), signature).findings
    assert finding.message.startswith(
        f"{GENERATION} is missing, so the folder does not stop generating at eos_token_id 7"
    )


def test_a_dense_stages_weights_are_compared_where_the_folder_has_them(tmp_path):
    import numpy as np
    from safetensors.numpy import save_file

    def with_weights(scale, **metadata):
        weights = {"linear.weight": scale * np.eye(4, dtype=np.float32)}
        return lambda folder: save_file(weights, folder / "2_Dense/model.safetensors", metadata)

    original = edited_copy(folder_of("embedder", tmp_path)[0], tmp_path, with_weights(1))
    assert_fault(original, tmp_path, with_weights(2), "2_Dense/model.safetensors", "another linear.weight")
    assert compared(original, edited_copy(original, tmp_path, with_weights(1, saved="again"))).findings == []


@pytest.mark.parametrize(
    ("edit", "file", "words"),
    [
        (changed(SCHEDULER, prediction_type="v_prediction"), SCHEDULER, "prediction_type 'v_prediction'"),
        (changed(SCHEDULER, beta_schedule="other"), SCHEDULER, "cannot be used"),
        (changed("model_index.json", scheduler=["diffusers", "PNDMScheduler"]), "model_index.json", "'PNDMScheduler'"),
        (added("vae_decoder/config.json", {}), "vae_decoder/config.json", "scaling_factor 0.18215 where"),
        # Without thresholding, its ratio is never used.
        (changed(SCHEDULER, dynamic_thresholding_ratio=0.5, steps_offset=0, _diffusers_version="9"), None, None),
    ],
)
def test_a_pipelines_scheduler_and_scaling(tmp_path, edit, file, words):
    original, _ = folder_of("pipeline", tmp_path)
    half = added("vae_decoder/config.json", FOLDERS["pipeline"]["vae/config.json"])
    index = changed("model_index.json", vae=["diffusers", "AutoencoderKL"])
    index(original)
    comparison = comparison_of(original, edited_copy(original, tmp_path, half, edit))
    compare_pipeline_part(comparison, "unet", "unet")
    compare_pipeline_part(comparison, "vae_decoder", "vae")
    assert [(each.file, words in each.message) for each in comparison.outcome.findings] == [(file, True)] * bool(file)
