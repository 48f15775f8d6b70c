"""What happens when a release of PyTorch drops a private name."""

import ast
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from support.graphs import interface

import onnxproof
from onnxproof.exporters.torch.capture import Unit, capture
from onnxproof.sources.pytorch import private_api

SOURCES = sorted(Path(onnxproof.__file__).parent.rglob("*.py"))
PRIVATE = re.compile(r"(torch|_?aten)(\.\w+)*\.(_[a-zA-Z]|experimental)|.*\.node\.(expr|hint|shape_env)")
DISPENSABLE = (
    "ONNXRegistry",
    "torch:_check",
    "SymNode",
    "backed_size_oblivious",
    "ConstraintViolationError",
    "_sympy",
    "aten._",
)


@pytest.fixture
def without(monkeypatch):
    """Hides names from onnxproof alone, since this release of PyTorch still needs them itself."""

    def hide(*hidden):
        missed = set()

        def resolve(name):
            if found := {each for each in hidden if each in name}:
                missed.update(found)
                raise AttributeError(name)
            return pkgutil.resolve_name(name)

        monkeypatch.setattr(private_api, "resolve_name", resolve)
        return missed

    return hide


def dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_no_other_module_names_a_private_part_of_pytorch(tmp_path):
    offender = tmp_path / "offender.py"
    offender.write_text(
        "import torch._dynamo\nfrom torch.utils import _pytree\ntorch.ops.aten._to_copy\nsize.node.expr"
    )
    others = [path for path in SOURCES if path.name != "private_api.py"]

    found = [(path, name) for path in (*others, offender) for name in dotted_names(path) if PRIVATE.match(name)]

    assert [path for path, _ in found] == [offender] * 4, found


class Normalised(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4)

    def forward(self, x, mask):
        return self.norm(x * mask.to(x.dtype))


def test_an_export_passes_without_the_names_that_have_a_fallback(without, tmp_path):
    missed = without(*DISPENSABLE)
    samples = [{"x": torch.randn(rows, 4), "mask": torch.ones(rows, 4, dtype=torch.long)} for rows in (3, 5)]

    report = onnxproof.export(Normalised().eval(), tmp_path, inputs=samples, cache=False)

    assert report.verdict == "pass"
    assert isinstance(interface(tmp_path / "model.onnx")[0]["x"][0], str)
    assert missed == set(DISPENSABLE) - {"ConstraintViolationError"}  # which only a failed trace asks for
    assert private_api.contradiction_error() is RuntimeError


@pytest.mark.parametrize("hidden", [(), DISPENSABLE])
def test_bounds_are_found_with_and_without_those_names(hidden, without):
    def forward(inputs):
        x = inputs["x"]
        return {"y": x + 1 if x.shape[0] % 7 != 0 and x.shape[0] <= 40 else x}

    without(*hidden)

    captured = capture(torch.nn.Identity(), Unit(forward, {"x": torch.ones(9)}, {"x": ("length",)}))

    assert {7, 40} <= set(captured.bounds)


def test_rounding_is_not_measured_without_the_dispatch_mode(monkeypatch):
    monkeypatch.delattr("torch.utils._python_dispatch.TorchDispatchMode")

    with pytest.raises(onnxproof.OnnxproofError, match="needs to measure rounding"), private_api.DispatchMode():
        pass
