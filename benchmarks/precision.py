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
from onnxproof.cases.given import GivenInputs
from onnxproof.core.options import LoadOptions, Precision, Variant
from onnxproof.core.report import Check
from onnxproof.core.text import silent
from onnxproof.graphs.candidate import bind_candidate
from onnxproof.passes.table import rewrite
from onnxproof.runtimes.registry import RunOptions
from onnxproof.sources.opening import obtain, open_network, source_of_model
from onnxproof.targets.discovery import find_bundle
from onnxproof.verifier.check import LiveBaseline, Suites, check_bundle
from onnxproof.verifier.overflows import peaks_on_cases
from onnxproof.verifier.settings import CheckOptions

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
        for variant, fault, check in _trials(model, arguments.variants):
            cells = model.rpartition("/")[2], variant, fault, check.verdict, _figures(check)
            print("|", " | ".join(cells), "|", flush=True)


def _trials(model: str, variants: list[str]) -> Iterator[tuple[str, str, Check]]:
    """One loaded original serves every graph, which the public functions would load again each time."""
    folder, load = _EXPORTS / model.rpartition("/")[2], LoadOptions()
    if not folder.exists():
        onnxproof.export(model, folder, budget=0)
    float32 = find_bundle(folder)
    (network,) = source_of_model(model, obtain(model, load, silent), load, GivenInputs().read()).networks
    with open_network(network) as original, tempfile.TemporaryDirectory() as scratch:
        suites, signature = Suites(original, CheckOptions(budget=0)), original.description.signature
        float32 = replace(float32, sets=float32.sets[:1])  # the merged decoder is the same again
        candidate = bind_candidate(float32, signature)

        def checked(precision: Precision) -> Check:
            baseline = LiveBaseline(suites, signature, precision)
            return check_bundle(find_bundle(Path(scratch)), baseline, RunOptions(), original.scratch, silent).check

        path = Path(scratch, float32.paths[0].name)  # of an encoder-decoder, the encoder
        for name in variants:
            precision = VARIANTS[name].precision
            peaks = (
                peaks_on_cases(suites.start(candidate.signature), candidate, original.scratch) if name == "fp16" else {}
            )
            for source in float32.paths:
                rewrite(Path(scratch), name, source, Path(scratch, source.name), peaks.get(source, {}))
            yield name, "none", checked(precision)
            graph = onnx.load(path)
            if (tensor := _middle_scale(graph, name)) is None:
                continue
            sound = onnx.numpy_helper.to_array(tensor)
            for fault, change in (_GROSS if VARIANTS[name].quantize else _SUBTLE).items():
                tensor.CopyFrom(onnx.numpy_helper.from_array(change(sound).astype(sound.dtype), tensor.name))
                onnx.save(graph, path)
                yield name, fault, checked(precision)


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


def _figures(check: Check) -> str:
    measured = [each for case in check.cases for each in case.measurements if each.error is not None]
    if noisy := [each for each in measured if each.noise]:
        ratio = max((each.error or 0) / (each.noise or np.inf) for each in noisy)
        return f"error over noise {ratio:.2g}, noise up to {max(each.noise or 0 for each in noisy):.1e}"
    worst: dict[str, float] = {}
    for each in check.agreement:
        worst[each.metric] = (max if each.metric in ("kl", "error") else min)(
            each.value, worst.get(each.metric, each.value)
        )
    worst["error"] = max([worst.pop("error", 0), *(each.error or 0 for each in measured)])
    return ", ".join(f"{name} {value:.{5 if name == 'cosine' else 3}g}" for name, value in worst.items())


if __name__ == "__main__":
    main()
