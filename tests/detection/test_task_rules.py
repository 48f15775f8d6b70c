import pytest
from detection.checkpoint_folders import CUSTOM, PLAIN, write

from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.tasks import TASKS
from onnxproof.detection.detect import detect_checkpoint
from onnxproof.detection.task import task_of_class


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("GPT2LMHeadModel", "text-generation"),
        ("T5ForConditionalGeneration", "text2text-generation"),
        ("BartForConditionalGeneration", "text2text-generation"),
        ("WhisperForConditionalGeneration", "automatic-speech-recognition"),
        ("MarianMTModel", "text2text-generation"),
        ("VisionEncoderDecoderModel", "image-to-text"),
        ("Wav2Vec2ForSequenceClassification", "audio-classification"),
        ("TFBertForSequenceClassification", "text-classification"),
        ("CLIPModel", "zero-shot-image-classification"),
        ("CLIPVisionModel", "feature-extraction"),
        ("OwlViTForObjectDetection", "zero-shot-object-detection"),
        ("DetrForSegmentation", "image-segmentation"),
        ("RoFormerModel", "feature-extraction"),
        ("T5EncoderModel", "feature-extraction"),
        ("WavLMForXVector", "audio-xvector"),
        ("SamModel", "mask-generation"),
        ("LayoutLMForQuestionAnswering", "document-question-answering"),
        ("ViltForQuestionAnswering", "visual-question-answering"),
        ("PatchTSTForPrediction", "time-series-forecasting"),
        ("BertForNextSentencePrediction", None),
        ("MusicgenForConditionalGeneration", None),
    ],
)
def test_known_classes(name, task):
    assert task_of_class(name, {}) == task


def test_custom_classes_go_by_their_auto_class(tmp_path):
    assert detect_checkpoint(write(tmp_path, CUSTOM), HubOptions()).task == "fill-mask"


@pytest.mark.parametrize("architectures", [None, [], [3], {"a": 1}, ["BertForNextSentencePrediction"]])
def test_an_unknown_task_is_left_open(tmp_path, architectures):
    found = detect_checkpoint(write(tmp_path, PLAIN | {"config.json": {"architectures": architectures}}), HubOptions())
    assert found.task is None
    assert "--task" in found.evidence[-1].reason


def classes_by_task():
    """{(model type, class name): the tasks whose auto classes load it}, by transformers' own tables."""
    import transformers

    served = {}
    for task, row in TASKS.items():
        for auto in row.auto_classes:
            for model_type, names in getattr(transformers, auto)._model_mapping._model_mapping.items():
                for name in [names] if isinstance(names, str) else names:
                    served.setdefault((model_type, name), set()).add(task)
    return served


def default_config(model_type):
    from transformers import CONFIG_MAPPING

    try:
        return CONFIG_MAPPING[model_type]().to_dict()
    except Exception:  # some configs have no defaults, or need another package
        return None


def test_rules_agree_with_the_auto_mappings_of_transformers():
    served = classes_by_task()
    tasks_of = {}
    for (_, name), tasks in served.items():
        tasks_of.setdefault(name, set()).update(tasks)
    wrong, unknown = {}, set()
    for model_type, name in served:
        config = default_config(model_type) if name.endswith("ForConditionalGeneration") else {}
        if config is None:
            continue
        task = task_of_class(name, config)
        if task is None:
            unknown.add(name)
        elif task not in tasks_of[name]:
            wrong[name] = (task, tasks_of[name])
    wrong.pop("Mistral4ForCausalLM", None)  # a text model that transformers lists only under image-text-to-text
    assert wrong == {}
    assert len(unknown) < len(served) / 50, sorted(unknown)
