"""A checkpoint's files: the one set of weights to load, and the side files, code among them, which never runs here.

Damaged files are spotted before a library trips over them.
"""

import json
import re
import shutil
import zipfile
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from onnxproof.core.checkpoint import Checkpoint, Framework, Library
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import LFS_POINTER, as_plain_utf8, lfs_pointer_error, read_json, read_json_object
from onnxproof.core.text import some_of
from onnxproof.detection.library import part_folders, sentence_modules
from onnxproof.detection.listing import (
    Listing,
    StandardName,
    files_under,
    framework_of_file,
    is_hidden,
    is_of_later_stage,
    joined,
    names_in,
    onnx_graphs,
    standard_name,
)

_REDUCED_GRAPH = re.compile(r"[_.-](quantized|quant|b?fp?16|q?u?int[48]|q[248]|w8|bnb4|O[1-4]).*(?=\.onnx$)")
_MAX_SAFETENSORS_HEADER = 100_000_000  # the format's own limit
_ZIP_START = b"PK\x03\x04"
_PICKLE_START = b"\x80"
_HDF5_START = b"\x89HDF"
_SIDE_FILE = re.compile(
    r"""
      (config|modules|model_index|config_sentence_transformers|special_tokens_map|added_tokens|normalizer)\.json
    | (generation|tokenizer|processor|(\w+_)?preprocessor|feature_extractor|audio_tokenizer|scheduler|router)
      _config\.json
    | sentence_\w+_config\.json
    | chat_template\.(jinja|json)
    | (\w+[_-])?tokenizer(\.[\d.]+)?\.json | tekken\.json
    | (\w+[_-])?vocab(-src|-tgt)?\.(txt|json) | merges\.txt | bpe\.codes | dict\.txt
    | (emoji|byte_maps|word_shape|word_pronunciation)\.json | prophetnet\.tokenizer
    | [\w.-]*(token|piece|spm|bpe)[\w.-]*\.model(\.v\d+)? | [\w.-]+\.(spm|tiktoken)
    """,
    re.VERBOSE,
)
_VOCABULARY_FILE = re.compile(r"tokenizer\.json|.*vocab.*|.*\.(model|spm|tiktoken)")
_OF_TOKENIZER = re.compile(rf"{_VOCABULARY_FILE.pattern}|.*token.*|merges\.txt")
_TEMPLATE_FOLDER = "additional_chat_templates"
_CLASS = re.compile(r"(\w+(?:-\w+)*)\.\w+")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w*)\s+import\s+\(?([\w, \t]*)", re.MULTILINE)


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
    if files:
        return Weights(tuple(files), variant)
    own_names = [name for name in names_in(listing.files) if framework_of_file(name) == framework]
    if len(own_names) > 1:
        raise OnnxproofError(
            f"{listing.name} has several weights files ({some_of(own_names, 4)}). "
            f"Give the {'URL' if listing.location else 'path'} of the one that you mean."
        )
    return Weights(tuple(own_names))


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


def _graphs(listing: Listing) -> tuple[str, ...]:
    """The graphs, without the reduced or optimised copies of any that is there in full."""
    if listing.chosen:
        return (listing.chosen,) if listing.chosen.lower().endswith(".onnx") else ()
    graphs = onnx_graphs(listing.files)
    return tuple(graph for graph in graphs if (plain := _REDUCED_GRAPH.sub("", graph)) == graph or plain not in graphs)


def check_side_file(path: Path) -> None:
    if path.suffix == ".json":
        read_json(path)
    else:
        _read_start(path)


def check_weights_file(path: Path) -> None:
    start = _read_start(path)
    if not start:
        problem: str | None = "is empty"
    elif start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        problem = "is a web page, not weights"
    elif path.suffix == ".safetensors":
        with path.open("rb") as file:
            problem = _safetensors_problem(file, path.stat().st_size)
    elif start.startswith(_ZIP_START):
        problem = None if zipfile.is_zipfile(path) else "is truncated: the end of its archive is missing"
    elif path.suffix in (".bin", ".pt", ".pth", ".ckpt") and not start.startswith(_PICKLE_START):
        problem = "is not a PyTorch weights file"
    elif path.suffix in (".h5", ".hdf5", ".keras") and not start.startswith(_HDF5_START):
        problem = "is not a Keras or HDF5 file"
    else:
        problem = None
    if problem:
        raise OnnxproofError(f"{path} {problem}. Delete it, and copy or download it again.")


def _read_start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        cause = "it is a link to something that does not exist" if not path.exists() else error.strerror
        raise OnnxproofError(f"Cannot read {path}: {cause}. Copy or download it again.") from error
    if start.startswith(LFS_POINTER):
        raise lfs_pointer_error(path)
    return start


def _safetensors_problem(file: BinaryIO, size: int) -> str | None:
    header_size = int.from_bytes(file.read(8), "little")
    if header_size > _MAX_SAFETENSORS_HEADER:
        return "is not a safetensors file"
    if size < 8 + header_size:
        return f"is truncated: it ends inside its header, after {size:,} bytes"
    try:
        header = json.loads(file.read(header_size))
        ends = [int(entry["data_offsets"][1]) for name, entry in header.items() if name != "__metadata__"]
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        return "is damaged: its header cannot be read"
    expected = 8 + header_size + max(ends, default=0)
    if size == expected:
        return None
    return f"is {'truncated' if size < expected else 'damaged'}: it has {size:,} bytes, and should have {expected:,}"


def is_side_file(name: str) -> bool:
    return _SIDE_FILE.fullmatch(name) is not None


def side_files(checkpoint: Checkpoint) -> tuple[str, ...]:
    """Relative paths of the configs, tokenizer, processor and chat template files, and the custom code they name.

    The checkpoint must be local or fetched; a loaded model has no files.
    """
    folder = checkpoint.folder
    if folder is None:
        return ()
    files = tuple(file for file in checkpoint.files if not is_hidden(file))
    listing = Listing(checkpoint.source, files, folder.joinpath, ())
    found = [file for file in side_file_names(listing) if (folder / file).is_file()]
    return tuple(sorted({*found, *_named_code_files(folder, found, sentence_modules(listing))}))


def side_file_paths(checkpoint: Checkpoint) -> dict[str, Path]:
    """Where each side file is. An adapter's own replace its base's, but for the config, which peft does not read."""
    own = {name: checkpoint.folder / name for name in side_files(checkpoint) if checkpoint.folder}
    if checkpoint.base is None:
        return own
    inherited = side_file_paths(checkpoint.base)
    if any(map(_VOCABULARY_FILE.fullmatch, own)):  # parts of two tokenizers must not mix
        inherited = {name: path for name, path in inherited.items() if not _OF_TOKENIZER.fullmatch(name)}
    return inherited | own | {"config.json": inherited["config.json"]}


def copy_side_files(checkpoint: Checkpoint, folder: Path) -> None:
    """Copy them as they are, since older libraries cannot read what newer ones save. Only JSON is re-encoded."""
    for name, source in side_file_paths(checkpoint).items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if (recoded := as_plain_utf8(source)) is not None:
            target.write_bytes(recoded)
        else:
            shutil.copyfile(source, target)


def side_file_names(listing: Listing) -> list[str]:
    """The side files but for code. Those of a model's parts go with the file that names them, whatever the library."""
    folders = [*part_folders(listing, "diffusers"), *part_folders(listing, "sentence_transformers")]
    found = []
    for folder in dict.fromkeys(["", *folders]):
        found += [joined(folder, name) for name in names_in(listing.files, folder) if _SIDE_FILE.fullmatch(name)]
        weights = filter(is_of_later_stage, sorted(joined(folder, name) for name in names_in(listing.files, folder)))
        found += islice(weights, 1)  # safetensors, if there are both
        templates = joined(folder, _TEMPLATE_FOLDER)
        found += [joined(templates, name) for name in names_in(listing.files, templates) if name.endswith(".jinja")]
    return found


def required_code(config: dict[str, Any]) -> str | None:
    """The custom class that a model cannot be loaded without.

    Many checkpoints still carry code for an architecture that transformers has since taken in; those need none.
    """
    auto_map = config.get("auto_map")
    if not isinstance(auto_map, dict):
        return None
    classes = [str(code) for auto, code in sorted(auto_map.items()) if auto.startswith(("AutoModel", "AutoConfig"))]
    if not classes:
        return None
    architectures = config.get("architectures")
    names = [config.get("model_type"), *(architectures if isinstance(architectures, list) else ())]
    # The text of transformers' tables of model types and classes: importing them would take seconds.
    spec = find_spec("transformers")
    tables = Path(spec.origin).parent.glob("models/auto/*.py") if spec and spec.origin else ()
    known = "".join(path.read_text("utf-8") for path in tables)
    return None if all(f'"{name}"' in known for name in names) else classes[-1]


def _named_code_files(folder: Path, side_files: list[str], stages: list[dict[str, object]]) -> set[str]:
    """The modules that the configs' `auto_map`s and the stages name, and those that they import from beside them."""
    configs = [folder / file for file in side_files if file.endswith("config.json")]
    pending = [config.with_name(f"{module}.py") for config in configs for module in _mapped_modules(config)]
    pending += [folder / f"{match[1]}.py" for stage in stages if (match := _CLASS.fullmatch(str(stage["type"])))]
    found: set[Path] = set()
    while pending:
        path = pending.pop()
        if path not in found and path.is_file():
            found.add(path)
            for module, names in _RELATIVE_IMPORT.findall(path.read_text("utf-8", errors="replace")):
                pending += [path.with_name(f"{name}.py") for name in re.findall(r"\w+", module or names)]
    return {path.relative_to(folder).as_posix() for path in found}


def _mapped_modules(config: Path) -> list[str]:
    auto_map = read_json_object(config).get("auto_map")
    entries = list(auto_map.values()) if isinstance(auto_map, dict) else [auto_map]
    # A tokenizer's entry is a pair, slow and fast. `repo--module.Class` lives in another repository.
    references = [item for entry in entries for item in (entry if isinstance(entry, list) else [entry])]
    return [match[1] for item in references if (match := _CLASS.fullmatch(str(item)))]
