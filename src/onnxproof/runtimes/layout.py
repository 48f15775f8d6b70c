"""Which graphs a file or folder holds, and the ways in which a client would chain them."""

from dataclasses import dataclass
from pathlib import Path

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError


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


def find_layout(path: Path) -> Layout:
    if path.is_file():
        return Layout(path.parent, (Chain(path),))
    if not path.is_dir():
        raise OnnxproofError(f"{path} does not exist. Give an ONNX file, or a folder that holds one.")
    for folder in (path, path / names.HUB_GRAPH_FOLDER):
        if chains := _chains(folder):
            return Layout(path, chains)
    raise OnnxproofError(f"{path} holds no {names.MODEL_FILE} or {names.ENCODER_FILE}. Give the ONNX file itself.")


def _chains(folder: Path) -> tuple[Chain, ...]:
    def existing(name: str) -> Path | None:
        return folder / name if (folder / name).is_file() else None

    encoder, chains = existing(names.ENCODER_FILE), []
    if whole := existing(names.MODEL_FILE):
        chains.append(Chain(whole))
    if decoder := existing(names.DECODER_FILE):
        chains.append(Chain(decoder, existing(names.DECODER_WITH_PAST_FILE), encoder))
    if merged := existing(names.MERGED_DECODER_FILE):
        chains.append(Chain(merged, encoder=encoder))
    return tuple(chains)
