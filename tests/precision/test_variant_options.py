from pathlib import Path

import pytest

import onnxproof
from onnxproof import OnnxproofError
from onnxproof.core.options import plan_variants
from onnxproof.targets.table import HUB


def test_the_hub_layout_makes_each_value_a_variant_under_its_suffix():
    variants = plan_variants(["fp32", "fp16", "fp16"], ["int8", "q4"], ["O2", "O3"], side_by_side=True)
    assert [(HUB.variant_path(Path("model.onnx"), each.name).stem, each.precision) for each in variants] == [
        ("model_fp16", "fp16"),
        ("model_quantized", "int8"),
        ("model_q4", "q4"),
        ("model_O2", "fp32"),
        ("model_O3", "approximate"),
    ]


def test_the_default_layout_combines_the_values_and_the_coarsest_sets_the_rule():
    (variant,) = plan_variants(["fp16"], ["q4"], ["O1"], side_by_side=False)
    assert (variant.name, variant.precision) == ("O1+q4+fp16", "q4")
    assert plan_variants(["fp32"], [], [], side_by_side=False) == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimize": "O4"}, "Use --optimize O3 --dtype fp16"),
        ({"dtype": "fp8"}, "Choose from: fp32, fp16, bf16"),
        ({"quantize": ["int8", "q4"]}, "add --layout hub"),
        ({"quantize": "int8", "dtype": "fp16"}, "scales in float32"),
        ({"dtype": "bf16"}, "CPUExecutionProvider cannot compute in bf16"),
        ({"dtype": "fp16", "max_kl": 0.1}, "--max-kl is for quantised"),
        ({"quantize": "int8", "min_top1": 95}, "from 0 to 1"),
        ({"quantize": "int8", "max_error": float("nan")}, "0 or more"),
    ],
)
def test_what_cannot_be_made_is_refused_before_the_model_is_looked_for(options, message, tmp_path):
    with pytest.raises(OnnxproofError, match=message):
        onnxproof.export(tmp_path / "no_such_model", tmp_path / "out", **options)
