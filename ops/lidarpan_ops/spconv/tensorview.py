"""The part of `cumm.tensorview` that callers of spconv's CPU voxel generator use."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Tensor:
    """A NumPy array with the accessors of `cumm.tensorview.Tensor`."""

    array: np.ndarray

    @property
    def shape(self) -> list[int]:
        return list(self.array.shape)

    def numpy(self) -> np.ndarray:
        """Return a copy of the array."""
        return self.array.copy()

    def numpy_view(self) -> np.ndarray:
        """Return the array without copying it."""
        return self.array


def from_numpy(array: np.ndarray) -> Tensor:
    """Wrap `array` without copying it."""
    return Tensor(array)
