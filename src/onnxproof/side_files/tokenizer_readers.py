"""A tokenizer, as each kind of client makes it from a folder's files."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from onnxproof.side_files.texts import Row

# Each saving and loading may change the last digit of a score.
_LAST_DIGITS = re.compile(rb"(?<=\.\d{8})\d+(?=\])")


class Encoded(NamedTuple):
    ids: list[int]
    segments: list[int]


class Reader(ABC):
    """It neither pads nor truncates: clients choose that for each call."""

    vocabulary: Mapping[str, int]
    is_of_tokenizers = False  # whether the tokenizers library runs it

    @abstractmethod
    def encode(self, row: Row) -> Encoded: ...

    @abstractmethod
    def decode(self, ids: Sequence[int], *, with_special: bool = True) -> str: ...

    @property
    def added_tokens(self) -> list[str]:
        return []

    @property
    def splitting(self) -> object:
        """The rules by which it splits words. Where two readers' are equal, no word needs to be tried."""
        return self


class FileReader(Reader):
    """tokenizer.json alone, as the tokenizers library and transformers.js read it."""

    is_of_tokenizers = True

    def __init__(self, path: Path) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_file(str(path))
        self.stored_cut: int | None = (self._tokenizer.truncation or {}).get("max_length")
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.vocabulary = self._tokenizer.get_vocab()

    def encode(self, row: Row) -> Encoded:
        encoding = self._tokenizer.encode(row[0], row[1] if row[1:] else None)
        return Encoded(encoding.ids, encoding.type_ids)

    def decode(self, ids: Sequence[int], *, with_special: bool = True) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=not with_special))

    @property
    def added_tokens(self) -> list[str]:
        return [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]

    @cached_property
    def splitting(self) -> object:
        return _splitting(self._tokenizer)


class AutoReader(Reader):
    """What transformers' AutoTokenizer makes of all the files. It may rebuild most of tokenizer.json."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.vocabulary = tokenizer.get_vocab()
        self.is_of_tokenizers = hasattr(tokenizer, "backend_tokenizer")

    def encode(self, row: Row) -> Encoded:
        encoded = self._tokenizer(*row, verbose=False)
        ids = list(encoded["input_ids"])
        return Encoded(ids, list(encoded.get("token_type_ids", [0] * len(ids))))

    def decode(self, ids: Sequence[int], *, with_special: bool = True) -> str:
        # Each release has had another default for the cleaning up, and saves its own.
        keywords = {"skip_special_tokens": not with_special, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(list(ids), **keywords))

    @property
    def added_tokens(self) -> list[str]:
        return list(map(str, getattr(self._tokenizer, "added_tokens_decoder", {}).values()))

    @cached_property
    def splitting(self) -> object:
        return _splitting(self._tokenizer.backend_tokenizer) if self.is_of_tokenizers else self


class SentencePieceReader(Reader):
    """A SentencePiece model alone."""

    def __init__(self, path: Path) -> None:
        from sentencepiece import SentencePieceProcessor

        self._model: Any = SentencePieceProcessor()
        self._model.LoadFromSerializedProto(path.read_bytes())
        self.vocabulary = {self._model.IdToPiece(index): index for index in range(len(self._model))}

    def encode(self, row: Row) -> Encoded:
        ids = [index for text in row for index in self._model.Encode(text)]
        return Encoded(ids, [0] * len(ids))

    def decode(self, ids: Sequence[int], *, with_special: bool = True) -> str:
        return str(self._model.Decode(list(ids)))


def _splitting(tokenizer: Any) -> object:
    parts = (tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.model, tokenizer.decoder)
    return [_LAST_DIGITS.sub(b"", part.__getstate__()) for part in parts if part is not None]
