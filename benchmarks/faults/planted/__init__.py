"""The faults, one module for each family of models."""

from ..subjects import Fault
from . import audio, decoders, encoder_decoders, files, multimodal, precision, published, states, text, vision

FAULTS = [
    value
    for module in (text, vision, audio, decoders, states, encoder_decoders, files, multimodal, precision, published)
    for value in vars(module).values()
    if isinstance(value, Fault)
]
