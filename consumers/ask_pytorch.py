"""Writes the answers of the original models. Usage: ask_pytorch.py ANSWERS.json"""

import json
import sys
from pathlib import Path

import torch
import transformers
from questions import ask, read_task

_CLASSES = {
    "classification": transformers.AutoModelForSequenceClassification,
    "generation": transformers.AutoModelForCausalLM,
    "translation": transformers.AutoModelForSeq2SeqLM,
    "speech": transformers.AutoModelForSpeechSeq2Seq,
}


def main(target: Path) -> None:
    answers = {}
    for task, model_class in _CLASSES.items():
        source = read_task(task)["model"]
        answers[task] = ask(task, model_class.from_pretrained(source, dtype=torch.float32), source)
    target.write_text(json.dumps(answers), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
