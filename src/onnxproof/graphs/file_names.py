"""What a graph's file name says: its part in a set of graphs, and which variant of it this is."""

import re
from dataclasses import dataclass

from onnxproof.core import graph_names as names

# As transformers.exporters names the graphs for the prompt and for the steps.
PREFILL_FILE = "prefill.onnx"
DECODE_FILE = "decode.onnx"

_EXTENSION = ".onnx"
_LONGEST_FIRST = sorted((*names.GRAPH_FILES, PREFILL_FILE, DECODE_FILE), key=len, reverse=True)
_VARIANT_ENDING = re.compile(r"([._-](b?fp?(16|32)|q?u?int\d+|q\d\w*|bnb4|quant(ized)?|opt(imized)?|O\d))+$")
_FLOAT32 = ("", "fp32", "f32")


@dataclass(frozen=True)
class GraphName:
    """`decoder_model_merged_q4.onnx` is the variant `q4` of the part `decoder_model_merged.onnx`."""

    part: str
    variant: str

    @property
    def is_float32(self) -> bool:
        return self.variant in _FLOAT32


def is_graph_file(name: str) -> bool:
    return name.lower().endswith(_EXTENSION) and not name.startswith(".")


def graph_name(file: str) -> GraphName:
    stem = file[: -len(_EXTENSION)] if is_graph_file(file) else file
    for part in _LONGEST_FIRST:
        if match := re.fullmatch(rf"{part.removesuffix(_EXTENSION)}(?:[._-](.+))?", stem):
            return GraphName(part, match[1] or "")
    bare = _VARIANT_ENDING.sub("", stem)
    return GraphName(bare + _EXTENSION, stem[len(bare) + 1 :])
