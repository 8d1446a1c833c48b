"""Rewrites a network's dense layers for float16 inference on a GPU, so that no pass casts or rearranges a weight."""

import torch
from torch import Tensor, nn

from lidarpan.models.layers import BranchConv2d, ConvNormAct
from lidarpan.models.necks.pyramid import BevPyramid
from lidarpan_ops.winograd import Conv2d


def _is_half_autocast(x: Tensor) -> bool:
    return torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) == torch.float16


class _CachedHalfLinear(nn.Linear):
    """Uses stored float16 copies under autocast. The float32 parameters remain for code that disables autocast."""

    half_weight: Tensor
    half_bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        if _is_half_autocast(x):
            return nn.functional.linear(x, self.half_weight, self.half_bias)
        return super().forward(x)


class _CachedHalfConv2d(Conv2d):
    """Like `_CachedHalfLinear`. The copies of a `BranchConv2d` are its dense parameters."""

    half_weight: Tensor
    half_bias: Tensor | None

    def forward(self, x: Tensor, *, relu: bool = False) -> Tensor:
        if not _is_half_autocast(x) or x.ndim != 4:
            return super().forward(x, relu=relu)
        weight = self.half_weight
        group_count = self.in_channels // weight.shape[1]
        is_pointwise = self.kernel_size == self.stride == (1, 1) and self.padding == (0, 0) and group_count == 1
        if is_pointwise and x.permute(0, 2, 3, 1).is_contiguous():  # unlike cuDNN, cuBLAS adds the bias in one kernel
            output = nn.functional.linear(x.permute(0, 2, 3, 1), weight.flatten(1), self.half_bias).permute(0, 3, 1, 2)
        else:
            output = nn.functional.conv2d(
                x, weight, self.half_bias, self.stride, self.padding, self.dilation, group_count
            )
        output = output[:, : self.out_channels]
        return output.relu_() if relu else output


def _is_standard_float32_layer(layer: nn.Linear | nn.Conv2d) -> bool:
    """Return whether `layer` is float32, and no subclass, hook or padding mode changes what it computes."""
    return (
        type(layer) in (nn.Linear, nn.Conv2d, Conv2d, BranchConv2d)
        and layer.weight.dtype == torch.float32
        and not layer._forward_pre_hooks
        and getattr(layer, "padding_mode", "zeros") == "zeros"
    )


def _cache_half_parameters(layer: nn.Linear | nn.Conv2d) -> None:
    weight, bias = layer.build_dense_parameters() if isinstance(layer, BranchConv2d) else (layer.weight, layer.bias)
    layer.register_buffer("half_weight", weight.detach().half(), persistent=False)
    layer.register_buffer("half_bias", None if bias is None else bias.detach().half(), persistent=False)
    layer.__class__ = _CachedHalfLinear if isinstance(layer, nn.Linear) else _CachedHalfConv2d


@torch.no_grad()
def prepare_gpu_inference(network: nn.Module) -> None:
    """Rewrite `network` in place. Its batch norms are already fused, and it can no longer be trained or exported."""
    for module in list(network.modules()):
        if isinstance(module, BevPyramid):
            module.convert_to_subpixel_convolutions()
    for module in network.modules():
        if isinstance(module, ConvNormAct):
            module.layer.half()
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.Conv2d) and _is_standard_float32_layer(module):
            _cache_half_parameters(module)
