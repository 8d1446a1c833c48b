"""Compiled checks of a scan's subsample. Each replaces a series of NumPy calls that every prediction would make."""

import numpy as np

from lidarpan.io.origins import MAX_GEOGRAPHIC_WIDTH, MIN_RECENTER_DISTANCE
from lidarpan_ops.jit import jit


@jit()
def _count_near_returns(returns: np.ndarray, max_coordinate: float, min_width: float) -> int:
    near_count = 0
    is_wide = False
    for index in range(returns.shape[1]):
        near_count += max(abs(returns[0, index]), abs(returns[1, index]), abs(returns[2, index])) < max_coordinate
        is_wide |= abs(returns[0, index] - returns[0, 0]) >= min_width
    return near_count if is_wide else 0


def is_majority_near_origin(returns: np.ndarray, point_count: int) -> bool:
    """Return whether the (3+, S) `returns` among `point_count` points show that `estimate_origin` would find none.

    This sufficient condition needs no median: a majority of the points bounds it along each axis.
    """
    return 2 * _count_near_returns(returns, MIN_RECENTER_DISTANCE / 2, MAX_GEOGRAPHIC_WIDTH) > point_count


@jit()
def count_points_in_bounds(
    returns: np.ndarray, model_from_scan: np.ndarray, bounds: tuple[tuple[float, float], ...]
) -> int:
    """Count the (3+, S) `returns` that the (4, 4) `model_from_scan` maps into the x, y and z intervals `bounds`."""
    count = 0
    for index in range(returns.shape[1]):
        is_in_bounds = True
        for axis in range(3):
            value = model_from_scan[axis, 3]
            for column in range(3):
                value += model_from_scan[axis, column] * returns[column, index]
            is_in_bounds &= (value >= bounds[axis][0]) & (value < bounds[axis][1])
        count += is_in_bounds
    return count
