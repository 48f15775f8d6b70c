"""A checkpoint's tokenizer, image processor and feature extractor: loading, using and saving them."""

import inspect
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import soxr
import transformers
from PIL import Image

from onnxproof.core.case import Array, Arrays, Audio, ChatSample
from onnxproof.core.errors import first_line
from onnxproof.core.signature import Signature
from onnxproof.core.tasks import TASKS

_TOKENIZER_FILE = re.compile(r"tokenizer.*\.json|.*vocab.*\.(txt|json)|.*\.(model|spm|tiktoken)")
_TILING = ("do_image_splitting", "crop_to_patches")
_MEDIA_ARGUMENTS = {"images": "image", "audio": "audio"}
_PROCESSOR_FILE = re.compile(r"(pre)?processor_config\.json")


class Processors:
    """Each is loaded when first needed. It is None if it is missing, or if it fails to load, as `problems` says."""

    def __init__(self, folder: Path | None, trust_remote_code: bool) -> None:
        self._folder, self._trust = folder, trust_remote_code
        self.problems: list[str] = []

    @cached_property
    def tokenizer(self) -> Any:
        return self._load("AutoTokenizer", _TOKENIZER_FILE, "tokenizer")

    @cached_property
    def images(self) -> Any:
        return self._load("AutoImageProcessor", _PROCESSOR_FILE, "image processor")

    @cached_property
    def audio(self) -> Any:
        return self._load("AutoFeatureExtractor", _PROCESSOR_FILE, "feature extractor")

    @cached_property
    def combined(self) -> Any:
        """The processor of text with images or audio in it."""
        loaded = self._load("AutoProcessor", _PROCESSOR_FILE, "processor")
        return loaded if hasattr(loaded, "tokenizer") else None

    def _load(self, auto_class: str, files: re.Pattern[str], what: str) -> Any:
        if self._folder is None or not any(files.fullmatch(path.name) for path in self._folder.iterdir()):
            return None
        try:
            return getattr(transformers, auto_class).from_pretrained(self._folder, trust_remote_code=self._trust)
        except Exception as error:
            self.problems.append(f"The {what} cannot be loaded: {first_line(error)}")
            return None

    def encode_texts(self, texts: tuple[str, ...], pairs: tuple[str, ...], limit: int | None, left: bool) -> Arrays:
        """Rows of tokens. They are padded here, since many decoders' tokenizers have no padding token."""
        tokenizer = self.tokenizer
        cut = {"truncation": True, "max_length": limit} if limit else {}
        encoded = tokenizer(list(texts), list(pairs) or None, return_attention_mask=True, **cut)
        length = max(map(len, encoded["input_ids"]))
        arrays = {}
        for name, rows in encoded.items():
            filler = (tokenizer.pad_token_id or 0) if name == "input_ids" else 0
            arrays[name] = np.full((len(rows), length), filler, np.int64)
            for target, row in zip(arrays[name], rows, strict=True):
                target[slice(length - len(row), None) if left else slice(len(row))] = row
        return arrays

    def as_message(self, text: str) -> str:
        """A text as the user's turn of a chat, if the processor has a template.

        Without the tokens that its chats begin with, a model can be so unstable that no quantisation keeps its scores.
        """
        if not getattr(self.combined, "chat_template", None):
            return text
        turn = {"role": "user", "content": [self._content(text)]}
        message: str = self.combined.apply_chat_template([turn], tokenize=False)
        adds_start = self.tokenizer.bos_token_id in self.tokenizer.encode("")
        return message.removeprefix(self.tokenizer.bos_token) if adds_start else message

    def encode_chat(self, chat: ChatSample, *, is_multimodal: bool) -> Arrays | None:
        """One row, by the chat template. None without the processor, or else the tokenizer and its template."""
        asks = chat.messages[-1].role != "assistant"
        settings = {"add_generation_prompt": asks, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        if not (is_multimodal and (processor := self.combined)):
            if chat.images or chat.audio or not getattr(self.tokenizer, "chat_template", None):
                return None
            texts = [{"role": each.role, "content": "".join(map(str, each.parts))} for each in chat.messages]
            return _arrays(self.tokenizer.apply_chat_template(texts, **settings))
        tiler = getattr(processor, "image_processor", None)
        untiled = {name: False for name in _TILING if chat.untiled and hasattr(tiler, name)}
        turns = [[self._content(part) for part in each.parts] for each in chat.messages]
        if (
            processor.chat_template
            or type(processor).apply_chat_template is not transformers.ProcessorMixin.apply_chat_template
        ):
            messages = [{"role": each.role, "content": turn} for each, turn in zip(chat.messages, turns, strict=True)]
            return _arrays(processor.apply_chat_template(messages, **settings, processor_kwargs=untiled))
        parts = [part for turn in turns for part in turn]
        text = " ".join(part.get("text") or getattr(processor, f"{part['type']}_token") for part in parts)
        found = {key: [part[kind] for part in parts if kind in part] for key, kind in _MEDIA_ARGUMENTS.items()}
        media = {key: each for key, each in found.items() if each}
        return _arrays(processor(text=text, **media, **untiled, return_tensors="pt"))

    def _content(self, part: str | Array | Audio) -> dict[str, Any]:
        if isinstance(part, Audio):
            return {"type": "audio", "audio": _resampled(part, self.audio.sampling_rate)}
        return (
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "image", "image": Image.fromarray(part)}
        )

    def encode_images(self, images: tuple[Array, ...]) -> Arrays:
        opened = [Image.fromarray(image) for image in images]
        # A pose estimator's processor cuts out the people that a detector found: here, the whole image.
        crops = "boxes" in inspect.signature(self.images.preprocess).parameters
        boxes = {"boxes": [[[0, 0, *image.size]] for image in opened]} if crops else {}
        return _arrays(self.images(opened, **boxes, return_tensors="pt"))

    def encode_audio(self, audio: tuple[Audio, ...]) -> Arrays:
        rate = self.audio.sampling_rate
        waves = [_resampled(clip, rate) for clip in audio]
        longest = max(map(len, waves))
        padded = [np.pad(wave, (0, longest - len(wave))) for wave in waves]
        return _arrays(self.audio(padded, sampling_rate=rate, return_tensors="pt"))


def _arrays(features: Any) -> Arrays:
    return {name: np.asarray(value) for name, value in features.items() if hasattr(value, "shape")}


def _resampled(audio: Audio, rate: int) -> Array:
    if audio.rate == rate:
        return audio.wave
    wave: Array = soxr.resample(audio.wave, audio.rate, rate)
    return wave if len(wave) else audio.wave[:1]


def complete_side_files(model: Any, processors: Processors, signature: Signature, folder: Path) -> None:
    """Writes the side files that consumers need and `folder` lacks. Those that it has are never saved again."""
    roles = {spec.role for spec in (*signature.inputs, *(signature.media.inputs if signature.media else ()))}
    in_memory = not (folder / "config.json").exists()
    if in_memory:
        model.config.architectures = model.config.architectures or [type(model).__name__]
        model.config.save_pretrained(folder)
        if signature.decoding and getattr(model, "generation_config", None):
            model.generation_config.to_json_file(folder / "generation_config.json")
    if "tokens" in roles or TASKS[str(signature.task)].generator:
        backend = getattr(processors.tokenizer, "backend_tokenizer", None)
        if backend is not None:  # it remembers the last call's settings, and would save them
            backend.no_truncation()
            backend.no_padding()
        if processors.tokenizer is not None and in_memory:
            processors.tokenizer.save_pretrained(folder)
        elif backend is not None and not (folder / "tokenizer.json").exists():
            backend.save(str(folder / "tokenizer.json"))
    if signature.media and in_memory and processors.combined is not None:
        processors.combined.save_pretrained(folder)
    # transformers 5 saves a processor's settings inside processor_config.json, which transformers.js does not read.
    if roles & {"pixels", "waveform", "values"} and not (folder / "preprocessor_config.json").exists():
        processor = processors.images if "pixels" in roles else processors.audio
        if processor is not None:
            processor.to_json_file(folder / "preprocessor_config.json")
