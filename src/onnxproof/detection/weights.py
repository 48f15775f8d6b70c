"""Choosing the one set of weights that will be loaded."""

import re
from dataclasses import dataclass

from onnxproof.core.checkpoint import Framework, Library
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.text import some_of
from onnxproof.detection.file_names import StandardName, framework_of_file, onnx_graphs, standard_name
from onnxproof.detection.library import part_folders
from onnxproof.detection.listing import Listing, files_under, joined, names_in

_REDUCED_GRAPH = re.compile(r"[_.-](quantized|quant|b?fp?16|q?u?int[48]|q[248]|bnb4|O[1-4]).*(?=\.onnx$)")


@dataclass(frozen=True)
class Weights:
    files: tuple[str, ...]
    variant: str | None = None


def choose_weights(listing: Listing, framework: Framework, library: Library) -> Weights:
    """The files to load, if there are any of that framework. Shards are those that the index names, present or not."""
    if framework == "onnx":
        return Weights(_graphs(listing))
    if library == "tensorflow":
        variables = [joined("variables", file) for file in files_under(listing.files, "variables")]
        return Weights(("saved_model.pb", *variables) if "saved_model.pb" in listing.files else ())
    sets = {folder: _standard_sets(listing, folder, framework) for folder in part_folders(listing, library)}
    if listing.chosen and framework_of_file(listing.chosen) == framework:
        if (chosen := standard_name(listing.chosen)) is None:
            return Weights((listing.chosen,))
        sets[""] = [chosen]
    variant = _needed_variant(listing, sets)
    files: list[str] = []
    for folder, found in sets.items():
        if usable := [name for wanted in (variant, None) for name in found if name.variant == wanted]:
            files += _files_of(listing, folder, usable[0])
    return Weights(tuple(files), variant) if files else Weights(_sole_file(listing, framework))


def _standard_sets(listing: Listing, folder: str, framework: Framework) -> list[StandardName]:
    found = {standard for name in names_in(listing.files, folder) if (standard := standard_name(name))}
    return sorted((name for name in found if name.framework == framework), key=lambda name: (name.rank, name.single))


def _needed_variant(listing: Listing, sets: dict[str, list[StandardName]]) -> str | None:
    """The variant to load, such as fp16. One is used only where some part of the model has no plain weights."""
    lacking = {folder: found for folder, found in sets.items() if found and all(name.variant for name in found)}
    if not lacking:
        return None
    shared = set.intersection(*({name.variant for name in found} for found in lacking.values()))
    if len(shared) == 1:
        return shared.pop()
    files = [joined(folder, name.single) for folder, found in lacking.items() for name in found]
    raise OnnxproofError(
        f"{listing.name} has several variants of its weights ({some_of(files, 4)}) and no plain one. "
        f"Give the {'URL' if listing.location else 'path'} of the file that you mean."
    )


def _files_of(listing: Listing, folder: str, standard: StandardName) -> list[str]:
    names = names_in(listing.files, folder)
    if standard.single in names:
        return [joined(folder, standard.single)]
    weight_map = listing.config(joined(folder, standard.index)).get("weight_map")
    if isinstance(weight_map, dict) and weight_map:
        return sorted({joined(folder, str(shard)) for shard in weight_map.values()})
    return [joined(folder, name) for name in names if name != standard.index and standard_name(name) == standard]


def _sole_file(listing: Listing, framework: Framework) -> tuple[str, ...]:
    """Weights under a name of the user's own."""
    found = [name for name in names_in(listing.files) if framework_of_file(name) == framework]
    if len(found) > 1:
        raise OnnxproofError(
            f"{listing.name} has several weights files ({some_of(found, 4)}). "
            f"Give the {'URL' if listing.location else 'path'} of the one that you mean."
        )
    return tuple(found)


def _graphs(listing: Listing) -> tuple[str, ...]:
    """The graphs, without the reduced or optimised copies of any that is there in full."""
    if listing.chosen:
        return (listing.chosen,) if listing.chosen.lower().endswith(".onnx") else ()
    graphs = onnx_graphs(listing.files)
    return tuple(graph for graph in graphs if (plain := _REDUCED_GRAPH.sub("", graph)) == graph or plain not in graphs)
