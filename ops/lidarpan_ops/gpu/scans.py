"""The summary and the frame transform of one scan's points. Voxel sums are integers, and therefore deterministic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lidarpan_ops.scans import MAX_CENTROID_COUNT, MAX_NEAR_COUNT, MAX_TIME_LAG_COUNT, SECTION_SIZES

BLOCK = 256
HALF_HEIGHT = 32
"""Meters along z that the dense table of voxel sums spans on each side of the origin."""
_FIXED_POINT_SCALE = tl.constexpr(2.0**24)
_LAGS, _SUBSAMPLE, _NEAR, _CENTROIDS = (tl.constexpr(sum(SECTION_SIZES[:index])) for index in range(1, 5))


@triton.jit
def _load_feature(row: tl.tensor, mask: tl.tensor, COLUMN: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    value = tl.load(row + COLUMN, mask, 0.0) if COLUMN < WIDTH else tl.zeros(mask.shape, tl.float32)
    return tl.where(tl.abs(value) < float("inf"), value, 0.0)


@triton.jit
def _store_float(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, value.to(tl.int32, bitcast=True), mask)


@triton.jit
def _reserve_slots(counter: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Add the number of true entries of `mask` to `counter`, and return a distinct slot for each of them."""
    flags = mask.to(tl.int32)
    return tl.atomic_add(counter, tl.sum(flags), sem="relaxed") + tl.cumsum(flags, 0) - 1


@triton.jit(do_not_specialize=["count", "stride"])
def _summarize_points_kernel(
    values: tl.tensor,
    points: tl.tensor,
    summary: tl.tensor,
    sums: tl.tensor,
    count: int,
    stride: int,
    near_radius: float,
    WIDTH: tl.constexpr,
    HALF_WIDTH: tl.constexpr,
    HALF_HEIGHT: tl.constexpr,
    MAX_ABS_Z: tl.constexpr,
    MAX_LAGS: tl.constexpr,
    MAX_NEAR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`sums` has a count and three sums for each voxel, then the number of occupied voxels at each x."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    source = values + index.to(tl.int64) * WIDTH
    x = tl.load(source, mask, 0.0)
    y = tl.load(source + 1, mask, 0.0)
    z = tl.load(source + 2, mask, 0.0)
    intensity = _load_feature(source, mask, 3, WIDTH)
    lag = _load_feature(source, mask, 4, WIDTH)
    tl.store(summary + index * 0, 1, intensity > 1)
    columns = x, y, z, tl.minimum(tl.maximum(intensity, 0.0), 1.0), lag
    for column in tl.static_range(5):
        tl.store(points + index.to(tl.int64) * 5 + column, columns[column], mask)
        _store_float(summary + _SUBSAMPLE + index // stride * 5 + column, columns[column], mask & (index % stride == 0))

    previous_lag = _load_feature(source - WIDTH, mask & (index > 0), 4, WIDTH)
    starts_run = mask & ((lag != previous_lag) | (index == 0))
    slot = _reserve_slots(summary + 1, starts_run)
    _store_float(summary + _LAGS + slot, lag, starts_run & (slot < MAX_LAGS))

    is_near = mask & (tl.abs(x) < near_radius) & (tl.abs(y) < near_radius) & (lag == 0)
    slot = _reserve_slots(summary + 2, is_near)
    is_near = is_near & (slot < MAX_NEAR)
    for column in tl.static_range(3):
        _store_float(summary + _NEAR + slot * 4 + column, columns[column], is_near)
    tl.store(summary + _NEAR + slot * 4 + 3, index, is_near)

    # The offsets are added in float32, so that a point on a voxel's face has the same voxel as in `voxelize`.
    cell_x = x + HALF_WIDTH
    cell_y = y + HALF_WIDTH
    cell_z = z + MAX_ABS_Z
    in_range = mask & (cell_x >= 0) & (cell_x < 2 * HALF_WIDTH) & (cell_y >= 0) & (cell_y < 2 * HALF_WIDTH)
    in_range = in_range & (cell_z >= 0) & (cell_z < 2 * MAX_ABS_Z)
    voxel_x = tl.where(in_range, cell_x, 0.0).to(tl.int32)
    voxel_y = tl.where(in_range, cell_y, 0.0).to(tl.int32)
    voxel_z = tl.where(in_range, cell_z, 0.0).to(tl.int32) - (MAX_ABS_Z - HALF_HEIGHT)
    in_table = in_range & (voxel_z >= 0) & (voxel_z < 2 * HALF_HEIGHT)
    tl.store(summary + 4 + index * 0, 1, in_range & ~in_table)
    voxel = sums + ((voxel_x * (2 * HALF_WIDTH) + voxel_y) * (2 * HALF_HEIGHT) + voxel_z) * 4
    ones = tl.full((BLOCK,), 1, tl.int64)
    is_first = in_table & (tl.atomic_add(voxel, ones, in_table, sem="relaxed") == 0)
    tl.atomic_add(sums + 32 * HALF_WIDTH * HALF_WIDTH * HALF_HEIGHT + voxel_x, ones, is_first, sem="relaxed")
    offsets = x - (voxel_x - HALF_WIDTH), y - (voxel_y - HALF_WIDTH), z - (voxel_z - HALF_HEIGHT)
    for axis in tl.static_range(3):
        fixed_point = (tl.where(in_table, offsets[axis], 0.0) * _FIXED_POINT_SCALE).to(tl.int64)
        tl.atomic_add(voxel + 1 + axis, fixed_point, in_table, sem="relaxed")


@triton.jit
def _store_centroids_kernel(
    sums: tl.tensor,
    summary: tl.tensor,
    HALF_WIDTH: tl.constexpr,
    HALF_HEIGHT: tl.constexpr,
    MAX_COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program stores the centroids at one x, after those of all lower x."""
    voxel_x = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    slab_size: tl.constexpr = 4 * HALF_WIDTH * HALF_HEIGHT
    start = tl.sum(tl.load(sums + 8 * HALF_WIDTH * slab_size + lane, lane < voxel_x, 0).to(tl.int32))
    for offset in range(0, slab_size, BLOCK):
        cell = offset + lane
        voxel = sums + (voxel_x * slab_size + cell) * 4
        point_count = tl.load(voxel, cell < slab_size, 0)
        flags = (point_count > 0).to(tl.int32)
        slot = start + tl.cumsum(flags, 0) - 1
        mask = (point_count > 0) & (slot < MAX_COUNT)
        scale = tl.maximum(point_count, 1).to(tl.float32) * _FIXED_POINT_SCALE
        corner = voxel_x - HALF_WIDTH, cell // (2 * HALF_HEIGHT) - HALF_WIDTH, cell % (2 * HALF_HEIGHT) - HALF_HEIGHT
        for axis in tl.static_range(3):
            mean = tl.load(voxel + 1 + axis, mask, 0).to(tl.float32) / scale + corner[axis]
            _store_float(summary + _CENTROIDS + axis * MAX_COUNT + slot, mean, mask)
        start += tl.sum(flags)
    if voxel_x == 2 * HALF_WIDTH - 1:
        tl.store(summary + 3, start)


def summarize_points(
    values: Tensor, stride: int, near_radius: float, half_shape: list[int], points: Tensor, summary: Tensor
) -> None:
    """Fill `points` and the packed `summary`. The inputs are those of `lidarpan_ops.scans.summarize_points`."""
    half_width, max_abs_z = half_shape
    sums = values.new_zeros(32 * half_width**2 * HALF_HEIGHT + 2 * half_width, dtype=torch.int64)
    summary.zero_()
    constants = half_width, HALF_HEIGHT, max_abs_z, MAX_TIME_LAG_COUNT, MAX_NEAR_COUNT, BLOCK
    _summarize_points_kernel[(max(-(-len(values) // BLOCK), 1),)](
        values, points, summary, sums, len(values), stride, near_radius, values.shape[1], *constants
    )
    _store_centroids_kernel[(2 * half_width,)](
        sums, summary, half_width, HALF_HEIGHT, MAX_CENTROID_COUNT, 1024, num_warps=8
    )


@triton.jit
def _apply_matrix_row(row: tl.tensor, x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    return tl.fma(tl.load(row + 2), z, tl.fma(tl.load(row + 1), y, tl.load(row) * x)) + tl.load(row + 3)


@triton.jit(do_not_specialize=["count"])
def _transform_points_kernel(
    points: tl.tensor,
    batch_index: tl.tensor,
    first_matrix: tl.tensor,
    second_matrix: tl.tensor,
    ego_half_size: tl.tensor,
    output_points: tl.tensor,
    output_batch_index: tl.tensor,
    count: int,
    MASKS_POINTS: tl.constexpr,
    KEEPS_TIME_LAG: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    source = points + index * WIDTH
    target = output_points + index * WIDTH
    raw_x = tl.load(source, mask, 0.0)
    raw_y = tl.load(source + 1, mask, 0.0)
    raw_z = tl.load(source + 2, mask, 0.0)
    x = _apply_matrix_row(first_matrix, raw_x, raw_y, raw_z)
    y = _apply_matrix_row(first_matrix + 4, raw_x, raw_y, raw_z)
    z = _apply_matrix_row(first_matrix + 8, raw_x, raw_y, raw_z)
    l1_norm = tl.abs(x) + tl.abs(y) + tl.abs(z)
    is_valid = l1_norm < float("inf")
    if MASKS_POINTS:
        is_return = (l1_norm > 0) & (tl.abs(raw_x) + tl.abs(raw_y) + tl.abs(raw_z) > 0)
        is_off_ego = (tl.abs(x) >= tl.load(ego_half_size)) | (tl.abs(y) >= tl.load(ego_half_size + 1))
        is_valid = is_valid & is_return & is_off_ego
    tl.store(output_batch_index + index, tl.where(is_valid, tl.load(batch_index + index, mask, 0), -1), mask)
    for axis in tl.static_range(3):
        tl.store(target + axis, _apply_matrix_row(second_matrix + 4 * axis, x, y, z), mask)
    for column in tl.static_range(3, WIDTH):
        if column == 4 and not KEEPS_TIME_LAG:
            tl.store(target + column, 0.0, mask)
        else:
            tl.store(target + column, tl.load(source + column, mask), mask)


def transform_points(
    points: Tensor,
    batch_index: Tensor,
    first_matrix: Tensor,
    second_matrix: Tensor,
    ego_half_size: Tensor,
    masks_points: bool,
    keeps_time_lag: bool,
    output_points: Tensor,
    output_batch_index: Tensor,
) -> None:
    """Fill `output_points` and `output_batch_index`. `ego_half_size` applies after `first_matrix` if `masks_points`."""
    if len(points):
        tensors = points, batch_index, first_matrix, second_matrix, ego_half_size, output_points, output_batch_index
        _transform_points_kernel[(-(-len(points) // BLOCK),)](
            *tensors, len(points), masks_points, keeps_time_lag, points.shape[1], BLOCK
        )
