"""The voxel grid, from which every shape in a network derives."""

import math
from typing import Self

from pydantic import PositiveFloat, model_validator

from lidarpan.config import Settings
from lidarpan.geometry.bev import is_range_at_origin


class Grid(Settings):
    """The point cloud range, `low` to `high` in meters in the sensor frame, and the voxel size `voxel`.

    A partial last voxel counts as a whole one.
    """

    low: tuple[float, float, float]
    high: tuple[float, float, float]
    voxel: tuple[PositiveFloat, PositiveFloat, PositiveFloat]

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if any(low >= high for low, high in zip(self.low, self.high, strict=True)):
            raise ValueError(f"'low' {self.low} must be below 'high' {self.high} on every axis.")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        """The number of voxels along x, y and z."""
        x, y, z = (math.ceil((self.high[axis] - self.low[axis]) / self.voxel[axis] - 1e-6) for axis in range(3))
        return x, y, z

    @property
    def max_range(self) -> float:
        """The largest absolute x or y of the grid, in meters."""
        return max(map(abs, self.low[:2] + self.high[:2]))

    @property
    def is_at_origin(self) -> bool:
        """Whether the grid is within 10 m of the origin. Any other is in a site's coordinates, which must be kept."""
        return is_range_at_origin(self.low, self.high)
