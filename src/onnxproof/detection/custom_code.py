"""Python files that come with a checkpoint: whether it needs them, and which they are. Nothing here runs them."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxproof.core.json_files import read_json_object

_CLASS = re.compile(r"(\w+(?:-\w+)*)\.\w+")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w*)\s+import\s+\(?([\w, \t]*)", re.MULTILINE)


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
    known = _transformers_auto_source()
    return None if all(f'"{name}"' in known for name in names) else classes[-1]


def required_stage(modules: list[dict[str, object]]) -> str | None:
    """The first stage of a sentence-transformers model whose class is not that library's own."""
    classes = [str(module["type"]) for module in modules]
    return next((name for name in classes if not name.startswith("sentence_transformers.")), None)


def named_code_files(folder: Path, side_files: list[str], stages: list[dict[str, object]]) -> set[str]:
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


def _transformers_auto_source() -> str:
    """The text of transformers' tables of model types and classes: importing them would take seconds."""
    spec = find_spec("transformers")
    if spec is None or spec.origin is None:
        return ""
    return "".join(path.read_text("utf-8") for path in Path(spec.origin).parent.glob("models/auto/*.py"))
