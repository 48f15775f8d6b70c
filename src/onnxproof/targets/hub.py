"""Completes the configs of a folder in the Hub's layout, so that transformers.js can load it."""

from pathlib import Path

from onnxproof.core import graph_names as names
from onnxproof.core.json_files import read_json_object_if_present, write_json

_JS_CONFIG = "transformers.js_config"
_OLDER_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}
_LAYER_TYPE_BY_LETTER = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
_DEFAULT_TOKENS = {
    "pad_token": ("[PAD]", "<pad>"),
    "mask_token": ("[MASK]", "<mask>"),
    "unk_token": ("[UNK]", "<unk>"),
    "sep_token": ("[SEP]",),
}


def complete_for_transformers_js(folder: Path) -> None:
    """Spells out what Python clients find by themselves and transformers.js reads only from the configs."""
    _declare_data_files(folder)
    _declare_decoder_depth(folder)
    _declare_layer_types(folder)
    _declare_special_tokens(folder)


def _declare_data_files(folder: Path) -> None:
    """List the data files in config.json: transformers.js fetches only those, and fails if one is missing.

    What else was there, such as a default dtype, described other graphs. Other variants may stay beside these.
    """
    graphs, config = folder / names.HUB_GRAPH_FOLDER, read_json_object_if_present(folder / "config.json")
    own = {key: value for key, value in config.items() if key != _JS_CONFIG}
    match config.get(_JS_CONFIG):
        case {"use_external_data_format": dict(listed)}:
            files = {x: count for x, count in listed.items() if not (x in names.GRAPH_FILES or (graphs / x).exists())}
        case _:
            files = {}
    files |= {x.name.removesuffix(names.DATA_SUFFIX): 1 for x in sorted(graphs.glob(f"*.onnx{names.DATA_SUFFIX}"))}
    if files:
        own[_JS_CONFIG] = {"use_external_data_format": files}
    if own != config:
        write_json(folder / "config.json", own)


def _declare_decoder_depth(folder: Path) -> None:
    """Add the decoder's depth to an older T5 config. Without it, transformers.js feeds no KV cache."""
    config = read_json_object_if_present(folder / "config.json")
    is_t5 = config.get("model_type") in ("t5", "mt5", "longt5")
    if is_t5 and "num_layers" in config and config.get("num_decoder_layers") is None:
        write_json(folder / "config.json", config | {"num_decoder_layers": config["num_layers"]})


def _declare_layer_types(folder: Path) -> None:
    """For these hybrids transformers.js carries a cache only under the older names, which transformers reads too."""
    config = read_json_object_if_present(folder / "config.json")
    if config.get("model_type") not in ("granitemoehybrid", "nemotron_h"):
        return
    key = "layer_types" if config.get("layer_types") else "layers_block_type"
    kinds = config.get(key) or [_LAYER_TYPE_BY_LETTER[each] for each in config.get("hybrid_override_pattern", "")]
    if (older := [_OLDER_LAYER_TYPES.get(kind, kind) for kind in kinds]) and older != config.get(key):
        write_json(folder / "config.json", config | {key: older})


def _declare_special_tokens(folder: Path) -> None:
    """Add the special tokens that older checkpoints leave to other files or to Python, so transformers.js can pad."""
    config = read_json_object_if_present(folder / "tokenizer_config.json")
    added = read_json_object_if_present(folder / "tokenizer.json").get("added_tokens", ())
    special = {token["content"] for token in added if token.get("special")}
    tokens = {role: token for role, spellings in _DEFAULT_TOKENS.items() for token in spellings if token in special}
    for role, token in read_json_object_if_present(folder / "special_tokens_map.json").items():
        if role.endswith("_token"):
            tokens[role] = token["content"] if isinstance(token, dict) else token
    if tokens.keys() - config.keys():
        write_json(folder / "tokenizer_config.json", tokens | config)
