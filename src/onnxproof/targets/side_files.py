"""Finds the side files in anyone's folder: where clients look for them, and which they read."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from onnxproof.core.errors import OnnxproofError
from onnxproof.core.graph_names import GENAI_CONFIG, HUB_GRAPH_FOLDER, file_for_genai
from onnxproof.core.json_files import read_json_object
from onnxproof.detection.files import is_side_file, side_file_names
from onnxproof.detection.listing import Listing, files_under, joined, names_in, walk
from onnxproof.detection.pipelines import INDEX_FILE
from onnxproof.graphs.bundle import Bundle, Part

# sentence-transformers numbers its stages' folders. The first is the network, whose weights are in the graph.
_OF_LATER_STAGE = re.compile(r"[1-9]\d*_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")
_GENAI_SECTIONS: dict[Part, str] = {"image": "vision", "audio": "speech", "embedding": "embedding", "first": "decoder"}


def side_file_places(bundle: Bundle) -> list[Path]:
    """The folders from which clients of these graphs take side files: a repository's `onnx/` may have its own."""
    return list(dict.fromkeys([*places_around(bundle.root), *(path.absolute().parent for path in bundle.paths)]))


def places_around(folder: Path) -> list[Path]:
    """The folder, after the repository's root if it is that one's `onnx/`."""
    folder = folder.absolute()
    is_inner = folder.name == HUB_GRAPH_FOLDER and not (folder / "config.json").exists()
    return [folder.parent, folder] if is_inner and (folder.parent / "config.json").exists() else [folder]


def client_file_names(listing: Listing, place: str = "", *, with_code: bool = False) -> list[str]:
    """The files of one place that its clients read beside the graphs, relative to the listing."""
    files = files_under(listing.files, place)
    found = [name for name in names_in(files) if is_side_file(name) or name == GENAI_CONFIG]
    found += [name for name in names_in(files) if with_code and name.endswith(".py")]
    found += filter(_OF_LATER_STAGE.fullmatch, files)
    if INDEX_FILE in files:  # which does not name the halves of an autoencoder
        found += [name for name in files if name.count("/") == 1 and is_side_file(name.partition("/")[2])]
    if GENAI_CONFIG in files:
        with suppress(OnnxproofError):
            genai = read_json_object(listing.path_of(joined(place, GENAI_CONFIG)))
            found += [name for name in files if name == file_for_genai(genai, "vision", "config_filename")]
    with suppress(OnnxproofError):  # a damaged index of parts is among the files, and gets its finding there
        found += side_file_names(
            replace(listing, files=files, path_of=lambda name: listing.path_of(joined(place, name)))
        )
    return [joined(place, name) for name in dict.fromkeys(found)]


def client_files(folder: Path, *, with_code: bool = False) -> dict[str, Path]:
    """Those of a folder on this machine, by their names in it."""
    listing = Listing(str(folder), walk(folder, depth=1), folder.joinpath, ())
    return {name: folder / name for name in client_file_names(listing, with_code=with_code)}


def download_side_files(listing: Listing, bundle: Bundle, *, with_code: bool) -> None:
    """Those of a Hub repository that go with its graphs."""
    for folder in dict.fromkeys([bundle.root, *(path.parent for path in bundle.paths)]):
        place = "/".join(folder.relative_to(bundle.root).parts)
        for name in client_file_names(listing, place, with_code=with_code):
            listing.path_of(name)
        for named in graphs_named_for_genai(folder).values():
            if joined(place, named) in listing.files:
                listing.path_of(joined(place, named))


def graphs_named_for_genai(folder: Path) -> dict[Part, str]:
    """The graphs that onnxruntime-genai would load from the folder: a decoder, and those of a multimodal model."""
    with suppress(OnnxproofError):  # a damaged config gets its finding among the side files
        config = read_json_object(folder / GENAI_CONFIG)
        named = {part: file_for_genai(config, section) for part, section in _GENAI_SECTIONS.items()}
        if named["first"] and "encoder" not in config["model"]:
            paths = {part: PurePosixPath(name) for part, name in named.items() if name}
            return {part: str(x) for part, x in paths.items() if not x.is_absolute() and ".." not in x.parts}
    return {}
