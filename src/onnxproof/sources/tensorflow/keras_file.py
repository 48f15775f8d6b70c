"""What a Keras file says about itself, read without Keras so that none of its code can run."""

import json
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from onnxproof.core.errors import OnnxproofError, first_line

_CLASSES_WITH_CODE = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_OWN_MODULE = re.compile(r"builtins|(tf_)?keras(?!.*\.(utils|saving|datasets|callbacks)\b)(\..*)?")
# Keras 2 stores `x + y` and its like as the name of any TensorFlow function, of which these only compute.
_PURE_FUNCTION = re.compile(
    r"(compat\.v\d\.)?((__operators__|math|nn|linalg|image|signal|bitwise|dtypes|random|keras\.(activations|backend))"
    r"\.[\w.]+|(?!load_|py_func|numpy_function|[pP]rint|\w+_file)\w+)"
)


@dataclass(frozen=True)
class KerasFile:
    """`path` is what Keras is given to load."""

    path: Path
    is_keras_2: bool
    config: dict[str, Any]

    def own_code(self) -> str | None:
        """The first thing in the model that would run Python code of the file's choosing."""
        return next(_code_in(self.config), None)


def read_keras_file(path: Path) -> KerasFile:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                version = json.loads(archive.read("metadata.json"))["keras_version"]
                config = archive.read("config.json")
        elif path.name == "model.weights.h5" and path.with_name("metadata.json").is_file():  # an unpacked .keras
            version = json.loads(path.with_name("metadata.json").read_bytes())["keras_version"]
            path, config = path.parent, path.with_name("config.json").read_bytes()
        else:
            with h5py.File(path) as file:
                version, config = file.attrs.get("keras_version", "2"), file.attrs.get("model_config")
        described = dict(json.loads(config)) if config is not None else None
    except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise OnnxproofError(
            f"{path} is damaged, or is not a Keras model: {first_line(error)}. Copy or download it again."
        ) from error
    if described is None:
        raise OnnxproofError(
            f"{path} has weights but no architecture. Build the model, load them, and save it with model.save()."
        )
    described.pop("compile_config", None)  # losses and metrics are never loaded
    version = version.decode() if isinstance(version, bytes) else str(version)
    return KerasFile(path, version.startswith(("1.", "2")), described)


def _code_in(value: object) -> Iterator[str]:
    if isinstance(value, list):
        for inner in value:
            yield from _code_in(inner)
    if not isinstance(value, dict):
        return
    kind, module, config = value.get("class_name"), value.get("module"), value.get("config")
    fields = config if isinstance(config, dict) else {}
    if kind in _CLASSES_WITH_CODE:
        yield f"the {kind} layer {fields['name']}" if "name" in fields else "a lambda function"
    if kind and isinstance(module, str) and not _OWN_MODULE.fullmatch(module):
        yield f"{config if kind == 'function' else kind} of the module {module}"
    if str(kind).endswith("OpLambda") and not _PURE_FUNCTION.fullmatch(str(fields.get("function"))):
        yield f"a call of tf.{fields.get('function')}"
    yield from _code_in(list(value.values()))
