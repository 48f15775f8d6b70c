"""The steps of torchvision's detectors that compute sizes in Python, or loop over classes and boxes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxproof.exporters.torch.operators.suppression import unsuppressed
from onnxproof.sources.pytorch.private_api import assume

_MOST_SHIFTED_BOXES = 1000  # up to here torchvision keeps groups apart by shifting them, which rounds their corners
Size = Sequence[int]


def _is_fixed(*sizes: int) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _as_tensor(sizes: Sequence[int]) -> Tensor:
    return torch.stack([torch.full((), size, dtype=torch.long) for size in sizes])


def _as_size(value: Tensor) -> Any:
    """A new symbol, so that no formula is carried through the algebra of every later layer."""
    size = value.long().item()
    assume(size >= 1)
    return size


def resize(transform: Any, image: Tensor, target: object = None) -> Any:
    """The size is worked out in float64, as Python does: it is rounded down, so the last bit counts."""
    if transform.fixed_size or target is not None or _is_fixed(*image.shape[-2:]):
        return NotImplemented
    sides = _as_tensor(image.shape[-2:]).double()
    limits = torch.tensor([transform.min_size[-1], transform.max_size], dtype=torch.float64)
    scaled = sides * (limits / torch.stack([sides.min(), sides.max()])).min()
    size = _as_size(scaled[0]), _as_size(scaled[1])
    return functional.interpolate(image[None], size, mode="bilinear", align_corners=False)[0], None


def batch_images(transform: object, images: list[Tensor], size_divisible: int = 32) -> Any:
    if all(_is_fixed(*image.shape) for image in images):
        return NotImplemented
    largest = torch.stack([_as_tensor(image.shape[1:]) for image in images]).amax(0)
    blocks = (largest + size_divisible - 1) // size_divisible
    height, width = (_as_size(blocks[axis]) * size_divisible for axis in (0, 1))
    padded = []
    for image in images:
        assume(height >= image.shape[1])
        assume(width >= image.shape[2])
        padded.append(functional.pad(image, (0, width - image.shape[2], 0, height - image.shape[1])))
    return torch.stack(padded)


def decode_boxes(coder: Any, rel_codes: Tensor, boxes: list[Tensor]) -> Any:
    if not isinstance(boxes, list | tuple) or rel_codes.ndim != 2:
        return NotImplemented
    return coder.decode_single(rel_codes, torch.cat(boxes)).unflatten(1, (rel_codes.shape[1] // 4, 4))


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    step = (functional.pad(boxes.flatten(), (0, 1)).max() + 1) * (_as_tensor(boxes.shape[:1]) <= _MOST_SHIFTED_BOXES)
    shifted = boxes + (idxs.to(boxes.dtype) * step)[:, None]
    kept = unsuppressed(shifted, scores, idxs.long(), iou_threshold).nonzero()[:, 0]
    ranked: Tensor = kept[scores[kept].sort(descending=True)[1]]
    return ranked


def best_of_each_class(
    ssd: Any, head_outputs: Mapping[str, Tensor], image_anchors: list[Tensor], image_shapes: list[Size]
) -> list[dict[str, Tensor]]:
    """SSD's detections, with the candidates of all classes chosen at once."""
    from torchvision.ops import clip_boxes_to_image

    detections = []
    for index, (anchors, shape) in enumerate(zip(image_anchors, image_shapes, strict=True)):
        boxes = clip_boxes_to_image(ssd.box_coder.decode_single(head_outputs["bbox_regression"][index], anchors), shape)
        by_class = head_outputs["cls_logits"][index].softmax(-1).T[1:]
        scores, places = by_class.topk(torch.sym_min(ssd.topk_candidates, by_class.shape[1]))
        classes, ranks = (scores > ssd.score_thresh).nonzero().unbind(1)
        boxes, scores, labels = boxes[places[classes, ranks]], scores[classes, ranks], classes + 1
        kept = batched_nms(boxes, scores, labels, ssd.nms_thresh)[: ssd.detections_per_img]
        detections.append({"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]})
    return detections


def align_regions(pool: Any, x: Mapping[str, Tensor], boxes: list[Tensor], image_shapes: list[Size]) -> Tensor:
    """Each box's features, from the level that suits its area. Scales are powers of two, so they move to the boxes."""
    from torchvision.ops import box_area, roi_align

    features, corners = [each for name, each in x.items() if name in pool.featmap_names], torch.cat(boxes)
    if pool.scales is None:
        heights = _as_tensor([each.shape[-2] for each in features])
        powers = (heights / _as_tensor([shape[0] for shape in image_shapes]).max()).log2().round()
    else:
        powers = torch.tensor(pool.scales).log2().round()
    images = torch.cat([torch.full_like(each[:, :1], index) for index, each in enumerate(boxes)])

    def aligned(level: int, chosen: Any) -> Any:
        regions = torch.cat([images, corners * 2 ** powers[level]], 1)[chosen]
        return roi_align(features[level], regions, pool.output_size, 1.0, pool.sampling_ratio)

    if len(features) == 1:
        return torch.as_tensor(aligned(0, ...))
    suited = (pool.canonical_level + (box_area(corners).sqrt() / pool.canonical_scale).log2() + 1e-6).floor()
    levels = (suited.maximum(-powers[0]).minimum(-powers[-1]) + powers[0]).long()
    result = features[0].new_zeros(corners.shape[0], features[0].shape[1], *pool.output_size)
    for level in range(len(features)):
        chosen = (levels == level).nonzero()[:, 0]
        result = result.index_put((chosen,), aligned(level, chosen))
    return result


def paste_masks(masks: Tensor, boxes: Tensor, img_shape: Size, padding: int = 1) -> Tensor:
    """Each mask stretched over its box. Bilinear resizing is one matrix for the rows and one for the columns."""
    from torchvision.models.detection.roi_heads import expand_boxes, expand_masks

    masks, scale = expand_masks(masks, padding)
    left, top, right, bottom = expand_boxes(boxes, scale).long().unbind(1)
    rows, columns = (
        _stretch(top, bottom, masks.shape[2], img_shape[0]),
        _stretch(left, right, masks.shape[3], img_shape[1]),
    )
    return torch.bmm(torch.bmm(rows, masks[:, 0]), columns.mT)[:, None]


def _stretch(first: Tensor, last: Tensor, cells: int, pixels: int) -> Tensor:
    """[box, pixel, cell]: the share of each of a mask's cells in each of the image's pixels."""
    offsets, span = torch.arange(pixels) - first[:, None], (last - first + 1)[:, None]
    step = torch.full((), float(cells)) / span.clamp(min=1)
    sources = ((offsets + 0.5) * step - 0.5).clamp(0, cells - 1)
    return (1 - (sources[..., None] - torch.arange(cells)).abs()).relu() * ((offsets >= 0) & (offsets < span))[
        ..., None
    ]
