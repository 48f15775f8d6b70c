"""Puts the inputs under tasks/ to a model with the interface of transformers, whatever runs it."""

import json
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoFeatureExtractor, AutoProcessor, AutoTokenizer

_TASKS = Path(__file__).parent / "tasks"

DECODERS = ("generation", "hybrid")

Answer = dict[str, Any]


def read_task(name: str) -> dict[str, Any]:
    return json.loads((_TASKS / f"{name}.json").read_text(encoding="utf-8"))


def ask(name: str, model: Any, source: str | Path) -> Answer:
    """The first input alone, then all as one batch. `source` gives the tokenizer, so side files are tested too."""
    task = read_task(name)
    if "image" in task:
        return _about_picture(name, task, model, source)
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left" if name in DECODERS else "right")
    rows = []
    for batch in (task["inputs"][:1], task["inputs"]):
        inputs = _heard(batch, source) if name == "speech" else tokenizer(batch, padding=True, return_tensors="pt")
        if name == "classification":
            with torch.no_grad():
                rows += [model.config.id2label[index] for index in model(**inputs).logits.argmax(-1).tolist()]
        else:
            sequences = model.generate(**inputs, do_sample=False, num_beams=1, max_new_tokens=task["new_tokens"])
            rows += sequences.tolist()
    return {"task": name, "rows": rows, "special_ids": tokenizer.all_special_ids}


def _about_picture(name: str, task: dict[str, Any], model: Any, source: str | Path) -> Answer:
    """The picture has the size of one tile and is not split, since clients resize in their own ways."""
    processor = AutoProcessor.from_pretrained(source)
    content = [{"type": "image"}, {"type": "text", "text": task["inputs"][0]}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    with Image.open(_TASKS / task["image"]) as image:
        inputs = processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt")
    rows = model.generate(**inputs, do_sample=False, max_new_tokens=task["new_tokens"]).tolist()
    return {"task": name, "rows": rows, "special_ids": processor.tokenizer.all_special_ids}


def _heard(files: list[str], source: str | Path) -> dict[str, Any]:
    clips = []
    for file in files:
        with wave.open(str(_TASKS / file)) as clip:
            clips.append(np.frombuffer(clip.readframes(clip.getnframes()), "<i2") / np.float32(32768))
    features = AutoFeatureExtractor.from_pretrained(source)(clips, sampling_rate=16000, return_tensors="pt")
    return {**features, "language": "en", "task": "transcribe"}
