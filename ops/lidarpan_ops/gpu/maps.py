"""Downsampled levels and kernel maps. `KernelMap` describes the layout."""

from functools import partial
from math import prod

import torch
import triton
import triton.language as tl
from torch import Tensor

from lidarpan_ops.gpu.keys import find_row_index, unravel_key
from lidarpan_ops.tiles import GPU_MASK_ROWS, GPU_MAX_TILE_ROWS

SIZE_ARGUMENTS = ["count", "size_x", "size_y", "size_z", "other_x", "other_y", "other_z"]
SORT_KEY_COUNT = tl.constexpr(64)
"""Rows are grouped by a 6-bit key: which faces of the window contain a neighbor."""
MIN_GROUPING_ROWS = 4096
"""With fewer rows all tiles run at once, so the slowest sets the time, and grouping does not shorten it."""
SEGMENT_SLOTS = 2048
"""Slots of one offset that a program packs into pairs."""


@triton.jit
def _compute_output_coordinate(
    coordinate: tl.tensor, steps_back: tl.tensor, grid_size: int, WINDOW: tl.constexpr, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the output `steps_back` before the last one whose window contains `coordinate`, and whether its window
    does too.
    """
    padded = coordinate + WINDOW[6 + AXIS]
    output = padded // WINDOW[3 + AXIS] - steps_back
    return output, (output >= 0) & (output < grid_size) & (padded - output * WINDOW[3 + AXIS] < WINDOW[AXIS])


@triton.jit(do_not_specialize=SIZE_ARGUMENTS)
def _compute_output_keys_kernel(
    keys: tl.tensor,
    limits: tl.tensor,
    output_keys: tl.tensor,
    count: int,
    size_x: int,
    size_y: int,
    size_z: int,
    other_x: int,
    other_y: int,
    other_z: int,
    WINDOW: tl.constexpr,
    STEPS_X: tl.constexpr,
    STEPS_Y: tl.constexpr,
    STEPS_Z: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + i, mask=i < count, other=-1)
    batch_index, x, y, z = unravel_key(key, size_x, size_y, size_z)
    limit_x = other_x if limits is None else tl.load(limits).to(tl.int32)
    limit_y = other_y if limits is None else tl.load(limits + 1).to(tl.int32)
    limit_z = other_z if limits is None else tl.load(limits + 2).to(tl.int32)
    pointers = output_keys + i
    for step in range(STEPS_X * STEPS_Y * STEPS_Z):
        output_x, has_x = _compute_output_coordinate(x, step % STEPS_X, limit_x, WINDOW, 0)
        output_y, has_y = _compute_output_coordinate(y, step // STEPS_X % STEPS_Y, limit_y, WINDOW, 1)
        output_z, has_z = _compute_output_coordinate(z, step // (STEPS_X * STEPS_Y), limit_z, WINDOW, 2)
        output_key = ((batch_index * other_y + output_y) * other_x + output_x) * other_z + output_z
        tl.store(pointers, tl.where((key >= 0) & has_x & has_y & has_z, output_key, -1), mask=i < count)
        pointers += count


def compute_output_keys(
    keys: Tensor,
    shape: list[int],
    output_shape: list[int],
    window: list[int],
    limits: Tensor | None,
    output_keys: Tensor,
) -> None:
    """Fill `output_keys` with the voxels of `output_shape` whose `window` contains one of `keys` of `shape`; -1 in
    unused slots. Voxels at or past the optional (3,) `limits` are left out.
    """
    steps = [-(-window[axis] // window[3 + axis]) for axis in range(3)]
    _compute_output_keys_kernel[(-(-len(keys) // 256),)](
        keys, limits, output_keys, len(keys), *shape, *output_shape, tuple(window), *steps, 256
    )


@triton.jit
def _compute_source_coordinate(
    coordinate: tl.tensor,
    offset: tl.tensor,
    grid_size: int,
    WINDOW: tl.constexpr,
    AXIS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if TRANSPOSED:
        scaled_source = coordinate + WINDOW[6 + AXIS] - offset * WINDOW[9 + AXIS]
        source = scaled_source // WINDOW[3 + AXIS]
        exists = source * WINDOW[3 + AXIS] == scaled_source
    else:
        source = coordinate * WINDOW[3 + AXIS] - WINDOW[6 + AXIS] + offset * WINDOW[9 + AXIS]
        exists = source >= 0
    return source, exists & (source >= 0) & (source < grid_size)


@triton.jit
def _compute_face_bits(row_bits: tl.tensor, offset: tl.tensor, KERNEL: tl.constexpr) -> tl.tensor:
    """Return two bits per row: whether the first and last planes of the window along an axis contain a neighbor.

    `row_bits` has a bit for each neighbor of a row, and (32, 1) `offset` is each bit's coordinate along that axis.
    """
    bit = 1 << tl.arange(0, 32)[:, None]
    first_plane = tl.sum(tl.where(offset == 0, bit, 0), 0)
    last_plane = tl.sum(tl.where(offset == KERNEL - 1, bit, 0), 0)
    return tl.where(row_bits & first_plane != 0, 2, 0) | tl.where(row_bits & last_plane != 0, 1, 0)


@triton.jit
def _combine_bits(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return first | second


@triton.jit
def _store_sort_keys(sort_key: tl.tensor, slot: tl.tensor, ranked_keys: tl.tensor, histograms: tl.tensor) -> None:
    """Store the first pass of a stable counting sort of the `sort_key` of each `slot` of this program.

    `histograms` is (SORT_KEY_COUNT, programs). `ranked_keys` combines each key with the number of equal ones after it.
    """
    bins = tl.arange(0, SORT_KEY_COUNT)
    histogram = tl.sum((sort_key[:, None] == bins[None, :]).to(tl.int32), 0)
    tl.store(histograms + bins * tl.num_programs(0) + tl.program_id(0), histogram)
    is_later_duplicate = (sort_key[:, None] == sort_key[None, :]) & (slot[:, None] > slot[None, :])
    tl.store(ranked_keys + slot, tl.sum(is_later_duplicate.to(tl.int32), 0) * SORT_KEY_COUNT + sort_key)


@triton.jit
def _store_row_order_kernel(
    ranked_keys: tl.tensor, bin_ends: tl.tensor, row_order: tl.tensor, TILE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Finish the sort of `_store_sort_keys`. `bin_ends` is the cumulative sum of its histograms of `TILE` rows each."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ranked_key = tl.load(ranked_keys + row)
    tile_count = tl.num_programs(0) * (BLOCK // TILE)
    bin_end = tl.load(bin_ends + ranked_key % SORT_KEY_COUNT * tile_count + row // TILE)
    tl.store(row_order + bin_end - 1 - ranked_key // SORT_KEY_COUNT, row)


@triton.jit(do_not_specialize=[*SIZE_ARGUMENTS, "top_word_count", "capacity"])
def _find_neighbors_kernel(
    keys: tl.tensor,
    table: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    offset_masks: tl.tensor,
    ranked_keys: tl.tensor,
    histograms: tl.tensor,
    count: int,
    size_x: int,
    size_y: int,
    size_z: int,
    other_x: int,
    other_y: int,
    other_z: int,
    top_word_count: int,
    DEPTH: tl.constexpr,
    capacity: int,
    WINDOW: tl.constexpr,
    OFFSETS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    SORTED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Store the kernel map; if `SORTED`, in the row order that `targets` has. Given `ranked_keys`, store only the
    rows' sort keys.
    """
    tile = tl.program_id(0)
    slot_count = tl.num_programs(0).to(tl.int64) * TILE
    slot = tile * TILE + tl.arange(0, TILE)
    row = tl.load(targets + slot) if SORTED else slot
    key = tl.load(keys + row, mask=row < count, other=-1)
    batch_index, x, y, z = unravel_key(key[None, :], size_x, size_y, size_z)
    face_bits = tl.zeros((TILE,), tl.int32)
    word_count: tl.constexpr = (OFFSETS + 31) // 32
    for word in tl.range(word_count, loop_unroll_factor=2 if word_count == 2 else 1):  # unrolled, `k` is constant
        k = word * 32 + tl.arange(0, 32)
        kx = k[:, None] // (WINDOW[1] * WINDOW[2])
        ky = k[:, None] // WINDOW[2] % WINDOW[1]
        kz = k[:, None] % WINDOW[2]
        source_x, has_x = _compute_source_coordinate(x, kx, other_x, WINDOW, 0, TRANSPOSED)
        source_y, has_y = _compute_source_coordinate(y, ky, other_y, WINDOW, 1, TRANSPOSED)
        source_z, has_z = _compute_source_coordinate(z, kz, other_z, WINDOW, 2, TRANSPOSED)
        source_key = ((batch_index * other_y + source_y) * other_x + source_x) * other_z + source_z
        mask = (key >= 0)[None, :] & (k < OFFSETS)[:, None] & has_x & has_y & has_z
        # A flat lookup gives each thread one row. For a 2-D gather, Triton may spread the offsets over a warp instead:
        # every thread then unravels 16 keys, and no load coalesces.
        source = find_row_index(table, top_word_count, capacity, tl.ravel(source_key), tl.ravel(mask), DEPTH)
        source = tl.reshape(source, (32, TILE))
        row_bits = tl.sum(tl.where(source >= 0, 1 << tl.arange(0, 32)[:, None], 0), 0)
        if ranked_keys is not None:
            face_bits |= _compute_face_bits(row_bits, kz, WINDOW[2]) << 4
            face_bits |= _compute_face_bits(row_bits, ky, WINDOW[1]) << 2
            face_bits |= _compute_face_bits(row_bits, kx, WINDOW[0])
        else:
            tl.store(sources + k[:, None] * slot_count + slot[None, :], source, mask=(k < OFFSETS)[:, None])
            tl.store(offset_masks + tile * word_count + word, tl.reduce(row_bits, 0, _combine_bits).to(tl.uint32))
    if ranked_keys is not None:  # rows with the most neighbors come first, so the slowest tiles do not start last
        _store_sort_keys(face_bits ^ (SORT_KEY_COUNT - 1), slot, ranked_keys, histograms)
    elif not SORTED:
        tl.store(targets + slot, row)


def build_kernel_map(
    keys: Tensor,
    shape: list[int],
    table: Tensor,
    tiers: list[int],
    source_shape: list[int],
    window: list[int],
    transposed: bool,
    grouped: bool,
    *outputs: Tensor,
) -> None:
    """Fill `outputs` (sources, targets, tiles) for the output voxels `keys`. `grouped` sorts rows by neighbor
    pattern, if there are at least `MIN_GROUPING_ROWS`.
    """
    _, targets, tiles = outputs
    find_neighbors = partial(
        _find_neighbors_kernel[(len(tiles),)], keys, table, *outputs, num_warps=GPU_MASK_ROWS // 32
    )
    dilated_window = (*window, 1, 1, 1)[:12]
    geometry = (len(keys), *shape, *source_shape, *tiers, dilated_window, prod(window[:3]), transposed)
    grouped = grouped and len(keys) >= MIN_GROUPING_ROWS
    if grouped:
        ranked_keys = torch.empty_like(targets)
        histograms = targets.new_empty(SORT_KEY_COUNT.value * len(tiles))
        find_neighbors(ranked_keys, histograms, *geometry, False, GPU_MASK_ROWS)
        _store_row_order_kernel[(len(targets) // GPU_MAX_TILE_ROWS,)](
            ranked_keys, histograms.cumsum_(0), targets, GPU_MASK_ROWS, GPU_MAX_TILE_ROWS
        )
    find_neighbors(None, None, *geometry, grouped, GPU_MASK_ROWS)


@triton.jit
def _load_segment(sources: tl.tensor, slot_count: int, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    return slot, tl.load(sources + tl.program_id(1).to(tl.int64) * slot_count + slot, mask=slot < slot_count, other=-1)


@triton.jit
def _count_pairs_kernel(sources: tl.tensor, segment_counts: tl.tensor, slot_count: int, BLOCK: tl.constexpr) -> None:
    _, source = _load_segment(sources, slot_count, BLOCK)
    tl.store(
        segment_counts + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.sum((source >= 0).to(tl.int32))
    )


@triton.jit
def _pack_pairs_kernel(
    sources: tl.tensor,
    targets: tl.tensor,
    segment_counts: tl.tensor,
    pair_sources: tl.tensor,
    pair_targets: tl.tensor,
    counts: tl.tensor,
    slot_count: int,
    BLOCK: tl.constexpr,
) -> None:
    segment = tl.program_id(0)
    k = tl.program_id(1)
    preceding_count = 0
    for start in range(0, segment, BLOCK):
        earlier_segment = start + tl.arange(0, BLOCK)
        preceding_count += tl.sum(
            tl.load(segment_counts + k * tl.num_programs(0) + earlier_segment, mask=earlier_segment < segment, other=0)
        )
    slot, source = _load_segment(sources, slot_count, BLOCK)
    mask = source >= 0
    pair_index = k.to(tl.int64) * slot_count + preceding_count + tl.cumsum(mask.to(tl.int32), 0) - 1
    tl.store(pair_sources + pair_index, source, mask=mask)
    tl.store(pair_targets + pair_index, tl.load(targets + slot, mask=slot < slot_count), mask=mask)
    if segment == tl.num_programs(0) - 1:
        tl.store(counts + k, preceding_count + tl.sum(mask.to(tl.int32)))


def build_pair_lists(sources: Tensor, targets: Tensor, *outputs: Tensor) -> None:
    """Compact the kernel map (`sources`, `targets`) into `outputs`: input rows, output rows and the pair count of each
    offset.
    """
    offset_count, slot_count = sources.shape
    grid = (max(-(-slot_count // SEGMENT_SLOTS), 1), offset_count)
    segment_counts = sources.new_empty(offset_count, grid[0])
    _count_pairs_kernel[grid](sources, segment_counts, slot_count, SEGMENT_SLOTS)
    _pack_pairs_kernel[grid](sources, targets, segment_counts, *outputs, slot_count, SEGMENT_SLOTS, num_warps=8)
