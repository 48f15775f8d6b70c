"""What a config.json and a tokenizer.json beside the graph add. A graph is usable without either."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from onnxproof.core.case import Arrays
from onnxproof.core.graph_names import HUB_GRAPH_FOLDER
from onnxproof.core.json_files import read_json_object
from onnxproof.core.samples import RawBatch
from onnxproof.core.signature import Vocabulary

_PARTS = ("text_config", "vision_config", "encoder", "decoder")


class SideFiles:
    """The config and the tokenizer in a graph's folder, or above it in the Hub's layout."""

    def __init__(self, graph: Path) -> None:
        folders = [graph.parent, *([graph.parent.parent] if graph.parent.name == HUB_GRAPH_FOLDER else [])]
        config, tokenizer = (
            next((folder / name for folder in folders if (folder / name).is_file()), None)
            for name in ("config.json", "tokenizer.json")
        )
        whole = read_json_object(config) if config else {}
        self._configs = [whole, *(whole[part] for part in _PARTS if isinstance(whole.get(part), dict))]
        self._tokenizer = _tokenizer(tokenizer) if tokenizer else None

    def numbers(self, *fields: str) -> list[int]:
        """The whole numbers that the config has in these fields."""
        values = [config.get(field) for field in fields for config in self._configs]
        flat = [each for value in values for each in (value if isinstance(value, list) else [value])]
        return list(dict.fromkeys(each for each in flat if type(each) is int and each >= 0))

    def vocabulary(self, size: int, *, framed: bool) -> Vocabulary:
        """The special tokens. `framed` is for an encoder's text, which the tokenizer opens and closes."""

        def valid(ids: Iterable[int]) -> tuple[int, ...]:
            return tuple(each for each in ids if each < size)

        pad = next(iter(valid(self.numbers("pad_token_id"))), 0)
        special = set(self.numbers("pad_token_id", "bos_token_id", "eos_token_id"))
        prefix, suffix = self.numbers("decoder_start_token_id", "bos_token_id")[:1], []
        if self._tokenizer:
            special |= set(self._tokenizer.get_added_tokens_decoder())
        if self._tokenizer and framed:
            sample = self._tokenizer.encode("a")
            if body := [index for index, added in enumerate(sample.special_tokens_mask) if not added]:
                prefix, suffix = sample.ids[: body[0]], sample.ids[body[-1] + 1 :]
        elif framed:
            prefix, suffix = self.numbers("bos_token_id")[:1], self.numbers("eos_token_id")[:1]
        return Vocabulary(size, pad, valid(prefix), valid(suffix), valid(sorted(special)))

    def encode(self, batch: RawBatch, pad: int) -> Arrays | None:
        if self._tokenizer is None or not batch.texts:
            return None
        texts = list(zip(batch.texts, batch.text_pairs, strict=True)) if batch.text_pairs else list(batch.texts)
        rows = self._tokenizer.encode_batch(texts)
        longest = max(len(row) for row in rows)
        for row in rows:
            row.pad(longest, pad_id=pad)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        return {name: np.array([getattr(row, field) for row in rows], np.int64) for name, field in fields.items()}


def _tokenizer(path: Path) -> Any:
    """The tokenizer, or None if the file is unusable: the report then lists real text as untested."""
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception:  # the library raises nothing narrower
        return None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
