"""Small random checkpoints of sentence-transformers, timm and PEFT, and a way to open any checkpoint in-process."""

import tempfile
from pathlib import Path

from onnxproof.core.options import LoadOptions
from onnxproof.core.text import silent
from onnxproof.sources.load import load_original
from onnxproof.sources.opening import obtain
from onnxproof.sources.readable_folder import readable_folder


def opened(model, tmp_path, **options):
    """The original that `export` would load in a child process, already described."""
    load = LoadOptions(**options)
    checkpoint = obtain(model, load, silent)
    original = load_original(checkpoint, load, readable_folder(checkpoint, Path(tempfile.mkdtemp(dir=tmp_path))))
    original.describe()
    return original


def saved_bert(folder, class_name="BertModel", seed=0, **settings):
    """One layer, with a tokenizer."""
    import transformers
    from support.qa_bert import VOCABULARY, save_with_tokenizer
    from support.tiny_models import BERT, randomised

    config = transformers.BertConfig(**BERT | {"vocab_size": len(VOCABULARY), "num_hidden_layers": 1} | settings)
    return save_with_tokenizer(randomised(getattr(transformers, class_name), config, seed), folder)


def edit_weights(path, drop=(), **added):
    from safetensors.torch import load_file, save_file

    weights = {name: tensor.clone() for name, tensor in load_file(path).items() if not name.endswith(tuple(drop))}
    path.unlink()  # a model that was loaded from it may still map it
    save_file(weights | added, path, {"format": "pt"})


def statuses(report):
    return {case.name: case.status for case in report.cases}
