"""Faults in vision-language models, none of which shows on text alone."""

from ..graph import Graph
from ..subjects import Kind, fault

ENCODER, DECODER = "vision_encoder.onnx", "decoder_model_merged.onnx"


@fault("idefics3", Kind.EXCHANGE, file=ENCODER)
def features_in_the_wrong_slots(graph: Graph) -> None:
    code = """
        first = Slice(right, zero, one)
        rest = Slice(right, one, end)
        wrong = Concat<axis = 0>(rest, first)
    """
    graph.change_output("image_features", code, zero=[0], one=[1], end=[2**40])


@fault("idefics3", Kind.EXCHANGE, file=ENCODER)
def tiles_in_the_wrong_order(graph: Graph) -> None:
    for name in ("pixel_values", "pixel_attention_mask"):
        graph.change_input(name, "wrong = Slice(right, back, end, axis, back)", back=[-1], end=[-(2**40)], axis=[1])


@fault("gemma3", Kind.MASK, file=DECODER)
def causal_mask_over_the_image(graph: Graph) -> None:
    graph.change_input("token_type_ids", "wrong = Mul(right, zero)", zero=0)


@fault("qwen2_vl", Kind.MASK, file=DECODER)
def positions_ignore_the_grid(graph: Graph) -> None:
    graph.change_input("position_ids", "wrong = Gather(right, first)", first=[0, 0, 0])
