"""The names of a model's classes, and how clients turn its logits into their scores."""

import re
from typing import Any

from onnxproof.core.signature import Signature
from onnxproof.side_files.comparison import Comparison, Subject, attempt
from onnxproof.side_files.folder import CONFIG, SideFolder

_WITH_LABELS = re.compile(r"(?!zero-shot).*(classification|object-detection|segmentation|visual-question-answering)")


def _labels(folder: SideFolder) -> dict[int, str]:
    config = folder.json(CONFIG)
    names = config.get("label_names") or config.get("id2label") or {}
    return {int(index): name for index, name in (enumerate(names) if isinstance(names, list) else names.items())}


def _scoring(folder: SideFolder) -> dict[str, Any]:
    """A pipeline applies a sigmoid, a softmax or nothing, as `problem_type` says."""
    stated = folder.json(CONFIG).get("problem_type")
    return {"problem_type": None if stated == "single_label_classification" else stated}


def _compare(comparison: Comparison) -> str | None:
    expected, actual = comparison.both(CONFIG, _labels)
    comparison.require_settings(CONFIG, *comparison.both(CONFIG, _scoring))
    if all(name == f"LABEL_{index}" for index, name in expected.items()):
        return "the original gives them no names"
    comparison.require_settings(CONFIG, {"id2label": expected}, {"id2label": actual or None})
    # Zero-shot classification looks its class up by name. Many checkpoints' own table is stale, or has strings.
    own, stated = comparison.both(CONFIG, lambda folder: dict(folder.json(CONFIG).get("label2id") or {}))
    indices = {name: index for index, name in expected.items()}
    named = {(name, str(index)) for name, index in (*own.items(), *((x, n) for n, x in expected.items()))}
    if wrong := [name for name, index in stated.items() if name in indices and (name, str(index)) not in named]:
        wanted, found = ({"label2id": {wrong[0]: each[wrong[0]]}} for each in (indices, stated))
        comparison.require_settings(CONFIG, wanted, found)
    return f"all {len(expected):,}"


def _is_held(folder: SideFolder) -> bool:
    """A model's config that names no labels has those that transformers makes up."""
    return "model_type" in folder.json(CONFIG) or bool(attempt(_labels, folder))


def _has_classes(signature: Signature) -> bool:
    if signature.task is None:
        return signature.decoding is None and any(output.name == "logits" for output in signature.outputs)
    return _WITH_LABELS.fullmatch(signature.task) is not None


LABELS = Subject("the labels", re.compile(r"config\.json"), _is_held, _compare, _has_classes)
