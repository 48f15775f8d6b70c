"""Writes the answers of our exports in onnxruntime-genai. Usage: ask_genai.py EXPORTS ANSWERS.json"""

import json
import sys
from pathlib import Path

import onnxruntime_genai as genai
from questions import DECODERS, read_task
from transformers import AutoTokenizer

_CHAT = [{"role": "user", "content": "What is the tide?"}]


def _generated(model: genai.Model, texts: list[str], new_tokens: int) -> list[list[int]]:
    prompts, options = genai.Tokenizer(model).encode_batch(texts), genai.GeneratorParams(model)
    options.set_search_options(batch_size=len(texts), max_length=prompts.shape()[1] + new_tokens, do_sample=False)
    generator = genai.Generator(model, options)
    generator.append_tokens(prompts)
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(row).tolist() for row in range(len(texts))]


def _require_same_chat(model: genai.Model, source: str) -> None:
    tokenizer = genai.Tokenizer(model)
    actual = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(_CHAT), add_generation_prompt=True)).tolist()
    desired = AutoTokenizer.from_pretrained(source).apply_chat_template(_CHAT, add_generation_prompt=True)["input_ids"]
    if actual != desired:
        sys.exit(f"genai makes the tokens {actual} of a chat, and {source} makes {desired}.")


def main(exports: Path, target: Path) -> None:
    answers = {}
    for name in DECODERS:
        task, model = read_task(name), genai.Model(str(exports / name))
        _require_same_chat(model, task["model"])
        # A state would take in the padding that this client puts after the shorter prompt.
        batches = [[text] for text in task["inputs"]] if name == "hybrid" else [task["inputs"]]
        rows = [row for each in [task["inputs"][:1], *batches] for row in _generated(model, each, task["new_tokens"])]
        answers[f"onnxruntime-genai, {name}"] = {"task": name, "rows": rows}
    target.write_text(json.dumps(answers), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
