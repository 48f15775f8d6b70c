"""Runs the delivered graphs as a client would: one graph, or an encoder, a prompt and steps on the graph's cache."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from onnxproof.core import graph_names as names
from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.encoder_memo import EncoderMemo
from onnxproof.core.signature import Decoding
from onnxproof.core.spool import Spooled
from onnxproof.runtimes.binding import BoundGraph
from onnxproof.runtimes.candidate import Route
from onnxproof.runtimes.onnx_runtime import OnnxRuntimeSession


class Pipeline:
    """A Runner. It holds the sessions of one route at a time."""

    def __init__(self, decoding: Decoding | None) -> None:
        self._decoding = decoding
        self._sessions: dict[Path, OnnxRuntimeSession] = {}
        self._encoded: EncoderMemo[Array] = EncoderMemo()

    def open(self, route: Route) -> None:
        self._route = route
        paths = [graph.path for graph in (route.encoder, route.first, route.later) if graph]
        self._sessions = {path: session for path, session in self._sessions.items() if path in paths}
        for path in paths:
            if path not in self._sessions:
                self._sessions[path] = OnnxRuntimeSession(path)

    def run(self, case: Case) -> Iterator[Arrays]:
        if self._decoding is None:
            yield self._call(self._route.first, case.inputs)
            return
        tokens = self._decoding.tokens
        context, once = self._context(case)
        cache: Arrays = {}
        for span in case.spans(tokens):
            pieces = [self._step(case, piece, context, cache) for piece in self._pieces(span)]
            logits = [piece["logits"] for piece in pieces]
            yield pieces[0] | once | {"logits": logits[0] if len(logits) == 1 else np.concatenate(logits, axis=1)}
            once = {}

    def _context(self, case: Case) -> tuple[Arrays, Arrays]:
        """What every step is fed besides its tokens, and the outputs that only the first step has."""
        assert self._decoding
        encoder = self._route.encoder
        source = {name: array for name, array in case.inputs.items() if name != self._decoding.tokens}
        if encoder is None:
            return (source if self._decoding.has_encoder else {}), {}
        hidden = self._encoded.recall(case, source, lambda: self._call(encoder, source)["last_hidden_state"])
        mask = source.get("attention_mask", np.ones(hidden.shape[:2], np.int64))
        return {names.ENCODER_STATES: hidden, names.ENCODER_MASK: mask}, {names.ENCODER_RESULT: hidden}

    def _pieces(self, span: slice) -> list[slice]:
        if span.start and self._route.takes_one_token_a_step:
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
        past = {name: cache[name] if name in cache else _empty(graph, name, len(tokens)) for name in graph.cache_inputs}
        results = self._call(graph, feeds | context | past)
        for name in graph.cache_outputs:
            present = results.pop(name)
            if not span.start or ".encoder." not in name:  # later steps give only placeholders for these
                cache[name.replace(names.PRESENT, names.PAST, 1)] = present
        return results if route.later else results | {"logits": results["logits"][:, span.start :]}

    def _call(self, graph: BoundGraph, inputs: Mapping[str, Array]) -> Arrays:
        feeds = {
            port.name: np.asarray(inputs[name] if name in inputs else _filled_in(name, inputs), port.dtype, order="C")
            for name, port in graph.inputs.items()
        }
        results = self._sessions[graph.path].run([port.name for port in graph.outputs.values()], feeds)
        return dict(zip(graph.outputs, results, strict=True))


def _empty(graph: BoundGraph, name: str, rows: int) -> Array:
    """As transformers.js makes it: the declared shape, with every other named axis 0."""
    shape = graph.inputs[name].shape or (None,)
    return np.zeros((rows, *(size if isinstance(size, int) else 0 for size in shape[1:])))


def _filled_in(name: str, inputs: Mapping[str, Array]) -> Array:
    shape = inputs.get("input_ids", next(iter(inputs.values()))).shape
    if name == "position_ids":
        return np.broadcast_to(np.arange(shape[-1]), shape)
    return np.zeros(shape) if name == "token_type_ids" else np.ones(shape)


def open_route(pipeline: Pipeline, route: Route) -> None:
    pipeline.open(route)


def run_case(pipeline: Pipeline, case: Case, spool: Path) -> Spooled:
    return Spooled.write(pipeline.run(case), spool)
