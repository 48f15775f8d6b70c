"""A folder with a small real file behind every name that the examples use."""

import shutil
import subprocess
import sys
from contextlib import chdir

import numpy as np
import torch
from documentation.pages import ROOT, blocks_in
from support.library_models import saved_bert
from support.tiny_pipelines import build_stable_diffusion

import onnxproof

NET = """
import torch

class Net(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 4, 3)

    def forward(self, x):
        return super().forward(x)
"""
KERAS = """
import keras
model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(3, activation="gelu")])
model.save("model.keras")
"""


def fill(folder):
    with chdir(folder):
        _checkpoints(folder)
        _graphs()
        _samples(folder)
        _other_libraries(folder)
    manifests = blocks_in(ROOT / "docs/ci.md")
    (folder / "zoo.txt").write_text(next(block for block in manifests if block.startswith("# Hub names")))
    (folder / "zoo.toml").write_text(next(block for block in manifests if block.startswith("[defaults]")))
    return folder


def _checkpoints(folder):
    saved_bert(folder / "MODEL", "BertForSequenceClassification", max_position_embeddings=256, vocab_size=2048)
    runs = ("runs/march", "runs/march fine-tune", "runs/take #2")
    for name in ("sentiment", "checkpoint", "checkpoints/best", "my-model", *runs):
        shutil.copytree("MODEL", name)


def _graphs():
    onnxproof.export("MODEL", "onnx")
    for name in ("exported", "fixed", "deployed"):
        shutil.copytree("onnx", name)
    for name in ("model.onnx", "model_fp32.onnx", "a.onnx"):
        shutil.copy("onnx/model.onnx", name)
    onnxproof.compress("onnx", "variants", original="MODEL", layout="hub", quantize="int8", optimize="O1", budget=0)
    shutil.copy("variants/onnx/model_quantized.onnx", "onnx")
    shutil.copy("variants/onnx/model_O1.onnx", "optimised.onnx")


def _samples(folder):
    texts = [f"review number {number}: {'very ' * number}good" for number in range(12)]
    for name in ("texts.txt", "reviews.txt"):
        (folder / name).write_text("\n".join(texts))
    (folder / "reviews.csv").write_text("\n".join(["text", *texts]))
    np.savez("batch.npz", input_ids=np.arange(5, 17).reshape(2, 6))
    logits = np.arange(1.0, 7).reshape(2, 3)
    np.savez("desired.npz", logits=logits, ids=[1, 2])
    np.savez("actual.npz", logits=logits + 0.002 * (logits == 6), ids=[1, 2])


def _other_libraries(folder):
    import peft
    import transformers

    build_stable_diffusion().save_pretrained("stable-diffusion")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "MODEL")
    peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).save_pretrained("my-lora")
    script = next(block for block in blocks_in(ROOT / "docs/pytorch.md", "python") if block.startswith("# net.py"))
    (folder / "net.py").write_text(NET + script)
    exec(NET, names := {})
    net = names["Net"]()
    torch.save(net.state_dict(), "net.pt")
    torch.export.save(torch.export.export(net, (torch.randn(2, 3, 8, 8),)), "net.pt2")
    subprocess.run([sys.executable, "-c", KERAS], check=True)
    shutil.move(onnxproof.export("model.keras", "from-keras").folder + "/model.onnx", "converted.onnx")
