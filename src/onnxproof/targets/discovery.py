"""Finds the bundle in a file, folder or Hub repository of any exporter, from the names of the files."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from onnxproof.core import graph_names as names
from onnxproof.core.checkpoint import HubOptions
from onnxproof.core.errors import GraphError, OnnxproofError
from onnxproof.core.text import Progress, some_of
from onnxproof.detection.detect import list_hub_graphs
from onnxproof.detection.listing import Listing, entry_names, suggest_path, walk
from onnxproof.detection.pipelines import INDEX_FILE
from onnxproof.graphs.bundle import Bundle, GraphSet
from onnxproof.graphs.graph_file import external_locations
from onnxproof.targets.side_files import download_side_files, graphs_named_for_genai

_MOST_NAMED = 12
# As transformers.exporters names the graphs for the prompt and for the steps.
PREFILL_FILE = "prefill.onnx"
DECODE_FILE = "decode.onnx"
_EXTENSION = ".onnx"
_LONGEST_FIRST = sorted((*names.GRAPH_FILES, PREFILL_FILE, DECODE_FILE), key=len, reverse=True)
_VARIANT_ENDING = re.compile(r"([._-](b?fp?(16|32)|q?u?int\d+|q\d\w*|w8|static|bnb4|quant(ized)?|opt(imized)?|O\d))+$")
_FLOAT32 = ("", "fp32", "f32")


def find_bundle(path: Path, *, with_companions: bool = False) -> Bundle:
    """The graphs of a folder, or one file: `with_companions` adds those of its set without which it cannot run."""
    if path.is_file():
        siblings = entry_names(path.parent) if with_companions else []
        return bundle_around(path.parent, siblings, path.name)
    if not path.is_dir():
        advice = suggest_path(path) or "Give an ONNX file or its folder, or hf://owner/name/file for one on the Hub."
        raise OnnxproofError(f"{path} does not exist. {advice}")
    inner = [f"{names.HUB_GRAPH_FOLDER}/{name}" for name in entry_names(path / names.HUB_GRAPH_FOLDER)]
    files = [file for file in (*entry_names(path), *inner) if not (path / file).is_dir()]
    named = _bundle_for_genai(path, walk(path, depth=1)) if names.GENAI_CONFIG in files else None
    return named or bundle_among(path, files, str(path))


def _bundle_for_genai(root: Path, files: Collection[str]) -> Bundle | None:
    """The graphs that genai_config.json names, unless they have the usual names."""
    named = graphs_named_for_genai(root)
    graph_set = GraphSet({part: root / name for part, name in named.items()})
    if named.get("first") not in files or graph_set in _sets({name: root / name for name in named.values()}):
        return None
    return Bundle(root, (graph_set,), (f"Took {_listed(root, graph_set.paths)}, which {names.GENAI_CONFIG} names.",))


def folder_of_networks(onnx: str | os.PathLike[str]) -> Path | None:
    """The folder, if it looks like an export with a folder for each network."""
    root = Path(os.path.expanduser(onnx))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    is_one = os.fspath(onnx) and any(os.path.lexists(root / name) for name in (INDEX_FILE, "unet", "transformer"))
    return root if is_one else None


def bundle_of_network(folder: Path) -> Bundle:
    """The bundle in one network's folder. Where that holds no graph, it names the missing one."""
    entries = (*entry_names(folder), *entry_names(folder / names.HUB_GRAPH_FOLDER))
    if any(map(is_graph_file, entries)):
        return find_bundle(folder)
    return Bundle(folder, (GraphSet.of(folder / names.MODEL_FILE),))


def bundle_among(root: Path, files: Iterable[str], source: str) -> Bundle:
    """The bundle among `files`, which are relative to `root`. Names alone decide, so nothing is downloaded first."""
    graphs = _graph_paths(root, files)
    near = [path for path in graphs if path.parent in (root, root / names.HUB_GRAPH_FOLDER)]
    if not graphs:
        raise OnnxproofError(f"{source} holds no {names.MODEL_FILE} or other ONNX file. Give the file itself.")
    sets = _float32_sets(root, near) or _only_sets(near)
    if not sets:
        raise OnnxproofError(
            f"{source} holds {_listed(root, graphs)}, and the names do not say which is the whole model in float32. "
            "Give the file to check."
        )
    taken = Bundle(root, sets).paths
    left = [path for path in graphs if path not in taken]
    note = f"Took {_listed(root, taken)}. Not checked: {_listed(root, left)}. To check another, give its file."
    return Bundle(root, sets, (note,) if left else ())


def bundle_around(root: Path, files: Iterable[str], chosen: str) -> Bundle:
    """The file `chosen`, and the rest of its set: of the same variant, or else in float32."""
    path = root / chosen
    name = graph_name(path.name)
    siblings = [each for each in _graph_paths(root, files) if each.parent == path.parent]
    same_variant = _by_part(each for each in siblings if graph_name(each.name).variant == name.variant)
    parts = _by_part(each for each in siblings if graph_name(each.name).is_float32) | same_variant | {name.part: path}
    sets = tuple(graph_set for graph_set in _sets(parts) if path in graph_set.paths) or (GraphSet.of(path),)
    others = [each for each in Bundle(root, sets).paths if each != path]
    note = f"{path.name} is one graph of a set, so it was checked together with {_listed(root, others)}."
    return Bundle(root, sets, (note,) if others else ())


def _graph_paths(root: Path, files: Iterable[str]) -> list[Path]:
    return [root / file for file in files if is_graph_file(Path(file).name)]


def _float32_sets(root: Path, graphs: list[Path]) -> tuple[GraphSet, ...]:
    for folder in (root, root / names.HUB_GRAPH_FOLDER):
        parts = _by_part(path for path in graphs if path.parent == folder and graph_name(path.name).is_float32)
        if sets := _sets(parts):
            return sets
    return ()


def _only_sets(graphs: list[Path]) -> tuple[GraphSet, ...]:
    """Without a standard float32 set: one graph under a name of its own, or the only variant that there is."""
    parsed = {path: graph_name(path.name) for path in graphs}
    if len({name.part for name in parsed.values()}) == 1:
        plain = [path for path, name in parsed.items() if name.is_float32] or graphs
        return (GraphSet.of(plain[0]),) if len(plain) == 1 else ()
    variants = {(path.parent, name.variant) for path, name in parsed.items()}
    return _sets(_by_part(graphs)) if len(variants) == 1 else ()


def _by_part(graphs: Iterable[Path]) -> dict[str, Path]:
    """The graphs by their part. Of `model.onnx` and `model_fp32.onnx`, the plain name wins."""
    return {graph_name(path.name).part: path for path in sorted(graphs, key=lambda path: -len(path.name))}


def _sets(parts: Mapping[str, Path]) -> tuple[GraphSet, ...]:
    files = {"encoder": names.ENCODER_FILE, "embedding": names.EMBEDDING_FILE, **names.MEDIA_FILES}
    before, sets = {part: parts.get(file) for part, file in files.items()}, []
    if whole := parts.get(names.MODEL_FILE):
        sets.append(GraphSet.of(whole))
    if decoder := parts.get(names.DECODER_FILE):
        sets.append(GraphSet.of(decoder, parts.get(names.DECODER_WITH_PAST_FILE), **before))
    if merged := parts.get(names.MERGED_DECODER_FILE):
        sets.append(GraphSet.of(merged, **before))
    if prefill := parts.get(PREFILL_FILE):
        sets.append(GraphSet.of(prefill, parts.get(DECODE_FILE), **before))
    return tuple(sets)


def _listed(root: Path, paths: Iterable[Path]) -> str:
    return some_of((path.relative_to(root).as_posix() for path in paths), _MOST_NAMED)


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


def obtain_bundle(
    model: object, onnx: str | os.PathLike[str], hub: HubOptions, progress: Progress, *, with_side_files: bool = False
) -> Bundle:
    # Against one ONNX file, one file is meant, even if it belongs to a set.
    with_companions = not (isinstance(model, str | os.PathLike) and os.fspath(model).lower().endswith(".onnx"))
    # --revision and --subfolder say where the original is.
    hub = hub if isinstance(model, str) and model == onnx else replace(hub, revision=None, subfolder="")
    listing = list_hub_graphs(onnx, hub, progress)
    if listing is None:
        # Path.expanduser raises for an unknown user.
        return find_bundle(Path(os.path.expanduser(onnx)), with_companions=with_companions)  # noqa: PTH111
    bundle = _download(listing, hub, progress, with_companions)
    if with_side_files:
        download_side_files(listing, bundle, with_code=hub.trust_remote_code)
    return bundle


def named_data_files(listing: Listing, graph: str) -> list[str]:
    """Those files of the listing in which a graph, which is downloaded for this, keeps its weights."""
    path = listing.path_of(graph)
    with suppress(GraphError):  # reading the graph for the check gives the verdict on it
        named = [posixpath.normpath(posixpath.join(graph, "..", each)) for each in external_locations(path)]
        return [file for file in named if file in listing.files]
    return []


def _download(listing: Listing, hub: HubOptions, progress: Progress, with_companions: bool) -> Bundle:
    """Download the graphs that are taken, and the data files that they name."""
    from onnxproof.detection.hub import Snapshot

    assert listing.location and listing.commit
    snapshot = Snapshot(listing.location, listing.commit, hub)
    listing = replace(listing, path_of=partial(snapshot.path_of, progress=progress))
    if listing.chosen:
        bundle = bundle_around(snapshot.folder, listing.files if with_companions else (), listing.chosen)
    else:
        if names.GENAI_CONFIG in listing.files:
            listing.path_of(names.GENAI_CONFIG)
        named_set = _bundle_for_genai(snapshot.folder, listing.files)
        bundle = named_set or bundle_among(snapshot.folder, listing.files, listing.name)
    for path in bundle.paths:
        for file in named_data_files(listing, path.relative_to(bundle.root).as_posix()):
            listing.path_of(file)
    snapshot.remember_revision()
    return replace(bundle, notes=(f"The graphs are from {listing.evidence[0].reason}.", *bundle.notes))
