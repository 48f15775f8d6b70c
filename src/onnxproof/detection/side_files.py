"""The files that belong beside a model's weights, and so beside its export."""

import re
import shutil
from pathlib import Path

from onnxproof.core.checkpoint import Checkpoint
from onnxproof.core.json_files import as_plain_utf8
from onnxproof.detection.custom_code import named_code_files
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
    found = _existing(folder, side_file_names(listing))
    return tuple(sorted({*found, *named_code_files(folder, found, sentence_modules(listing))}))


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


def _existing(folder: Path, files: list[str]) -> list[str]:
    return [file for file in files if (folder / file).is_file()]
