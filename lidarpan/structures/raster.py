"""Rasterized BEV labels."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lidarpan.geometry.bev import locate_cells


@dataclass(frozen=True)
class Raster:
    """Binary layers that may overlap. A transform changes only `cell_from_xy`, so nothing is resampled."""

    values: np.ndarray
    """(layers, rows, columns) int8: 1 positive, 0 negative, -1 unknown. Positions out of bounds are unknown."""
    cell_from_xy: np.ndarray
    """(3, 3) float64 from (x, y, 1) to (column, row, 1). Cell (0, 0) spans 0 to 1 on both."""

    @classmethod
    def from_extent(cls, values: np.ndarray, extent: tuple[float, float, float, float]) -> Self:
        """Build a raster from (layers, y, x) `values` that cover `extent`: x min, x max, y min and y max in meters."""
        x_min, x_max, y_min, y_max = extent
        x_scale = values.shape[2] / (x_max - x_min)
        y_scale = values.shape[1] / (y_max - y_min)
        return cls(values, np.array([[x_scale, 0, -x_min * x_scale], [0, y_scale, -y_min * y_scale], [0, 0, 1]]))

    def apply_transform(self, target_from_source: np.ndarray) -> Self:
        """Return the raster under the xy part of the (4, 4) transform `target_from_source`."""
        transform_2d = np.eye(3)
        transform_2d[:2] = target_from_source[:2, [0, 1, 3]]
        return replace(self, cell_from_xy=self.cell_from_xy @ np.linalg.inv(transform_2d))

    def sample_values(self, xy: np.ndarray) -> np.ndarray:
        """Return the (layers, N) values at (N, 2) positions `xy` in meters; -1 out of bounds."""
        row, column, in_bounds = locate_cells(xy, self.cell_from_xy, self.values.shape)
        sampled_values = np.full((len(self.values), len(xy)), -1, np.int8)
        sampled_values[:, in_bounds] = self.values[:, row[in_bounds].astype(np.intp), column[in_bounds].astype(np.intp)]
        return sampled_values
