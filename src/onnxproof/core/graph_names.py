"""File, tensor and metadata names that the exporter writes and the verifier reads. Most are Optimum's."""

from collections.abc import Mapping
from typing import Any

MODEL_FILE = "model.onnx"
ENCODER_FILE = "encoder_model.onnx"
DECODER_FILE = "decoder_model.onnx"
DECODER_WITH_PAST_FILE = "decoder_with_past_model.onnx"
MERGED_DECODER_FILE = "decoder_model_merged.onnx"
EMBEDDING_FILE = "embed_tokens.onnx"
MEDIA_FILES = {"image": "vision_encoder.onnx", "audio": "audio_encoder.onnx"}
DECODER_FILES = (DECODER_FILE, DECODER_WITH_PAST_FILE, MERGED_DECODER_FILE)
GRAPH_FILES = (MODEL_FILE, ENCODER_FILE, *DECODER_FILES, EMBEDDING_FILE, *MEDIA_FILES.values())
DATA_SUFFIX = "_data"
HUB_GRAPH_FOLDER = "onnx"
GENAI_CONFIG = "genai_config.json"

JOINED = "+"  # between the names of weights that a graph stores as one
RMS_NORM = "SimplifiedLayerNormalization"  # ONNX Runtime's own, though in the standard domain

PAST = "past_key_values"
PRESENT = "present"
# What a layer carries beside keys and values, as transformers.js names it: `past_conv.0` is next `present_conv.0`.
STATE_KINDS = ("conv", "ssm", "recurrent")
CACHE_PREFIXES = {
    PAST: (PAST, *(f"past_{kind}" for kind in STATE_KINDS)),
    PRESENT: (PRESENT, *(f"present_{kind}" for kind in STATE_KINDS)),
}
STATE_OPERATORS = ("CausalConvWithState", "LinearAttention")  # ONNX Runtime's own
USE_CACHE_BRANCH = "use_cache_branch"
LOGITS_TO_KEEP = "num_logits_to_keep"
DECODER_TOKENS = "decoder_input_ids"
ENCODER_RESULT = "encoder_last_hidden_state"
ENCODER_STATES = "encoder_hidden_states"
ENCODER_MASK = "encoder_attention_mask"
DECODER_LENGTH = "decoder_sequence_length"
EMBEDDINGS = "inputs_embeds"
LAYER_EMBEDDINGS = "per_layer_inputs"
TOKEN_TYPES = "token_type_ids"
GRID_POSITIONS = "grid_position_ids"  # in a case: [parts, rows, tokens], in the place of its plain `position_ids`
# What transformers.js calls some inputs of an image or audio encoder.
CLIENT_NAMES = {
    "image_grid_thw": "grid_thw",
    "image_position_ids": "pixel_position_ids",
    "input_features": "audio_values",
}
CROSS_ATTENTIONS = "cross_attentions"  # with a layer's number: [rows, heads, tokens, the encoder's positions]
FIRST_LAYERS = "first_layers_output"

# A graph's own record, as JSON, of what was asked of it, so that a later `verify` holds it to the same.
DYNAMIC_AXES_KEY = "onnxproof.dynamic_axes"
TRACED_BOUNDS_KEY = "onnxproof.traced_bounds"
TASK_KEY = "onnxproof.task"


def file_for_genai(config: Mapping[str, Any], section: str = "decoder", key: str = "filename") -> str | None:
    """A file, as a section of genai_config.json names it."""
    value: Any = config
    for step in ("model", section, key):
        value = value.get(step) if isinstance(value, Mapping) else None
    return value if isinstance(value, str) and value else None


def state_name(side: str, kind: str, layer: int | str, index: int | str = 0) -> str:
    """`side` is PAST or PRESENT. `index` tells a layer's several states of one kind apart."""
    return f"{CACHE_PREFIXES[side][1 + STATE_KINDS.index(kind)]}.{layer}" + (f".{index}" if int(index) else "")


def present_name(past: str) -> str:
    """The output that gives the next value of an input of the cache."""
    prefix, _, rest = past.partition(".")
    return f"{CACHE_PREFIXES[PRESENT][CACHE_PREFIXES[PAST].index(prefix)]}.{rest}"


def as_part(name: str) -> tuple[str, int] | None:
    """The weight and the index, if the name is as that of one expert's matrix: `experts.down_proj.3`."""
    whole, _, index = name.rpartition(".")
    return (whole, int(index)) if whole and index.isdecimal() else None
