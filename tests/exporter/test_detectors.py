"""torchvision's detectors, whose number of boxes depends on the picture."""

from collections import OrderedDict

import pytest
import torch
from support.in_process import in_process  # noqa: F401
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign

import onnxproof
from onnxproof.exporters.torch.substitutes.table import substituted

pytestmark = pytest.mark.usefixtures("in_process")
SIDES = {"min_size": 96, "max_size": 128}


class TwoLevels(nn.Module):
    out_channels = 32

    def __init__(self):
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 32, 16, stride=16), nn.Conv2d(32, 32, 2, stride=2)

    def forward(self, x):
        fine = self.fine(x)
        return OrderedDict(fine=fine, coarse=self.coarse(fine.relu()))


def pool():
    return MultiScaleRoIAlign(["fine", "coarse"], 3, 2, canonical_scale=16)


def mask_rcnn():
    return detection.MaskRCNN(
        TwoLevels(),
        **SIDES,
        rpn_anchor_generator=AnchorGenerator(((16,), (64,)), ((1.0,), (1.0,))),
        rpn_post_nms_top_n_test=20,
        box_roi_pool=pool(),
        box_head=TwoMLPHead(288, 16),
        box_predictor=FastRCNNPredictor(16, 3),
        mask_roi_pool=pool(),
        mask_head=nn.Identity(),
        mask_predictor=nn.ConvTranspose2d(32, 3, 2, 2),
    )


def one_stage(kind):
    anchors = AnchorGenerator(((16,), (32,)), ((1.0,), (1.0,)))
    model = kind(TwoLevels(), 3, **SIDES, anchor_generator=anchors, topk_candidates=30)
    model.head.classification_head.conv = model.head.regression_head.conv = nn.Identity()
    nn.init.normal_(model.head.classification_head.cls_logits.weight, std=0.15)
    return model


def ssd():
    backbone = TwoLevels()
    backbone.out_channels = [32, 32]
    return detection.ssd.SSD(backbone, DefaultBoxGenerator([[2], [2]]), (96, 96), 4, topk_candidates=30)


DETECTORS = {
    "ssd": ssd,
    "mask_rcnn": mask_rcnn,
    "retinanet": lambda: one_stage(detection.RetinaNet),
    "fcos": lambda: one_stage(detection.FCOS),
}


def built(name):
    torch.manual_seed(0)
    return DETECTORS[name]().eval()


@pytest.mark.parametrize("name", DETECTORS)
def test_substitutes_find_the_boxes_that_torchvision_finds(name):
    model, pictures = built(name), [torch.rand(3, 70, 90), torch.rand(3, 121, 60)]

    with torch.no_grad():
        with substituted():
            actual = model(pictures)
        desired = model(pictures)

    assert all(len(each["boxes"]) for each in desired)
    torch.testing.assert_close(actual, desired, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "name", [name if name == "ssd" else pytest.param(name, marks=pytest.mark.slow) for name in DETECTORS]
)
def test_pictures_of_two_sizes_give_a_graph_for_any(name, tmp_path):
    pictures = [torch.rand(3, 70, 90), torch.rand(3, 121, 60)]

    report = onnxproof.export(built(name), tmp_path, inputs=pictures, budget=0, cache=False, diagnose=False)

    assert report.verdict == "pass"
    assert len(report.export.dynamic_axes) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"])
def test_published_architectures_pass_with_random_weights(name, tmp_path):
    torch.manual_seed(0)
    model = getattr(detection, name)(weights=None, weights_backbone=None).eval()
    picture = torch.rand(1, 3, 320, 400)
    if name.startswith("faster"):  # as initialised, its features vanish and it finds nothing
        for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
            norm.train().momentum = 1.0
        with torch.no_grad():
            model(torch.rand(2, 3, 320, 400))
            model.eval().roi_heads.box_predictor.cls_score.weight.mul_(8)

    report = onnxproof.export(model, tmp_path, inputs=picture, dynamic_axes={"images": {2: "height", 3: "width"}})

    assert report.verdict == "pass"
