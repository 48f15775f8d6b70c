"""Runs a case in onnxruntime-genai's own loop, in place of the stepper."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from onnxproof.core.case import Array, Arrays, Case
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.graph_names import GENAI_CONFIG
from onnxproof.core.json_files import read_json_object
from onnxproof.graphs.media_feeds import GridPositions
from onnxproof.graphs.program import LOGIT_COLUMNS, CaseInput, Program, Stage, is_padded_on_the_left
from onnxproof.processes.spool import Misdeclared
from onnxproof.runtimes.genai_runtime import GenaiModel, config_beside

if TYPE_CHECKING:  # pydantic is slow to import
    from onnxproof.core.report import BrowserRun

PADS_RIGHT = "onnxruntime-genai pads on the right"
_IMAGE_INPUTS = {"pixel_values", "image_grid_thw", "image_sizes"}
_Row = dict[int, Array]  # the logits that are known, by their column


def require_genai_folder(program: Program) -> None:
    graph = _decoder(program)
    decoders = {stage.graph.path for stage in program.stages if not stage.media and stage.when != "embed"}
    if len(decoders) > 1 or not program.stage("step"):
        raise OnnxproofError(f"--runtime genai runs a decoder with its cache, and {graph} is none. Leave it out.")
    if not config_beside(graph):
        raise OnnxproofError(
            f"--runtime genai needs {GENAI_CONFIG} beside {graph}. Give a folder that was exported with --layout genai."
        )


def _decoder(program: Program) -> Path:
    return program.stages[-1].graph.path


def has_grid_positions(program: Program) -> bool:
    """For these models genai makes the positions and the mask with other code."""
    return isinstance(program.stages[-1].feeds.get("position_ids"), GridPositions)


def _encoder_for(program: Program, case: Case) -> Stage | None:
    return next((stage for stage in program.stages if stage.media and stage.media.is_in(case.inputs)), None)


def why_not_in_genai(program: Program, case: Case) -> str | None:
    assert program.tokens
    mask, length = _mask(program, case), case.inputs[program.tokens].shape[1]
    positions = case.inputs.get("position_ids", np.arange(length))
    if case.made_up:
        return "it takes no cache from outside"
    if is_padded_on_the_left(case) or not mask[:, 0].all():
        return PADS_RIGHT
    if (encoder := _encoder_for(program, case)) and (media := encoder.media):
        if unknown := sorted({spec.name for spec in media.inputs} - _IMAGE_INPUTS):
            return f"onnxproof cannot give it {unknown[0]}"
        if len(mask) > 1:
            return "it takes images with one prompt at a time"
    if ((positions != np.arange(length)) & mask).any():
        return "it counts the positions itself"
    pad = _number_in_config(_decoder(program), "pad_token_id")
    if has_grid_positions(program) and ((case.inputs[program.tokens] == pad) & mask).any():
        return "for this family it takes every padding token in a prompt for padding"
    limit = _number_in_config(_decoder(program), "context_length")
    return f"{GENAI_CONFIG} has a context_length of {limit}" if limit and length > limit else None


def _number_in_config(graph: Path, key: str) -> int | None:
    with suppress(OnnxproofError, KeyError, TypeError, ValueError):  # then the runtime refuses the folder
        if config := config_beside(graph):
            return int(read_json_object(config)["model"][key])
    return None


def _mask(program: Program, case: Case) -> Array:
    shape = case.inputs[str(program.tokens)].shape
    return np.asarray(case.inputs.get("attention_mask", np.ones(shape)) != 0)


class GenerationLoop:
    """Rows go in one batch where genai can take them so, and otherwise one after the other."""

    def __init__(self) -> None:
        self.misdeclared: list[Misdeclared] = []  # genai allocates the outputs, so that would be a crash
        self.browser: BrowserRun | None = None

    def open(self, program: Program) -> "GenerationLoop":
        self._program, self._model = program, GenaiModel(_decoder(program))
        return self

    def run(self, case: Case) -> Iterator[Arrays]:
        name = str(self._program.tokens)
        tokens, spans, lengths = case.inputs[name], case.spans(name), _mask(self._program, case).sum(1)
        encoder = _encoder_for(self._program, case)
        images = _image_tensors(encoder, case.inputs) if encoder else None
        rows = self._in_a_batch(tokens, lengths, spans[0].stop) if len(tokens) > 1 else None
        rows = rows or [self._alone(row[:end], spans, images) for row, end in zip(tokens, lengths, strict=True)]
        early = Arrays()
        if encoder and (media := encoder.media):
            features = self._model.features
            early[media.features] = features.reshape(-1, features.shape[-1])[:, : media.width]
        for span in spans:
            yield early | _of_span(rows, lengths, span)
            early = {}

    def clock(self) -> float:
        return perf_counter()

    def _alone(self, tokens: Array, spans: list[slice], images: Arrays | None) -> _Row:
        spans, known = [span for span in spans if span.start < len(tokens)], _Row()
        for span, logits in zip(spans, self._model.appending([tokens[span] for span in spans], images), strict=True):
            known |= dict(enumerate(logits, min(span.stop, len(tokens)) - len(logits)))
        return known

    def _in_a_batch(self, tokens: Array, lengths: Array, width: int) -> list[_Row] | None:
        """A shorter row gets a shorter prompt, so that its reply follows padding as it does in use."""
        model, steps, index = self._model, tokens.shape[1] - width, np.arange(len(tokens))
        ends = np.maximum(lengths - steps, 1)
        width = int(ends.max())
        prompts = np.where(np.arange(width) < ends[:, None], tokens[:, :width], model.pad)
        replies = tokens[index[:, None], np.minimum(ends[:, None] + np.arange(steps), lengths[:, None] - 1)]
        is_mistaken = (tokens[index, ends - 1] == model.pad).any() or np.isin(replies, model.stops).any()
        is_uneven = (ends < width).any() and not self._program.resumes_after_padding
        if is_mistaken or is_uneven or tokens.shape[1] >= model.context_length:
            return None
        first, *later = model.generating(prompts, replies)
        rows = [dict(enumerate(own[:end], max(end - len(own), 0))) for own, end in zip(first, ends, strict=True)]
        for step, logits in enumerate(later):
            for row, end, own in zip(rows, ends, logits, strict=True):
                row[end + step] = own[0]
        return rows


def _image_tensors(encoder: Stage, inputs: Mapping[str, Array]) -> Arrays:
    """As genai's processors give them: by its own names, and by the graph's."""
    assert encoder.media
    tensors = {spec.name: inputs[spec.name] for spec in encoder.media.inputs}
    for name, port in encoder.graph.inputs.items():
        if isinstance(feed := encoder.feeds.get(name), CaseInput):
            tensors[port.name] = np.asarray(inputs[feed.name], port.dtype)
    count = (inputs["input_ids"] == encoder.media.placeholder).sum()
    is_by_image = len(encoder.graph.outputs[encoder.media.features].shape or ()) == 3
    return tensors | {"num_image_tokens": np.array([count // len(inputs["pixel_values"]) if is_by_image else count])}


def _of_span(rows: list[_Row], lengths: Array, span: slice) -> Arrays:
    """All logits of a step if they are known, and else those of each row's last token. Padding gets zeros."""
    columns, blank = range(span.start, span.stop), np.zeros_like(next(iter(rows[0].values())))
    if all(column in row for row, length in zip(rows, lengths, strict=True) for column in columns if column < length):
        return {"logits": np.array([[row.get(column, blank) for column in columns] for row in rows])}
    last = np.clip(lengths - 1, span.start, span.stop - 1)
    logits = [[row.get(column, blank)] for row, column in zip(rows, last, strict=True)]
    return {"logits": np.array(logits), LOGIT_COLUMNS: last - span.start}
