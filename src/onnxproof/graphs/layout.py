"""Which graphs a file or folder holds, and the ways in which a client would chain them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.text import some_of
from onnxproof.detection.local import entry_names, suggest_path
from onnxproof.graphs.file_names import DECODE_FILE, PREFILL_FILE, graph_name, is_graph_file

_MOST_NAMED = 12


@dataclass(frozen=True)
class Chain:
    """`first` takes a prompt, or is the whole model; `later` takes the steps that follow, on the cache."""

    first: Path
    later: Path | None = None
    encoder: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(path for path in (self.encoder, self.first, self.later) if path))

    @property
    def name(self) -> str:
        return " + ".join(path.name for path in self.paths if path != self.encoder)


@dataclass(frozen=True)
class Layout:
    root: Path
    chains: tuple[Chain, ...]
    notes: tuple[str, ...] = ()

    @property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(path for chain in self.chains for path in chain.paths))


def find_layout(path: Path, *, with_companions: bool = False) -> Layout:
    """The graphs of a folder, or one file: `with_companions` adds those of its set without which it cannot run."""
    if path.is_file():
        siblings = entry_names(path.parent) if with_companions else []
        return layout_around(path.parent, siblings, path.name)
    if not path.is_dir():
        advice = suggest_path(path) or "Give an ONNX file or its folder, or hf://owner/name/file for one on the Hub."
        raise OnnxproofError(f"{path} does not exist. {advice}")
    inner = [f"{names.HUB_GRAPH_FOLDER}/{name}" for name in entry_names(path / names.HUB_GRAPH_FOLDER)]
    return layout_among(path, [file for file in (*entry_names(path), *inner) if not (path / file).is_dir()], str(path))


def layout_among(root: Path, files: Iterable[str], source: str) -> Layout:
    """Chooses by name alone, so that nothing has to be downloaded first. `files` are relative to `root`."""
    graphs = _graph_paths(root, files)
    near = [path for path in graphs if path.parent in (root, root / names.HUB_GRAPH_FOLDER)]
    if not graphs:
        raise OnnxproofError(f"{source} holds no {names.MODEL_FILE} or other ONNX file. Give the file itself.")
    chains = _float32_chains(root, near) or _only_chains(near)
    if not chains:
        raise OnnxproofError(
            f"{source} holds {_listed(root, graphs)}, and the names do not say which is the whole model in float32. "
            "Give the file to check."
        )
    taken = Layout(root, chains).paths
    left = [path for path in graphs if path not in taken]
    note = f"Took {_listed(root, taken)}. Not checked: {_listed(root, left)}. To check another, give its file."
    return Layout(root, chains, (note,) if left else ())


def layout_around(root: Path, files: Iterable[str], chosen: str) -> Layout:
    """The file `chosen`, and the rest of its set: of the same variant, or else in float32."""
    path = root / chosen
    name = graph_name(path.name)
    siblings = [each for each in _graph_paths(root, files) if each.parent == path.parent]
    same_variant = _by_part(each for each in siblings if graph_name(each.name).variant == name.variant)
    parts = _by_part(each for each in siblings if graph_name(each.name).is_float32) | same_variant | {name.part: path}
    chains = tuple(chain for chain in _chains(parts) if path in chain.paths) or (Chain(path),)
    others = [each for each in Layout(root, chains).paths if each != path]
    note = f"{path.name} is one graph of a set, so it was checked together with {_listed(root, others)}."
    return Layout(root, chains, (note,) if others else ())


def _graph_paths(root: Path, files: Iterable[str]) -> list[Path]:
    return [root / file for file in files if is_graph_file(Path(file).name)]


def _float32_chains(root: Path, graphs: list[Path]) -> tuple[Chain, ...]:
    for folder in (root, root / names.HUB_GRAPH_FOLDER):
        parts = _by_part(path for path in graphs if path.parent == folder and graph_name(path.name).is_float32)
        if chains := _chains(parts):
            return chains
    return ()


def _only_chains(graphs: list[Path]) -> tuple[Chain, ...]:
    """Without a standard float32 set: one graph under a name of its own, or the only variant that there is."""
    parsed = {path: graph_name(path.name) for path in graphs}
    if len({name.part for name in parsed.values()}) == 1:
        plain = [path for path, name in parsed.items() if name.is_float32] or graphs
        return (Chain(plain[0]),) if len(plain) == 1 else ()
    if len({(path.parent, name.variant) for path, name in parsed.items()}) == 1:
        return _chains(_by_part(graphs))
    return ()


def _by_part(graphs: Iterable[Path]) -> dict[str, Path]:
    """Of `model.onnx` and `model_fp32.onnx`, the plain name wins."""
    return {graph_name(path.name).part: path for path in sorted(graphs, key=lambda path: -len(path.name))}


def _chains(parts: Mapping[str, Path]) -> tuple[Chain, ...]:
    encoder, chains = parts.get(names.ENCODER_FILE), []
    if whole := parts.get(names.MODEL_FILE):
        chains.append(Chain(whole))
    if decoder := parts.get(names.DECODER_FILE):
        chains.append(Chain(decoder, parts.get(names.DECODER_WITH_PAST_FILE), encoder))
    if merged := parts.get(names.MERGED_DECODER_FILE):
        chains.append(Chain(merged, encoder=encoder))
    if prefill := parts.get(PREFILL_FILE):
        chains.append(Chain(prefill, parts.get(DECODE_FILE), encoder))
    return tuple(chains)


def _listed(root: Path, paths: Iterable[Path]) -> str:
    return some_of((path.relative_to(root).as_posix() for path in paths), _MOST_NAMED)
