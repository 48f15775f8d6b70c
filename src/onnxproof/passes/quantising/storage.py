"""The ways in which a layer can be stored, and what each value of `--quantize` starts from and falls back to."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from onnxproof.core.graph_names import JOINED
from onnxproof.core.options import Storage
from onnxproof.passes.quantising.rounding import Grid

if TYPE_CHECKING:
    from onnxproof.passes.quantising.layers import Use

MEGABYTE = 1e6
# With 8 bits, x86 processors without VNNI saturate on signed weights, and those with it are slow on unsigned ones.
_SIGNED = Grid(7)
_ROWS = Grid(8)
_PRODUCT_GRIDS: dict[Storage, Grid] = {
    "int8": _SIGNED,
    "int8-static": _SIGNED,
    "q4": Grid(4, block=32, asymmetric=True),
    "q8": Grid(8, block=64),
    "w8": _ROWS,
}


@dataclass(frozen=True)
class LayerFacts:
    """A layer as the search sees it. The graphs of a bundle hold `copies` of it, and its readers lie in `modules`.

    Layers of one `unit` are measured together: the experts of a mixture, of which a few cases reach only some.
    """

    key: str
    name: str
    modules: tuple[str, ...]
    uses: frozenset["Use"]
    size: int
    unit: str
    copies: int = 1

    def matches(self, pattern: str) -> bool:
        return any(name_matches(name, pattern) for name in (*self.name.split(JOINED), *self.modules))

    def ladder(self, recipe: Storage) -> tuple[Storage, ...]:
        """Its storages, the plainest first. Tables get 8 bits: in 4, a tied one costs as much as all other layers."""
        first: tuple[Storage, ...] = ()
        if self.uses == {"product"}:
            first = (recipe, "q8") if recipe == "q4" else (recipe,)
        elif "product" in self.uses and recipe != "w8":
            first = ("q8",)
        elif self.uses == {"convolution"} and recipe == "int8-static":
            first = (recipe,)
        return tuple(dict.fromkeys([*first, "w8", "float32"]))

    def bytes_as(self, storage: Storage) -> float:
        bits = 32 if storage == "float32" else grid_of(storage, self.uses).stored_bits
        return self.copies * self.size * bits / 8


def grid_of(storage: Storage, uses: "frozenset[Use] | set[Use]") -> Grid:
    return _PRODUCT_GRIDS[storage] if uses == {"product"} or storage == "int8-static" else _ROWS


def name_matches(name: str, pattern: str) -> bool:
    """Whether the pattern, which may have wildcards, is some of the name's dotted parts."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")
