import pytest
import torch

from onnxproof.sources.pytorch.arithmetic import in_blocks


@pytest.mark.parametrize(("outputs", "bias"), [(2048, False), (2051, True)])
@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (3, 1, 5), (0,), (400,)])
def test_a_large_layer_gives_the_same_result_in_blocks(outputs, bias, leading):
    torch.manual_seed(0)
    layer = torch.nn.Linear(2048, outputs, bias).requires_grad_(False)
    x = torch.randn(*leading, 2048)
    with in_blocks(layer):
        assert "forward" in vars(layer)
        result = layer(x)

    assert "forward" not in vars(layer)
    assert result.is_contiguous()
    torch.testing.assert_close(result, layer(x), rtol=0, atol=5e-6)


def test_a_layer_with_its_own_forward_is_left_alone():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = Doubling(2048, 2048), torch.ones(3, 2048)
    with in_blocks(layer):
        result = layer(x)
    assert torch.equal(result, layer(x))
