"""What embedders and cross-encoders share: a network for text, further stages, and a method that takes strings."""

import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import sentence_transformers

from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.encoder_memo import EncoderMemo
from onnxproof.core.samples import RawBatch
from onnxproof.core.signature import Signature
from onnxproof.detection.listing import Listing
from onnxproof.detection.local import walk
from onnxproof.detection.side_files import side_file_names
from onnxproof.sources.hf.original import Loaded, TransformersOriginal
from onnxproof.sources.original import Description
from onnxproof.sources.pytorch.original import Tensors


class StagedOriginal(TransformersOriginal):
    """`stages` is the library's model and the root of all names. `model` is the network in its first stage."""

    method: str

    def __init__(self, loaded: Loaded) -> None:
        super().__init__(replace(loaded, model=loaded.model[0].auto_model))
        self.module = loaded.model
        self.stages: Any = loaded.model
        self._texts: dict[object, list[Any]] = {}

    @abstractmethod
    def from_texts(self, texts: list[Any]) -> Tensors:
        """Through the method that users call, as one batch."""

    @abstractmethod
    def texts_of(self, batch: RawBatch) -> list[Any]:
        """The rows as that method takes them."""

    @abstractmethod
    def remarks(self) -> Iterator[str]:
        """What that method does that the graph does not."""

    @property
    def default_prompt(self) -> str | None:
        prompt: str | None = self.stages.prompts.get(self.stages.default_prompt_name)
        return prompt or None

    def inspect(self) -> Description:
        description = super().inspect()
        names = ", ".join(type(stage).__name__ for stage in self.stages)
        reference = (
            f"{type(self.stages).__name__}.{self.method} ({names}) of sentence-transformers "
            f"{sentence_transformers.__version__}, in float32"
        )
        notes = (*description.notes, *self._on_tokenizing(description.signature), *self.remarks())
        return replace(description, reference=reference, notes=notes)

    def _on_tokenizing(self, signature: Signature) -> Iterator[str]:
        cut, longest = self.stages.max_seq_length, signature.axes["sequence_length"].maximum
        if cut and cut < (longest or 1 << 20):
            yield f"{self.method} cuts texts at {cut} tokens, and the graph does not. Have your tokenizer cut there."
        if getattr(self.stages[0], "do_lower_case", False):
            yield f"{self.method} puts texts in lower case. Do so before you tokenize."
        if self.default_prompt:
            yield f"{self.method} puts {self.default_prompt!r} before each text. Do so before you tokenize."
        elif named := [name for name, prompt in self.stages.prompts.items() if prompt]:
            yield f"The model has prompts ({', '.join(named)}). To use one, put it before a text and tokenize that."

    def preprocess(self, batch: RawBatch) -> Arrays | None:
        if not (texts := self.texts_of(batch)):
            return None
        features = self.stages.preprocess(texts, prompt=self.default_prompt)
        names = [spec.name for spec in self.describe().signature.inputs]
        arrays = {name: features[name].numpy() for name in names if name in features}
        self._texts[_key(arrays)] = texts
        return arrays

    def forward_steps(self, case: Case, inputs: Tensors, memo: EncoderMemo[object]) -> Iterator[Tensors]:
        """A sample that was cut or padded to fit a graph is no longer its texts, and goes through the stages alone."""
        texts = self._texts.get(_key(case.inputs)) if case.real else None
        yield self.forward(inputs) | (self.from_texts(texts) if texts else {})

    def complete_side_files(self, folder: Path) -> None:
        if self._loaded.checkpoint.folder is None:
            self._save_side_files(folder)
        super().complete_side_files(folder)

    def _save_side_files(self, folder: Path) -> None:
        """A stage can only save its settings together with its weights."""
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            saved = Path(scratch)
            self.stages.save(scratch, create_model_card=False)
            for name in side_file_names(Listing(scratch, walk(saved), saved.joinpath, ())):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(saved / name, folder / name)


def _key(arrays: Mapping[str, Array]) -> object:
    return tuple(
        (arrays[name].shape, arrays[name].tobytes()) for name in ("input_ids", "attention_mask") if name in arrays
    )
