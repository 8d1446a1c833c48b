"""Compares the plain PyTorch operators with the kernels."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lidarpan_ops.boxes import iou_bev
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.conv import InverseConv3d, SparseConv3d, SubmanifoldConv3d
from lidarpan_ops.maps import ConvGeometry
from lidarpan_ops.reference.errors import MissingReferenceError
from lidarpan_ops.reference.mode import DynamicCapacities, ReferenceMode
from lidarpan_ops.scatter import Groups
from lidarpan_ops.sparse import Level, SparseTensor
from lidarpan_ops.voxelize import voxelize


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 60), st.integers(0, 2**31), st.booleans(), st.booleans())
def test_voxelization_and_reductions_match_kernels(point_count, seed, clamp, is_static):
    generator = torch.Generator().manual_seed(seed)
    points = torch.randn(point_count, 3, generator=generator) * 1.5
    values = torch.randn(point_count, 2, generator=generator)
    points[::7, 1] = torch.nan
    points[3::11, 0] = torch.inf
    batch_index = torch.randint(-1, 2, (point_count,), generator=generator)

    def run_operators():
        voxels = voxelize(
            points, (-2, -1, -1), (1, 1, 0.5), (4, 3, 5), batch_index=batch_index, batch_size=2, clamp=clamp
        )
        groups = voxels.points
        level = voxels.level
        pillars = level.get_downsampled_level(ConvGeometry((1, 1, 5), (1, 1, 5), (0, 0, 0)))
        maxima = groups.max(values)
        # Two large groups and two empty ones.
        large_group_maxima = Groups.from_indices((batch_index * 2).clamp(min=-1), 4).max(values)
        reduced = large_group_maxima, maxima, groups.sum(values), groups.mean(values), groups.spread(maxima)
        return level.keys, pillars.keys, vars(groups), reduced, SparseTensor(maxima, level).dense()

    with ReferenceMode(static_shapes=is_static):
        actual = run_operators()
    torch.testing.assert_close(actual, run_operators())


def build_corner_keys(shape, count):
    """Return `count` keys in two grids of `shape`, near opposite corners, so that windows cross every border."""
    sizes = torch.tensor(shape)
    x, y, z = ((torch.randint(-3, 3, (count, 3)) % sizes).T).unbind()
    return ((torch.randint(2, (count,)) * shape[1] + y) * shape[0] + x) * shape[2] + z


@pytest.mark.parametrize("shape", [(7, 6, 5), (200_001, 300_000, 40)])
@pytest.mark.parametrize(
    "window", [(3, 2, 1), (2, 2, 0), ((1, 1, 3), (1, 1, 2), 0), ((3, 3, 5), (1, 2, 5), (1, 1, 0)), (1, 2, 0)]
)
@pytest.mark.parametrize("is_static", [False, True])
@torch.no_grad()
def test_convolutions_match_kernels(shape, window, is_static):
    torch.manual_seed(0)
    keys = build_corner_keys(shape, 150)
    values = torch.randn(len(keys), 4)
    submanifold = SubmanifoldConv3d(4, 4, (3, 5, 3), bias=True)
    strided = SparseConv3d(4, 6, *window)
    inverse = InverseConv3d(6, 3, *window)
    submanifold.bias.normal_()

    def run_layers(capacities):
        level, indices = Level.from_keys(keys, shape, 2, capacities)
        features = Groups.from_indices(indices, level.voxel_count).mean(values)
        features = features.where(level.keys[:, None] >= 0, torch.nan)
        fine = submanifold(SparseTensor(features, level), residual=features, relu=True)
        coarse = strided(fine)
        return [(x.level.keys, x.features) for x in (fine, coarse, inverse(coarse, level))]

    capacities = Capacities() if is_static else DynamicCapacities()
    with ReferenceMode():
        actual = capacities.run(lambda: run_layers(capacities)) if is_static else run_layers(capacities)
    actual = [(keys[keys >= 0], features[keys >= 0]) for keys, features in actual]
    torch.testing.assert_close(actual, run_layers(None))


def test_overflow_keeps_lowest_keys_and_reports_larger_count():
    capacities = Capacities()
    capacities.buffer_sizes = [3]
    with ReferenceMode():
        level, indices = Level.from_keys(torch.tensor([900, 5, -1, 70, 5, 40, 41]), (10, 10, 10), 1, capacities)
    assert level.keys.tolist() == [5, 40, 41] and indices.tolist() == [-1, 0, -1, -1, 0, 1, 2]
    assert capacities.required_counts[0] > 3


def test_missing_reference_error_names_operator():
    with ReferenceMode(), pytest.raises(MissingReferenceError, match="box_iou"):
        iou_bev(torch.ones(1, 7), torch.ones(1, 7))
