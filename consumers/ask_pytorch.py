"""Writes the answers of the original models. Usage: ask_pytorch.py ANSWERS.json [TASK...]"""

import json
import sys
from pathlib import Path

import torch
import transformers
from questions import ask, read_task

_CLASSES = {
    "classification": transformers.AutoModelForSequenceClassification,
    "generation": transformers.AutoModelForCausalLM,
    "hybrid": transformers.AutoModelForCausalLM,
    "translation": transformers.AutoModelForSeq2SeqLM,
    "speech": transformers.AutoModelForSpeechSeq2Seq,
    "picture": transformers.AutoModelForImageTextToText,
}


def main(target: Path, *tasks: str) -> None:
    answers = {}
    for task in tasks or _CLASSES:
        source, model_class = read_task(task)["model"], _CLASSES[task]
        answers[task] = ask(task, model_class.from_pretrained(source, dtype=torch.float32), source)
    target.write_text(json.dumps(answers), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
