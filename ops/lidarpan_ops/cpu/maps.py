"""Downsampled levels and kernel maps. `KernelMap` describes the layout."""

import numpy as np
from numba import prange

from lidarpan_ops.cpu.keys import Tiers, find_leaf_word, unravel_key
from lidarpan_ops.cpu.scalar import count_bits
from lidarpan_ops.jit import inline_jit, jit
from lidarpan_ops.tiles import CPU_TILE_ROWS

Shape = tuple[int, int, int]


@inline_jit
def _divide_by_stride(value: int, stride: int) -> int:
    """Return `value // stride`, with a shift in place of the slow division for the usual strides."""
    return value >> (stride - 1) if stride <= 2 else value // stride


@inline_jit
def _compute_output_range(coordinate: int, axis: int, window: tuple[int, ...], output_size: int) -> tuple[int, int]:
    """Return the range of outputs along `axis` whose windows contain the input `coordinate`."""
    padded = coordinate + window[6 + axis]
    stride = window[3 + axis]
    start = _divide_by_stride(padded - window[axis], stride) + 1
    return max(start, 0), min(_divide_by_stride(padded, stride) + 1, output_size)


@jit(parallel=True)
def compute_output_keys(
    keys: np.ndarray, shape: Shape, output_shape: Shape, window: tuple[int, ...], limits: None, output_keys: np.ndarray
) -> None:
    """Fill `output_keys` with the voxels of `output_shape` whose `window` contains one of `keys` of `shape`; -1 in
    unused slots.
    """
    outputs_per_key = len(output_keys) // max(len(keys), 1)
    for i in prange(len(keys)):
        slot = np.int64(i) * outputs_per_key
        end = slot + outputs_per_key
        if keys[i] >= 0:
            batch_index, x, y, z = unravel_key(keys[i], shape)
            x_start, x_end = _compute_output_range(x, 0, window, output_shape[0])
            y_start, y_end = _compute_output_range(y, 1, window, output_shape[1])
            z_start, z_end = _compute_output_range(z, 2, window, output_shape[2])
            for output_y in range(y_start, y_end):
                for output_x in range(x_start, x_end):
                    for output_z in range(z_start, z_end):
                        output_keys[slot] = (
                            (batch_index * output_shape[1] + output_y) * output_shape[0] + output_x
                        ) * output_shape[2] + output_z
                        slot = slot + 1
        for unused_slot in range(slot, end):
            output_keys[unused_slot] = -1


@inline_jit
def _get_dilation(window: tuple[int, ...], axis: int) -> int:
    return window[9 + axis] if len(window) > 9 else 1


@inline_jit
def _fill_key_terms(
    keys: np.ndarray, shape: Shape, source_shape: Shape, window: tuple[int, ...], transposed: bool, terms: np.ndarray
) -> None:
    """Fill (axis, kernel offset, row) `terms`, whose sum over the axes is the source key; -1 if there is no source."""
    for row in range(len(keys)):
        batch_index, x, y, z = unravel_key(max(keys[row], 0), shape)
        terms[0, 0, row] = x
        terms[1, 0, row] = y
        terms[2, 0, row] = z
        terms[3, 0, row] = batch_index if keys[row] >= 0 else -1
    key_strides = (source_shape[2], source_shape[0] * source_shape[2], 1)
    for axis in range(3):
        stride = window[3 + axis]
        size = source_shape[axis]
        key_stride = key_strides[axis]
        batch_stride = size * key_stride if axis == 1 else 0
        for offset in range(window[axis] - 1, -1, -1):  # offset 0 overwrites the coordinates
            shift = offset * _get_dilation(window, axis) - window[6 + axis]
            for row in range(len(keys)):
                coordinate = terms[axis, 0, row]
                batch_index = terms[3, 0, row]
                source = _divide_by_stride(coordinate - shift, stride) if transposed else coordinate * stride + shift
                is_exact = (not transposed) | (source * stride + shift == coordinate)
                is_valid = is_exact & (batch_index >= 0) & (source >= 0) & (source < size)
                terms[axis, offset, row] = batch_index * batch_stride + source * key_stride if is_valid else -1


@inline_jit
def _fill_z_ranges(z_terms: np.ndarray, row_count: int, z_ranges: np.ndarray) -> None:
    """Fill (2, rows) `z_ranges` with the minimum and maximum valid value of (offsets, rows) `z_terms`, or -1."""
    for row in range(row_count):
        z_ranges[0, row] = -1
        z_ranges[1, row] = -1
    for offset in range(len(z_terms)):
        for row in range(row_count):
            z_ranges[0, row] = min(np.uint64(z_ranges[0, row]), np.uint64(z_terms[offset, row]))
            z_ranges[1, row] = max(z_ranges[1, row], z_terms[offset, row])


@inline_jit
def _find_columns(
    x_terms: np.ndarray, y_terms: np.ndarray, z_ranges: np.ndarray, table: np.ndarray, tiers: Tiers, columns: np.ndarray
) -> int:
    """Look up each row's range of up to 32 keys along z, and return the number of ranges that contain a voxel.

    For those, (3, rows) `columns` receives the row, the occupancy bits of the range, and the rank of its first voxel.
    """
    candidate_count = np.uint64(0)
    for row in range(len(x_terms)):
        columns[0, candidate_count] = row
        candidate_count += np.uint64(x_terms[row] | y_terms[row] | z_ranges[0, row] >= 0)
    column_count = np.uint64(0)
    for candidate in range(candidate_count):
        row = np.uint64(columns[0, candidate])  # type: ignore[assignment]
        key = x_terms[row] + y_terms[row] + z_ranges[0, row]
        length = z_ranges[1, row] - z_ranges[0, row] + 1
        bit = key & 31
        word = find_leaf_word(table, tiers, key)
        bits = (word & 0xFFFFFFFF) >> bit
        rank = (word >> 32) + count_bits(word & ((1 << bit) - 1))
        if bit + length > 32:
            next_word = find_leaf_word(table, tiers, key + length - 1)
            rank = rank if bits else next_word >> 32
            bits |= next_word << (32 - bit)
        bits &= (1 << length) - 1
        columns[0, column_count] = row
        columns[1, column_count] = bits
        columns[2, column_count] = rank
        column_count += np.uint64(bits != 0)
    return np.int64(column_count)  # type: ignore[return-value]


@inline_jit
def _append_pairs(
    columns: np.ndarray,
    column_count: int,
    z_terms: np.ndarray,
    z_starts: np.ndarray,
    capacity: int,
    sources: np.ndarray,
    targets: np.ndarray,
    pair_count: int,
) -> int:
    """Append the pairs of one kernel offset, whose source z is `z_terms`, and return the new `pair_count`."""
    pair = np.uint64(pair_count)
    for column in range(column_count):
        row = np.uint64(columns[0, column])
        bits = columns[1, column]
        bit = (z_terms[row] - z_starts[row]) & 31
        source = columns[2, column] + count_bits(bits & ((1 << bit) - 1))
        sources[pair] = source
        targets[pair] = row
        pair += np.uint64(bits >> bit & (z_terms[row] >= 0) & (source < capacity))
    return np.int64(pair)  # type: ignore[return-value]


@jit()
def _fill_tile(
    keys: np.ndarray,
    shape: Shape,
    table: np.ndarray,
    tiers: Tiers,
    source_shape: Shape,
    window: tuple[int, ...],
    transposed: bool,
    sources: np.ndarray,
    targets: np.ndarray,
    starts: np.ndarray,
) -> None:
    """Voxels along z have consecutive keys, so one lookup serves all z offsets within 32 cells."""
    row_count = len(keys)
    kernel_z = window[2]
    terms = np.empty((4, max(window[0], window[1], kernel_z), row_count), np.int64)
    z_ranges = np.empty((2, row_count), np.int64)
    columns = np.empty((3, row_count), np.int64)
    _fill_key_terms(keys, shape, source_shape, window, transposed, terms)
    offsets_per_lookup = 31 // _get_dilation(window, 2) + 1
    pair_count = 0
    for xy_offset in range(window[0] * window[1]):
        kx, ky = divmod(xy_offset, window[1])
        for first_kz in range(0, kernel_z, offsets_per_lookup):
            end_kz = min(first_kz + offsets_per_lookup, kernel_z)
            if xy_offset == 0 or kernel_z > offsets_per_lookup:
                _fill_z_ranges(terms[2, first_kz:end_kz], row_count, z_ranges)
            column_count = _find_columns(terms[0, kx], terms[1, ky], z_ranges, table, tiers, columns)
            for kz in range(first_kz, end_kz):
                starts[xy_offset * kernel_z + kz] = pair_count
                pair_count = _append_pairs(
                    columns, column_count, terms[2, kz], z_ranges[0], tiers[2], sources, targets, pair_count
                )
    starts[-1] = pair_count


@jit(parallel=True)
def build_kernel_map(
    keys: np.ndarray,
    shape: Shape,
    table: np.ndarray,
    tiers: Tiers,
    source_shape: Shape,
    window: tuple[int, ...],
    transposed: bool,
    grouped: bool,
    sources: np.ndarray,
    targets: np.ndarray,
    tiles: np.ndarray,
) -> None:
    """Fill `sources`, `targets` and `tiles` for the output voxels `keys`. `grouped` has no effect on the CPU."""
    for tile in prange(len(tiles)):
        tile_keys = keys[tile * CPU_TILE_ROWS : (tile + 1) * CPU_TILE_ROWS]
        _fill_tile(
            tile_keys, shape, table, tiers, source_shape, window, transposed, sources[tile], targets[tile], tiles[tile]
        )


@jit(parallel=True)
def renumber_sources(sources: np.ndarray, tiles: np.ndarray, row_indices: np.ndarray) -> None:
    """Replace each input row `i` of the kernel map (`sources`, `tiles`) with `row_indices[i]`, in place."""
    for tile in prange(len(tiles)):
        for pair in range(tiles[tile, -1]):
            sources[tile, pair] = row_indices[sources[tile, pair]]
