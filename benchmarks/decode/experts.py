"""python -m benchmarks.decode.experts

Times the export of a random mixture of experts against a graph of the same model that runs every expert on every token.
"""

import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from torch import Tensor

import onnxproof
from onnxproof.exporters.torch.patches import experts, table
from onnxproof.runtimes.providers import imported_onnxruntime

_EXPERTS, _CHOSEN, _PROMPT_TOKENS, _STEPS, _ROUNDS = 64, 4, 512, 16, 3
_LIMITS = {"prompt": 1.0, "step": 0.25}
_AGREEMENT = 1e-3


def _model() -> Any:
    """With the proportions of Qwen3-30B-A3B's layers, at a quarter of their width."""
    attention = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128}
    mixture = {"num_experts": _EXPERTS, "num_experts_per_tok": _CHOSEN, "moe_intermediate_size": 192}
    settings: dict[str, Any] = attention | mixture | {"num_hidden_layers": 4, "vocab_size": 2048}
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.Qwen3MoeConfig(**settings)).eval()


def _every_expert(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The dense form at its best: one product for each projection, which reads the weights as they are stored."""
    inner = module._apply_gate((module.gate_up_proj @ hidden_states.t()).transpose(1, 2))
    results = (module.down_proj @ inner.transpose(1, 2)).transpose(1, 2)
    shares = ((top_k_index[..., None] == torch.arange(_EXPERTS)) * top_k_weights[..., None]).sum(1)
    weighed: Tensor = results * shares.t()[..., None]
    return weighed.sum(0)


def _session(model: Any, folder: Path) -> Any:
    onnxproof.export(model, folder, task="text-generation-with-past", verify=False, cache=False)
    onnxruntime = imported_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])


def _decode(session: Any, tokens: Any) -> tuple[dict[str, float], Any]:
    """The processor seconds of the prompt and of a typical step after it, and the last logits."""
    pasts = [each for each in session.get_inputs() if each.name.startswith("past")]
    cache = [np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in pasts]
    seconds, start = [], 0
    for stop in range(_PROMPT_TOKENS, tokens.shape[1] + 1):
        feeds = {
            "input_ids": tokens[:, start:stop],
            "attention_mask": np.ones((1, stop), np.int64),
            "position_ids": np.arange(start, stop)[None],
        }
        began = time.process_time()
        logits, *cache = session.run(None, feeds | {each.name: past for each, past in zip(pasts, cache, strict=True)})
        seconds.append(time.process_time() - began)
        start = stop
    return {"prompt": seconds[0], "step": median(seconds[1:])}, logits


def _measure(sessions: Mapping[str, Any], tokens: Any) -> dict[str, dict[str, float]]:
    """Each graph's best times. They take turns, so that a busy machine slows both."""
    rounds = [{name: _decode(session, tokens) for name, session in sessions.items()} for _ in range(_ROUNDS)]
    np.testing.assert_allclose(*(logits for _, logits in rounds[0].values()), atol=_AGREEMENT)
    return {name: {part: min(each[name][0][part] for each in rounds) for part in _LIMITS} for name in sessions}


def main() -> int:
    model = _model()
    dense = [
        replace(x, replacement=_every_expert) if x.fits is experts.are_stacked_experts else x for x in table.PATCHES
    ]
    with tempfile.TemporaryDirectory() as folder:
        sessions = {"chosen": _session(model, Path(folder) / "chosen")}
        with mock.patch.object(table, "PATCHES", dense):
            sessions["dense"] = _session(model, Path(folder) / "dense")
        tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, _PROMPT_TOKENS + _STEPS))
        seconds = _measure(sessions, tokens)
    print(f"{_CHOSEN} of {_EXPERTS} experts, a prompt of {_PROMPT_TOKENS} tokens, processor time on one thread\n")
    print("| | Every expert, ms | The chosen ones, ms | Ratio | At most |\n|---|--:|--:|--:|--:|")
    ratios = {part: seconds["chosen"][part] / seconds["dense"][part] for part in _LIMITS}
    for part, limit in _LIMITS.items():
        times = " | ".join(f"{1000 * seconds[name][part]:.1f}" for name in ("dense", "chosen"))
        print(f"| {part} | {times} | {ratios[part]:.2f} | {limit:.2f} |")
    return int(any(ratios[part] > limit for part, limit in _LIMITS.items()))


if __name__ == "__main__":
    sys.exit(main())
