"""Runs an export on one input with ONNX Runtime alone, so that no ground truth here rests on onnxproof."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray

from benchmarks.coverage.cross_check_multimodal import three_graphs

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Witness:
    """`length` counts the prompt's tokens, or samples of audio. `steps` are tokens fed after it, on the cache."""

    rows: int = 2
    length: int | None = None
    image: tuple[int, int] = (224, 224)
    padding: Literal["none", "left", "right"] = "none"
    steps: tuple[int, ...] = ()
    token: int | None = None


def inputs_for(model: Any, witness: Witness) -> Arrays:
    """Keywords for the model's `forward`, with the tokens of all steps in one piece."""
    random, config, rows = np.random.default_rng(0), model.config, witness.rows

    def noise(*shape: int) -> NDArray[np.float32]:
        return random.standard_normal((rows, *shape), np.float32)

    def tokens(length: int) -> NDArray[np.int64]:
        # From one half of the vocabulary, so that a fault at an id in the other shows only when it is asked for.
        return random.integers(5, config.vocab_size // 2, (rows, length))

    if model.main_input_name == "pixel_values":
        sides = (config.image_size,) * 2 if hasattr(config, "image_size") else witness.image
        return {"pixel_values": noise(3, *sides)}
    if model.main_input_name == "input_values":
        return {"input_values": noise(witness.length or 16000)}
    decoded = {"decoder_input_ids": tokens(4 + sum(witness.steps))} if config.is_encoder_decoder else {}
    if model.main_input_name == "input_features":
        return {"input_features": noise(config.num_mel_bins, 2 * config.max_source_positions), **decoded}

    prompt = witness.length or 16
    ids = tokens(prompt + (0 if decoded else sum(witness.steps)))
    if witness.token is not None:
        ids[:, prompt // 2] = witness.token
    mask = np.ones_like(ids)
    for row in range(rows) if witness.padding != "none" else ():
        padded = row * prompt // rows
        mask[row, slice(padded) if witness.padding == "left" else slice(prompt - padded, prompt)] = 0
    inputs = {"input_ids": ids, "attention_mask": mask, **decoded}
    if getattr(config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = random.integers(0, 2, ids.shape)
    if model.can_generate() and not decoded:
        inputs["position_ids"] = np.maximum(mask.cumsum(1) - 1, 0)
    return inputs


def run_original(model: Any, witness: Witness) -> Arrays:
    inputs = inputs_for(model, witness)
    with torch.no_grad():
        results = model(**{name: torch.from_numpy(value) for name, value in inputs.items()})
    return _logits({name: value.numpy() for name, value in results.items() if torch.is_tensor(value)}, inputs)


def run_export(folder: Path, model: Any, witness: Witness) -> Arrays:
    """`model` only says which inputs there are."""
    if (folder / "embed_tokens.onnx").exists():
        return {"logits": three_graphs(model, folder)["logits"][0]}
    inputs = inputs_for(model, witness)
    if model.config.is_encoder_decoder:
        return _logits(_encode_and_decode(folder, inputs, witness.steps), inputs)
    session = open_graph(folder / "model.onnx")
    results = _decode(session, inputs, witness.steps) if model.can_generate() else run_graph(session, inputs)
    return _logits(results, inputs)


def _logits(results: Arrays, inputs: Arrays) -> Arrays:
    """Only the scores, and none from under padding, where any value is right."""
    logits = {name: value for name, value in results.items() if name.endswith("logits")}
    if "attention_mask" not in inputs or "decoder_input_ids" in inputs:
        return logits
    real = inputs["attention_mask"].astype(bool)
    return {name: value[real] if value.shape[:2] == real.shape else value for name, value in logits.items()}


def open_graph(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    # The graph as written: the optimiser would remove a Dropout that is in training mode.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run_graph(session: onnxruntime.InferenceSession, available: Arrays) -> Arrays:
    feeds = {port.name: available[port.name] for port in session.get_inputs() if port.name in available}
    return dict(zip((port.name for port in session.get_outputs()), session.run(None, feeds), strict=True))


def _spans(total: int, steps: tuple[int, ...]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate((0, total - sum(steps), *steps))))


def _cache_in(results: Arrays) -> Arrays:
    present = {name: value for name, value in results.items() if "present" in name}
    return {name.replace("present_", "past_").replace("present", "past_key_values"): present[name] for name in present}


def _decode(session: onnxruntime.InferenceSession, inputs: Arrays, steps: tuple[int, ...]) -> Arrays:
    rows, total = inputs["input_ids"].shape
    cache = {
        port.name: np.zeros((rows, *(size if isinstance(size, int) else 0 for size in port.shape[1:])), np.float32)
        for port in session.get_inputs()
        if port.name.startswith("past_")
    }
    if not cache:
        return run_graph(session, inputs)
    logits = []
    for start, end in _spans(total, steps):
        new = {name: inputs[name][:, start:end] for name in ("input_ids", "position_ids")}
        results = run_graph(session, new | cache | {"attention_mask": inputs["attention_mask"][:, :end]})
        cache = _cache_in(results)
        logits.append(results["logits"])
    return {"logits": np.concatenate(logits, axis=1)}


def _encode_and_decode(folder: Path, inputs: Arrays, steps: tuple[int, ...]) -> Arrays:
    state = {"encoder_hidden_states": run_graph(open_graph(folder / "encoder_model.onnx"), inputs)["last_hidden_state"]}
    if "attention_mask" in inputs:
        state["encoder_attention_mask"] = inputs["attention_mask"]
    first, later = open_graph(folder / "decoder_model.onnx"), open_graph(folder / "decoder_with_past_model.onnx")
    tokens, logits = inputs["decoder_input_ids"], []
    for start, end in _spans(tokens.shape[1], steps):
        new = {"input_ids": tokens[:, start:end], "cache_position": np.arange(start, end)}
        results = run_graph(later if start else first, state | new)
        state |= _cache_in(results)
        logits.append(results["logits"])
    return {"logits": np.concatenate(logits, axis=1)}
