"""A one-pass form of `scan_from_array` for the most common input, which needs no conversion."""

import numpy as np

from lidarpan.io.fields import MAX_POINTS
from lidarpan.io.origins import estimate_origin
from lidarpan.structures import Scan
from lidarpan_ops.jit import jit

_MAX_INTENSITY_BITS = int(np.float32(1).view(np.uint32))
"""As uint32, negative and non-finite values exceed this too."""


@jit()
def _copy_points(source: np.ndarray, target: np.ndarray) -> int:
    """Copy the flattened (N, 4) uint32 `source` to the flattened (N, 5) `target`. Returns the maximum of column 3."""
    max_bits = np.uint32(0)
    for index in range(len(source) // 4):
        for column in range(4):
            target[5 * index + column] = source[4 * index + column]
        target[5 * index + 4] = 0
        max_bits = max(max_bits, source[4 * index + 3])
    return int(max_bits)


@np.errstate(over="ignore", invalid="ignore")
def copy_normalized_array(array: object) -> Scan | None:
    """Return a scan with a copy of `array`, or None unless that is contiguous (N, 4) float32 with intensities from 0 to
    1 and positions that need no `origin`.
    """
    if type(array) is not np.ndarray or array.dtype != np.float32 or array.shape[1:] != (4,):
        return None
    if not (array.flags.c_contiguous and 0 < len(array) <= MAX_POINTS and array[len(array) // 2, 3] <= 1):
        return None
    points = np.empty((len(array), 5), np.float32)
    if _copy_points(array.ravel().view(np.uint32), points.ravel().view(np.uint32)) > _MAX_INTENSITY_BITS:
        return None
    origin, _ = estimate_origin(list(points.T[:3]), "the points")
    return Scan(points) if origin is None else None
