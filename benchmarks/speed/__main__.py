"""`make bench`: whole-process cost of `onnxproof export`, with its verification, over that of `optimum-cli`."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

from huggingface_hub import snapshot_download

import onnxproof
from benchmarks.speed.measure import Cost, cost_of
from benchmarks.speed.random_llama import random_llama

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = (
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "google-bert/bert-base-uncased",
    "distilbert/distilgpt2",
    SMOLLM,
    "google-t5/t5-small",
    "openai/whisper-tiny",
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
    "facebook/wav2vec2-base-960h",
    "facebook/dinov2-small",
)
WORK = Path("build/speed")
OPTIMUM = Path(".peers/optimum/bin/optimum-cli")


def export(command: list[object]) -> Cost:
    """Into a new folder, with a graph cache of the benchmark's own, and with no earlier run's writing still pending."""
    from huggingface_hub.constants import HF_HOME

    os.sync()
    environment = os.environ | {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": str(WORK.resolve() / "cache")}
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        return cost_of([*command, Path(folder, "out")], environment)


def ours(model: object, *flags: str) -> Cost:
    return export([sys.executable, "-m", "onnxproof", "export", *flags, model])


def optimum(model: object, *flags: str) -> Cost:
    return export([OPTIMUM, "export", "onnx", *flags, "-m", model])


def held_to(what: str, ratio: float, target: float) -> bool:
    print(f"{what}: {ratio:.2f} (target: at most {target}, {'met' if ratio <= target else 'MISSED'})", flush=True)
    return ratio <= target


def published() -> bool:
    print("| Model | Optimum | Nothing cached | Ratio | Graph cached | Ratio |\n|---|--:|--:|--:|--:|--:|")
    uncached, cached = {}, {}
    shutil.rmtree(WORK / "cache", ignore_errors=True)
    for model in MODELS:
        snapshot_download(model, allow_patterns=[*onnxproof.detect(model).weights, "*.json", "*.txt", "*.model"])
        # The first run finds the cache empty, so it does all that `--no-cache` does, and then stores the graph.
        theirs, first, second = optimum(model).seconds, ours(model).seconds, ours(model).seconds
        uncached[model], cached[model] = first / theirs, second / theirs
        cells = f"{theirs:.1f} s | {first:.1f} s | {uncached[model]:.2f} | {second:.1f} s | {cached[model]:.2f}"
        print(f"| {model.partition('/')[2]} | {cells} |", flush=True)
    return all(
        [
            held_to("Geometric mean, nothing cached", geometric_mean(uncached.values()), 0.8),
            held_to("The slowest, nothing cached", max(uncached.values()), 1.1),
            held_to("Geometric mean, graph cached", geometric_mean(cached.values()), 0.6),
            held_to("SmolLM2, nothing cached", uncached[SMOLLM], 0.65),
        ]
    )


def large() -> bool:
    model = random_llama("llama-1.1B", WORK)
    mine, theirs = ours(model, "--no-cache"), optimum(model, "--task", "text-generation-with-past")
    for name, cost in (("onnxproof", mine), ("Optimum", theirs)):
        print(f"1.1 B, {name}: {cost.seconds:.1f} s, {cost.peak_bytes / 1e9:.1f} GB")
    fast = held_to("1.1 B, time", mine.seconds / theirs.seconds, 0.6)
    return held_to("1.1 B, peak anonymous memory", mine.peak_bytes / theirs.peak_bytes, 0.7) and fast


def huge() -> bool:
    cost = ours(random_llama("llama-3B", WORK), "--no-cache")
    print(f"3 B: {cost.seconds:.1f} s, {cost.peak_bytes / 1e9:.1f} GB")
    return held_to("3 B, peak anonymous memory over 24 GB", cost.peak_bytes / 24e9, 1)


def depth() -> bool:
    from onnxproof.core.options import LoadOptions
    from onnxproof.exporters.recipe import Recipe
    from onnxproof.exporters.torch.tracing import trace
    from onnxproof.sources.hf.loading import load_checkpoint

    seconds = {}
    for name in ("llama-8-layers", "llama-8-layers", "llama-80-layers"):  # the first pays for the imports
        folder = random_llama(name, WORK)
        original = load_checkpoint(onnxproof.detect(folder), LoadOptions(), folder)
        recipe = Recipe(original.describe().signature)
        start = time.perf_counter()
        trace(original, recipe, "model")
        seconds[name] = time.perf_counter() - start
    print(", ".join(f"tracing {name}: {each:.1f} s" for name, each in seconds.items()))
    return held_to("Tracing 80 layers over 8", seconds["llama-80-layers"] / seconds["llama-8-layers"], 1.3)


PARTS = {part.__name__: part for part in (published, large, huge, depth)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    WORK.mkdir(parents=True, exist_ok=True)
    results = [PARTS[name]() for name in parser.parse_args().only]
    sys.exit(not all(results))
