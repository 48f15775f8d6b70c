"""The folder layouts that `--layout` can name, and what each decides about an export."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.graph_names import GENAI_CONFIG, HUB_GRAPH_FOLDER
from onnxproof.targets.genai import complete_for_genai
from onnxproof.targets.genai_vision import require_known_family
from onnxproof.targets.hub import complete_for_transformers_js


def _as_it_is(folder: Path) -> None:
    """For a layout whose clients need no more than the checkpoint's side files."""


@dataclass(frozen=True)
class Target:
    """A folder layout, as `--layout` names it.

    With `side_by_side`, each variant gets files of its own beside the float32 graphs; otherwise it replaces them.
    `complete` adds to a model's folder what the layout's clients need. It may run several times.
    A fused decoder may rely on clients that `pads_right`. Its `logits` are for all tokens, for as many as a client
    has `asked` for, or for the last one unless it asks.
    `own_config` is the file by which a runtime with its own generation loop finds the graphs.
    `admit_multimodal` refuses, by its side files, such a model that the clients cannot run. With `merges_features`
    its table of embeddings takes the encoder's rows. With `renames_media` inputs have transformers.js's names.
    """

    name: str
    graph_folder: str = ""
    side_by_side: bool = False
    variant_names: Mapping[str, str] = field(default_factory=dict)
    complete: Callable[[Path], None] = _as_it_is
    own_config: str = ""
    is_for_browsers: bool = False
    always_fuses: bool = False
    pads_right: bool = False
    feeds_token_types: bool = False
    admit_multimodal: Callable[[Path], None] = _as_it_is
    merges_features: bool = False
    renames_media: bool = True
    logits: Literal["all", "asked", "last"] = "all"

    def carried_over(self, side_files: Mapping[str, Path]) -> dict[str, Path]:
        """Those of an existing export's side files that stay true: a runtime's config would name a graph that moved."""
        stale = {each.own_config for each in TARGETS.values()} if self.graph_folder else set()
        return {name: path for name, path in side_files.items() if name not in stale}

    def variant_path(self, graph: Path, variant: str) -> Path:
        """Where that variant of a float32 graph goes."""
        if not self.side_by_side:
            return graph
        return graph.with_stem(f"{graph.stem}_{self.variant_names.get(variant, variant)}")


OPTIMUM = Target("optimum", feeds_token_types=True)
HUB = Target(
    "hub",
    HUB_GRAPH_FOLDER,
    side_by_side=True,
    variant_names={"int8": "quantized"},  # what transformers.js loads by default in a browser
    complete=complete_for_transformers_js,
    is_for_browsers=True,
    logits="asked",
)
GENAI = Target(
    "genai",
    complete=complete_for_genai,
    own_config=GENAI_CONFIG,
    always_fuses=True,
    pads_right=True,
    admit_multimodal=require_known_family,
    merges_features=True,
    renames_media=False,
    logits="last",
)
TARGETS = {target.name: target for target in (OPTIMUM, HUB, GENAI)}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise OnnxproofError(f"Unknown layout '{name}'. Choose from: {', '.join(TARGETS)}.")
    return TARGETS[name]
