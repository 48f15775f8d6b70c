"""The inputs of models that listen: a waveform, or features in any of the usual layouts."""

from collections.abc import Iterator, Mapping
from typing import Any

from onnxproof.cases.built_in import vowels
from onnxproof.core.signature import Axis, Input
from onnxproof.sources.hf.interface import Interface, batch_axis
from onnxproof.sources.hf.processors import Processors

AUDIO_INPUTS = ("input_values", "input_features", "inputs")
_USUAL_SAMPLES = 16_000


def audio(whole: Any, processors: Processors, sizes: Mapping[str, int], name: str, length: str) -> Iterator[Interface]:
    config = getattr(whole, "encoder", None) or getattr(whole, "encoder_config", whole)
    batch = {"batch_size": batch_axis(sizes)}
    sample = processors.encode_audio((vowels(),)).get(name) if processors.audio else None
    if (sample is None and name != "input_features") or (sample is not None and sample.ndim == 2):
        samples = Axis("length", sizes.get("audio_sequence_length", _USUAL_SAMPLES))
        peak = 4.0 if getattr(processors.audio, "do_normalize", True) else 1.0
        wave = Input(name, "float32", "waveform", ("batch_size", length), -peak, peak)
        yield Interface((wave,), batch | {length: samples})
    low, high = (float(sample.min()), float(sample.max())) if sample is not None else (-1.5, 1.5)
    width_fields = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "feature_size")
    width = next(filter(None, (getattr(config, each, None) for each in width_fields)), None)
    width = width or sizes.get("feature_size", 80)
    frames = Axis("length", sizes.get("nb_max_frames", 200))
    shapes: list[tuple[int | str, ...]] = [(length, width), (width, length)]
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        shapes.insert(0, (width, 2 * config.max_source_positions))
    if isinstance(getattr(config, "max_length", None), int):
        shapes.append((config.max_length, width))
    for shape in (*shapes, *([sample.shape[1:]] if sample is not None else [])):
        features = Input(name, "float32", "values", ("batch_size", *shape), low, high)
        yield Interface((features,), batch | ({length: frames} if length in shape else {}))
