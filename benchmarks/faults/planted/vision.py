"""Faults in image classifiers."""

from ..graph import Graph
from ..subjects import Kind, Threshold, fault
from ..witness import Witness

USUAL = Witness()
STEM = "resnet.embedder.embedder"


@fault("resnet", Kind.SHAPE, module="resnet.pooler", witness=Witness(image=(160, 160)), hidden_on=USUAL)
def pooled_area_baked_in(graph: Graph) -> None:
    code = """
        total = ReduceSum(operand, sides)
        wrong = Div(total, traced_area)
    """
    graph.change_result("resnet.pooler/ReduceMean", code, sides=[2, 3], traced_area=28.0 * 28)


@fault("resnet", Kind.SHAPE, module="resnet.embedder.pooler", witness=Witness(image=(96, 160)), hidden_on=USUAL)
def height_and_width_confused(graph: Graph) -> None:
    code = """
        size = Shape(right)
        confused = Gather(size, order)
        wrong = Reshape(right, confused)
    """
    graph.change_result("resnet.embedder.pooler/MaxPool", code, order=[0, 1, 3, 2])


@fault("vit", Kind.ONE_CASE, module="classifier", symptom="shape", witness=Witness(rows=1), hidden_on=USUAL)
def squeeze_drops_a_batch_of_one(graph: Graph) -> None:
    graph.change_result("classifier/Gemm", "wrong = Squeeze(right)")


@fault("resnet", Kind.ONE_CASE, module="resnet.embedder.pooler", hidden_on=Witness(image=(97, 97)))
def pooling_rounds_up(graph: Graph) -> None:
    graph.set_attribute("resnet.embedder.pooler/MaxPool", "ceil_mode", 1)


@fault("vit", Kind.THRESHOLD, module="vit.layernorm", threshold=Threshold("batch_size", 12))
def rows_wrap_around_in_a_large_batch(graph: Graph) -> None:
    code = """
        size = Shape(right)
        rows = Gather(size, zero)
        index = Range(zero, rows, one)
        wrapped = Mod(index, chunk)
        wrong = Gather(right, wrapped)
    """
    graph.change_result("vit.layernorm/LayerNormalization", code, zero=0, one=1, chunk=12)


@fault("resnet", Kind.EXCHANGE)
def red_and_blue_exchanged(graph: Graph) -> None:
    graph.change_input("pixel_values", "wrong = Gather<axis = 1>(right, order)", order=[2, 1, 0])


@fault("vit", Kind.MISSING)
def mean_pooling_for_the_class_token(graph: Graph) -> None:
    graph.change_result("/Gather", "wrong = ReduceMean<keepdims = 0>(operand, tokens)", tokens=[1])


@fault("vit", Kind.MISSING, module="classifier")
def probabilities_for_logits(graph: Graph) -> None:
    graph.change_result("classifier/Gemm", "wrong = Softmax(right)")


@fault("resnet", Kind.SUBTLE, module=f"{STEM}.normalization")
def keras_epsilon_in_a_batch_norm(graph: Graph) -> None:
    graph.set_attribute(f"{STEM}.normalization/BatchNormalization", "epsilon", 1e-3)


@fault("resnet", Kind.SUBTLE, module=f"{STEM}.convolution")
def tensorflow_padding_in_a_convolution(graph: Graph) -> None:
    graph.set_attribute(f"{STEM}.convolution/Conv", "pads", [2, 2, 3, 3])


@fault("resnet", Kind.RANDOM, module=f"{STEM}.normalization")
def batch_norm_in_training_mode(graph: Graph) -> None:
    graph.set_attribute(f"{STEM}.normalization/BatchNormalization", "training_mode", 1)
    graph.node(f"{STEM}.normalization/BatchNormalization").output.extend(["running_mean", "running_variance"])


@fault("vit", Kind.PRECISION, module="vit.layers.1.mlp.fc1")
def activations_saturate_at_an_int8_range(graph: Graph) -> None:
    graph.change_result("vit.layers.1.mlp.fc1/Add", "wrong = Clip(right, low, high)", low=-128 * 0.02, high=127 * 0.02)
