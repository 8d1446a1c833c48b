"""The cell geometry of a bird's-eye-view (BEV) map."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lidarpan_ops.decoding import can_fuse, ravel_cells


@dataclass(frozen=True)
class BevGrid:
    """A 2D grid: its minimum corner and cell size in meters, and its shape.

    Pairs are (x, y); maps are indexed (y, x).
    """

    origin: tuple[float, float]
    cell_size: tuple[float, float]
    shape: tuple[int, int]

    @property
    def cell_count(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def extent(self) -> tuple[float, float, float, float]:
        x_high, y_high = (round(self.origin[axis] + self.cell_size[axis] * self.shape[axis], 6) for axis in range(2))
        return self.origin[0], x_high, self.origin[1], y_high

    def subdivide_cells(self, factor: int) -> "BevGrid":
        """Return a grid of the same extent, with each cell split into `factor` × `factor` cells."""
        (cell_x, cell_y) = self.cell_size
        (column_count, row_count) = self.shape
        return BevGrid(self.origin, (cell_x / factor, cell_y / factor), (column_count * factor, row_count * factor))

    def to_cells(self, xy: Tensor) -> Tensor:
        """Convert (..., 2) positions `xy` in meters to fractional (column, row) coordinates."""
        return torch.stack([(xy[..., axis] - self.origin[axis]) / self.cell_size[axis] for axis in range(2)], -1)

    def to_meters(self, coordinates: Tensor) -> Tensor:
        """Convert (..., 2) fractional (column, row) `coordinates` to positions in meters."""
        return torch.stack([coordinates[..., axis] * self.cell_size[axis] + self.origin[axis] for axis in range(2)], -1)

    def ravel_coordinates(self, coordinates: Tensor) -> Tensor:
        """Return the flat cell index of (..., 2) fractional (column, row) `coordinates`, or -1 outside the grid."""
        if can_fuse(coordinates) and coordinates.dtype == torch.float32:
            return ravel_cells(coordinates, *self.shape)
        column, row = coordinates.floor().unbind(-1)
        inside_mask = (column >= 0) & (column < self.shape[0]) & (row >= 0) & (row < self.shape[1])
        return (row.long() * self.shape[0] + column.long()).where(inside_mask, -1)

    def compute_batch_cell_indices(self, xy: Tensor, batch_index: Tensor, *, clamp: bool = False) -> Tensor:
        """Return (N,) indices into a flattened batch of maps, for (N, 2) `xy` in meters and their `batch_index`.

        The index is -1 where `batch_index` is -1, and outside the grid unless `clamp` selects the nearest border cell.
        """
        coordinates = self.to_cells(xy)
        if clamp:
            coordinates = torch.stack([coordinates[:, axis].clamp(0, self.shape[axis] - 1) for axis in range(2)], 1)
        index = self.ravel_coordinates(coordinates)
        return (batch_index * self.cell_count + index).where((batch_index >= 0) & (index >= 0), -1)

    def unravel_indices(self, indices: Tensor) -> Tensor:
        """Return the (..., 2) integer (column, row) coordinates of flat cell `indices`."""
        return torch.stack([indices % self.shape[0], indices // self.shape[0]], -1)

    def compute_cell_centers(self, device: torch.device) -> Tensor:
        """Return the (cells, 2) cell centers in meters, on `device`."""
        return self.to_meters(self.unravel_indices(torch.arange(self.cell_count, device=device)) + 0.5)
