"""What a folder layout decides about an export."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Target:
    """A folder layout, as `--layout` names it.

    With `side_by_side`, each variant gets files of its own beside the float32 graphs; otherwise it replaces them.
    `complete` adds to a model's folder what the layout's clients need. It may run several times.
    """

    name: str
    graph_folder: str = ""
    side_by_side: bool = False
    variant_names: Mapping[str, str] = field(default_factory=dict)
    complete: Callable[[Path], None] = lambda folder: None

    def variant_path(self, graph: Path, variant: str) -> Path:
        """Where that variant of a float32 graph goes."""
        if not self.side_by_side:
            return graph
        return graph.with_stem(f"{graph.stem}_{self.variant_names.get(variant, variant)}")
