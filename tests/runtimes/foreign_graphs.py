"""Other exporters' graphs. As a script, it writes those that need torch.export, whose side effects outlast it."""

import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from onnx import numpy_helper, parser
from support.graph_edits import rename_results
from support.tiny_models import LLAMA, randomised, tiny_model

LIMIT = 300
GRAPH = """
<ir_version: 10, opset_import: ["" : 22, "com.microsoft" : 1]>
fused (
    int64[batch, length] input_ids, int64[batch, total] attention_mask,
    float[batch, 1, past, kv_cache_dim] "past_key_values.0.key",
    float[batch, 1, past, kv_cache_dim] "past_key_values.0.value"
) => (
    float[batch, length, 99] logits,
    float[batch, 1, total, kv_cache_dim] "present.0.key", float[batch, 1, total, kv_cache_dim] "present.0.value"
) <int64[1] axes = {1}, int64 one = {1}> {
    lengths = ReduceSum <keepdims = 0> (attention_mask, axes)
    last = Sub(lengths, one)
    last32 = Cast <to = 6> (last)
    shape = Shape(attention_mask)
    total = Gather(shape, one)
    total32 = Cast <to = 6> (total)
    x = Gather(embed_tokens, input_ids)
    normed = SimplifiedLayerNormalization <epsilon = 1e-6> (x, input_layernorm)
    q = MatMul(normed, q_proj)
    k = MatMul(normed, k_proj)
    v = MatMul(normed, v_proj)
    attended, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1, do_rotary = 1, local_window_size = WINDOW>
        (q, k, v, "past_key_values.0.key", "past_key_values.0.value", last32, total32, cos, sin)
    mixed = MatMul(attended, o_proj)
    y = Add(x, mixed)
    z = SimplifiedLayerNormalization <epsilon = 1e-6> (y, norm)
    logits = MatMul(z, lm_head)
}
"""


def one_layer_llama():
    return randomised(transformers.LlamaForCausalLM, transformers.LlamaConfig(**LLAMA | {"num_hidden_layers": 1}))


def fused_llama():
    """Of one layer, whose feed-forward part adds nothing."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    model = randomised(
        transformers.LlamaForCausalLM, transformers.LlamaConfig(**LLAMA | sizes | {"max_position_embeddings": LIMIT})
    )
    model.model.layers[0].mlp.down_proj.weight.data.zero_()
    return model


def write_fused(model, path, table_rows=LIMIT, window=-1):
    graph = parser.parse_model(GRAPH.replace("WINDOW", str(window)))
    arrays = {name.split(".")[-2]: weight.detach().numpy() for name, weight in model.named_parameters()}
    arrays = {name: array if name == "embed_tokens" else array.T for name, array in arrays.items()}
    angles = torch.outer(torch.arange(table_rows).float(), model.model.rotary_emb.inv_freq)
    arrays |= {"cos": angles.cos().numpy(), "sin": angles.sin().numpy()}
    read = {name for node in graph.graph.node for name in node.input}
    graph.graph.initializer.extend(numpy_helper.from_array(np.array(arrays[x]), x) for x in arrays if x in read)
    onnx.save(graph, path)
    return path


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
