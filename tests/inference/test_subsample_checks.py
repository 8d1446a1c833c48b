"""Compares the compiled checks of a subsample with the NumPy code that they replace."""

import numpy as np
import pytest

from lidarpan.errors import InputError
from lidarpan.geometry.transforms import build_translation, build_z_rotation
from lidarpan.inference.preprocessing import compute_in_bounds_mask
from lidarpan.inference.subsample_checks import count_points_in_bounds, is_majority_near_origin
from lidarpan.io.origins import estimate_origin

XYZ = np.random.default_rng(0).normal(size=(3, 500)) * [[20], [20], [1]]


@pytest.mark.parametrize("offset", [(0, 0, 0), (30, -30, 30), (60, 60, 60), (0, 0, 101), (500, 0, 0)])
def test_points_that_are_clearly_near_the_origin_need_no_offset(offset):
    xyz = XYZ + np.array(offset)[:, None]
    origin, _ = estimate_origin(list(xyz), "the points")
    assert is_majority_near_origin(xyz, xyz.shape[1]) == (origin is None)


def test_degrees_are_not_clearly_near_the_origin():
    xyz = XYZ * [[1e-5], [1e-5], [1]] + [[8], [47], [0]]
    with pytest.raises(InputError, match="degrees"):
        estimate_origin(list(xyz), "the points")
    assert not is_majority_near_origin(xyz, xyz.shape[1])


def test_count_in_bounds_matches_the_mask():
    transform = build_translation((5, -3, 1)) @ build_z_rotation(0.7)
    bounds = (0.0, 30.0), (-10.0, 20.0), (0.5, 2.0)
    expected = compute_in_bounds_mask(XYZ.T @ transform[:3, :3].T + transform[:3, 3], bounds).sum()
    assert 0 < count_points_in_bounds(XYZ, transform, bounds) == expected
