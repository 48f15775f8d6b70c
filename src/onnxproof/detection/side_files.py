"""The files that belong beside a model's weights and its export, Python code among them. Nothing here runs it."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.json_files import as_plain_utf8, read_json_object
from onnxproof.detection.library import part_folders, sentence_modules
from onnxproof.detection.listing import Listing, is_hidden, joined, names_in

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


def required_stage(modules: list[dict[str, object]]) -> str | None:
    """The first stage of a sentence-transformers model whose class is not that library's own."""
    classes = [str(module["type"]) for module in modules]
    return next((name for name in classes if not name.startswith("sentence_transformers.")), None)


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
