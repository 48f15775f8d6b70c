"""Small folders of side files, edits of them, and their comparison without any model."""

import json
import shutil
import tempfile
from pathlib import Path

from onnxproof.core.signature import Decoding, Input, Signature
from onnxproof.side_files.comparison import Comparison
from onnxproof.side_files.folder import SideFolder
from onnxproof.side_files.table import compare_folder
from onnxproof.targets.side_files import client_files

CLASSIFIER = Signature("text-classification", (Input("token_type_ids", "int64", "segments", ()),), ())
GENERATOR = Signature("text-generation", (), (), decoding=Decoding("input_ids", cached=True, has_encoder=False))
TRANSLATOR = Signature("text2text-generation", (), (), decoding=Decoding("input_ids", cached=True, has_encoder=True))


def write(folder, files):
    """Text as it is, and anything else as JSON."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


def changed(file, change=None, **settings):
    """An edit of one JSON file, in which None removes a setting."""

    def edit(folder):
        value = json.loads((folder / file).read_text("utf-8"))
        if change:
            change(value)
        else:
            value = {key: each for key, each in (value | settings).items() if settings.get(key, 0) is not None}
        write(folder, {file: value})

    return edit


def replaced(file, old, new):
    def edit(folder):
        content = (folder / file).read_bytes()
        assert old.encode() in content
        (folder / file).write_bytes(content.replace(old.encode(), new.encode()))

    return edit


def added(file, content):
    return lambda folder: write(folder, {file: content})


def removed(*files):
    return lambda folder: [(folder / file).unlink() for file in files]


def edited_copy(original, tmp_path, *edits):
    copy = shutil.copytree(original, Path(tempfile.mkdtemp(dir=tmp_path)) / "copy")
    for edit in edits:
        edit(copy)
    return copy


def comparison_of(original, copy, signature=CLASSIFIER, samples=()):
    return Comparison(*(SideFolder(client_files(each), copy.parent) for each in (original, copy)), signature, samples)


def compared(original, copy, signature=CLASSIFIER, samples=()):
    comparison = comparison_of(original, copy, signature, samples)
    compare_folder(comparison)
    return comparison.outcome


def assert_fault(original, tmp_path, edit, file, words, signature=CLASSIFIER):
    """One finding names the file, and the original's version of that file mends the folder."""
    copy = edited_copy(original, tmp_path, edit)
    (finding,) = compared(original, copy, signature).findings
    assert (finding.kind, finding.file) == ("side_files", file)
    assert finding.message.startswith(file)
    assert words in finding.message
    (copy / file).unlink(missing_ok=True)
    if (original / file).exists():
        shutil.copyfile(original / file, copy / file)
    assert compared(original, copy, signature).findings == []
