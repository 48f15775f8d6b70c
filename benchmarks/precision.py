"""Exports published models with `--quantize` and no other flag, and holds each to its size, quality or speed.

Usage: python -m benchmarks.precision [NAME ...] [--write]. Exits with 1 if a row misses. Run nothing beside it.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import onnxproof
from benchmarks.publishing import machine, table, write_between_markers
from onnxproof.core.report import Check, Report
from onnxproof.graphs.graph_file import read_graph
from onnxproof.runtimes.onnx_runtime import cpu_features
from onnxproof.runtimes.providers import imported_onnxruntime

_PROSE_TOPICS, _PROSE_TOKENS = ("objects", "naming", "exceptions", "callable-types"), 384
_TIMED_RUNS = 40
_MARKERS = "<!-- precision:start -->", "<!-- precision:end -->"
_COLUMNS = ("Model", "Recipe", "Top-1", "Mean KL", "Cosine", "Search rounds", "More bits", "MB", "Also")

# A figure in words, and whether it is good enough.
Goal = Callable[[Report, Path], tuple[str, bool]]


def at_most_mb(most: int) -> Goal:
    return lambda report, _: (_size(report), report.checks[-1].bytes <= most * 1e6)


def share_of_float32(report: Report, _: Path) -> tuple[str, bool]:
    return _size(report), report.checks[-1].bytes <= 0.4 * report.checks[0].bytes


def _size(report: Report) -> str:
    return f"{report.checks[-1].bytes / report.checks[0].bytes:.2f} of float32's size"


def faster_than_float32(report: Report, _: Path) -> tuple[str, bool]:
    ratio = (report.checks[-1].latency_ms or np.inf) / (report.checks[0].latency_ms or 1)
    return f"{ratio:.2f} of float32's time", ratio < 1


def kl_on_prose(report: Report, folder: Path) -> tuple[str, bool]:
    """On passages of Python's language reference, against PyTorch."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(report.model.source, dtype=torch.float32)
    tokenizer, path = AutoTokenizer.from_pretrained(report.model.source), folder / "model.onnx"
    session, divergences = imported_onnxruntime().InferenceSession(path), []
    caches = {port.name: port.shape or () for port in read_graph(path).inputs if port.name.startswith("past")}
    for topic in _PROSE_TOPICS:
        ids = np.array([tokenizer.encode(" ".join(topics[topic].split()))[:_PROSE_TOKENS]])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        feeds |= {name: np.zeros((1, shape[1], 0, shape[3]), np.float32) for name, shape in caches.items()}
        with torch.no_grad():
            theirs = model(torch.from_numpy(ids)).logits[0].log_softmax(1)
        ours = torch.from_numpy(session.run(["logits"], feeds)[0][0]).log_softmax(1)
        divergences += (theirs.exp() * (theirs - ours)).sum(1).tolist()
    mean = statistics.mean(divergences)
    return f"KL {mean:.3f} on {len(divergences):,} tokens of other prose", mean <= 0.08


def as_fast_as_quantize_dynamic(report: Report, folder: Path) -> tuple[str, bool]:
    """On 2 x 128 tokens, in turns, against ONNX Runtime's quantiser with its signed weights."""
    onnxruntime = imported_onnxruntime()
    from onnxruntime.quantization import quantize_dynamic

    onnxproof.export(report.model.source, folder / "float32", budget=0)
    quantize_dynamic(folder / "float32" / "model.onnx", folder / "peer.onnx")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or each would slow the other
    sessions = [onnxruntime.InferenceSession(folder / name, options) for name in ("model.onnx", "peer.onnx")]
    ids = np.random.default_rng(0).integers(1000, 20000, (2, 128))
    seconds: list[list[float]] = [[], []]
    for _ in range(_TIMED_RUNS):
        for session, times in zip(sessions, seconds, strict=True):
            start = time.perf_counter()
            session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
            times.append(time.perf_counter() - start)
    ratio = statistics.median(seconds[0]) / statistics.median(seconds[1])
    return f"{ratio:.2f} of `quantize_dynamic`'s time", ratio <= 1.15


@dataclass(frozen=True)
class Work:
    model: str
    quantize: str
    goals: tuple[Goal, ...]

    @property
    def name(self) -> str:
        return f"{self.model.rpartition('/')[2]}:{self.quantize}"


WORK = (
    Work("HuggingFaceTB/SmolLM2-135M-Instruct", "q4", (at_most_mb(115), kl_on_prose)),
    Work("HuggingFaceTB/SmolLM2-135M-Instruct", "int8", (share_of_float32,)),
    Work("google-t5/t5-small", "int8", (share_of_float32,)),
    Work("openai/whisper-tiny", "int8", (share_of_float32,)),
    Work("facebook/wav2vec2-base-960h", "int8", (share_of_float32,)),
    Work("sentence-transformers/all-mpnet-base-v2", "int8", (at_most_mb(135),)),
    Work("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "int8", (as_fast_as_quantize_dynamic,)),
    Work("microsoft/resnet-50", "int8-static", (faster_than_float32,)),
)


@dataclass(frozen=True)
class Result:
    """`figures` is empty if the export did not pass. `misses` has its error, or the goals that it missed."""

    work: Work
    figures: tuple[str, ...]
    misses: tuple[str, ...]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of rows' names, such as t5 or q4")
    parser.add_argument("--write", action="store_true", help="put the results into docs/benchmarks.md")
    options = parser.parse_args()
    if options.write and options.names:
        parser.error("--write publishes every row. Leave out the names.")
    logging.disable(logging.WARNING)  # ONNX Runtime's quantiser remarks on every tensor
    chosen = [each for each in WORK if not options.names or any(name in each.name for name in options.names)]
    results = [_measure(work) for work in chosen]
    print(summary(results))
    if options.write:
        publish(results)
    return int(any(result.misses for result in results))


def publish(results: list[Result]) -> None:
    write_between_markers(_MARKERS, summary(results))


def summary(results: list[Result]) -> str:
    rows = [(*each.work.name.split(":"), *each.figures) for each in results if each.figures]
    sections = [
        f"Measured on {machine()}; processor features: {cpu_features()}. Every row passes.",
        table(_COLUMNS, rows),
    ]
    if misses := [(each.work.name, miss) for each in results for miss in each.misses]:
        sections.append(table(("Falls short", "How"), misses))
    return "\n\n".join(sections)


def _measure(work: Work) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        folder, start = Path(scratch, "export"), time.perf_counter()
        try:
            report = onnxproof.export(work.model, folder, quantize=work.quantize)
        except onnxproof.OnnxproofError as error:
            print(f"{work.name}: {error}", flush=True)
            return Result(work, (), (str(error),))
        seconds, check = time.perf_counter() - start, report.checks[-1]
        goals = [goal(report, folder) for goal in work.goals]
    assert check.compression
    layers = check.compression.layers
    spared = sum(each.values for each in layers if each.why == "sensitive") / sum(each.values for each in layers)
    also = ", ".join(text if is_met else f"{text} (missed)" for text, is_met in goals)
    figures = (*_agreement(check), str(check.compression.rounds), f"{spared:.0%}", f"{check.bytes / 1e6:.0f}")
    print(f"{work.name}: {check.verdict} in {seconds:.0f} s; {' '.join(figures)}; {also}", flush=True)
    return Result(
        work,
        (*figures, "; ".join(text for text, _ in goals)),
        tuple(f"Missed: {text}" for text, is_met in goals if not is_met),
    )


def _agreement(check: Check) -> list[str]:
    """The worst output's top-1, KL and cosine."""
    worst = []
    for metric, pick in (("top1", min), ("kl", max), ("cosine", min)):
        values = [each.value for each in check.agreement if each.metric == metric]
        worst.append(f"{pick(values):.3f}" if values else "-")
    return worst


if __name__ == "__main__":
    sys.exit(main())
