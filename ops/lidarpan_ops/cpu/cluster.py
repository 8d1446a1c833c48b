"""Connected components by union-find."""

import numpy as np
from numba import prange

from lidarpan_ops.cpu.keys import Tiers, find_row_index, unravel_key
from lidarpan_ops.jit import jit

PRECEDING_NEIGHBOR_COUNT = 13


@jit()
def _find_root(parent: np.ndarray, row: int) -> int:
    while parent[row] != row:
        parent[row] = parent[parent[row]]
        row = parent[row]
    return row


@jit(parallel=True)
def label_components(
    keys: np.ndarray, table: np.ndarray, tiers: Tiers, shape: tuple[int, int, int], parent: np.ndarray
) -> None:
    """Fill `parent` with the lowest row index of each voxel's component, for the key set (`keys`, `table`, `tiers`) of
    a grid of `shape`.
    """
    neighbors = np.empty((len(keys), PRECEDING_NEIGHBOR_COUNT), np.int32)
    for row in prange(len(keys)):
        parent[row] = row
        _, x, y, z = unravel_key(keys[row], shape)
        for k in range(PRECEDING_NEIGHBOR_COUNT):
            dy = k // 9 - 1
            dx = k // 3 % 3 - 1
            dz = k % 3 - 1
            inside = keys[row] >= 0 and 0 <= x + dx < shape[0] and y + dy >= 0 and 0 <= z + dz < shape[2]
            key = keys[row] + (dy * shape[0] + dx) * shape[2] + dz
            neighbors[row, k] = find_row_index(table, tiers, key) if inside else -1
    for row in range(len(keys)):
        for neighbor in neighbors[row]:
            if neighbor >= 0:
                root = _find_root(parent, row)
                neighbor_root = _find_root(parent, neighbor)
                parent[max(root, neighbor_root)] = min(root, neighbor_root)
    for row in range(len(keys)):
        parent[row] = parent[parent[row]]
