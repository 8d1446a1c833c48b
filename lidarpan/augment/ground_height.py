"""Ground height and free space estimation from points, without labels."""

import math

import numpy as np

from lidarpan_ops.jit import jit

_CELL_SIZE = 0.5
_GRID_SIZE = 400
_MIN_OBSTACLE_HEIGHT = 0.4
"""Points at least this many meters above the ground are obstacles."""


@jit()
def compute_z_ranges(points: np.ndarray) -> np.ndarray:
    """Return the (H, W, 2) min and max z of (N, 3+) `points` in each cell of a BEV grid centered on the sensor.

    Empty cells hold inf and -inf.
    """
    z_ranges = np.empty((_GRID_SIZE, _GRID_SIZE, 2), np.float32)
    for row in range(_GRID_SIZE):
        for column in range(_GRID_SIZE):
            z_ranges[row, column, 0] = np.inf
            z_ranges[row, column, 1] = -np.inf
    for index in range(len(points)):
        x = points[index, 0] / _CELL_SIZE + _GRID_SIZE / 2
        y = points[index, 1] / _CELL_SIZE + _GRID_SIZE / 2
        z = points[index, 2]
        if 0 <= x < _GRID_SIZE and 0 <= y < _GRID_SIZE:
            i = np.uint32(y)
            j = np.uint32(x)
            z_ranges[i, j, 0], z_ranges[i, j, 1] = min(z_ranges[i, j, 0], z), max(z_ranges[i, j, 1], z)
    return z_ranges


@jit()
def estimate_ground_heights(z_ranges: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the ground height under (K, 7) `boxes` from `z_ranges`, the (H, W, 2) min and max z of each BEV cell.

    Returns (K,) heights in meters, NaN where unobserved, and a (K,) mask of footprints with no obstacle.
    """
    ground_heights = np.full(len(boxes), np.nan, np.float32)
    is_free = np.zeros(len(boxes), np.bool_)
    for index in range(len(boxes)):
        x = boxes[index, 0]
        y = boxes[index, 1]
        half_length = boxes[index, 3] / 2
        half_width = boxes[index, 4] / 2
        cos = math.cos(boxes[index, 6])
        sin = math.sin(boxes[index, 6])
        # The spacing of ground returns grows with range, so the search margin does too.
        search_margin = _CELL_SIZE + 0.03 * math.hypot(x, y)
        search_radius = (math.hypot(half_length, half_width) + search_margin) / _CELL_SIZE
        grid_x = x / _CELL_SIZE + _GRID_SIZE / 2
        grid_y = y / _CELL_SIZE + _GRID_SIZE / 2
        lowest = np.inf
        second_lowest = np.inf
        third_lowest = np.inf
        max_z = -np.inf
        for row in range(max(int(grid_y - search_radius), 0), min(int(grid_y + search_radius) + 1, _GRID_SIZE)):
            for column in range(max(int(grid_x - search_radius), 0), min(int(grid_x + search_radius) + 1, _GRID_SIZE)):
                dx = (column + 0.5 - grid_x) * _CELL_SIZE
                dy = (row + 0.5 - grid_y) * _CELL_SIZE
                box_distance = max(abs(dx * cos + dy * sin) - half_length, abs(dy * cos - dx * sin) - half_width)
                if box_distance < search_margin:
                    cell_min_z = z_ranges[row, column, 0]
                    lowest, second_lowest, third_lowest = (
                        min(lowest, cell_min_z),
                        min(second_lowest, max(lowest, cell_min_z)),
                        min(third_lowest, max(second_lowest, cell_min_z)),
                    )
                if box_distance < _CELL_SIZE / 2:
                    max_z = max(max_z, z_ranges[row, column, 1])
        # Use the third lowest cell, since reflections produce outliers below the ground.
        if third_lowest < np.inf:
            ground_heights[index] = third_lowest
            is_free[index] = max_z < third_lowest + _MIN_OBSTACLE_HEIGHT
    return ground_heights, is_free
