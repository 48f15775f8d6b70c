"""The originals: published checkpoints, and SmolLM2's weights under the configs of larger models."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from ..workspace import completed


@dataclass(frozen=True)
class Original:
    """The checkpoint `hub_id`, with `config` merged into its config. `loader` is transformers' class for it."""

    name: str
    hub_id: str
    loader: str
    config: dict[str, Any] = field(default_factory=dict, compare=False)

    def files(self, cache: Path) -> Path:
        patterns = {"allow_patterns": ["*.json", "*.txt", "*.jinja", "model.safetensors"], "ignore_patterns": ["*/*/*"]}
        if not self.config:
            return Path(snapshot_download(self.hub_id, **patterns))
        folder = cache / "checkpoints" / self.name
        if not folder.exists():
            with completed(folder) as staging:
                shutil.copytree(snapshot_download(self.hub_id, **patterns), staging)
                config = staging / "config.json"
                config.write_text(json.dumps(json.loads(config.read_text()) | self.config, indent=2))
        return folder

    def argument(self, cache: Path) -> str:
        """What a user would give to `verify`."""
        return str(self.files(cache)) if self.config else self.hub_id


MINILM = Original("minilm", "sentence-transformers/all-MiniLM-L6-v2", "AutoModel")
RERANKER = Original("reranker", "cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification")
SST2 = Original(
    "sst2", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModelForSequenceClassification"
)
RESNET = Original("resnet18", "timm/resnet18.a1_in1k", "AutoModelForImageClassification")
DINOV2 = Original("dinov2", "facebook/dinov2-small", "AutoModel")
DISTILGPT2 = Original("distilgpt2", "distilbert/distilgpt2", "AutoModelForCausalLM")
WHISPER = Original("whisper", "openai/whisper-tiny", "AutoModelForSpeechSeq2Seq")
SMOLLM2 = Original("smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM")

# No small published model has a window or a rotary switch. These are Mistral's window and Phi-3's switch.
SMOLLM2_WINDOW = Original(
    "smollm2-window",
    SMOLLM2.hub_id,
    "AutoModelForCausalLM",
    {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 4096},
)
_LONGROPE = {"short_factor": [1.0] * 32, "long_factor": [1 + pair / 31 for pair in range(32)], "attention_factor": 1.0}
SMOLLM2_LONGROPE = Original(
    "smollm2-longrope",
    SMOLLM2.hub_id,
    "AutoModelForCausalLM",
    {"rope_scaling": {"rope_type": "longrope", "factor": 2.0, "original_max_position_embeddings": 4096, **_LONGROPE}},
)
# Without a head or a cache, as the embedding models that are made from decoders.
SMOLLM2_ENCODER = Original(
    "smollm2-encoder",
    SMOLLM2.hub_id,
    "AutoModel",
    {"model_type": "mistral", "architectures": ["MistralModel"], "sliding_window": 1024, "use_cache": False},
)
