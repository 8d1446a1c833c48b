"""Connected components by lock-free union-find. Links always point to lower row indices, so roots are deterministic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lidarpan_ops.gpu.keys import find_row_index, unravel_key

VOXEL_BLOCK = 128
PRECEDING_NEIGHBOR_COUNT = 13


@triton.jit
def _find_root(parent: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    while tl.max(mask.to(tl.int32)) > 0:
        parent_row = tl.load(parent + row, mask=mask, other=0, volatile=True)
        mask = mask & (parent_row != row)
        row = tl.where(mask, parent_row, row)
    return row


@triton.jit(do_not_specialize=["count", "top_word_count", "capacity", "size_x", "size_y", "size_z"])
def _link_neighbors_kernel(
    keys: tl.tensor,
    table: tl.tensor,
    parent: tl.tensor,
    count: int,
    top_word_count: int,
    DEPTH: tl.constexpr,
    capacity: int,
    size_x: int,
    size_y: int,
    size_z: int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + row, mask=row < count, other=-1)
    batch_index, x, y, z = unravel_key(key, size_x, size_y, size_z)
    k = tl.program_id(1)
    x = x + k // 3 % 3 - 1
    y = y + k // 9 - 1
    z = z + k % 3 - 1
    inside = (key >= 0) & ((x | y | z) >= 0) & (x < size_x) & (z < size_z)
    neighbor = find_row_index(
        table, top_word_count, capacity, ((batch_index * size_y + y) * size_x + x) * size_z + z, inside, DEPTH
    )
    is_pending = neighbor >= 0
    while tl.max(is_pending.to(tl.int32)) > 0:
        high_row = tl.maximum(row, neighbor)
        low_row = tl.minimum(row, neighbor)
        old_parent = tl.atomic_min(parent + high_row, low_row, mask=is_pending, sem="relaxed")
        # If `high_row` already had a parent, that parent and `low_row` must still be merged.
        is_pending = is_pending & (old_parent != high_row) & (old_parent != low_row)
        row = old_parent
        neighbor = low_row


@triton.jit(do_not_specialize=["count"])
def _compress_paths_kernel(parent: tl.tensor, count: int, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(parent + row, _find_root(parent, row, row < count), mask=row < count)


def label_components(keys: Tensor, table: Tensor, tiers: list[int], shape: list[int], parent: Tensor) -> None:
    """Fill `parent` with the lowest row index of each voxel's component, for the key set (`keys`, `table`, `tiers`) of
    a grid of `shape`.
    """
    torch.arange(len(keys), out=parent)
    block_count = triton.cdiv(len(keys), VOXEL_BLOCK)
    _link_neighbors_kernel[(block_count, PRECEDING_NEIGHBOR_COUNT)](
        keys, table, parent, len(keys), *tiers, *shape, VOXEL_BLOCK
    )
    _compress_paths_kernel[(block_count,)](parent, len(keys), VOXEL_BLOCK)
