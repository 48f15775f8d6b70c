"""Side files that consumers need and a checkpoint may lack. Those that it has are copied, never saved again."""

from pathlib import Path
from typing import Any

from onnxproof.core.signature import Signature
from onnxproof.sources.hf.processors import Processors


def complete_side_files(model: Any, processors: Processors, signature: Signature, folder: Path) -> None:
    roles = {spec.role for spec in signature.inputs}
    in_memory = not (folder / "config.json").exists()
    if in_memory:
        model.config.architectures = model.config.architectures or [type(model).__name__]
        model.config.save_pretrained(folder)
        if signature.decoding and getattr(model, "generation_config", None):
            model.generation_config.to_json_file(folder / "generation_config.json")
    if roles & {"tokens"} or signature.task == "automatic-speech-recognition":
        _complete_tokenizer(processors.tokenizer, folder, in_memory)
    # transformers 5 saves a processor's settings inside processor_config.json, which transformers.js does not read.
    if roles & {"pixels", "waveform", "values"} and not (folder / "preprocessor_config.json").exists():
        processor = processors.images if "pixels" in roles else processors.audio
        if processor is not None:
            processor.to_json_file(folder / "preprocessor_config.json")


def _complete_tokenizer(tokenizer: Any, folder: Path, in_memory: bool) -> None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None:  # it remembers the last call's settings, and would save them
        backend.no_truncation()
        backend.no_padding()
    if tokenizer is not None and in_memory:
        tokenizer.save_pretrained(folder)
    elif backend is not None and not (folder / "tokenizer.json").exists():
        backend.save(str(folder / "tokenizer.json"))
