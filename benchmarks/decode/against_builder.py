"""python -m benchmarks.decode.against_builder [fp32] [q4] [--threads N] [--no-search]

Times our `--layout genai` folders against those of onnxruntime-genai's own builder, in that runtime on the CPU.
The folders are kept in build/decode/. Delete one to have it made again.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from importlib.util import find_spec
from json import dumps
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORK = Path("build/decode")
_PROMPT_TOKENS, _STEPS = 512, 64
_LIMITS = {"fp32": 1.05, "q4": 1.25}
_BUILDERS_NAMES = {"fp32": "fp32", "q4": "int4"}


def _ours(precision: str, *, search: bool) -> Path:
    """Without the search, q4 misses its limits, and so is not verified."""
    flags = [] if precision == "fp32" else ["--quantize", "q4", *([] if search else ["--no-search", "--no-verify"])]
    folder = _WORK / f"onnxproof-{precision}{'-plain' * ('--no-search' in flags)}"
    if not folder.exists():
        command = [sys.executable, "-m", "onnxproof", "export", _MODEL, folder, "--layout", "genai", *flags]
        subprocess.run(command, check=True)
    return folder


def _builders(precision: str) -> Path:
    folder, package = _WORK / f"builder-{precision}", find_spec("onnxruntime_genai")
    assert package and package.origin
    if not (folder / "genai_config.json").exists():
        source = snapshot_download(_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        options = ["-i", source, "-o", folder, "-p", _BUILDERS_NAMES[precision], "-e", "cpu", "-c", _WORK / "cache"]
        builder = Path(package.origin).parent / "models" / "builder.py"
        command = [sys.executable, builder, *options, "--extra_options", "hf_token=false"]
        with (_WORK / "builder.log").open("w") as log:
            subprocess.run(command, stdout=log, stderr=log, check=True)
    return folder


def _loaded(genai: Any, folder: Path, threads: int) -> Any:
    config = genai.Config(str(folder))
    # Threads that spin after a step would take the processor from the other side's.
    session = {"intra_op_num_threads": threads, "session.force_spinning_stop": "1"}
    config.overlay(dumps({"model": {"decoder": {"session_options": session}}}))
    return genai.Model(config)


def _decoding(genai: Any, model: Any, clock: Callable[[], float]) -> Iterator[float]:
    """The seconds up to the first token, and then those of each token after it."""
    options, length = genai.GeneratorParams(model), _PROMPT_TOKENS + _STEPS + 2
    options.set_search_options(do_sample=False, min_length=length, max_length=length)
    generator = genai.Generator(model, options)
    prompt = np.random.default_rng(0).integers(100, 40_000, _PROMPT_TOKENS, np.int32)
    for step in range(1 + _STEPS):
        start = clock()
        if not step:
            generator.append_tokens(prompt)
        generator.generate_next_token()
        yield clock() - start


def _measure(folders: Sequence[Path], threads: int, rounds: int) -> dict[str, list[tuple[float, ...]]]:
    """Pairs of times. The sides take turns at every token, so that a machine's drift slows both."""
    genai = import_module("onnxruntime_genai")
    models = [_loaded(genai, folder, threads) for folder in folders]
    clock = time.process_time if threads == 1 else time.perf_counter
    runs = [list(zip(*(_decoding(genai, model, clock) for model in models), strict=True)) for _ in range(rounds)]
    return {"prompt": [run[0] for run in runs], "step": [pair for run in runs for pair in run[1:]]}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("precisions", nargs="*", default=list(_LIMITS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--search", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args(arguments)
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    _WORK.mkdir(parents=True, exist_ok=True)
    folders = {each: (_builders(each), _ours(each, search=options.search)) for each in options.precisions}
    clock = "processor time on one thread" if options.threads == 1 else f"{options.threads} threads"
    print(f"{_MODEL}, a prompt of {_PROMPT_TOKENS} tokens, {clock}, median of {options.rounds} rounds\n")
    print("| | The builder's, ms | Ours, ms | Ratio | At most |\n|---|--:|--:|--:|--:|")
    missed = False
    for precision, pair in folders.items():
        for part, pairs in _measure(pair, options.threads, options.rounds).items():
            times = " | ".join(f"{1000 * median(each[side] for each in pairs):.1f}" for side in (0, 1))
            ratio = median(ours / theirs for theirs, ours in pairs)
            print(f"| {precision}, {part} | {times} | {ratio:.2f} | {_LIMITS[precision]:.2f} |", flush=True)
            missed |= ratio > _LIMITS[precision]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
