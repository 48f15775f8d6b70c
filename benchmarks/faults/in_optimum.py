"""Runs in Optimum's environment: `in_optimum.py export|publish|validate JOBS RESULTS`, both JSON files."""

import json
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import transformers
from optimum.exporters.onnx import main_export, onnx_export_from_model, validate_model_outputs
from optimum.exporters.onnx.utils import _get_submodels_and_onnx_configs
from optimum.utils import DEFAULT_DUMMY_SHAPES


def load(checkpoint: str, architecture: str) -> Any:
    model, loading = getattr(transformers, architecture).from_pretrained(checkpoint, output_loading_info=True)
    if loading["missing_keys"]:
        raise ValueError(f"This transformers finds no {loading['missing_keys']} in {checkpoint}.")
    return model.eval()


def shapes_for(model: Any) -> dict[str, int]:
    """Optimum's defaults, but for a Whisper that takes less than the usual 30 seconds."""
    if model.config.model_type != "whisper":
        return dict(DEFAULT_DUMMY_SHAPES)
    return DEFAULT_DUMMY_SHAPES | {"nb_max_frames": 2 * model.config.max_source_positions}


def export(checkpoint: str, architecture: str, task: str, folder: str) -> None:
    model = load(checkpoint, architecture)
    Path(folder).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=Path(folder).parent) as staging:
        onnx_export_from_model(model, Path(staging, "export"), task=task, do_validation=False, **shapes_for(model))
        Path(staging, "export").rename(folder)


def publish(checkpoint: str, task: str, library: str, folder: str) -> None:
    """The whole folder, as `optimum-cli export onnx` writes it."""
    main_export(checkpoint, folder, task=task, library_name=library, do_validation=False)


@cache
def prepare(checkpoint: str, architecture: str, task: str) -> tuple[dict[str, Any], float, dict[str, int]]:
    """The parts, tolerance and shapes that Optimum's own export would validate with."""
    model = load(checkpoint, architecture)
    config, parts = _get_submodels_and_onnx_configs(model, task, False, {}, False, "default", "transformers")
    atol = config.ATOL_FOR_VALIDATION
    return parts, atol[task.removesuffix("-with-past")] if isinstance(atol, dict) else atol, shapes_for(model)


def validate(checkpoint: str, architecture: str, task: str, folder: str, seed: int) -> dict[str, str] | None:
    """The first error that a graph in the folder raises."""
    parts, atol, shapes = prepare(checkpoint, architecture, task)
    transformers.set_seed(seed)
    for name, (model, config) in parts.items():
        path = Path(folder, f"{name}.onnx")
        try:
            validate_model_outputs(config, model, path, list(config.outputs), atol, shapes, use_subprocess=False)
        except Exception as error:  # whatever it raises reaches Optimum's user
            return {"error": type(error).__name__, "message": str(error)}
    return None


if __name__ == "__main__":
    action, jobs, results = sys.argv[1:]
    work = {"export": export, "publish": publish, "validate": validate}[action]
    Path(results).write_text(json.dumps([work(**job) for job in json.loads(Path(jobs).read_text())], indent=1))
