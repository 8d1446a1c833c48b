"""Inputs and layer geometries for the tests of `lidarpan_ops.spconv`."""

from math import prod

import torch

SHAPES = {1: [23], 2: [9, 11], 3: [7, 6, 9]}
BATCH_SIZE = 3
LAYER_CASES = [
    ("SubMConv3d", {"kernel_size": 3}),
    ("SubMConv3d", {"kernel_size": (1, 3, 5), "padding": 1, "stride": 2}),
    ("SubMConv3d", {"kernel_size": 3, "dilation": (2, 1, 3)}),
    ("SubMConv2d", {"kernel_size": 3}),
    ("SubMConv1d", {"kernel_size": 5}),
    ("SparseConv3d", {"kernel_size": 3, "stride": 2, "padding": (0, 1, 1)}),
    ("SparseConv3d", {"kernel_size": (3, 1, 1), "stride": (2, 1, 1)}),
    ("SparseConv3d", {"kernel_size": 1, "stride": 2}),
    ("SparseConv3d", {"kernel_size": (3, 2, 3), "stride": (2, 1, 3), "padding": (1, 0, 2), "dilation": (2, 3, 2)}),
    ("SparseConv2d", {"kernel_size": 3, "padding": 1}),
    ("SparseConvTranspose3d", {"kernel_size": (3, 2, 1), "stride": (2, 2, 1), "padding": (1, 0, 0)}),
    ("SparseConvTranspose2d", {"kernel_size": 3, "stride": 2, "dilation": (1, 2)}),
]


def make_indices(shape, row_count=40, seed=0):
    """Return unique (row_count, 1 + D) int32 indices in random order, in `BATCH_SIZE` grids of `shape`."""
    full_shape = BATCH_SIZE, *shape
    cells = torch.randperm(prod(full_shape), generator=torch.Generator().manual_seed(seed))[:row_count]
    return torch.stack(torch.unravel_index(cells, full_shape), 1).int()


def make_tensor(library, ndim=3, row_count=40, device="cpu", channels=4):
    """Return a `SparseConvTensor` of `library` with seeded random features."""
    indices = make_indices(SHAPES[ndim], row_count)
    features = torch.randn(len(indices), channels, generator=torch.Generator().manual_seed(1))
    return library.SparseConvTensor(features.to(device), indices.to(device), SHAPES[ndim], BATCH_SIZE)


def make_points(point_count=400):
    """Return (point_count, 4) float32 points, of which some are outside `VOXEL_GRID`."""
    return torch.rand(point_count, 4, generator=torch.Generator().manual_seed(0)) * 3 - 0.5


VOXEL_GRID = [0.4, 0.5, 0.7], [0, -0.5, 0, 2, 2.5, 2.1]
"""Voxel size and range."""
