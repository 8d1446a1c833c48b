import copy

import pytest
import torch
from torch import nn

from lidarpan_ops.winograd import Conv2d, convolve_winograd


def assert_close_to_scale(actual, expected):
    assert (actual - expected).abs().max() <= 2e-5 * expected.abs().max()


@pytest.mark.parametrize(
    ("batch_size", "in_channels", "out_channels", "height", "width"),
    [(1, 16, 16, 1, 1), (2, 24, 40, 13, 18), (3, 48, 5, 8, 7), (2, 17, 33, 50, 45)],
)
def test_output_and_gradients_equal_direct_convolution(batch_size, in_channels, out_channels, height, width):
    torch.manual_seed(0)
    shapes = (batch_size, in_channels, height, width), (out_channels, in_channels, 3, 3), (out_channels,)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    actual = convolve_winograd(*inputs)
    expected = nn.functional.conv2d(*(tensor.double() for tensor in inputs), padding=1)
    assert_close_to_scale(actual, expected)
    gradient = torch.randn_like(actual)
    actual_gradients = torch.autograd.grad(actual, inputs, gradient)
    expected_gradients = torch.autograd.grad(expected, inputs, gradient.double())
    for pair in zip(actual_gradients, expected_gradients, strict=True):
        assert_close_to_scale(*pair)


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"groups": 2}, {"dilation": 2}, {"padding_mode": "reflect"}])
def test_layer_equals_torch_layer(options):
    torch.manual_seed(0)
    layer = Conv2d(32, 32, 3, padding=1, **options)
    x = torch.randn(1, 32, 40, 36)
    assert_close_to_scale(layer(x), nn.Conv2d.forward(copy.deepcopy(layer).double(), x.double()))


@pytest.mark.parametrize(("out_channels", "stride"), [(5, 1), (40, 1), (40, 2)])
@pytest.mark.parametrize("grad_enabled", [False, True])
def test_layer_applies_relu(out_channels, stride, grad_enabled):
    torch.manual_seed(0)
    layer = Conv2d(24, out_channels, 3, stride, padding=1)
    x = torch.randn(1, 24, 33, 35)
    with torch.set_grad_enabled(grad_enabled):
        assert_close_to_scale(layer(x, relu=True), nn.Conv2d.forward(layer, x).relu())


def test_narrow_input_is_rejected():
    with pytest.raises(ValueError, match="at least 16 channels"):
        convolve_winograd(torch.zeros(1, 8, 4, 4), torch.zeros(16, 8, 3, 3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_layer_under_autocast_equals_direct_convolution(dtype):
    layer = Conv2d(16, 16, 3, padding=1)
    x = torch.randn(1, 16, 32, 32)
    with torch.autocast("cpu", dtype):
        torch.testing.assert_close(layer(x), nn.functional.conv2d(x, layer.weight, layer.bias, padding=1))
