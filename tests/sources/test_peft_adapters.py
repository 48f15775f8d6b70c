import copy
import json

import numpy as np
import pytest
from support.library_models import edit_weights, opened, saved_bert, statuses

import onnxproof
from onnxproof import OnnxproofError, TasksManager

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
IDS = {"input_ids": np.array([[2, 7, 30, 11, 3]]), "attention_mask": np.ones((1, 5), np.int64)}


def with_lora(network, **settings):
    """With an adapter and heads that differ from the base, as after training."""
    import peft
    import torch

    model = peft.get_peft_model(network, peft.LoraConfig(r=2, **settings)).eval()
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.add_(0.2 * torch.randn_like(weight))
    return model


def logits(model, inputs=IDS):
    import torch

    return model(**{name: torch.from_numpy(array) for name, array in inputs.items()}).logits.detach()


@pytest.fixture
def classifier(tmp_path):
    """The base has no head, so the number of labels is known only from the adapter's."""
    import transformers

    base = saved_bert(tmp_path / "base")
    model = with_lora(
        transformers.BertForSequenceClassification.from_pretrained(base, num_labels=5), task_type="SEQ_CLS"
    )
    model.save_pretrained(tmp_path / "adapter")
    return model


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_folder_is_merged_into_its_base_with_its_own_head(classifier, tmp_path):
    before = (tmp_path / "base/config.json").read_bytes()

    report = onnxproof.export(tmp_path / "adapter", tmp_path / "out")

    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["architectures"], len(config["id2label"])) == (["BertForSequenceClassification"], 5)
    assert {file.path for file in report.files} == {"config.json", "model.onnx", "tokenizer.json", "vocab.txt"}
    assert "unmerged" in report.model.reference
    assert statuses(report)["real_sample"] == "agreed"
    assert b"lora" not in (tmp_path / "out/model.onnx").read_bytes()
    assert (tmp_path / "base/config.json").read_bytes() == before
    assert onnxproof.verify(classifier, tmp_path / "out", budget=0).verdict == "pass"


def test_a_loaded_generative_model_exports_with_its_cache_and_is_left_unmerged(tmp_path):
    import torch
    from support.tiny_models import tiny_model

    model = with_lora(tiny_model("text-generation"), task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"])
    weights = copy.deepcopy(model.state_dict())

    report = onnxproof.export(model, tmp_path / "out", budget=0)

    assert any(len(case.steps) > 1 and case.status == "agreed" for case in report.cases)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


def test_added_tokens_and_a_task_from_the_base_class(tmp_path):
    from support.tiny_models import tiny_model

    network = tiny_model("text-generation")
    network.save_pretrained(tmp_path / "base")
    network.resize_token_embeddings(104, mean_resizing=False)
    model = with_lora(network, target_modules=["q_proj"], use_dora=True)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    edit_config(tmp_path / "adapter", base_model_name_or_path="./base")
    inputs = IDS | {"input_ids": np.array([[2, 103, 30, 100, 3]])}

    original = opened(tmp_path / "adapter", tmp_path)

    assert original.describe().signature.task == "text-generation"
    for each in (original.for_export(), original):
        np.testing.assert_allclose(each.try_inputs(inputs)["logits"], logits(model, inputs), atol=1e-4)


def test_an_adapter_on_a_sentence_embedder(tmp_path):
    import peft
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(saved_bert(tmp_path / "base")), device="cpu", local_files_only=True)
    model.add_adapter(peft.LoraConfig(r=2, task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    model.save(str(tmp_path / "adapter"), create_model_card=False)
    inputs = {name: model.preprocess(["a text"])[name].numpy() for name in IDS}

    merged = opened(tmp_path / "adapter", tmp_path).for_export()

    np.testing.assert_allclose(merged.try_inputs(inputs)["sentence_embedding"], model.encode(["a text"]), atol=1e-5)


def test_the_tasks_manager_returns_the_peft_model(classifier, tmp_path):
    np.testing.assert_allclose(
        logits(TasksManager.get_model_from_task("auto", tmp_path / "adapter")), logits(classifier)
    )


@pytest.mark.parametrize(
    ("dropped", "changes", "message"),
    [
        (["value.lora_B.weight"], {}, r"lacks weights.*value\.lora_B\.weight"),
        (["classifier.bias"], {}, r"lacks weights.*classifier\.bias"),
        ([], {"bias": "all"}, r"lacks weights.*LayerNorm\.bias"),
        ([], {"target_modules": ["query"]}, r"nothing in its base would use.*value\.lora_A"),
        ([], {"r": 3}, r"another shape.*query\.lora_A"),
        ([], {"peft_type": "PREFIX_TUNING", "num_virtual_tokens": 4}, r"PREFIX_TUNING, which cannot be merged"),
        ([], {"alora_invocation_tokens": [5]}, r"activated LoRA, which cannot be merged"),
        ([], {"base_model_name_or_path": None}, r"names no base"),
    ],
)
def test_every_key_is_accounted_for(classifier, tmp_path, dropped, changes, message):
    edit_weights(tmp_path / "adapter/adapter_model.safetensors", drop=dropped)
    edit_config(tmp_path / "adapter", **changes)

    with pytest.raises(OnnxproofError, match=message):
        opened(tmp_path / "adapter", tmp_path)


def test_a_weight_that_neither_has_is_refused(classifier, tmp_path):
    edit_weights(tmp_path / "base/model.safetensors", drop=["self.query.weight"])

    with pytest.raises(OnnxproofError, match=r"would be random: \S+query\.base_layer\.weight\. "):
        opened(tmp_path / "adapter", tmp_path)
