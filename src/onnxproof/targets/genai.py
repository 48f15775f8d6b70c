"""Writes genai_config.json, from which onnxruntime-genai learns a decoder's file, tensors, sizes and stop tokens."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.json_files import read_json_object_if_present, write_json
from onnxproof.graphs.bundle import Bundle, Part
from onnxproof.graphs.fused_attention import can_share_cache, head_sizes
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.matching import cache_name, usual_name
from onnxproof.graphs.program import Port
from onnxproof.targets.discovery import find_bundle, is_graph_file
from onnxproof.targets.genai_vision import complete_vision

_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions")
_USUAL_LENGTH = 4096  # for a model that names no limit
_SEARCH_KEYS = (
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("num_beams", "length_penalty", "min_length"),
)
_UNKNOWN_TOKENIZERS = ("Qwen3_5Tokenizer",)
_TOP_K = 50  # transformers' default
_PLAIN_TENSORS = ("input_ids", "attention_mask", "position_ids", names.EMBEDDINGS, "logits")
_STATE = re.compile(r"(?:past_key_values|present|[a-z]+_(?P<state>[a-z]+))\.(?P<layer>\d+)(?:\.(?P<entry>key|value))?")


def complete_for_genai(folder: Path) -> None:
    """Before there is a graph, the config holds only what the checkpoint says."""
    path, own = folder / names.GENAI_CONFIG, read_json_object_if_present(folder / "config.json")
    bundle = find_bundle(folder) if any(is_graph_file(each.name) for each in folder.glob("*")) else None
    graphs = _by_part(bundle) if bundle and not bundle.fault else {}
    graph = graphs.get("first")
    if names.file_for_genai(read_json_object_if_present(path)) and not (graph and graph.is_ours):
        return  # it came with another exporter's graph
    sections = (own.get("text_config") or {}, own)
    stated = {key: value for section in sections for key, value in section.items() if value is not None}
    generation = read_json_object_if_present(folder / "generation_config.json") or stated
    length = next((x for x in map(stated.get, _LENGTH_KEYS) if isinstance(x, int) and x > 0), _USUAL_LENGTH)
    model: dict[str, Any] = {"type": "decoder", "context_length": length}
    search = {"max_length": length, "top_k": _TOP_K}
    search |= {key: generation[key] for key in _SEARCH_KEYS if generation.get(key) is not None}
    if graph:
        _name_a_known_tokenizer(folder)
        vision = complete_vision(folder, graphs, own) if "embedding" in graphs else {}
        model |= _of_graph(graph, folder) | vision
        model |= _tokens([generation, stated, _of_tokenizer(folder)], model["vocab_size"])
        search["past_present_share_buffer"] = can_share_cache(graph) and not _has_recurrent_state(graph)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(path, {"model": model, "search": search})


def _name_a_known_tokenizer(folder: Path) -> None:
    """genai refuses a class that it does not know. Under the generic one, tokenizer.json says everything."""
    path = folder / "tokenizer_config.json"
    config = read_json_object_if_present(path)
    if config.get("tokenizer_class") in _UNKNOWN_TOKENIZERS and (folder / "tokenizer.json").exists():
        write_json(path, config | {"tokenizer_class": "TokenizersBackend"})


def _by_part(bundle: Bundle) -> dict[Part, GraphFile]:
    graphs = {graph.path: graph for graph in bundle.graphs}
    return {part: graphs[path] for part, path in bundle.sets[0].files.items()}


def tensor_settings(ports: Iterable[Port], side: str) -> dict[str, tuple[str, int | None]]:
    """For each tensor that genai can feed or read, the config's key that names it, and its layer if it has one."""
    found: dict[str, tuple[str, int | None]] = {}
    for port in ports:
        if (usual := usual_name(port.name)) in _PLAIN_TENSORS:
            found[port.name] = usual, None
        elif state := _STATE.fullmatch(cache_name(port.name, side) or ""):
            kind = state["entry"] or ("conv" if state["state"] == "conv" else "recurrent")
            found[port.name] = f"{side.partition('_')[0]}_{kind}_names", int(state["layer"])
    return found


def layers_with(graph: GraphFile, kind: str) -> dict[int, Port]:
    """The inputs of one kind of state: key, value, conv or recurrent."""
    settings = tensor_settings(graph.inputs, names.PAST)
    entries = ((port, *settings[port.name]) for port in graph.inputs if port.name in settings)
    return {layer: port for port, key, layer in entries if key == f"past_{kind}_names" and layer is not None}


def declared_sizes(graph: GraphFile) -> dict[str, list[int]]:
    """What the graph says of the config's sizes. Its layers may differ, and it may leave a size open."""
    inferred = head_sizes(graph)
    keys = [port for port in layers_with(graph, "key").values() if port.shape and len(port.shape) == 4]
    logits = [port for port in graph.outputs if usual_name(port.name) == "logits"]
    embeddings = [port for port in graph.inputs if usual_name(port.name) == names.EMBEDDINGS]
    sizes = {
        "hidden_size": [port.shape[-1] for port in embeddings if port.shape],
        "num_key_value_heads": [port.shape[1] for port in keys if port.shape],
        "head_size": [size for port in keys if port.shape for size in (port.shape[3], inferred.get(port.name))],
        "vocab_size": [port.shape[-1] for port in logits if port.shape],
    }
    return {key: [*dict.fromkeys(x for x in values if isinstance(x, int))] for key, values in sizes.items()}


def _of_graph(graph: GraphFile, folder: Path) -> dict[str, Any]:
    sizes = {key: values[0] for key, values in declared_sizes(graph).items() if values}
    _require_feedable(graph, sizes)
    keys, convolutions = layers_with(graph, "key"), layers_with(graph, "conv")
    count, vocabulary = 1 + max((*keys, *convolutions)), sizes.pop("vocab_size")
    decoder: dict[str, Any] = {"filename": graph.path.relative_to(folder).as_posix(), "num_hidden_layers": count}
    decoder |= sizes | {"inputs": _named(graph.inputs, names.PAST), "outputs": _named(graph.outputs, names.PRESENT)}
    if not convolutions or _has_recurrent_state(graph):
        return {"vocab_size": vocabulary, "decoder": decoder}
    # Only under this type does genai carry a convolution's state without a recurrent one.
    decoder["layer_types"] = ["full_attention" if layer in keys else "conv" for layer in range(count)]
    decoder["conv_cache_size"] = (next(iter(convolutions.values())).shape or (0,))[-1]
    return {"type": "lfm2", "vocab_size": vocabulary, "decoder": decoder}


def _require_feedable(graph: GraphFile, sizes: Mapping[str, int]) -> None:
    known = {*tensor_settings(graph.inputs, names.PAST), names.LOGITS_TO_KEEP}
    keys, values = ([(x.shape or ())[1::2] for x in layers_with(graph, kind).values()] for kind in ("key", "value"))
    if unknown := [port.name for port in graph.inputs if port.name not in known]:
        why = f"it has nothing to feed the input {unknown[0]} with"
    elif not {"head_size", "num_key_value_heads", "vocab_size"} <= sizes.keys():
        why = "it needs a cache of keys and values in some layer"
    elif keys != values:
        why = "it needs keys and values of the same size"
    else:
        return
    raise OnnxproofError(f"onnxruntime-genai cannot run this model: {why}. Use --layout optimum or hub, with --fuse.")


def _has_recurrent_state(graph: GraphFile) -> bool:
    """genai would give it one buffer too, and an operator could then overwrite what another has yet to read."""
    return bool(layers_with(graph, "recurrent"))


def _named(ports: Iterable[Port], side: str) -> dict[str, str]:
    settings = tensor_settings(ports, side).items()
    return {key: name if layer is None else name.replace(str(layer), "%d", 1) for name, (key, layer) in settings}


def _of_tokenizer(folder: Path) -> dict[str, int]:
    config = read_json_object_if_present(folder / "tokenizer_config.json")
    added = read_json_object_if_present(folder / "tokenizer.json").get("added_tokens", ())
    ids = {token["content"]: token["id"] for token in added}
    spelt = {f"{role}_id": config.get(role) for role in ("bos_token", "eos_token", "pad_token")}
    spelt = {key: token.get("content") if isinstance(token, dict) else token for key, token in spelt.items()}
    return {key: ids[token] for key, token in spelt.items() if token in ids}


def _tokens(sources: list[Mapping[str, Any]], vocabulary: int) -> dict[str, Any]:
    def first(key: str) -> list[int]:
        given = (each if isinstance(each := source.get(key), list) else [each] for source in sources)
        usable = ([x for x in ids if isinstance(x, int) and 0 <= x < vocabulary] for ids in given)
        return next(filter(None, usable), [])

    stops = first("eos_token_id")
    found = {"bos_token_id": first("bos_token_id"), "pad_token_id": first("pad_token_id") or stops or [0]}
    return {key: ids[0] for key, ids in found.items() if ids} | ({"eos_token_id": stops} if stops else {})
