"""Non-maximum suppression within groups of boxes as a PyTorch operator. torchvision loops over the groups."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import FLOAT, INT64, opset18
from torch import Tensor

op: Any = opset18


@torch.library.custom_op("onnxproof::unsuppressed", mutates_args=())
def unsuppressed(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float) -> Tensor:
    """For each box, 1 unless a better one of its group, which is kept itself, overlaps it by more than `threshold`."""
    kept = torch.zeros_like(groups)
    for group in groups.unique():
        members = (groups == group).nonzero()[:, 0]
        kept[members[torch.ops.torchvision.nms(boxes[members], scores[members], threshold)]] = 1
    return kept


unsuppressed.register_fake(lambda boxes, scores, groups, threshold: groups.new_empty(groups.shape))


def _nodes(boxes: FLOAT, scores: FLOAT, groups: INT64, threshold: float) -> Any:
    """Each group is a class of ONNX's operator, in which the boxes of other groups score too low to count."""
    lowest, count = op.Constant(value_float=-torch.inf), op.Shape(groups)
    members = op.Equal(op.Unsqueeze(op.Unique(groups)[0], [0, 2]), groups)
    by_class = op.Where(members, scores, lowest)
    found = op.NonMaxSuppression(op.Unsqueeze(boxes, [0]), by_class, count, op.Constant(value_float=threshold), lowest)
    places = op.Gather(found, op.Constant(value_int=2), axis=1)
    zeros, ones = op.Expand(op.Constant(value_int=0), count), op.Expand(op.Constant(value_int=1), op.Shape(places))
    return op.ScatterElements(zeros, places, ones)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {torch.ops.onnxproof.unsuppressed.default: _nodes}
