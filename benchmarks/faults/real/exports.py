"""Sound folders, each made once by onnxproof or by another tool, and kept."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

import onnxproof

from ..peer import Optimum
from ..workspace import Workspace, completed, not_copied
from . import originals, quantisers
from .originals import Original

PEERS = Path(__file__).parents[3] / ".peers"


@dataclass(frozen=True)
class Export:
    """`write` is given the cache and the folder to fill. `graph` is the file that most edits are made in."""

    original: Original
    tool: str
    write: Callable[[Path, Path], object]
    graph: str = "model.onnx"
    quantised: bool = False

    @property
    def name(self) -> str:
        return f"{self.original.name}_by_{self.tool}"

    def folder(self, cache: Path) -> Path:
        folder = cache / "exports" / self.name
        if not folder.exists():
            with completed(folder) as staging:
                self.write(cache, staging)
        return folder

    def copy(self, cache: Path, target: Path) -> None:
        """Graphs are hard links. External data is not, since onnx refuses a file that has two names."""

        def link_or_copy(source: str, copy: str) -> None:
            (os.link if source.endswith(".onnx") else shutil.copyfile)(source, copy)

        shutil.copytree(self.folder(cache), target, copy_function=link_or_copy, ignore=not_copied)


def by_onnxproof(original: Original, graph: str = "model.onnx", **options: Any) -> Export:
    def write(cache: Path, folder: Path) -> None:
        onnxproof.export(original.argument(cache), folder, verify=False, **options)

    return Export(original, "onnxproof", write, graph)


def by_optimum(original: Original, task: str, library: str = "transformers") -> Export:
    def write(cache: Path, folder: Path) -> None:
        optimum = Optimum(PEERS / "optimum" / "bin" / "python", Workspace(cache))
        optimum.publish(original.argument(cache), task, library, folder)

    return Export(original, "optimum", write)


def by_genai(original: Original) -> Export:
    def write(cache: Path, folder: Path) -> None:
        builder = PEERS / "genai" / "onnxruntime_genai" / "models" / "builder.py"
        options = ["-i", original.files(cache), "-o", folder, "-p", "fp32", "-e", "cpu", "-c", cache / "genai"]
        command = [sys.executable, builder, *options, "--extra_options", "hf_token=false"]
        with (cache / "genai.log").open("w") as log:
            subprocess.run(command, stdout=log, stderr=log, check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})

    return Export(original, "genai", write)


def by_xenova(graph: str, quantised: bool = False) -> Export:
    def write(cache: Path, folder: Path) -> None:
        snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "*.txt", graph], local_dir=folder)
        shutil.rmtree(folder / ".cache")

    return Export(originals.MINILM, "xenova_int8" if quantised else "xenova", write, graph, quantised)


def quantised_by(quantiser: Callable[[Path, Path], None], source: Export) -> Export:
    def write(cache: Path, folder: Path) -> None:
        source.copy(cache, folder)
        (folder / source.graph).unlink()
        quantiser(source.folder(cache) / source.graph, folder / source.graph)

    return Export(source.original, f"{source.tool}_{quantiser.__name__}", write, source.graph, quantised=True)


MINILM = by_onnxproof(originals.MINILM)
RERANKER = by_onnxproof(originals.RERANKER)
SST2 = by_onnxproof(originals.SST2)
RESNET = by_onnxproof(originals.RESNET)
DINOV2 = by_onnxproof(originals.DINOV2)
DISTILGPT2 = by_onnxproof(originals.DISTILGPT2)
WHISPER = by_onnxproof(originals.WHISPER, "decoder_with_past_model.onnx")
SMOLLM2 = by_onnxproof(originals.SMOLLM2)
SMOLLM2_WINDOW = by_onnxproof(originals.SMOLLM2_WINDOW)
SMOLLM2_LONGROPE = by_onnxproof(originals.SMOLLM2_LONGROPE)
SMOLLM2_ENCODER = by_onnxproof(originals.SMOLLM2_ENCODER, task="feature-extraction")

OPTIMUM_RERANKER = by_optimum(originals.RERANKER, "text-classification")
OPTIMUM_SST2 = by_optimum(originals.SST2, "text-classification")
OPTIMUM_RESNET = by_optimum(originals.RESNET, "image-classification", "timm")
OPTIMUM_DISTILGPT2 = by_optimum(originals.DISTILGPT2, "text-generation-with-past")
GENAI_SMOLLM2 = by_genai(originals.SMOLLM2)
XENOVA = by_xenova("onnx/model.onnx")
XENOVA_INT8 = by_xenova("onnx/model_quantized.onnx", quantised=True)

MINILM_INT8 = quantised_by(quantisers.int8, MINILM)
MINILM_UINT8 = quantised_by(quantisers.uint8, MINILM)
MINILM_QDQ = quantised_by(quantisers.qdq, MINILM)
MINILM_Q4 = quantised_by(quantisers.q4, MINILM)
OPTIMUM_SST2_INT8 = quantised_by(quantisers.int8, OPTIMUM_SST2)
OPTIMUM_SST2_Q4 = quantised_by(quantisers.q4, OPTIMUM_SST2)
