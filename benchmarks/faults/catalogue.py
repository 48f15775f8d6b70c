"""Every subject, and the choice of some."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from .models import MODELS
from .planted import FAULTS
from .subjects import Export, Subject

_MODELS_BY_EXPORTER = {
    "onnxproof": list(MODELS),
    "optimum": [name for name, model in MODELS.items() if model.optimum_task],
    "torchscript": ["bert", "distilbert", "vit", "resnet", "wav2vec2"],
    "dynamo": ["bert", "resnet", "gpt2"],
    "transformers": ["distilbert", "vit"],
    "ort_optimiser": ["bert", "resnet", "wav2vec2", "mistral", "distilbert-sst2"],
    "external_data": ["gpt2"],
}
EXPORTS = [Export(exporter, model) for exporter, names in _MODELS_BY_EXPORTER.items() for model in names]
SUBJECTS: dict[str, Subject] = {subject.name: subject for subject in (*FAULTS, *EXPORTS)}


def select(patterns: Sequence[str], *, published: bool, optimum: bool) -> list[Subject]:
    """The subjects whose name or model matches a pattern."""
    return [
        subject
        for subject in SUBJECTS.values()
        if any(fnmatchcase(name, pattern) for pattern in patterns for name in (subject.name, subject.model))
        and (published or not MODELS[subject.model].hub_id)
        and (optimum or not (isinstance(subject, Export) and subject.exporter == "optimum"))
    ]
