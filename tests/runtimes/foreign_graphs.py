"""Other exporters' graphs. As a script, it writes those that need torch.export, whose side effects outlast it."""

import sys
import warnings
from pathlib import Path

import onnx
import torch
import transformers
from support.graph_edits import rename_results
from support.tiny_models import LLAMA, randomised, tiny_model


def one_layer_llama():
    return randomised(transformers.LlamaForCausalLM, transformers.LlamaConfig(**LLAMA | {"num_hidden_layers": 1}))


class Positional(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)), return_dict=False)


def trace(model, path, samples, outputs):
    """With the TorchScript tracer, and the first two axes dynamic."""
    axes = {name: {0: "batch", 1: "length"} for name in (*samples, *outputs)}
    options = {"input_names": list(samples), "output_names": outputs, "dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Positional(model, samples).eval(), tuple(samples.values()), path, dynamo=False, **options)
    return path


def rename(model, renamed):
    rename_results(model.graph, renamed)
    for value in (*model.graph.input, *model.graph.output):
        value.name = renamed.get(value.name, value.name)


def feed_through(model, name, operator, declared, **attributes):
    """Replaces the input `name` with `declared`, from which one node makes the old input."""
    next(value for value in model.graph.input if value.name == name).CopyFrom(declared)
    model.graph.node.insert(0, onnx.helper.make_node(operator, [declared.name], [name], **attributes))


def write_captured_graphs(folder):
    from transformers.exporters import OnnxConfig, OnnxExporter

    images = torch.randn(2, 3, 32, 40)
    classifier = Positional(tiny_model("image-classification"), ["pixel_values"]).eval()
    torch.onnx.export(classifier, (images,), folder / "classifier.onnx", external_data=False)
    ids = torch.randint(3, 90, (2, 7))
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    samples = {"input_ids": ids, "attention_mask": mask}
    exported = OnnxExporter().export_for_generation(one_layer_llama(), samples, OnnxConfig(dynamic=True))
    exported.save_pretrained(folder / "llama")


if __name__ == "__main__":
    write_captured_graphs(Path(sys.argv[1]))
