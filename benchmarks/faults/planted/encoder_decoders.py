"""Faults in one graph of a translator or a speech-to-text model."""

from ..graph import Graph
from ..subjects import Kind, Threshold, fault
from ..witness import Witness
from . import common

USUAL = Witness()
STEPPED = Witness(steps=(1, 1, 1))
ENCODER, FIRST_STEP, LATER_STEPS = "encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"


@fault("t5", Kind.MASK, file=LATER_STEPS, witness=Witness(padding="right", steps=(1,)), hidden_on=STEPPED)
def encoder_mask_lost_after_the_first_step(graph: Graph) -> None:
    graph.change_input("encoder_attention_mask", "wrong = Max(right, one)", one=1)


@fault("t5", Kind.THRESHOLD, file=ENCODER, threshold=Threshold("encoder_sequence_length", 90))
def encoder_ignores_late_tokens(graph: Graph) -> None:
    code = """
        counted = CumSum(right, time)
        early = LessOrEqual(counted, limit)
        wrong = Where(early, right, masked)
    """
    graph.change_input("attention_mask", code, time=1, limit=90, masked=0)


@fault("t5", Kind.MISSING, file=FIRST_STEP)
def scaling_before_the_tied_head_missing(graph: Graph) -> None:
    graph.set_operand("/Mul", 1, 1.0)


@fault("t5", Kind.CACHE, file=FIRST_STEP, witness=STEPPED, hidden_on=USUAL)
def cross_attention_caches_of_two_layers_exchanged(graph: Graph) -> None:
    graph.exchange("present.0.encoder.key", "present.1.encoder.key")


@fault("whisper", Kind.CACHE, file=LATER_STEPS, witness=Witness(steps=(1, 1)), hidden_on=Witness(steps=(1,)))
def cache_stops_growing(graph: Graph) -> None:
    for port in list(graph.proto.output):
        if port.name.startswith("present"):
            graph.change_output(port.name, "wrong = Slice(right, start, end, time)", start=[0], end=[-1], time=[2])


@fault("whisper", Kind.SUBTLE, file=ENCODER, module="model.encoder.layers.1.activation_fn")
def tanh_for_erf_in_the_encoder(graph: Graph) -> None:
    common.use_tanh_for_erf(graph, "model.encoder.layers.1.activation_fn")


@fault("whisper", Kind.WEIGHTS, file=LATER_STEPS, module="model.decoder.layers.1.fc2", witness=STEPPED, hidden_on=USUAL)
def bias_lost_in_the_cached_graph_only(graph: Graph) -> None:
    graph.change_weight("model.decoder.layers.1.fc2.bias", lambda bias: 0 * bias)
