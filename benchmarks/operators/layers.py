"""The rows that are layers of torch.nn."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, rnn

from benchmarks.operators.rows import (
    CLASSES,
    IMAGE,
    INDICES,
    LENGTHS,
    MATRIX,
    MEMORY,
    PADDING,
    SIGNAL,
    TOKENS,
    UNIT,
    VECTORS,
    VOLUME,
    Given,
    Row,
)

torch.manual_seed(0)


def _trained(layer: nn.Module) -> nn.Module:
    """With scales and statistics other than 0 and 1, so that leaving one out shows."""
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return layer


def _packed(layer: nn.Module, x: Tensor, lengths: Tensor) -> Any:
    states, last = layer(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return rnn.pad_packed_sequence(states, batch_first=True), last


def _packed_to_total(layer: nn.Module, x: Tensor, padding: Tensor) -> Any:
    lengths, order = (~padding).sum(1).clamp(min=1).sort(descending=True, stable=True)
    states = layer(rnn.pack_padded_sequence(x[order], lengths.cpu(), batch_first=True))[0]
    return rnn.pad_packed_sequence(states, batch_first=True, padding_value=-1.0, total_length=x.size(1))[0]


def _future(x: Tensor) -> Tensor:
    return nn.Transformer.generate_square_subsequent_mask(x.shape[1])


def _unpooled(pool: nn.Module, unpool: nn.Module, x: Tensor) -> Any:
    return unpool(*pool(x), output_size=x.shape)


def _encoder_layer(**options: Any) -> nn.TransformerEncoderLayer:
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, **options)


_ACTIVATIONS = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "Mish",
    "ReLU",
    "ReLU6",
    "RReLU",
    "SELU",
    "SiLU",
    "Sigmoid",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanh",
    "Tanhshrink",
]
_DISTANCES = ["HuberLoss", "L1Loss", "MSELoss", "SmoothL1Loss"]

LAYERS = {
    **{name: Row(getattr(nn, name)(), TOKENS) for name in _ACTIVATIONS},
    **{name: Row(getattr(nn, name)(), MATRIX, MATRIX) for name in _DISTANCES},
    "PReLU": Row(_trained(nn.PReLU(4)), IMAGE),
    "Threshold": Row(nn.Threshold(0.1, -2.0), MATRIX),
    "Softmax": Row(nn.Softmax(1), TOKENS),
    "Softmin": Row(nn.Softmin(1), TOKENS),
    "Softmax2d": Row(nn.Softmax2d(), IMAGE),
    "LogSoftmax": Row(nn.LogSoftmax(-1), MATRIX),
    "Linear": Row(nn.Linear(8, 5), TOKENS),
    "Bilinear": Row(nn.Bilinear(8, 8, 3), TOKENS, TOKENS),
    "Embedding": Row(nn.Embedding(4, 6, padding_idx=0), INDICES),
    "EmbeddingBag": Row(nn.EmbeddingBag(4, 6), INDICES),
    "EmbeddingBag, max with padding": Row(nn.EmbeddingBag(4, 6, mode="max", padding_idx=0), INDICES),
    "Conv1d": Row(nn.Conv1d(4, 6, 3, stride=2, dilation=2), SIGNAL),
    "Conv1d, same": Row(nn.Conv1d(4, 6, 4, padding="same"), SIGNAL),
    "Conv1d, weight_norm": Row(parametrizations.weight_norm(nn.Conv1d(4, 6, 3)), SIGNAL),
    "Conv2d": Row(nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2, bias=False), IMAGE),
    "Conv2d, circular": Row(nn.Conv2d(4, 6, 3, padding=1, padding_mode="circular"), IMAGE),
    "Conv2d, spectral_norm": Row(parametrizations.spectral_norm(nn.Conv2d(4, 6, 3)), IMAGE),
    "Conv3d": Row(nn.Conv3d(2, 3, 3, padding=1, bias=False), VOLUME),
    "ConvTranspose1d": Row(nn.ConvTranspose1d(4, 2, 8, stride=4, padding=2), SIGNAL),
    "ConvTranspose2d": Row(nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2), IMAGE),
    "ConvTranspose3d": Row(nn.ConvTranspose3d(2, 3, 2, stride=2), VOLUME),
    "Unfold": Row(nn.Unfold(3, padding=1, stride=2), IMAGE),
    "Fold": Row(lambda x: nn.Fold(x.shape[2:], 3, padding=1)(nn.Unfold(3, padding=1)(x)), IMAGE),
    "MaxPool1d": Row(nn.MaxPool1d(3, 2, 1), SIGNAL),
    "MaxPool2d": Row(nn.MaxPool2d(3, 2, ceil_mode=True), IMAGE),
    "MaxPool3d": Row(nn.MaxPool3d(2), VOLUME),
    "MaxUnpool1d": Row(_unpooled, nn.MaxPool1d(2, return_indices=True), nn.MaxUnpool1d(2), SIGNAL),
    "MaxUnpool2d": Row(_unpooled, nn.MaxPool2d(2, return_indices=True), nn.MaxUnpool2d(2), IMAGE),
    "AvgPool1d": Row(nn.AvgPool1d(3, 2, 1, count_include_pad=False), SIGNAL),
    "AvgPool2d": Row(nn.AvgPool2d(3, 2, 1, ceil_mode=True), IMAGE),
    "AvgPool2d, divisor": Row(nn.AvgPool2d(2, divisor_override=3), IMAGE),
    "AvgPool3d": Row(nn.AvgPool3d(2), VOLUME),
    "LPPool1d": Row(nn.LPPool1d(2, 3), SIGNAL),
    "LPPool2d": Row(nn.LPPool2d(2, 2), IMAGE),
    "AdaptiveAvgPool1d": Row(nn.AdaptiveAvgPool1d(5), SIGNAL),
    "AdaptiveAvgPool2d": Row(nn.AdaptiveAvgPool2d((3, None)), IMAGE),
    "AdaptiveAvgPool3d": Row(nn.AdaptiveAvgPool3d(2), VOLUME),
    "AdaptiveMaxPool1d": Row(nn.AdaptiveMaxPool1d(1), SIGNAL),
    "AdaptiveMaxPool2d": Row(nn.AdaptiveMaxPool2d((3, 4)), IMAGE),
    "AdaptiveMaxPool3d": Row(nn.AdaptiveMaxPool3d(2), VOLUME),
    "ReflectionPad1d": Row(nn.ReflectionPad1d((2, 3)), SIGNAL),
    "ReflectionPad2d": Row(nn.ReflectionPad2d((1, 2, 3, 0)), IMAGE),
    "ReplicationPad2d": Row(nn.ReplicationPad2d(2), IMAGE),
    "ReplicationPad3d": Row(nn.ReplicationPad3d(1), VOLUME),
    "CircularPad1d": Row(nn.CircularPad1d((2, 1)), SIGNAL),
    "ConstantPad1d": Row(nn.ConstantPad1d((2, -1), 1.5), SIGNAL),
    "ZeroPad2d": Row(nn.ZeroPad2d((0, 1, 2, 3)), IMAGE),
    "BatchNorm1d": Row(_trained(nn.BatchNorm1d(4)), SIGNAL),
    "BatchNorm2d": Row(_trained(nn.BatchNorm2d(4, affine=False)), IMAGE),
    "BatchNorm2d, no statistics": Row(_trained(nn.BatchNorm2d(4, track_running_stats=False)), IMAGE),
    "BatchNorm3d": Row(_trained(nn.BatchNorm3d(2)), VOLUME),
    "InstanceNorm1d": Row(nn.InstanceNorm1d(4), SIGNAL),
    "InstanceNorm2d": Row(_trained(nn.InstanceNorm2d(4, affine=True, track_running_stats=True)), IMAGE),
    "GroupNorm": Row(_trained(nn.GroupNorm(2, 4)), IMAGE),
    "LayerNorm": Row(_trained(nn.LayerNorm(8)), TOKENS),
    "RMSNorm": Row(_trained(nn.RMSNorm(8)), TOKENS),
    "LocalResponseNorm": Row(nn.LocalResponseNorm(3, alpha=1.0), IMAGE),
    "Dropout2d": Row(nn.Dropout2d(), IMAGE),
    "AlphaDropout": Row(nn.AlphaDropout(), MATRIX),
    "Identity": Row(lambda layer, x: (layer(x), x.relu()), nn.Identity(), MATRIX),
    "Flatten": Row(nn.Flatten(), IMAGE),
    "Unflatten": Row(nn.Unflatten(-1, (2, -1)), TOKENS),
    "PixelShuffle": Row(nn.PixelShuffle(2), IMAGE),
    "PixelUnshuffle": Row(lambda x: nn.PixelUnshuffle(2)(x.repeat(1, 1, 2, 2)), IMAGE),
    "ChannelShuffle": Row(nn.ChannelShuffle(2), IMAGE),
    "Upsample, nearest": Row(nn.Upsample(scale_factor=2), IMAGE),
    "Upsample, linear": Row(nn.Upsample(scale_factor=1.5, mode="linear"), SIGNAL),
    "Upsample, bilinear": Row(nn.UpsamplingBilinear2d(scale_factor=2), IMAGE),
    "Upsample, bicubic": Row(nn.Upsample((9, 21), mode="bicubic"), IMAGE),
    "Upsample, trilinear": Row(nn.Upsample(scale_factor=2, mode="trilinear"), VOLUME),
    "CosineSimilarity": Row(nn.CosineSimilarity(-1), TOKENS, TOKENS),
    "PairwiseDistance": Row(nn.PairwiseDistance(), MATRIX, MATRIX),
    "CrossEntropyLoss": Row(nn.CrossEntropyLoss(ignore_index=7, label_smoothing=0.1), VECTORS, CLASSES),
    "NLLLoss": Row(nn.NLLLoss(reduction="none"), VECTORS, CLASSES),
    "BCEWithLogitsLoss": Row(nn.BCEWithLogitsLoss(), MATRIX, UNIT),
    "KLDivLoss": Row(nn.KLDivLoss(reduction="batchmean"), MATRIX, UNIT),
    "TripletMarginLoss": Row(nn.TripletMarginLoss(), MATRIX, MATRIX, MATRIX),
    "RNN": Row(nn.RNN(8, 5, 2, batch_first=True, bidirectional=True), TOKENS),
    "RNN, relu": Row(nn.RNN(8, 5, nonlinearity="relu", bias=False), TOKENS),
    "GRU": Row(nn.GRU(8, 5, 2, batch_first=True, bidirectional=True), TOKENS),
    "GRU, computed length": Row(
        lambda conv, gru, x: gru(conv(x).mT), nn.Conv1d(4, 8, 3, 2), nn.GRU(8, 5, batch_first=True), SIGNAL
    ),
    "GRU, packed": Row(_packed, nn.GRU(8, 5, 2, bidirectional=True), TOKENS, LENGTHS),
    "LSTM": Row(nn.LSTM(8, 5, 2, bidirectional=True), TOKENS),
    "LSTM, unbatched": Row(nn.LSTM(8, 5), Given(("length", 8))),
    "LSTM, projected": Row(nn.LSTM(8, 5, 2, batch_first=True, bidirectional=True, proj_size=3), TOKENS),
    "LSTM, packed": Row(_packed, nn.LSTM(8, 5, 2, bidirectional=True), TOKENS, LENGTHS),
    "LSTM, packed by a mask": Row(_packed_to_total, nn.LSTM(8, 5), TOKENS, PADDING),
    "RNNCell": Row(nn.RNNCell(8, 8), VECTORS, VECTORS),
    "GRUCell": Row(nn.GRUCell(8, 8), VECTORS, VECTORS),
    "LSTMCell": Row(nn.LSTMCell(8, 5), VECTORS),
    "MultiheadAttention": Row(nn.MultiheadAttention(8, 2, batch_first=True), TOKENS, MEMORY, MEMORY),
    "MultiheadAttention, padded": Row(
        lambda layer, x, padding: layer(x, x, x, padding),
        nn.MultiheadAttention(8, 2, batch_first=True, add_bias_kv=True),
        TOKENS,
        PADDING,
    ),
    "TransformerEncoderLayer": Row(_encoder_layer(norm_first=True, activation="gelu"), TOKENS),
    "TransformerEncoder, padded": Row(
        lambda stack, x, padding: stack(x, src_key_padding_mask=padding),
        nn.TransformerEncoder(_encoder_layer(), 1),
        TOKENS,
        PADDING,
    ),
    "TransformerEncoder, causal": Row(
        lambda stack, x: stack(x, _future(x), is_causal=True), nn.TransformerEncoder(_encoder_layer(), 1), TOKENS
    ),
    "Transformer, masks": Row(
        lambda model, x, y, padding: model(
            x, y, tgt_mask=_future(y), src_key_padding_mask=padding, memory_key_padding_mask=padding
        ),
        nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
        TOKENS,
        MEMORY,
        PADDING,
    ),
}
