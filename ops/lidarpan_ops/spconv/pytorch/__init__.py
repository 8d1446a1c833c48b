"""The names of `spconv.pytorch`. The 4D classes exist for mmdetection3d's registry, and raise when constructed."""

from typing import NoReturn

from torch.nn import Identity

from lidarpan_ops.spconv.core import ConvAlgo
from lidarpan_ops.spconv.pytorch import conv, core, modules, ops, pool, utils
from lidarpan_ops.spconv.pytorch.conv import (
    SparseConv1d,
    SparseConv2d,
    SparseConv3d,
    SparseConv4d,
    SparseConvTranspose1d,
    SparseConvTranspose2d,
    SparseConvTranspose3d,
    SparseConvTranspose4d,
    SparseInverseConv1d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SparseInverseConv4d,
    SubMConv1d,
    SubMConv2d,
    SubMConv3d,
    SubMConv4d,
)
from lidarpan_ops.spconv.pytorch.core import SparseConvTensor
from lidarpan_ops.spconv.pytorch.modules import SparseBatchNorm, SparseModule, SparseReLU, SparseSequential, ToDense
from lidarpan_ops.spconv.pytorch.pool import SparseMaxPool1d, SparseMaxPool2d, SparseMaxPool3d, SparseMaxPool4d

__all__ = [
    "ConvAlgo",
    "Identity",
    "SparseBatchNorm",
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTensor",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
    "ToDense",
    "conv",
    "core",
    "modules",
    "ops",
    "pool",
    "utils",
]


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"lidarpan_ops.spconv does not support spconv.pytorch.{name}")
