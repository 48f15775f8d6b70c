"""Faults in the convolution and recurrent states of a hybrid decoder."""

from ..graph import Graph
from ..subjects import Kind, fault
from ..witness import Witness
from . import common
from .decoders import STEPPED, USUAL

FIRST_MIXER = "model.layers.0.mamba"


@fault("granite", Kind.CACHE, witness=STEPPED, hidden_on=USUAL)
def recurrent_state_forgotten(graph: Graph) -> None:
    graph.change_input("past_ssm.2", "wrong = Sub(right, right)")


@fault("granite", Kind.CACHE, witness=Witness(steps=(1, 4)), hidden_on=STEPPED)
def scan_restarts_for_several_tokens(graph: Graph) -> None:
    code = """
        new = Shape<start = 1>(input_ids)
        is_single = Equal(new, one)
        wrong = Where(is_single, right, nothing)
    """
    graph.change_input("past_ssm.0", code, one=1, nothing=0.0)


@fault("granite", Kind.CACHE, witness=STEPPED, hidden_on=USUAL)
def convolution_state_reversed(graph: Graph) -> None:
    graph.change_output("present_conv.0", "wrong = Gather<axis = 2>(right, backwards)", backwards=[2, 1, 0])


@fault("granite", Kind.CACHE, witness=STEPPED, hidden_on=USUAL)
def states_of_two_layers_exchanged(graph: Graph) -> None:
    graph.exchange("past_ssm.0", "past_ssm.2")


@fault("granite", Kind.CACHE, witness=STEPPED, hidden_on=Witness(rows=1, steps=(1, 1)))
def all_rows_get_the_first_rows_state(graph: Graph) -> None:
    code = """
        size = Shape(right)
        first = Gather(right, top)
        wrong = Expand(first, size)
    """
    graph.change_output("present_ssm.0", code, top=[0])


@fault("granite", Kind.CACHE, witness=STEPPED, hidden_on=USUAL)
def convolution_state_kept_in_fp16(graph: Graph) -> None:
    graph.change_output("present_conv.0", common.THROUGH_FP16)


@fault("granite", Kind.SUBTLE, module=FIRST_MIXER)
def state_decays_a_little_too_fast(graph: Graph) -> None:
    graph.change_operand(f"{FIRST_MIXER}/Scan", 4, "wrong = Mul(right, factor)", factor=0.99)
