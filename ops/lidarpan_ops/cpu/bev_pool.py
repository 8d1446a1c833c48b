"""BEV pooling and its gradients, without sorting."""

import numba
import numpy as np
from numba import prange

from lidarpan_ops.jit import jit


@jit(parallel=True, fastmath={"contract"})
def _pool_cell_ranges(
    depth: np.ndarray, features: np.ndarray, cell_indices: np.ndarray, range_count: int, output: np.ndarray
) -> None:
    cell_count, channels = output.shape
    for range_index in prange(range_count):
        start = np.int64(range_index) * cell_count // range_count
        end = (np.int64(range_index) + 1) * cell_count // range_count
        for cell in range(start, end):
            for c in range(channels):
                output[cell, c] = 0
        for pixel in range(depth.shape[0]):
            for depth_bin in range(depth.shape[1]):
                cell = cell_indices[pixel, depth_bin]
                if start <= cell < end:
                    weight = depth[pixel, depth_bin]
                    for c in range(channels):
                        output[cell, c] += weight * features[pixel, c]


def pool_frustum(
    depth: np.ndarray, features: np.ndarray, cell_indices: np.ndarray, cell_count: int, output: np.ndarray
) -> None:
    """Fill the `cell_count` rows of `output` with the sums of `depth` times `features` at `cell_indices`.

    Each thread scans all indices and writes one range of cells, so the result is the same for every thread count.
    """
    _pool_cell_ranges(depth, features, cell_indices, numba.get_num_threads(), output)


@jit(parallel=True, fastmath={"contract", "reassoc"})
def compute_frustum_gradients(
    gradient: np.ndarray,
    depth: np.ndarray,
    features: np.ndarray,
    cell_indices: np.ndarray,
    depth_gradient: np.ndarray,
    feature_gradient: np.ndarray,
) -> None:
    """Fill `depth_gradient` and `feature_gradient` from the `gradient` of the output of `pool_frustum`."""
    cell_count, channels = gradient.shape
    for pixel in prange(depth.shape[0]):
        for c in range(channels):
            feature_gradient[pixel, c] = 0
        for depth_bin in range(depth.shape[1]):
            cell = cell_indices[pixel, depth_bin]
            dot_product = np.float32(0)
            if 0 <= cell < cell_count:
                weight = depth[pixel, depth_bin]
                for c in range(channels):
                    dot_product += gradient[cell, c] * features[pixel, c]
                    feature_gradient[pixel, c] += weight * gradient[cell, c]
            depth_gradient[pixel, depth_bin] = dot_product
