"""Sparse convolutions with spconv's signatures and (out, *kernel, in) weights."""

from contextlib import nullcontext
from math import prod, sqrt

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lidarpan_ops.conv import (
    _cast_features,
    _convolve_features,
    _prepare_operands,
    _SparseConvFunction,
)
from lidarpan_ops.spconv.core import ConvAlgo
from lidarpan_ops.spconv.eager import exclude_from_compilation
from lidarpan_ops.spconv.pytorch.core import IndiceData, SparseConvTensor
from lidarpan_ops.spconv.pytorch.layer import Size, SparseLayer


class SparseConvolution(SparseLayer):
    """A convolution over `ndim` spatial axes, and the base class of all others.

    `in_channels`, `out_channels`, `kernel_size`, `stride`, `padding`, `dilation`, `bias` and `output_padding` are as in
    torch, and `groups` must be 1. `subm`, `transposed` or `inverse` selects the kind. `indice_key` names the layer's
    entry in `SparseConvTensor.indice_dict`, and `name` the module. `algo`, `fp32_accum` and `large_kernel_fast_algo`
    have no effect, and `record_voxel_count` is not supported.
    """

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Size = 3,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Size = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            ndim,
            kernel_size,
            stride,
            padding,
            dilation,
            subm=subm,
            indice_key=indice_key,
            algo=algo,
            record_voxel_count=record_voxel_count,
            name=name,
            output_padding=output_padding,
            transposed=transposed,
            inverse=inverse,
        )
        if groups != 1:
            raise NotImplementedError(f"lidarpan_ops.spconv does not support {groups=}; expected 1")
        if min(in_channels, out_channels) < 1:
            raise ValueError(f"{in_channels=} and {out_channels=} must be positive")
        self.conv1x1 = prod(self.kernel_size) == 1 and (subm or prod(self.stride) == 1)
        if self.conv1x1 and not subm and any(self.padding):
            raise ValueError(f"{padding=}; expected 0 with kernel_size=1 and stride=1")
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.groups = groups
        self.weight = nn.Parameter(torch.empty(out_channels, *self.kernel_size, in_channels))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw `weight` and `bias` uniformly within ±1 / sqrt(fan-in), as spconv does."""
        bound = 1 / sqrt(self.in_channels * prod(self.kernel_size))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, {super().extra_repr()}, bias={self.bias is not None}"

    @exclude_from_compilation
    def forward(self, input: SparseConvTensor, add_input: SparseConvTensor | None = None) -> SparseConvTensor:
        """Convolve `input`, and add the features of `add_input`, which has the rows of the output."""
        if input.features.shape[1] != self.in_channels:
            raise ValueError(f"features has {input.features.shape[1]} channels; expected {self.in_channels}")
        if self.conv1x1:
            # spconv reinterprets the weight's memory as (in, out) here, and its checkpoints were trained that way.
            weight = self.weight.reshape(self.in_channels, self.out_channels)
            output = input.replace_feature(_multiply_features(input.features, weight, self.bias))
        else:
            indice_data = self._get_indice_data(input)
            output = self._build_output(input, indice_data, self._convolve(input.features, indice_data))
        return output if add_input is None else output + add_input

    def _convolve(self, features: Tensor, indice_data: IndiceData) -> Tensor:
        source = indice_data.output_layout if self.inverse else indice_data.input_layout
        target = indice_data.input_layout if self.inverse else indice_data.output_layout
        features = _cast_features(features)
        voxel_features = source.drop_duplicates(features)
        weight = self.weight.flatten(1, -2).permute(1, 2, 0)  # the kernels take any strides
        forward_map = indice_data.get_kernel_map(reverse=self.inverse)
        row_count = target.level.voxel_count
        if torch.is_grad_enabled():
            backward_map = None if self.subm else indice_data.get_kernel_map(reverse=not self.inverse)
            output = _SparseConvFunction.apply(voxel_features, weight, row_count, forward_map, backward_map)
            output = output if self.bias is None else output.add_(self.bias.to(output.dtype))
        else:
            operands = _prepare_operands(voxel_features, weight, forward_map)
            output = _convolve_features(*operands, row_count, self.bias, None, False, False, False)
        output = target.restore_duplicates(output)
        if self.subm and source.has_duplicates:  # the center offset reads each row's own features
            difference = features - source.restore_duplicates(voxel_features)
            output = output + _multiply_features(difference, weight[len(weight) // 2], None).to(output.dtype)
        return output


def _multiply_features(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return (N, in) `features` times (in, out) `weight`, plus `bias`, with the dtype rules of the sparse kernels."""
    features = _cast_features(features)
    device_type = features.device.type
    with torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext():
        return F.linear(features, weight.T.to(features.dtype), None if bias is None else bias.to(features.dtype))


class _Convolution(SparseConvolution):
    """The signature of regular, submanifold and transposed layers. Subclasses set the class attributes."""

    ndim: int
    subm = False
    transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: str | None = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        *,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size, stride, padding, dilation, groups
        super().__init__(
            self.ndim,
            *sizes,
            bias=bias,
            subm=self.subm,
            transposed=self.transposed,
            indice_key=indice_key,
            algo=algo,
            record_voxel_count=record_voxel_count,
            name=name,
        )


class _InverseConvolution(SparseConvolution):
    """The signature of inverse layers, which restore the input rows of the layer with the same `indice_key`."""

    ndim: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        indice_key: str,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = in_channels, out_channels, kernel_size
        super().__init__(self.ndim, *sizes, bias=bias, inverse=True, indice_key=indice_key, algo=algo, name=name)


class SubMConv1d(_Convolution):
    ndim = 1
    subm = True


class SubMConv2d(_Convolution):
    ndim = 2
    subm = True


class SubMConv3d(_Convolution):
    ndim = 3
    subm = True


class SubMConv4d(_Convolution):
    ndim = 4
    subm = True


class SparseConv1d(_Convolution):
    ndim = 1


class SparseConv2d(_Convolution):
    ndim = 2


class SparseConv3d(_Convolution):
    ndim = 3


class SparseConv4d(_Convolution):
    ndim = 4


class SparseConvTranspose1d(_Convolution):
    ndim = 1
    transposed = True


class SparseConvTranspose2d(_Convolution):
    ndim = 2
    transposed = True


class SparseConvTranspose3d(_Convolution):
    ndim = 3
    transposed = True


class SparseConvTranspose4d(_Convolution):
    ndim = 4
    transposed = True


class SparseInverseConv1d(_InverseConvolution):
    ndim = 1


class SparseInverseConv2d(_InverseConvolution):
    ndim = 2


class SparseInverseConv3d(_InverseConvolution):
    ndim = 3


class SparseInverseConv4d(_InverseConvolution):
    ndim = 4
