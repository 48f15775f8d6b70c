import pytest

from onnxproof.core.checkpoint import HubOptions
from onnxproof.detection.detect import detect_checkpoint


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", ("pt", "sentence_transformers", "feature-extraction")),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", ("pt", "sentence_transformers", "text-classification")),
        ("timm/resnet18.a1_in1k", ("pt", "timm", "image-classification")),
        ("openai/whisper-tiny", ("pt", "transformers", "automatic-speech-recognition")),
        ("Xenova/all-MiniLM-L6-v2", ("onnx", "onnx", "feature-extraction")),
    ],
)
def test_published_models(model, expected):
    found = detect_checkpoint(model, HubOptions())
    assert (found.framework, found.library, found.task) == expected
