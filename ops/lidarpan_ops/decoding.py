"""Triton-only operators that decode and order box candidates. They have no gradients.

Callers check `can_fuse`, and otherwise run the plain form, with which tests compare these.
"""

import torch
from torch import Tensor

from lidarpan_ops.registry import register_operator, uses_triton

MAX_RANKED_COUNT = 8192
"""`order_by_score` compares every pair of a row, which for a longer row is slower than sorting."""


def can_fuse(values: Tensor) -> bool:
    """Return whether operators on `values` run in Triton, on float32 or half precision, and record no gradient."""
    has_gradient = values.requires_grad and torch.is_grad_enabled()
    return uses_triton(values) and values.is_floating_point() and values.dtype != torch.float64 and not has_gradient


@register_operator("decoding")
def ravel_cells(coordinates: Tensor, column_count: int, row_count: int) -> Tensor:
    """Return the flat int64 index of (..., 2) fractional (column, row) `coordinates`, or -1 outside the grid."""
    return coordinates.new_empty(coordinates.shape[:-1], dtype=torch.int64)


@register_operator("decoding")
def decode_cell_boxes(code: Tensor, yaw: Tensor, cell_indices: Tensor, grid: list[float], column_count: int) -> Tensor:
    """Return (..., 7) boxes from (..., 6+) `code` and (...) `yaw` and `cell_indices`.

    `code` has the offset in cells, z and the log sizes. `grid` is the origin's x and y, then the cell size, in meters.
    """
    return code.new_empty(*code.shape[:-1], 7, dtype=torch.float32)


@register_operator("decoding")
def decode_anchor_boxes(
    outputs: Tensor, indices: Tensor, x: Tensor, y: Tensor, shapes: Tensor, constants: list[float]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the geometry, label and velocity of the anchors at (B, K) `indices` of (B, anchors, channels) `outputs`.

    Each cell at `x` and `y` has two headings for each of the (classes, 4) `shapes`: center height and size. `constants`
    are the z of the ground, the yaw of the second heading, and the yaw of the boundary between the direction bins.
    """
    velocity_channels = outputs.shape[2] - shapes.shape[0] - 9
    geometry, velocity = (shapes.new_empty(*indices.shape, width) for width in (7, velocity_channels))
    return geometry, indices.new_empty(indices.shape), velocity


@register_operator("decoding")
def order_by_score(scores: Tensor) -> Tensor:
    """Return the int64 indices that stably sort each row of (B, K) `scores` in descending order, with NaN first."""
    return scores.new_empty(scores.shape, dtype=torch.int64)
