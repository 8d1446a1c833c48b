"""Dense 3 × 3 convolution on the CPU by Winograd's F(4 × 4, 3 × 3), which needs a quarter of the multiplications."""

from typing import Any

import torch
from torch import Tensor, nn

from lidarpan_ops.registry import register_operator, uses_triton

MIN_CHANNELS = 16
"""The width of the widest SIMD register. Narrower outputs are padded to it."""
MIN_CELLS = 1024
"""On a smaller map, transforming the weights takes more time than the products save."""

# Interpolation at 0, ±1, ±2 and infinity.
_WEIGHT_FACTOR = torch.tensor([[6.0, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_WEIGHT_MATRIX = torch.kron(_WEIGHT_FACTOR, _WEIGHT_FACTOR)


@register_operator("winograd")
def _convolve_planes(x: Tensor, weight_planes: Tensor, bias: Tensor, relu: bool) -> Tensor:
    return x.new_empty(*x.shape[:3], weight_planes.shape[2])


@register_operator("winograd")
def _compute_plane_gradients(x: Tensor, gradient: Tensor) -> Tensor:
    return x.new_empty(36, x.shape[3], gradient.shape[3])


def _convolve_map(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """Convolve the contiguous (B, H, W, in) map `x` with the (out, in, 3, 3) `weight`. Returns (B, H, W, out)."""
    out_channels, in_channels = weight.shape[:2]
    weight_planes = (_WEIGHT_MATRIX @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, in_channels, out_channels)
    return _convolve_planes(x, weight_planes, x.new_zeros(out_channels) if bias is None else bias, relu)


def _compute_weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    """Return the (out, in, 3, 3) gradient from the (B, H, W, in) input `x` and the (B, H, W, out) `gradient`."""
    planes = _compute_plane_gradients(x, gradient)
    weight_gradient = (_WEIGHT_MATRIX.T @ planes.flatten(1)).view(3, 3, *planes.shape[1:]).permute(3, 2, 0, 1)
    return weight_gradient.contiguous(memory_format=torch.channels_last)


class _WinogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve_map(x, weight, bias, relu=False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            _convolve_map(gradient, weight.transpose(0, 1).flip(2, 3), None, relu=False) if needs_input else None,
            _compute_weight_gradient(x, gradient) if needs_weight else None,
            gradient.sum((0, 1, 2)) if needs_bias else None,
        )


def convolve_winograd(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False) -> Tensor:
    """Return `conv2d(x, weight, bias, padding=1)` in channels-last layout, with gradients, and with ReLU if `relu`.

    `x` is a float32 (B, in, H, W) CPU tensor with `in` >= 16, `weight` is (out, in, 3, 3), and `bias` is (out,).
    """
    if x.shape[1] < MIN_CHANNELS or weight.shape[1:] != (x.shape[1], 3, 3):
        raise ValueError(f"expected at least {MIN_CHANNELS} channels and a 3 × 3 weight: {x.shape}, {weight.shape}")
    if (padding := MIN_CHANNELS - len(weight)) > 0:
        padded_weight = nn.functional.pad(weight, (0, 0, 0, 0, 0, 0, 0, padding))
        padded_bias = None if bias is None else nn.functional.pad(bias, (0, padding))
        output = convolve_winograd(x, padded_weight, padded_bias, relu=relu)[:, : len(weight)]
        return output.contiguous(memory_format=torch.channels_last)
    x = x.permute(0, 2, 3, 1).contiguous()
    if not torch.is_grad_enabled():
        return _convolve_map(x, weight, bias, relu).permute(0, 3, 1, 2)
    output = _WinogradFunction.apply(x, weight, bias).permute(0, 3, 1, 2)
    return output.relu() if relu else output


class Conv2d(nn.Conv2d):
    """`nn.Conv2d` that uses `convolve_winograd` where it applies: float32 on the CPU, 3 × 3, stride 1, padding 1."""

    def forward(self, x: Tensor, *, relu: bool = False) -> Tensor:
        """Convolve the (B, in, H, W) map `x`, and apply ReLU if `relu`."""
        if (
            x.device.type == "cpu"
            and not uses_triton(x)
            and not torch.overrides.has_torch_function((x,))  # such as `ReferenceMode`
            and not torch.compiler.is_compiling()
            and not torch.is_autocast_enabled("cpu")  # the transforms amplify rounding errors
            and x.dtype == self.weight.dtype == torch.float32
            and self.kernel_size == (3, 3)
            and self.stride == self.padding == self.dilation == (1, 1)
            and self.groups == 1
            and self.padding_mode == "zeros"
            and self.in_channels >= MIN_CHANNELS
            and x.ndim == 4
            and x.numel() >= MIN_CELLS * self.in_channels
        ):
            return convolve_winograd(x, self.weight, self.bias, relu=relu)
        output = super().forward(x)
        return output.relu_() if relu else output
