"""The cases that a quantiser learns from: the user's, built-in or generated ones, and never those that judge it."""

from collections.abc import Sequence
from dataclasses import replace
from operator import methodcaller

from onnxproof.cases.build import build_case
from onnxproof.cases.given import GivenInputs
from onnxproof.cases.probes import Probe
from onnxproof.cases.samples import calibration_set
from onnxproof.core.case import (
    Arrays,
    ArraySample,
    AudioSample,
    Case,
    ChatSample,
    ImageSample,
    RawBatch,
    Sample,
    TextSample,
)
from onnxproof.core.errors import OnnxproofError
from onnxproof.core.signature import Signature
from onnxproof.passes.quantising.search import Calibration
from onnxproof.sources.opening import OpenNetwork
from onnxproof.verifier.given_cases import GivenCases
from onnxproof.verifier.rules.agreement import FEWEST_ROWS

_GENERATED_CASES = 16
_MOST_SAMPLES = 256


def require_usable(calibration: GivenInputs, judging: GivenInputs) -> None:
    """Refuse too few samples, and any that would also judge the result."""
    samples = calibration.read().samples
    if (count := sum(map(_rows, samples))) < FEWEST_ROWS:
        raise OnnxproofError(
            f"--calibration needs at least {FEWEST_ROWS} samples, or seconds of audio, and has {count}. "
            "Give more, or leave it out for the built-in ones."
        )
    judges = set(map(_content, judging.read().samples))
    if shared := next((each for each in samples if _content(each) in judges), None):
        raise OnnxproofError(
            f"A sample of {shared.source} is in both --calibration and --inputs, and what a search has learnt from "
            "cannot judge it. Split the samples between the two."
        )


def _rows(sample: Sample) -> int:
    if isinstance(sample, AudioSample):
        return max(len(sample.audio.wave) // sample.audio.rate, 1)
    return (
        max((len(each) for each in sample.arrays.values() if each.ndim), default=1)
        if isinstance(sample, ArraySample)
        else 1
    )


def _content(sample: Sample) -> object:
    match sample:
        case TextSample():
            return sample.text, sample.pair
        case ImageSample():
            return sample.image.tobytes()
        case AudioSample():
            return sample.audio.wave.tobytes()
        case ChatSample():
            texts = (part for message in sample.messages for part in message.parts if isinstance(part, str))
            return (*texts, *(x.tobytes() for x in sample.images), *(x.wave.tobytes() for x in sample.audio))
    return tuple(sample.arrays[name].tobytes() for name in sorted(sample.arrays))


def given_calibration(network: OpenNetwork, signature: Signature, given: GivenInputs | None) -> Calibration | None:
    """Raises OnnxproofError for a sample that the model cannot take."""
    samples = list(filter(network.network.takes, () if given is None else given.read().samples))
    samples = samples[:: -(-len(samples) // _MOST_SAMPLES) or 1]
    return Calibration(_cases(network, signature, samples), f"{len(samples)} of your samples") if samples else None


def own_calibration(network: OpenNetwork, signature: Signature, seed: int) -> Calibration:
    samples = calibration_set(signature)
    try:
        return Calibration(_cases(network, signature, samples), f"{len(samples)} built-in samples")
    except OnnxproofError:  # the model has no processor for them
        probes = (Probe(f"calibration {index}") for index in range(_GENERATED_CASES))
        return Calibration(
            [build_case(signature, probe, seed) for probe in probes], f"{_GENERATED_CASES} generated cases"
        )


def _cases(network: OpenNetwork, signature: Signature, samples: Sequence[Sample]) -> list[Case]:
    """Texts go in pairs of like length, so that there is some padding and not much. Each case is one call."""

    def preprocess(batch: RawBatch) -> Arrays | None:
        arrays: Arrays | None = network.reference.call(methodcaller("preprocess", batch))
        return arrays

    texts = sorted((each for each in samples if isinstance(each, TextSample)), key=lambda x: (not x.pair, len(x.text)))
    pairs = [texts[start : start + 2] for start in range(0, len(texts), 2)]
    groups: list[Sequence[Sample]] = [  # the first are those that trials can afford, and text reaches no encoder
        *([x] for x in samples if not isinstance(x, TextSample)),
        *sorted(pairs, key=lambda pair: pair[0].line),
    ]
    cases = (case for group in groups for case in GivenCases(signature, group, preprocess, 0).cases)
    return [replace(case, name=f"calibration {index}", steps=()) for index, case in enumerate(cases)]
