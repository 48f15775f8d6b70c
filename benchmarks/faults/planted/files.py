"""Faults that arise after the export: in an optimiser, or on the way to the user."""

from pathlib import Path

import onnx

from ..copies import move_weights_out, optimise
from ..graph import Graph
from ..subjects import Kind, fault, file_fault


@file_fault("bert", Kind.OPTIMISER)
def optimiser_approximates_gelu(path: Path) -> None:
    optimise(path, {"optimization.enable_gelu_approximation": "1"})


@file_fault("bert", Kind.FILE, symptom="error")
def external_data_missing(path: Path) -> None:
    move_weights_out(path).unlink()


@file_fault("gpt2", Kind.FILE, symptom="error")
def external_data_cut_short(path: Path) -> None:
    data = move_weights_out(path)
    data.write_bytes(data.read_bytes()[:-100])


@file_fault("vit", Kind.FILE)
def external_data_at_the_wrong_offset(path: Path) -> None:
    move_weights_out(path)
    model = onnx.load(path, load_external_data=False)
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    wrong, other = (tensors[f"vit.layers.{layer}.mlp.fc2.weight_transposed"] for layer in (1, 0))
    del wrong.external_data[:]
    wrong.external_data.extend(other.external_data)
    onnx.save(model, path)


@file_fault("resnet", Kind.FILE, symptom="error")
def graph_file_cut_short(path: Path) -> None:
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@file_fault("wav2vec2", Kind.FILE, symptom="error")
def git_lfs_pointer_for_the_graph(path: Path) -> None:
    path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize {path.stat().st_size}\n")


@fault("distilbert", Kind.FILE, symptom="error")
def node_reads_a_value_that_does_not_exist(graph: Graph) -> None:
    graph.node("classifier/Gemm").input[0] = "pruned"
