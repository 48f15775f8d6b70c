"""Runs the delivered graphs as a client would: one graph, or an encoder, a prompt and steps on the graph's cache."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from onnxproof.core import graph_names as names
from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.encoder_memo import EncoderMemo
from onnxproof.core.signature import Decoding
from onnxproof.graphs.fillers import filled_in
from onnxproof.graphs.routes import BoundGraph, Route
from onnxproof.processes.spool import Spooled
from onnxproof.runtimes.session import Opener, Session


class Pipeline:
    """A Runner. It holds the sessions of one route at a time."""

    def __init__(self, decoding: Decoding | None, open_session: Opener) -> None:
        self._decoding, self._open_session = decoding, open_session
        self._sessions: dict[Path, Session] = {}
        self._encoded: EncoderMemo[Array] = EncoderMemo()

    def open(self, route: Route) -> None:
        self._route = route
        paths = [graph.path for graph in (route.encoder, route.first, route.later) if graph]
        self._sessions = {path: session for path, session in self._sessions.items() if path in paths}
        for path in paths:
            if path not in self._sessions:
                self._sessions[path] = self._open_session(path)

    def run(self, case: Case) -> Iterator[Arrays]:
        if self._decoding is None:
            yield self._in_one_go(case)
            return
        tokens = self._decoding.tokens
        context, once = self._context(case)
        cache: Arrays = {}
        for span in case.spans(tokens):
            pieces = [self._step(case, piece, context, cache) for piece in self._pieces(span)]
            logits = [piece["logits"] for piece in pieces]
            yield pieces[0] | once | {"logits": logits[0] if len(logits) == 1 else np.concatenate(logits, axis=1)}
            once = {}

    def _in_one_go(self, case: Case) -> Arrays:
        route = self._route
        if route.encoder is None:
            return self._call(route.first, case.inputs)
        context, once = self._through_encoder(route.encoder, case, names.DECODER_TOKENS)
        return self._call(route.first, {"input_ids": case.inputs[names.DECODER_TOKENS]} | context) | once

    def _context(self, case: Case) -> tuple[Arrays, Arrays]:
        """What every step is fed besides its tokens, and the outputs that only the first step has."""
        assert self._decoding
        if self._route.encoder:
            return self._through_encoder(self._route.encoder, case, self._decoding.tokens)
        source = {name: array for name, array in case.inputs.items() if name != self._decoding.tokens}
        return (source if self._decoding.has_encoder else {}), {}

    def _through_encoder(self, encoder: BoundGraph, case: Case, tokens: str) -> tuple[Arrays, Arrays]:
        source = {name: array for name, array in case.inputs.items() if name != tokens}
        hidden = self._encoded.recall(case, source, lambda: self._call(encoder, source)["last_hidden_state"])
        mask = source.get("attention_mask", np.ones(hidden.shape[:2], np.int64))
        return {names.ENCODER_STATES: hidden, names.ENCODER_MASK: mask}, {names.ENCODER_RESULT: hidden}

    def _pieces(self, span: slice) -> list[slice]:
        if self._route.takes_prompt_singly or (span.start and self._route.takes_one_token_a_step):
            return [slice(index, index + 1) for index in range(span.start, span.stop)]
        return [span]

    def _step(self, case: Case, span: slice, context: Arrays, cache: Arrays) -> Arrays:
        assert self._decoding
        route, tokens = self._route, case.inputs[self._decoding.tokens]
        graph = route.later if span.start and route.later else route.first
        # Without a graph for the cache, a client runs the whole sequence again.
        fed = span if route.later else slice(0, span.stop)
        own = {} if self._decoding.has_encoder else case.inputs
        positions = own.get("position_ids", np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape))
        feeds = {
            "input_ids" if route.encoder else self._decoding.tokens: tokens[:, fed],
            "attention_mask": own.get("attention_mask", np.ones_like(tokens))[:, : span.stop],
            "position_ids": positions[:, fed],
            "cache_position": np.arange(fed.start, fed.stop),
            names.USE_CACHE_BRANCH: np.array([span.start > 0]),
        }
        results = self._call(graph, feeds | context | cache)
        for name in graph.cache_outputs:
            present = results.pop(name)
            if not span.start or ".encoder." not in name:  # later steps give only placeholders for these
                cache[name.replace(names.PRESENT, names.PAST, 1)] = present
        return results if route.later else results | {"logits": results["logits"][:, span.start :]}

    def _call(self, graph: BoundGraph, inputs: Mapping[str, Array]) -> Arrays:
        feeds = feeds_for(graph, inputs)
        results = self._sessions[graph.path].run([port.name for port in graph.outputs.values()], feeds)
        return dict(zip(graph.outputs, results, strict=True))


def feeds_for(graph: BoundGraph, inputs: Mapping[str, Array]) -> Arrays:
    """Under the graph's own names, and in its own types."""
    return {port.name: _fed(graph, name, inputs) for name, port in graph.inputs.items()}


def _fed(graph: BoundGraph, name: str, inputs: Mapping[str, Array]) -> Array:
    array = inputs[name] if name in inputs else filled_in(name, graph.inputs, inputs)
    if name in graph.channels_last:
        array = np.moveaxis(array, 1, -1)
    return np.asarray(array, graph.inputs[name].dtype, order="C")


def open_route(pipeline: Pipeline, route: Route) -> None:
    pipeline.open(route)


def run_case(pipeline: Pipeline, case: Case, spool: Path) -> Spooled:
    return Spooled.write(pipeline.run(case), spool)
