"""The cases of the user's files. Each sample becomes part of one, or the verification does not start."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from onnxproof.cases.build import require_runnable_size
from onnxproof.cases.fit import by_input_name, fit_sample, sample_case
from onnxproof.cases.samples import KINDS, batch_of, groups, kinds_taken
from onnxproof.core.case import (
    Arrays,
    ArraySample,
    AudioSample,
    Case,
    ChatSample,
    RawBatch,
    RawSample,
    Sample,
    TextSample,
)
from onnxproof.core.errors import OnnxproofError, first_line
from onnxproof.core.report import Untested
from onnxproof.core.signature import Signature
from onnxproof.core.text import some_of
from onnxproof.processes.messages import StoppedError, WorkError

_ARRAYS_INSTEAD = "or give the model's inputs as arrays, in a .npz file."
_MOST_NAMES_SHOWN = 5


class GivenCases:
    def __init__(
        self,
        signature: Signature,
        samples: Sequence[Sample],
        preprocess: Callable[[RawBatch], Arrays | None],
        seed: int,
    ) -> None:
        self._signature, self._preprocess, self._seed = signature, preprocess, seed
        self._cases: dict[str, Case] = {}
        self._cut: dict[str, list[str]] = {}
        self.notes: list[str] = []
        for sample in samples:
            if isinstance(sample, ArraySample):
                self._add_arrays(sample)
        for group in groups(signature, [sample for sample in samples if not isinstance(sample, ArraySample)]):
            self._add_raw(group)

    @property
    def cases(self) -> list[Case]:
        return list(self._cases.values())

    @property
    def untested(self) -> list[Untested]:
        return [
            Untested(what=f"the rest of {some_of(names, _MOST_NAMES_SHOWN)}", why=why)
            for why, names in self._cut.items()
        ]

    def _add(self, case: Case) -> None:
        """Results are kept by name, and two folders may hold files of one name."""
        names = (case.name if number == 1 else f"{case.name} ({number})" for number in count(1))
        name = next(name for name in names if name not in self._cases)
        self._cases[name] = replace(case, name=name)

    def _add_arrays(self, sample: ArraySample) -> None:
        arrays = by_input_name(self._signature, sample)
        note = f"Arrays without names were taken as {', '.join(arrays)}."
        if list(arrays) != list(sample.arrays) and note not in self.notes:
            self.notes.append(note)
        self._add(sample_case(self._signature, sample.source, arrays, self._seed))

    def _add_raw(self, group: Sequence[RawSample]) -> None:
        signature, kind = self._signature, KINDS[type(group[0])]
        batch = batch_of(signature, group)
        if untaken := _kinds_in(group[0]) - kinds_taken(signature) - _chats_taken(signature):
            specs = (*signature.inputs, *(signature.media.inputs if signature.media else ()))
            inputs = ", ".join(spec.name for spec in specs)
            raise OnnxproofError(
                f"{batch.name} holds {min(untaken)}, and the model takes {inputs}. Leave it out, {_ARRAYS_INSTEAD}"
            )
        arrays = self._processed(batch, kind)
        sizes = signature.sizes_of({name: array.shape for name, array in arrays.items()})
        require_runnable_size(
            signature, batch.name, {name: signature.axes[name].nearest(n) for name, n in sizes.items()}
        )
        try:
            case = fit_sample(signature, batch.name, arrays, self._seed)
        except (ValueError, IndexError) as error:
            raise _unusable(batch, error) from error
        self._add(case)
        if kind == "text":
            self._note_long_texts([each for each in group if isinstance(each, TextSample)], arrays)
        elif any(
            np.greater(array.shape, case.shapes[name]).any() for name, array in arrays.items() if name in case.shapes
        ):
            self._cut.setdefault("cut to a size that the model and the graph take", []).append(batch.name)
        elif batch.audio and isinstance(group[0], AudioSample) and self._ignores_the_end(batch, arrays):
            self._cut.setdefault("the model's processor cuts longer audio", []).append(batch.name)

    def _processed(self, batch: RawBatch, kind: str) -> Arrays:
        try:
            arrays = self._preprocess(batch)
        except StoppedError:
            raise
        except (WorkError, ValueError, IndexError) as error:
            raise _unusable(batch, error) from error
        if not arrays:
            raise OnnxproofError(
                f"{batch.name} holds {'pairs of texts' if batch.text_pairs else kind}, and the model has no tokenizer "
                f"or processor for that. Give a checkpoint that has one, {_ARRAYS_INSTEAD}"
            )
        return arrays

    def _note_long_texts(self, group: Sequence[TextSample], arrays: Arrays) -> None:
        spec = next(spec for spec in self._signature.inputs if spec.vocabulary and spec.name in arrays)
        axis = self._signature.axes.get(str(spec.shape[-1]))
        limit = spec.shape[-1] if axis is None else axis.maximum if axis.dynamic else axis.size
        assert spec.vocabulary
        pad = spec.vocabulary.pad
        unpadded = (arrays[spec.name] != pad).sum(axis=-1) + (pad in spec.vocabulary.suffix)
        lengths = arrays["attention_mask"].sum(axis=-1) if "attention_mask" in arrays else unpadded
        for sample, length in zip(group, lengths.ravel(), strict=False):
            if isinstance(limit, int) and length >= limit:
                self._cut.setdefault(f"texts are cut at {limit} tokens", []).append(f"{sample.source}:{sample.line}")

    def _ignores_the_end(self, batch: RawBatch, arrays: Arrays) -> bool:
        """Feature extractors cut audio without saying so. If one did, another ending changes nothing."""
        audio = batch.audio[0]
        wave = audio.wave.copy()
        # A tone that fades in and out, since resampling would spread a sudden change over the whole audio.
        length = min(len(wave), audio.rate // 10)
        wave[-length:] += 0.5 * np.hanning(length + 2)[1:-1] * np.cos(2 * np.pi * 300 * np.arange(length) / audio.rate)
        other = self._processed(replace(batch, audio=(replace(audio, wave=wave),)), "audio")
        return all(
            np.abs(other[name] - 1.0 * array).max() <= 0.02 * np.abs(array).max() for name, array in arrays.items()
        )


def _kinds_in(sample: RawSample) -> set[str]:
    inner = {"images": sample.images, "audio": sample.audio} if isinstance(sample, ChatSample) else {}
    return {KINDS[type(sample)], *(kind for kind, parts in inner.items() if parts)}


def _chats_taken(signature: Signature) -> set[str]:
    return {"chats"} if signature.decoding and not signature.decoding.has_encoder else set()


def _unusable(batch: RawBatch, error: Exception) -> OnnxproofError:
    cause = first_line(error).rstrip(".")
    return OnnxproofError(f"The model's processor cannot use {batch.name}: {cause}. Correct it, or leave it out.")
