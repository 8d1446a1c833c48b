"""Transforms, sweep accumulation and BEV maps, against values worked out by hand."""

import math

import numpy as np
import pytest
import torch

from lidarpan.geometry.bev import locate_cells, rotate_bev_map
from lidarpan.geometry.points import transform_points
from lidarpan.geometry.sweeps import Sweep, accumulate_sweeps
from lidarpan.geometry.transforms import (
    build_z_rotation,
    convert_euler_angles_to_matrices,
    convert_quaternions_to_matrices,
)
from lidarpan.structures import Raster, Sensor


@pytest.mark.parametrize("column_count", [3, 4, 5, 8])
def test_transform_points_copies_every_further_column(column_count):
    points = np.arange(2 * column_count, dtype=np.float32).reshape(2, -1)
    expected = points.copy()
    expected[:, 0] = -points[:, 1]
    expected[:, 1] = points[:, 0]
    np.testing.assert_allclose(transform_points(points, build_z_rotation(math.pi / 2)), expected, atol=1e-6)


def test_quaternions_are_scalar_first_and_invalid_ones_give_nan():
    matrices = convert_quaternions_to_matrices(np.array([[2.0, 0, 0, 2], [0, 0, 0, 0], [np.nan, 0, 0, 1]]))
    np.testing.assert_allclose(matrices[0], [[0, -1, 0], [1, 0, 0], [0, 0, 1]], atol=1e-12)
    assert np.isnan(matrices[1:]).all()


def test_euler_angles_apply_roll_before_yaw():
    matrix = convert_euler_angles_to_matrices([math.pi / 2, 0, math.pi / 2])
    np.testing.assert_allclose(matrix, [[0, 0, 1], [1, 0, 0], [0, 1, 0]], atol=1e-12)


def test_accumulate_sweeps_drops_ego_points_and_keeps_features():
    keyframe_points = np.array([[9, 0, 0, 0.5, 0, 7]], np.float32)
    sweep_points = np.array([[0.5, 0, 0, 0.1, 0, 1], [4, 0, 0, 0.25, 0, 2]], np.float32)
    keyframe_from_sweep = np.eye(4)
    keyframe_from_sweep[0, 3] = -2
    sweeps = [Sweep(sweep_points, keyframe_from_sweep, 0.5)]
    actual = accumulate_sweeps(keyframe_points, sweeps, Sensor().compute_valid_mask)
    assert actual.tolist() == [[9, 0, 0, 0.5, 0, 7], [2, 0, 0, 0.25, 0.5, 2]]


@pytest.mark.parametrize("degrees", [0, 90, -90, 180, 30])
def test_rotate_bev_map_moves_a_marked_region_with_the_points(degrees):
    bev = np.zeros((1, 10, 20), np.float32)
    bev[0, 6:9, 14:17] = 1
    rotated, extent = rotate_bev_map(bev, (0, 20, -3, 7), math.radians(degrees))
    xy = np.array([[15.5, 4.5], [3.5, 0.5]]) @ build_z_rotation(math.radians(degrees))[:2, :2].T
    assert Raster.from_extent((rotated > 0.5).astype(np.int8), extent).sample_values(xy).tolist() == [[1, 0]]
    if degrees % 90 == 0:
        assert rotated.sum() == 9


@pytest.mark.parametrize("to_array", [np.array, torch.tensor])
def test_locate_cells_accepts_arrays_and_tensors(to_array):
    xy = to_array([[0.25, 1.25], [-1.25, 0.0], [0.0, 1.5], [math.nan, 0.0]])
    row, column, in_bounds = locate_cells(xy, to_array([[2.0, 0, 2], [0, 2, 0]]), (1, 3, 4))
    assert (int(row[0]), int(column[0])) == (2, 2)
    assert in_bounds.tolist() == [True, False, False, False]
