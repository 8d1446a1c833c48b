"""Alignment of the grid size to the model's total stride."""

import math

from lidarpan.errors import InputError
from lidarpan.models.spec import ModelSpec
from lidarpan.models.trunk import build_trunk
from lidarpan.structures import Grid


def _resize_grid(grid: Grid, cell_counts: list[int]) -> Grid:
    """Return `grid` with `cell_counts` cells along x and y. An axis that is centered on the sensor stays centered."""
    low = list(grid.low)
    high = list(grid.high)
    for axis, cell_count in enumerate(cell_counts):
        span = cell_count * grid.voxel[axis]
        if math.isclose(low[axis], -high[axis]):
            low[axis] = round(-span / 2, 9)
        high[axis] = round(low[axis] + span, 9)
    return Grid.model_validate({"low": low, "high": high, "voxel": grid.voxel})


def align_grid_to_stride(spec: ModelSpec, *, is_range_explicit: bool) -> ModelSpec:
    """Return `spec` with its grid enlarged until the model's stride divides the cell counts along x and y.

    If `is_range_explicit`, the user set the range, so a misaligned grid raises `InputError` with the nearest valid one.
    """
    size_divisibility = build_trunk(spec).size_divisibility
    cell_counts = spec.grid.shape[:2]
    if not any(cell_count % size_divisibility for cell_count in cell_counts):
        return spec
    rounding_function = round if is_range_explicit else math.ceil
    grid = _resize_grid(
        spec.grid,
        [max(rounding_function(cell_count / size_divisibility), 1) * size_divisibility for cell_count in cell_counts],
    )
    if is_range_explicit:
        raise InputError(
            f"data.grid has {cell_counts[0]} × {cell_counts[1]} cells, which the model's stride of {size_divisibility} "
            "does not divide. "
            f"The nearest that works has {grid.shape[0]} × {grid.shape[1]}: "
            f"low {list(grid.low)}, high {list(grid.high)}."
        )
    return spec.model_copy(update={"grid": grid})
