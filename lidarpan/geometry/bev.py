"""Rotation of bird's-eye-view maps, and lookup of the cells under positions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lidarpan.geometry.transforms import build_z_rotation

Extent = tuple[float, float, float, float]
"""The outer edges of a map in meters: x min, x max, y min and y max."""


def is_range_at_origin(low: Sequence[float], high: Sequence[float]) -> bool:
    """Return whether the x and y range from the corner `low` to `high`, in meters, is within 10 m of the origin."""
    return all(low[axis] - 10 < 0 < high[axis] + 10 for axis in range(2))


def rotate_bev_map(bev: np.ndarray, extent: Extent, angle: float) -> tuple[np.ndarray, Extent]:
    """Rotate the (layers, y, x) map `bev`, which covers `extent`, counter-clockwise about the origin.

    `angle` is in radians. Returns the rotated map and its extent. A multiple of 90° is exact. Any other angle resamples
    the map bilinearly at the same cell size, and enlarges the extent to contain it.
    """
    quarter_turns = round(angle / (math.pi / 2))
    if abs(angle - quarter_turns * math.pi / 2) < 1e-9:
        for _ in range(quarter_turns % 4):
            extent = (-extent[3], -extent[2], extent[0], extent[1])
        return np.ascontiguousarray(np.rot90(bev, -quarter_turns, axes=(1, 2))), extent

    from scipy.ndimage import affine_transform

    rotation = build_z_rotation(angle)[:2, :2]
    low = np.array(extent[::2])
    high = np.array(extent[1::2])
    cell_size = (high - low) / bev.shape[:0:-1]
    cell_counts = np.ceil(abs(rotation) @ (high - low) / cell_size - 1e-3).astype(int)
    rotated_low, rotated_high = (rotation @ (low + high) / 2 + sign * cell_counts * cell_size / 2 for sign in (-1, 1))
    # Maps output (column, row) to input (column, row); flipped below, as SciPy expects the row first.
    matrix = rotation.T * cell_size / cell_size[:, None]
    offset = (rotation.T @ (rotated_low + cell_size / 2) - low) / cell_size - 0.5
    layers = [
        affine_transform(layer, np.flip(matrix), offset[::-1], tuple(cell_counts[::-1]), order=1, mode="grid-constant")
        for layer in bev
    ]
    return np.stack(layers), tuple(np.column_stack([rotated_low, rotated_high]).ravel().tolist())


def locate_cells(xy: Any, cell_from_xy: Any, shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """Return the row, the column and an in-bounds mask of the cell under each position, for arrays or tensors.

    `xy` is (..., 2+) in meters. `cell_from_xy` is (..., 2+, 3) from (x, y, 1) to (column, row), and broadcasts against
    `xy`. `shape` ends with the raster's row and column counts. Rows and columns are floats that truncate to the cell's
    index where the mask is true.
    """
    column, row = (
        xy[..., 0] * cell_from_xy[..., axis, 0] + xy[..., 1] * cell_from_xy[..., axis, 1] + cell_from_xy[..., axis, 2]
        for axis in (0, 1)
    )
    return row, column, (column >= 0) & (column < shape[-1]) & (row >= 0) & (row < shape[-2])
