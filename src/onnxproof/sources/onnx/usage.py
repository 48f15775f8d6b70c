"""What tells a graph's inputs apart where their names do not: its use of them, and any config and tokenizer."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxproof.core.case import Arrays, RawBatch
from onnxproof.core.graph_names import HUB_GRAPH_FOLDER
from onnxproof.core.graph_walk import all_graphs, all_nodes
from onnxproof.core.json_files import read_json_object
from onnxproof.core.signature import Vocabulary
from onnxproof.graphs.graph_file import GraphFile

_HANDING_ON = {"Cast", "CastLike", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Transpose"}
_SELECTING = _HANDING_ON | {"Slice", "Split", "Concat", "Tile"}
_MASKING = _SELECTING | {"Sub", "Not", "Equal", "And", "Gather", "GatherND"}
_KEEPING_WORDS = (_SELECTING - {"Cast", "CastLike"}) | {
    *("ArrayFeatureExtractor", "Gather", "SequenceAt", "StringNormalizer", "StringSplit", "Tokenizer"),
}
_WORD_LISTS = ("cats_strings", "classes_strings", "keys_strings", "pool_strings", "stopwords", "string_vocabulary")
_ANY_WORDS = ("a", "Two", "three words here", "naïve", "42", "")
_NUMERALS = ("0", "1", "-3", "12", "250")
_UNKNOWN_WORD = "something else"
_WORDS_A_TEXT = 8
_DECODING_WEIGHTS = {"DequantizeLinear", "Cast", "Identity"}
_INDEX_AND_TABLE = {
    **{name: [(1, 0)] for name in ("Gather", "GatherElements", "GatherBlockQuantized")},
    "EmbedLayerNormalization": [(0, 2), (1, 4), (8, 3)],
}
_MASKED_SCORE = -1e4
_MOST_ELEMENTS = 8
_NEAREST_CONSTANTS = 6
_ROTARY = ("rope_scaling", "rope_parameters")
_PARTS = ("text_config", "vision_config", "encoder", "decoder")


class Usage:
    """An index of a graph's constants, and of the nodes that read each value."""

    def __init__(self, graph: GraphFile) -> None:
        self.graph, self.nodes = graph, list(all_nodes(graph.model.graph))
        self._constants = {tensor.name: tensor for each in all_graphs(graph.model.graph) for tensor in each.initializer}
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self._readers[name].append(node)
            if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
                self._constants[node.output[0]] = node.attribute[0].t
        self._sources = dict(self._constants)
        for node in self.nodes:
            if node.op_type in _DECODING_WEIGHTS and node.input[0] in self._sources:
                self._sources[node.output[0]] = self._sources[node.input[0]]

    def tables_indexed_by(self, name: str) -> list[tuple[str, int]]:
        """The constants that this input picks from, each with its number of rows."""
        reached = self._reached(name, _SELECTING)
        return [(table, rows) for index, table, rows in self._lookups() if index in reached]

    def is_frame_size(self, name: str) -> bool:
        """Whether it is the hop or the frame length of an STFT, where a 0 kills ONNX Runtime."""
        reached = self._reached(name, _HANDING_ON)
        return any(node.op_type == "STFT" and not reached.isdisjoint(node.input[1::2]) for node in self.nodes)

    def is_attention_mask(self, name: str) -> bool:
        """Whether the input decides where a huge negative score goes, or goes into a fused attention."""
        for node in (node for each in self._reached(name, _MASKING) for node in self._readers[each]):
            numbers = [number for each in node.input for number in self._numbers(each)]
            masks_scores = node.op_type in ("Mul", "Where") and min(numbers, default=0) <= _MASKED_SCORE
            if masks_scores or "Attention" in node.op_type:
                return True
        return False

    def position_tables(self) -> set[int]:
        """The lengths of constants that are sliced, or picked from by something other than an input's values."""
        values = {each for port in self.graph.inputs for each in self._reached(port.name, _SELECTING)}
        sizes = {rows for index, _, rows in self._lookups() if index not in values and index not in self._constants}
        for node in self.nodes:
            if node.op_type == "Slice" and node.input[0] in self._sources:
                sizes.update(self._sources[node.input[0]].dims)
            elif node.op_type == "EmbedLayerNormalization" and node.input[3] in self._sources:
                sizes.add(self._sources[node.input[3]].dims[0])
        return sizes

    def sizes_near(self, name: str) -> list[int]:
        """The dimensions of the first constants that an input meets: its own must usually match one."""
        reached, found = {name}, []
        for node in self.nodes:
            if node.op_type != "Shape" and reached.intersection(node.input):
                reached.update(node.output)
                found += [(node, each) for each in node.input if each in self._sources]
        sizes: list[float] = []
        for node, each in found[:_NEAREST_CONSTANTS]:
            sizes += self._numbers(each) if node.op_type == "Reshape" else self._sources[each].dims
        return list(dict.fromkeys(int(size) for size in sizes if size > 1))

    def words_for(self, name: str) -> list[str]:
        """Strings for an input: those that the nodes which it reaches know, such as an encoder's categories."""
        found: list[str] = []
        reached = self._reached(name, _KEEPING_WORDS)
        nodes = [node for node in self.nodes if reached.intersection(node.input)]
        for node in nodes:
            lists = (each.strings for each in node.attribute if each.name in _WORD_LISTS)
            constants = (self._constants[each].string_data for each in node.input if each in self._constants)
            found += [word.decode(errors="replace") for words in (*lists, *constants) for word in words]
        operators = {node.op_type for node in nodes}
        refuses_others = any(each.name == "zeros" and not each.i for node in nodes for each in node.attribute)
        if not found:
            found = list(_NUMERALS if "Cast" in operators else _ANY_WORDS)
        elif not refuses_others:
            found.append(_UNKNOWN_WORD)
        if operators & {"Tokenizer", "StringSplit"}:  # in the graph's order, which keeps its n-grams together
            found = [" ".join(found[at : at + _WORDS_A_TEXT]) for at in range(0, len(found), _WORDS_A_TEXT // 2)]
        return list(dict.fromkeys(found))

    def integer_keys_for(self, name: str) -> list[int]:
        """Keys for a map: those that its reader knows."""
        lists = (
            each.ints for node in self._readers[name] for each in node.attribute if each.name == "int64_vocabulary"
        )
        return [key for keys in lists for key in keys] or [0, 1, 2]

    def multiplied_weights(self) -> int:
        """The elements of all matrices and kernels, without the tables that are only picked from."""
        picked = {table for _, table, _ in self._lookups() if len(self._readers[table]) == 1}
        matrices = [tensor for name, tensor in self._constants.items() if len(tensor.dims) > 1 and name not in picked]
        return sum(prod(tensor.dims) for tensor in matrices)

    def _lookups(self) -> Iterator[tuple[str, str, int]]:
        for node in self.nodes:
            axis = next((each.i for each in node.attribute if each.name in ("axis", "gather_axis")), 0)
            pairs = _INDEX_AND_TABLE.get(node.op_type, ())
            for index, table in ((node.input[i], node.input[t]) for i, t in pairs if max(i, t) < len(node.input)):
                dims = self._sources[table].dims if table in self._sources else ()
                if index and -len(dims) <= axis < len(dims):
                    yield index, table, dims[axis]

    def _reached(self, name: str, through: Collection[str]) -> set[str]:
        reached = {name}
        for node in self.nodes:
            carried = node.input if node.op_type in ("Concat", "Sub", "Equal", "And") else node.input[:1]
            if node.op_type in through and reached.intersection(carried):
                reached.update(node.output)
        return reached

    def _numbers(self, name: str) -> list[float]:
        tensor = self._sources.get(name)
        if tensor is None or prod(tensor.dims) > _MOST_ELEMENTS or tensor.data_type == onnx.TensorProto.STRING:
            return []
        stored = self.graph.stored.get(tensor.name)
        values = stored.mapped() if stored and all(stored.shape) else onnx.numpy_helper.to_array(tensor)
        return [float(value) for value in values.ravel()]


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
        self._configs += [each[name] for each in self._configs for name in _ROTARY if isinstance(each.get(name), dict)]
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
    from tokenizers import Tokenizer  # an install for `replay` alone has none

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception:  # the library raises nothing narrower
        return None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
