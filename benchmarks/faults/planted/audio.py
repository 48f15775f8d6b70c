"""Faults in a speech recogniser."""

from ..graph import Graph
from ..subjects import Kind, Threshold, fault
from ..witness import Witness
from . import common

FIRST_CONVOLUTION = "wav2vec2.feature_extractor.conv_layers.0.conv"
PROJECTION = "wav2vec2.feature_projection"


@fault("wav2vec2", Kind.THRESHOLD, module="lm_head", symptom="shape", threshold=Threshold("sequence_length", 16004))
def frames_cut_at_the_traced_second(graph: Graph) -> None:
    code = "wrong = Slice(right, start, end, axis)"
    graph.change_result("lm_head/Add", code, start=[0], end=[49], axis=[1])


@fault("wav2vec2", Kind.MISSING, module=f"{PROJECTION}.layer_norm")
def feature_normalisation_missing(graph: Graph) -> None:
    graph.change_result(f"{PROJECTION}.layer_norm/LayerNormalization", "wrong = Identity(operand)")


@fault("wav2vec2", Kind.THRESHOLD, module=FIRST_CONVOLUTION)
def loud_samples_clipped(graph: Graph) -> None:
    """The processor scales audio to unit variance, so peaks lie well outside the range of raw audio."""
    graph.change_operand(f"{FIRST_CONVOLUTION}/Conv", 0, "wrong = Clip(right, low, high)", low=-3.0, high=3.0)


@fault(
    "wav2vec2",
    Kind.PRECISION,
    module=FIRST_CONVOLUTION,
    symptom="not_finite",
    witness=Witness(rows=1, length=20 * 16000),
    hidden_on=Witness(),
)
def energy_overflows_fp16_on_long_audio(graph: Graph) -> None:
    """Only the overflow of a channel's sum of squares, without the rounding that would give it away on any input."""
    code = """
        energy = ReduceSumSquare(right, time)
        half = Cast<to = 10>(energy)
        single = Cast<to = 1>(half)
        one_unless_infinite = Div(single, single)
        wrong = Mul(right, one_unless_infinite)
    """
    graph.change_result(f"{FIRST_CONVOLUTION}/Conv", code, time=[2])


@fault("wav2vec2", Kind.PRECISION, module="wav2vec2.encoder.layers.1.attention")
def attention_scores_in_fp16(graph: Graph) -> None:
    graph.change_result("wav2vec2.encoder.layers.1.attention/MatMul", common.THROUGH_FP16)


@fault("wav2vec2", Kind.RANDOM, module=FIRST_CONVOLUTION)
def dither_left_on(graph: Graph) -> None:
    code = """
        dither = RandomNormalLike<scale = 0.001>(right)
        wrong = Add(right, dither)
    """
    graph.change_operand(f"{FIRST_CONVOLUTION}/Conv", 0, code)
