"""Writes what a release stores, for later releases to open. Run it once a release, with that release's code:

PYTHONPATH=RELEASE/src:tests python tests/released/write_fixtures.py tests/released/VERSION
"""

import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import transformers
from released.surface import surface
from support.command_line import run_onnxproof
from support.onnx_graphs import save_graph
from support.qa_bert import build_qa_bert, save_with_tokenizer
from support.tiny_models import randomised, t5_config
from support.tiny_pipelines import build_stable_diffusion

MANIFEST = """\
[defaults]
timeout = 600
budget = 0

[[verify]]
model = "original.onnx"
onnx = "right.onnx"
atol = { y = 1e-4 }
diagnose = false

[[verify]]
model = "original.onnx"
onnx = "wrong.onnx"

[[verify]]
model = "original.onnx"
onnx = "missing.onnx"
"""


def run(folder, arguments, exit_code=0):
    result = run_onnxproof(*arguments.split(), cwd=folder)
    assert result.returncode == exit_code, result.stdout + result.stderr


def write_batch(folder):
    folder.mkdir()
    for name, operator in {"original": "Relu", "right": "Relu", "wrong": "Abs"}.items():
        save_graph(folder / f"{name}.onnx", f"g (float[N, 4] x) => (float[N, 4] y) {{ y = {operator}(x) }}")
    (folder / "zoo.toml").write_text(MANIFEST)
    run(folder, "batch zoo.toml out --jobs 1", 1)


def write_encoder_decoder(work, kept):
    config = t5_config(vocab_size=12, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    randomised(transformers.T5ForConditionalGeneration, config).save_pretrained(work / "t5")
    run(work, "export t5 t5-onnx --budget 0 --sequence_length 4 --save-cases t5-cases")
    for name in ("t5-onnx", "t5-cases"):
        shutil.copytree(work / name, kept / name)


def write_reports(work, kept):
    model = build_qa_bert()
    save_with_tokenizer(model, work / "bert")
    run(work, "export bert bert-onnx --budget 0 --layout hub --dtype fp16 --quantize int8 --report variants.json")
    model.config.hidden_act = "relu"
    save_with_tokenizer(model, work / "relu-bert")
    run(work, "verify relu-bert bert-onnx/onnx/model.onnx --budget 0 --report diagnosed.json", 1)
    build_stable_diffusion().save_pretrained(work / "pipeline")
    run(work, "export pipeline pipeline-onnx --budget 0 --report pipeline.json")
    for name in ("variants.json", "diagnosed.json", "pipeline.json"):
        shutil.copy(work / name, kept)


def write_surface(kept):
    """One line for each function, class and command."""
    groups = []
    for group, entries in surface().items():
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        groups.append(f'"{group}": {{\n{lines}\n}}')
    (kept / "surface.json").write_text("{" + ",\n".join(groups) + "}\n")


def remove_own_paths(kept, work):
    """Makes absolute paths relative, and renews the hashes that the jobs hold of the reports which that changes."""
    for path in (*kept.glob("*.json"), *kept.glob("batch/out/*/report.*")):
        old = path.read_bytes()
        new = old.replace(f"{kept}/batch/".encode(), b"").replace(f"{work}/".encode(), b"")
        path.write_bytes(new)
        for job in path.parent.glob("onnxproof-job.json"):
            job.write_text(job.read_text().replace(hashlib.sha256(old).hexdigest(), hashlib.sha256(new).hexdigest()))


if __name__ == "__main__":
    kept = Path(sys.argv[1]).resolve()
    kept.mkdir()
    write_surface(kept)
    write_batch(kept / "batch")
    with tempfile.TemporaryDirectory() as work:
        write_encoder_decoder(Path(work), kept)
        write_reports(Path(work), kept)
        remove_own_paths(kept, Path(work).resolve())
