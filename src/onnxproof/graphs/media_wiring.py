"""Wires the graphs that come before a decoder of embeddings: the table, and an encoder of images or audio."""

from collections.abc import Mapping
from dataclasses import replace

from onnxproof.core import graph_names as names
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Input, Media, Signature
from onnxproof.graphs.bundle import Part
from onnxproof.graphs.expected import Binder, Expected
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.media_feeds import FEATURE_ROWS, Features, GridPositions, MergedEmbeddings, TokenTypes
from onnxproof.graphs.program import BoundGraph, CaseInput, Feed, OutputOf, Stage

_TOKENS, _POSITIONS = "input_ids", "position_ids"
_KINDS = tuple(f"{kind}_features" for kind in names.MEDIA_FILES)


def stages_before_decoder(
    files: Mapping[Part, GraphFile], signature: Signature, bound: Binder
) -> tuple[list[Stage], list[Input], dict[str, Feed]]:
    """Those stages, and what the decoder takes from them in the place of its tokens, with the feeds for that."""
    media = signature.media
    _require_parts(files, signature)
    shapes = {port.name: port.shape or () for port in files["embedding"].inputs if port.name in _KINDS}
    taken = [signature.input(_TOKENS), *(_floats(name) for name in shapes)]
    table = bound(files["embedding"], Expected(taken, [names.EMBEDDINGS], [names.LAYER_EMBEDDINGS]))
    table_feeds: dict[str, Feed] = {_TOKENS: CaseInput(_TOKENS, "new")}
    for name, shape in shapes.items():  # such a table merges by itself
        own = media if media and name == media.features else None
        table_feeds[name] = Features(own, shape)
    stages = [Stage(table, "embed", table_feeds, {name: name for name in table.outputs})]
    feeds: dict[str, Feed] = {name: OutputOf(name) for name in table.outputs}
    if media:
        stages.insert(0, _encoder(files[media.kind], media, bound))
        feeds |= {} if media.features in shapes else {names.EMBEDDINGS: MergedEmbeddings(media)}
        feeds[names.TOKEN_TYPES] = TokenTypes(media)
    return stages, [_floats(name) for name in table.outputs], feeds


def with_grid_positions(graph: BoundGraph, feeds: dict[str, Feed]) -> BoundGraph:
    """If a decoder takes positions as [parts, rows, tokens]: change their feed, and give it the shape of one part."""
    port = graph.inputs.get(_POSITIONS)
    if not (port and port.shape and len(port.shape) == 3):
        return graph
    parts, plain = port.shape[0] if isinstance(port.shape[0], int) else 3, feeds[_POSITIONS]
    if not isinstance(plain, GridPositions):
        feeds[_POSITIONS] = GridPositions(_POSITIONS, "new", plain, parts)
    return replace(graph, inputs=graph.inputs | {_POSITIONS: replace(port, shape=port.shape[1:])})


def _encoder(file: GraphFile, media: Media, bound: Binder) -> Stage:
    ports = {port.name for port in file.inputs}
    renamed = {name: other for name, other in names.CLIENT_NAMES.items() if other in ports}
    specs = {spec.name: replace(spec, name=renamed.get(spec.name, spec.name)) for spec in media.inputs}
    graph = bound(file, Expected(list(specs.values()), [media.features]))
    feeds = {spec.name: CaseInput(name) for name, spec in specs.items()}
    # Another exporter may leave a factor to its decoder, so only the logits judge its features.
    return Stage(graph, "once", feeds, {media.features: media.features if graph.is_ours else FEATURE_ROWS}, media=media)


def _floats(name: str) -> Input:
    return Input(name, "float32", "values", ())


def _require_parts(files: Mapping[Part, GraphFile], signature: Signature) -> None:
    media, decoder = signature.media, files["first"].path
    if not (signature.decoding and not signature.decoding.has_encoder):
        raise OnnxproofError(
            f"{decoder} takes its tokens from {names.EMBEDDING_FILE}, which onnxproof follows only for a model that "
            f"has no encoder of text, and not for {signature.task}. Give another --task."
        )
    needed: dict[Part, str] = {"embedding": names.EMBEDDING_FILE}
    needed |= {media.kind: names.MEDIA_FILES[media.kind]} if media else {}
    if missing := [file for part, file in needed.items() if part not in files]:
        raise OnnxproofError(
            f"{decoder} needs {' and '.join(missing)} beside it for {signature.task}, and the name "
            f"{names.MERGED_DECODER_FILE}. For the language model alone, give --task text-generation."
        )
