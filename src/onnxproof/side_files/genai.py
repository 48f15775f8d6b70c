"""genai_config.json: its tokens against the original's, and its file, names and sizes against the graph."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from onnxproof.core import graph_names as names
from onnxproof.core.errors import GraphError
from onnxproof.core.graph_names import GENAI_CONFIG
from onnxproof.core.text import some_of
from onnxproof.graphs.fused_attention import copies_cache
from onnxproof.graphs.graph_file import GraphFile, read_graph
from onnxproof.side_files.comparison import Comparison, Failure, Subject, attempt, shown
from onnxproof.side_files.folder import CONFIG
from onnxproof.side_files.genai_vision import compare_image_processor, wrong_vision_settings
from onnxproof.side_files.generation import has_generation_settings, require_same_tokens
from onnxproof.targets.genai import declared_sizes, layers_with, tensor_settings

_ADVICE = "Correct it, or build the folder again."
# The sections of a vision-language model, with the tensors that genai must find in their graphs.
_BEFORE_DECODER = {
    "vision": {"inputs": ["pixel_values"], "outputs": ["image_features"]},
    "embedding": {"inputs": ["input_ids", "image_features"], "outputs": [names.EMBEDDINGS]},
}
_DEFAULT_NAMES = {
    f"{key}_{kind}_names": f"{prefix}.%d.{kind}{ending}"
    for key, prefix in (("past", names.PAST), ("present", names.PRESENT))
    for kind, ending in (("key", ""), ("value", ""), ("conv", "_state"), ("recurrent", "_state"))
}


def _compare(comparison: Comparison) -> str:
    decoding = comparison.signature.decoding
    is_decoder = bool(decoding and not decoding.has_encoder)
    model = attempt(lambda: dict(comparison.copy.json(GENAI_CONFIG)["model"]))
    failure = model if isinstance(model, Failure) else None
    if not isinstance(model, Failure):
        require_same_tokens(comparison, GENAI_CONFIG, model)
        failure = attempt(_compare_with_graph, comparison, comparison.copy.json(GENAI_CONFIG)) if is_decoder else None
    if failure:
        comparison.fault(GENAI_CONFIG, f"cannot be used: {failure.cause}", "Build the folder again.")
    return "start and stop tokens" + ", names and sizes" * is_decoder


def _compare_with_graph(comparison: Comparison, config: Mapping[str, Any]) -> None:
    model = config["model"]
    if "pipeline" in model["decoder"]:
        comparison.leave_out(f"the names and sizes in {GENAI_CONFIG}", "it chains several graphs")
        return
    has_images = bool(comparison.signature.media and comparison.signature.media.kind == "image")
    graphs = {}
    for section in ("decoder", *(_BEFORE_DECODER if has_images else ())):
        path = comparison.copy.paths[GENAI_CONFIG].parent / (filename := model[section]["filename"])
        if not path.is_file():
            comparison.fault(GENAI_CONFIG, f"names the graph {shown(filename)}, which is not in the folder", _ADVICE)
            return
        try:
            graphs[section] = read_graph(path)
        except GraphError as error:
            comparison.leave_out(f"the names and sizes in {GENAI_CONFIG}", str(error))
            return
    graph, stated = graphs.pop("decoder"), comparison.original.json(CONFIG)
    depth = (stated.get("text_config") or stated).get("num_hidden_layers")
    faults = [*_wrong_names(model["decoder"], graph), *_wrong_sizes(model, graph, depth), *_wrong_search(config, graph)]
    if has_images:
        faults += [*_missing_tensors(model, graphs), *wrong_vision_settings(comparison, model)]
    axis = comparison.signature.axes.get(comparison.signature.decoded_axis or "")
    if axis and axis.maximum and model["context_length"] > axis.maximum:
        faults.append(f"a context_length of {model['context_length']}, where the original takes {axis.maximum} tokens")
    if faults:
        comparison.fault(GENAI_CONFIG, f"has {some_of(dict.fromkeys(faults))}", _ADVICE)
    if has_images:
        compare_image_processor(comparison, config)


def _missing_tensors(model: Mapping[str, Any], graphs: Mapping[str, GraphFile]) -> Iterator[str]:
    for section, graph in graphs.items():
        for side, ports in (("inputs", graph.inputs), ("outputs", graph.outputs)):
            for key in _BEFORE_DECODER[section][side]:
                if (name := model[section].get(side, {}).get(key, key)) not in {port.name for port in ports}:
                    yield f"{key} {shown(name)} among the {side} of {section}, which {graph.path.name} lacks"


def _wrong_names(decoder: Mapping[str, Any], graph: GraphFile) -> Iterator[str]:
    for section, ports, side in (("inputs", graph.inputs, names.PAST), ("outputs", graph.outputs, names.PRESENT)):
        given, wrong = _DEFAULT_NAMES | decoder.get(section, {}), dict[str, str]()
        for name, (key, layer) in tensor_settings(ports, side).items():
            if given.get(key, key).replace("%d", str(layer)) != name:
                wrong.setdefault(key, f"{key} {shown(given.get(key, key))} where the graph has {shown(name)}")
        yield from wrong.values()


def _wrong_sizes(model: Mapping[str, Any], graph: GraphFile, original_depth: object) -> Iterator[str]:
    sizes: dict[str, list[Any]] = dict(declared_sizes(graph))
    if layers := {*layers_with(graph, "key"), *layers_with(graph, "conv")}:
        # Layers without a cache of their own may be counted or not.
        sizes["num_hidden_layers"] = [max(layers) + 1, len(layers_with(graph, "key")), original_depth or len(layers)]
    for key, allowed in sizes.items():
        value = (model if key == "vocab_size" else model["decoder"]).get(key)
        if allowed and value not in allowed:
            yield f"{key} {shown(value)} where the graph has {allowed[0]}"


def _wrong_search(config: Mapping[str, Any], graph: GraphFile) -> Iterator[str]:
    search, length = config.get("search", {}), config["model"]["context_length"]
    if not 0 < (search.get("max_length") or length) <= length:
        yield f"a context_length of {length}, which leaves no room for its max_length"
    if search.get("past_present_share_buffer") and copies_cache(graph):
        yield "past_present_share_buffer, and the graph makes a longer cache at each step"


GENAI = Subject(
    GENAI_CONFIG,
    re.compile(re.escape(GENAI_CONFIG)),
    lambda folder: GENAI_CONFIG in folder,
    _compare,
    derives_from=has_generation_settings,
)
