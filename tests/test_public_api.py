"""What is public stays for good."""

import inspect
import subprocess
import sys

import pytest

import onnxproof

ERRORS = """AtolError GraphError InconclusiveError MinimumVersionError NumberOfInputsMatchError
    NumberOfOutputsMatchError OnnxproofError OutputMatchError ShapeError""".split()  # noqa: SIM905
CLASSES = "Checkpoint Comparison DummyInputGenerator ExporterConfig NormalizedConfig OnnxConfig Report TasksManager"
FINDING = "task framework library_name revision subfolder cache_dir token trust_remote_code"
CHECKING = f"{FINDING} config inputs atol rtol seed budget thorough timeout report save_cases shapes pad_token_id"
CHECKING += " input_shapes val_range runtime provider device diagnose min_top1 min_cosine max_kl max_error"
CHECKING += " provider_option custom_ops ort_web column output_names"
CONVERTING = "layout overwrite dtype quantize optimize calibration keep_float max_size search"
MAKING = f"{CONVERTING} opset tracer fuse cross_attentions monolith verify full_trace cache"
# Each function's positional parameters, and the keywords that it must go on taking.
FUNCTIONS = {
    "assert_allclose": ("actual desired rtol atol equal_nan err_msg verbose", "strict"),
    "compare": ("actual desired", "rtol atol equal_nan"),
    "compress": ("onnx output", f"{CHECKING} {CONVERTING} name_map original"),
    "detect": ("model", FINDING),
    "export": ("model output", f"{CHECKING} {MAKING} dynamic_axes"),
    "validate_model_outputs": (
        "config reference_model onnx_model_path onnx_named_outputs atol input_shapes",
        "onnx_model model_kwargs",
    ),
    "verify": ("model onnx", f"{CHECKING} name_map precision dynamic_axes"),
}


def test_the_public_names_and_signatures():
    assert sorted(onnxproof.__all__) == sorted([*ERRORS, *CLASSES.split(), *FUNCTIONS])
    assert all(getattr(onnxproof, name).__name__ == name for name in onnxproof.__all__)
    for name, (positional, keywords) in FUNCTIONS.items():
        parameters = inspect.signature(getattr(onnxproof, name)).parameters.values()
        assert [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY] == positional.split()
        assert {each.name for each in parameters if each.kind is each.KEYWORD_ONLY} == set(keywords.split())


@pytest.mark.parametrize("name", ERRORS)
def test_errors_can_be_caught_as_a_group(name):
    assert issubclass(getattr(onnxproof, name), ValueError)
    assert issubclass(getattr(onnxproof, name), onnxproof.OnnxproofError)


def test_importing_loads_no_framework():
    script = (
        "import sys, onnxproof; print('numpy' in sys.modules); from onnxproof import *; "
        "print({'torch', 'transformers', 'onnxruntime'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["False", "set()"]
