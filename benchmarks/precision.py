"""What sound and broken variants of published models reach under each rule. The default limits come from here.

Usage: python benchmarks/precision.py [MODEL ...] [--variants NAME ...]
"""

import argparse
import logging
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import onnxproof
from onnxproof.core.options import LoadOptions
from onnxproof.core.precision import Variant
from onnxproof.core.progress import silent
from onnxproof.graphs.candidate import bind_candidate
from onnxproof.graphs.graph_file import read_graph
from onnxproof.graphs.layout import find_layout
from onnxproof.passes.rewriting import rewrite
from onnxproof.verifier.settings import CheckOptions
from onnxproof.verifier.tally import Outcome
from onnxproof.workflows.checking import Checker
from onnxproof.workflows.originals import obtain, open_original
from onnxproof.workflows.overflows import peaks_on_cases

MODELS = (
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "facebook/dinov2-small",
    "google/vit-base-patch16-224",
    "timm/resnet18.a1_in1k",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
)
VARIANTS = {
    "fp16": Variant(dtype="fp16"),
    "int8": Variant(quantize="int8"),
    "q4": Variant(quantize="q4"),
    "O3": Variant(optimize="O3"),
}
Change = Callable[[NDArray[Any]], NDArray[Any]]
# What is done to one matrix of a middle layer, or to its scales.
_SUBTLE: dict[str, Change] = {"one matrix x 1.1": lambda values: values * 1.1}
_GROSS: dict[str, Change] = {
    "one scale x 2": lambda values: values * 2,
    "one scale x 8": lambda values: values * 8,
}
_FIRST_MATRICES = ("lin1", "intermediate.dense", "intermediate_dense", "c_fc", "fc1", ".wi.", ".conv1.")
_EXPORTS = Path("build/precision")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--variants", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # the quantisers remark on every tensor
    print("| Model | Variant | Fault | Verdict | Figures |\n|---|---|---|---|---|")
    for model in arguments.models:
        for variant, fault, outcome in _trials(model, arguments.variants):
            cells = model.rpartition("/")[2], variant, fault, outcome.verdict, _figures(outcome)
            print("|", " | ".join(cells), "|", flush=True)


def _trials(model: str, variants: list[str]) -> Iterator[tuple[str, str, Outcome]]:
    """One loaded original serves every graph, which the public functions would load again each time."""
    folder, load = _EXPORTS / model.rpartition("/")[2], LoadOptions()
    if not folder.exists():
        onnxproof.export(model, folder, budget=0)
    float32 = find_layout(folder)
    with open_original(model, obtain(model, load, silent), load) as original, tempfile.TemporaryDirectory() as scratch:
        checker, signature = Checker(original, CheckOptions(budget=0), silent), original.description.signature
        float32 = replace(float32, chains=float32.chains[:1])  # the merged decoder is the same again
        candidate = bind_candidate(float32, list(map(read_graph, float32.paths)), signature)
        path = Path(scratch, float32.paths[0].name)  # of an encoder-decoder, the encoder
        for name in variants:
            precision = VARIANTS[name].precision
            peaks = peaks_on_cases(checker.prepare(candidate.signature), candidate) if name == "fp16" else {}
            for source in float32.paths:
                rewrite(Path(scratch), name, source, Path(scratch, source.name), peaks.get(source, {}))
            layout = find_layout(Path(scratch))
            yield name, "none", checker.check(layout, signature, precision=precision)
            graph = onnx.load(path)
            if (tensor := _middle_scale(graph, name)) is None:
                continue
            sound = onnx.numpy_helper.to_array(tensor)
            for fault, change in (_GROSS if VARIANTS[name].quantize else _SUBTLE).items():
                tensor.CopyFrom(onnx.numpy_helper.from_array(change(sound).astype(sound.dtype), tensor.name))
                onnx.save(graph, path)
                yield name, fault, checker.check(layout, signature, precision=precision)


def _middle_scale(model: onnx.ModelProto, variant: str) -> onnx.TensorProto | None:
    """The scales of a feed-forward block's first matrix halfway through the model, or that matrix itself."""
    ending = {"int8": "_scale", "q4": "_scales"}.get(variant)
    tensors = {each.name: each for each in model.graph.initializer}
    in_order = [tensors[name] for node in model.graph.node for name in node.input if name in tensors]
    found = [
        each
        for each in in_order
        if any(part in each.name for part in _FIRST_MATRICES)
        and (each.name.endswith(ending) if ending else len(each.dims) >= 2)
    ]
    return found[len(found) // 2] if found else None


def _figures(outcome: Outcome) -> str:
    measured = [each for case in outcome.cases for each in case.measurements if each.error is not None]
    if noisy := [each for each in measured if each.noise]:
        ratio = max((each.error or 0) / (each.noise or np.inf) for each in noisy)
        return f"error over noise {ratio:.2g}, noise up to {max(each.noise or 0 for each in noisy):.1e}"
    worst: dict[str, float] = {}
    for each in outcome.agreement:
        worst[each.metric] = (max if each.metric in ("kl", "error") else min)(
            each.value, worst.get(each.metric, each.value)
        )
    worst["error"] = max([worst.pop("error", 0), *(each.error or 0 for each in measured)])
    return ", ".join(f"{name} {value:.{5 if name == 'cosine' else 3}g}" for name, value in worst.items())


if __name__ == "__main__":
    main()
