"""A second opinion on a pass, with none of onnxproof's code: ONNX Runtime against the model, at a new size."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.coverage.cross_check_multimodal import three_graphs
from benchmarks.coverage.sessions import CACHE, Arrays, as_past, call, run, session

_LIMIT = 1e-3  # of the largest value: far above rounding, and far below a wrong layer
_SIZES = {"text_batch_size": 12, "num_choices": 5, "height": 160, "width": 96}
_ROWS, _TOKENS, _SAMPLES, _PROMPT = 6, 44, 21_003, 41


class DisagreementError(Exception):
    pass


def cross_check(model: Any, folder: Path, *, one_token_steps: bool = False) -> float:
    """The largest difference, over the largest value. A fused decoder steps a batch only by single tokens."""
    if (folder / "encoder_model.onnx").exists():
        pairs = _encoder_and_decoder(model, folder)
    elif (folder / "embed_tokens.onnx").exists():
        pairs = three_graphs(model, folder)
    else:
        ends = range(_PROMPT, _TOKENS + 1) if one_token_steps else (_PROMPT, _TOKENS)
        pairs = _one_graph(model, session(folder / "model.onnx"), ends)
    worst = 0.0
    for name, (actual, desired) in pairs.items():
        if actual.shape != desired.shape:
            raise DisagreementError(f"{name} has the shape {actual.shape}, not {tuple(desired.shape)}")
        error = float(np.abs(actual - desired.numpy()).max() / desired.abs().max().clamp(min=1e-30))
        if not error <= _LIMIT:
            raise DisagreementError(f"{name} differs by {error:.1e} of its largest value")
        worst = max(worst, error)
    return worst


def _one_graph(model: Any, graph: Any, step_ends: Sequence[int]) -> Arrays:
    inputs = _inputs(graph)
    cache = {name: np.zeros_like(inputs.pop(name)) for name in list(inputs) if CACHE.match(name)}
    settings = {name: inputs.pop(name) * 0 for name in list(inputs) if name == "num_logits_to_keep"}
    desired = call(model, inputs)
    if not cache:
        return {name: (actual, desired[name]) for name, actual in run(graph, inputs).items()}
    logits = []
    for start, end in pairwise((0, *step_ends)):
        new = {name: rows[:, 0 if name == "attention_mask" else start : end] for name, rows in inputs.items()}
        results = run(graph, new | cache | settings)
        cache = as_past(results)
        logits.append(results["logits"])
    return {"logits": (np.concatenate(logits, 1), desired["logits"])}


def _encoder_and_decoder(model: Any, folder: Path) -> Arrays:
    encoder = session(folder / "encoder_model.onnx")
    inputs = _inputs(encoder)
    tokens = np.random.default_rng(1).integers(4, 30, (_ROWS, _PROMPT + 1))
    source = {"encoder_hidden_states": run(encoder, inputs)["last_hidden_state"]}
    source["encoder_attention_mask"] = inputs.get("attention_mask")
    first = run(session(folder / "decoder_model.onnx"), source | {"input_ids": tokens[:, :-1]})
    step = source | as_past(first) | {"input_ids": tokens[:, -1:]}
    second = run(session(folder / "decoder_with_past_model.onnx"), step)
    desired = call(model, inputs | {"decoder_input_ids": tokens})["logits"]
    return {"logits": (np.concatenate([first["logits"], second["logits"]], 1), desired)}


def _inputs(graph: Any) -> Arrays:
    generator, inputs = np.random.default_rng(0), {}
    for spec in graph.get_inputs():
        shape = [axis if isinstance(axis, int) else _size(spec.name, axis) for axis in spec.shape]
        values: Any
        if spec.name == "position_ids":
            values = np.broadcast_to(np.arange(shape[-1]), shape)
        elif spec.name.endswith("mask"):
            values = np.ones(shape)
        elif spec.name == "bbox":
            values = np.sort(generator.integers(0, 1000, shape), axis=-1)
        elif "float" in spec.type:
            values = generator.normal(size=shape)
        else:
            values = generator.integers(*((4, 30) if spec.name.endswith("input_ids") else (0, 2)), shape)
        inputs[spec.name] = values.astype(np.float32 if "float" in spec.type else spec.type[len("tensor(") : -1])
    return inputs


def _size(name: str, axis: str) -> int:
    if axis == "past_sequence_length":
        return 0
    if axis.endswith("length"):
        return _SAMPLES if name == "input_values" else _TOKENS
    return _SIZES.get(axis, _ROWS)
