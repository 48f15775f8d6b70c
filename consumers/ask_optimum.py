"""Writes the answers of our exports in optimum.onnxruntime. Usage: ask_optimum.py EXPORTS ANSWERS.json"""

import json
import sys
from pathlib import Path

from optimum import onnxruntime as ort
from questions import ask

_ENCODER = "encoder_model.onnx"
_DECODERS = {"merged": {"decoder_model_merged.onnx"}, "split": {"decoder_model.onnx", "decoder_with_past_model.onnx"}}
_CLIENTS = [
    ("classification", ort.ORTModelForSequenceClassification, None),
    ("generation", ort.ORTModelForCausalLM, None),
    *(("translation", ort.ORTModelForSeq2SeqLM, form) for form in _DECODERS),
    *(("speech", ort.ORTModelForSpeechSeq2Seq, form) for form in _DECODERS),
]


def main(exports: Path, target: Path) -> None:
    answers = {}
    for task, model_class, form in _CLIENTS:
        folder, label = exports / task, model_class.__name__ + (f", {form}" if form else "")
        model = model_class.from_pretrained(folder, **({"use_merged": form == "merged"} if form else {}))
        # Optimum falls back to other files, or to an export of its own, with no more than a warning.
        parts = [model.encoder, model.decoder, model.decoder_with_past] if form else [model]
        loaded = {Path(part.path).resolve() for part in parts if part}
        files = {_ENCODER, *_DECODERS[form]} if form else {"model.onnx"}
        if loaded != {(folder / "onnx" / file).resolve() for file in files}:
            sys.exit(f"{label} loaded {sorted(map(str, loaded))} instead of {sorted(files)} in {folder}.")
        answers[label] = ask(task, model, folder)
    target.write_text(json.dumps(answers), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
