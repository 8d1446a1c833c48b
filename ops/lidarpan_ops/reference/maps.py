"""Downsampled levels and kernel maps. Voxels are on the last axis throughout, which makes broadcasting fast."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from lidarpan_ops.reference.errors import MissingReferenceError
from lidarpan_ops.reference.keys import RADIX, divide_indices, split_digits

MAX_TOP_SLOTS = 1 << 20
"""The size limit of a lookup table's only dense tier. The other tiers are proportional to the occupied voxels."""


class _Neighbors(NamedTuple):
    """For each axis, J candidate coordinates on another grid for each of N voxels."""

    batch_index: Tensor
    """(N,)."""
    coordinates: Tensor
    """(3, J, N)."""
    kernel_offsets: Tensor
    """Broadcastable to (3, J, N): the kernel index along the axis that connects the voxel and the candidate."""
    valid_mask: Tensor
    """(3, J, N)."""
    counts: list[int]
    """The number of candidates along each axis. J is the largest."""

    def to_grid_axes(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split (3, J, N) `values` into x, y and z terms that broadcast to (*counts, N)."""
        x, y, z = (values[axis, :count] for axis, count in enumerate(self.counts))
        return x[:, None, None], y[:, None], z


def _to_axis_constant(values: list[int], like: Tensor) -> Tensor:
    return torch.tensor([[[value]] for value in values], device=like.device)


def _find_neighbors(
    keys: Tensor, shape: list[int], other_shape: list[int], window: list[int], transposed: bool
) -> _Neighbors:
    """Return the cells in the windows of the voxels `keys`, or if `transposed` those whose windows contain them."""
    if any(dilation != 1 for dilation in window[9:]):
        raise MissingReferenceError("a dilated sparse convolution")
    kernel, stride, padding = (_to_axis_constant(window[start : start + 3], keys) for start in (0, 3, 6))
    counts = [-(-window[axis] // window[3 + axis]) if transposed else window[axis] for axis in range(3)]
    steps = torch.arange(max(counts), device=keys.device)[:, None]
    # The limits are those of one sample, which is what an exported graph has.
    columns, z = divide_indices(keys.clamp(min=0), shape[2], prod(shape))
    lines, x = divide_indices(columns, shape[0], shape[0] * shape[1])
    batch_index, y = divide_indices(lines, shape[1], shape[1])
    voxel_coordinates = torch.stack([x, y, z])[:, None]
    if transposed:
        padded_coordinates = voxel_coordinates + padding
        coordinates = padded_coordinates // stride - steps
        kernel_offsets = padded_coordinates - coordinates * stride
    else:
        coordinates = voxel_coordinates * stride + (steps - padding)
        kernel_offsets = steps
    valid_mask = (coordinates >= 0) & (coordinates < _to_axis_constant(other_shape, keys)) & (keys >= 0)
    if transposed:
        valid_mask = valid_mask & (kernel_offsets < kernel)
    return _Neighbors(batch_index, coordinates, kernel_offsets, valid_mask, counts)


def compute_output_keys(
    keys: Tensor, shape: list[int], output_shape: list[int], window: list[int], limits: None
) -> Tensor:
    """Return the keys in `output_shape` whose `window` contains one of `keys` in `shape`, with duplicates and -1."""
    neighbors = _find_neighbors(keys, shape, output_shape, window, transposed=True)
    x, y, z = neighbors.to_grid_axes(neighbors.coordinates)
    is_x_valid, is_y_valid, is_z_valid = neighbors.to_grid_axes(neighbors.valid_mask)
    output_keys = ((neighbors.batch_index * output_shape[1] + y) * output_shape[0] + x) * output_shape[2] + z
    return output_keys.where(is_x_valid & is_y_valid & is_z_valid, -1).flatten()


def _look_up_rows(keys: Tensor, depth: int, column_limit: int, columns: Tensor, z: Tensor) -> Tensor:
    """Return the row from 1 in (M,) `keys` of each voxel (`columns`, `z`), or 0 if it is absent.

    A key is column × `depth` + z. A column of `column_limit` or a z of `depth` is absent. The lookup is a trie over the
    column's digits and then z, in which a node's id is the last row below it.
    """
    digit_count = 0
    while column_limit // RADIX**digit_count >= MAX_TOP_SLOTS:
        digit_count += 1
    key_columns, key_z = divide_indices(keys.clamp(min=0), depth, column_limit * depth)
    key_slots, key_digits = split_digits(key_columns, digit_count, column_limit + 1)
    query_slots, query_digits = split_digits(columns, digit_count, column_limit + 1)
    tiers = zip([RADIX] * digit_count + [depth + 1], [*key_digits, key_z], [*query_digits, z], strict=True)
    rows = torch.arange(1, keys.shape[0] + 1, device=keys.device).where(keys >= 0, 0)
    table = keys.new_zeros(column_limit // RADIX**digit_count + 1).scatter_reduce(0, key_slots, rows, "amax")
    for radix, key_digit, query_digit in tiers:
        key_slots = _gather_entries(table, key_slots) * radix + key_digit
        query_slots = _gather_entries(table, query_slots) * radix + query_digit
        table = keys.new_zeros((keys.shape[0] + 1) * radix).scatter_reduce(0, key_slots, rows, "amax")
    return _gather_entries(table, query_slots)


def _gather_entries(table: Tensor, slots: Tensor) -> Tensor:
    """Return `table[slots]`, in a form that exports as GatherElements: Gather and GatherND are slow on scalars."""
    return table.gather(0, slots.flatten()).view_as(slots)


def build_kernel_map(
    keys: Tensor,
    shape: list[int],
    source_table: Tensor,
    source_tiers: list[int],
    source_shape: list[int],
    window: list[int],
    transposed: bool,
    grouped: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `sources`, `targets` and `tiles` of the map to the N voxels `keys` from the voxels `source_table`.

    `sources` is (N, J): input rows from 1, with 0 for none. If the map is `transposed`, it lists only the J inputs that
    the stride allows, and `targets` holds their (N, J) kernel offsets. Otherwise J is the kernel's volume, and
    `targets` is empty. `tiles` is always empty.
    """
    neighbors = _find_neighbors(keys, shape, source_shape, window, transposed)
    column_count, row_count, depth = source_shape
    # The first tier of the key set bounds the keys, and so the columns of all samples.
    column_limit = source_tiers[0] * RADIX ** source_tiers[1] // depth + 1
    absent_coordinates = _to_axis_constant([column_limit, column_limit // column_count + 1, depth], keys)
    x, y, z = neighbors.to_grid_axes(neighbors.coordinates.where(neighbors.valid_mask, absent_coordinates))
    columns = ((neighbors.batch_index * row_count + y) * column_count + x).clamp(max=column_limit)
    sources = _look_up_rows(source_table, depth, column_limit, columns, z).flatten(0, 2).T
    empty = keys.new_zeros(0)
    if not transposed:
        return sources, empty, empty
    x, y, z = neighbors.to_grid_axes(neighbors.kernel_offsets.where(neighbors.valid_mask, 0))
    return sources, ((x * window[1] + y) * window[2] + z).flatten(0, 2).T, empty
