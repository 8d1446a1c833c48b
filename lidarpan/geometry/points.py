"""Affine transforms of point arrays."""

import numpy as np

from lidarpan_ops.jit import jit


@jit()
def _apply_affine_transform(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    transformed = np.empty_like(points)
    column_count = points.shape[1]
    xx = matrix[0, 0]
    xy = matrix[0, 1]
    xz = matrix[0, 2]
    x0 = matrix[0, 3]
    yx = matrix[1, 0]
    yy = matrix[1, 1]
    yz = matrix[1, 2]
    y0 = matrix[1, 3]
    zx = matrix[2, 0]
    zy = matrix[2, 1]
    zz = matrix[2, 2]
    z0 = matrix[2, 3]
    for index in range(len(points)):
        x = points[index, 0]
        y = points[index, 1]
        z = points[index, 2]
        transformed[index, 0] = xx * x + xy * y + xz * z + x0
        transformed[index, 1] = yx * x + yy * y + yz * z + y0
        transformed[index, 2] = zx * x + zy * y + zz * z + z0
        if column_count == 5:  # the common case, unrolled
            transformed[index, 3] = points[index, 3]
            transformed[index, 4] = points[index, 4]
        else:
            for column in range(3, column_count):
                transformed[index, column] = points[index, column]
    return transformed


def transform_points(points: np.ndarray, target_from_source: np.ndarray) -> np.ndarray:
    """Return a copy of (N, 3+) `points` whose x, y and z are transformed by the (4, 4) `target_from_source`.

    All further columns are copied unchanged.
    """
    if points.ndim != 2 or points.shape[1] < 3:
        raise ValueError(f"points has shape {points.shape}; expected (N, 3) or more columns.")
    return _apply_affine_transform(np.ascontiguousarray(points), target_from_source.astype(np.float32))
