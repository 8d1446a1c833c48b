"""Rotated box operators, in float64. A box is center x, y, z, length, width, height and yaw.

`compute_bev_overlap`, `compute_iou_matrix` and `find_containing_boxes` take NumPy arrays, start no threads and do not
import torch, so data loader workers and other compiled code may call them.
"""

import math

import numpy as np
from numba import prange

from lidarpan_ops.jit import jit

Box = tuple[float, ...]
Bins = tuple[float, np.ndarray, np.ndarray]

BINS_PER_AXIS = 128
"""Size of the spatial hash along x and y. Indices wrap around, so a distant outlier does not reduce resolution."""


@jit()
def _to_float64(box: np.ndarray) -> Box:
    float64 = np.float64
    return (
        float64(box[0]),
        float64(box[1]),
        float64(box[2]),
        float64(box[3]),
        float64(box[4]),
        float64(box[5]),
        float64(box[6]),
    )


@jit()
def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@jit()
def _integrate_clamped_edge(x0: float, y0: float, x1: float, y1: float, half_x: float, half_y: float) -> float:
    """Integrate x dy along an edge whose points are clamped to |x| <= `half_x`, |y| <= `half_y`."""
    start_y = _clamp(y0, -half_y, half_y)
    end_y = _clamp(y1, -half_y, half_y)
    if start_y == end_y:
        return 0.0
    start_x = x0 + (x1 - x0) * ((start_y - y0) / (y1 - y0))
    end_x = x0 + (x1 - x0) * ((end_y - y0) / (y1 - y0))
    low = min(start_x, end_x)
    high = max(start_x, end_x)
    span = max(high - low, 1e-30)
    left_fraction = _clamp((-half_x - low) / span, 0.0, 1.0)
    right_fraction = _clamp((high - half_x) / span, 0.0, 1.0)
    middle = (_clamp(low, -half_x, half_x) + _clamp(high, -half_x, half_x)) / 2
    return (end_y - start_y) * (
        (right_fraction - left_fraction) * half_x + (1 - left_fraction - right_fraction) * middle
    )


@jit()
def _compute_intersection_area(a: Box, b: Box) -> float:
    """Clamp the boundary of `a` into `b`, which gives the boundary of their intersection, and sum its area over four
    edges.

    The sum is continuous in the corners, so shared and collinear edges need neither special cases nor tolerances.
    """
    dx = a[0] - b[0]
    dy = a[1] - b[1]
    half_length_a = a[3] / 2
    half_width_a = a[4] / 2
    half_length_b = b[3] / 2
    half_width_b = b[4] / 2
    if not (abs(dx) + abs(dy) < 1.5 * (half_length_a + half_width_a + half_length_b + half_width_b) < math.inf):
        return 0.0
    cos = math.cos(b[6])
    sin = math.sin(b[6])
    x = dx * cos + dy * sin
    y = dy * cos - dx * sin
    cos = math.cos(a[6] - b[6])
    sin = math.sin(a[6] - b[6])
    ux = half_length_a * cos
    uy = half_length_a * sin
    vx = -half_width_a * sin
    vy = half_width_a * cos
    # Separating axis test, so that disjoint boxes give exactly zero.
    if not (
        abs(x) < half_length_b + abs(ux) + abs(vx)
        and abs(y) < half_width_b + abs(uy) + abs(vy)
        and abs(x * cos + y * sin) < half_length_a + abs(half_length_b * cos) + abs(half_width_b * sin)
        and abs(y * cos - x * sin) < half_width_a + abs(half_length_b * sin) + abs(half_width_b * cos)
        and min(half_length_a, half_width_a, half_length_b, half_width_b) > 0
    ):
        return 0.0
    area = _integrate_clamped_edge(x + ux + vx, y + uy + vy, x - ux + vx, y - uy + vy, half_length_b, half_width_b)
    area += _integrate_clamped_edge(x - ux + vx, y - uy + vy, x - ux - vx, y - uy - vy, half_length_b, half_width_b)
    area += _integrate_clamped_edge(x - ux - vx, y - uy - vy, x + ux - vx, y + uy - vy, half_length_b, half_width_b)
    area += _integrate_clamped_edge(x + ux - vx, y + uy - vy, x + ux + vx, y + uy + vy, half_length_b, half_width_b)
    return _clamp(area, 0.0, min(a[3] * a[4], b[3] * b[4]))


@jit()
def _compute_iou(a: Box, b: Box, use_3d: bool) -> float:
    intersection = _compute_intersection_area(a, b)
    size_a = a[3] * a[4]
    size_b = b[3] * b[4]
    if use_3d:
        height = (a[5] + b[5]) / 2 - abs(a[2] - b[2])
        intersection *= min(height, a[5], b[5]) if 0 < height < math.inf else 0.0
        size_a = size_a * a[5]
        size_b = size_b * b[5]
    return intersection / (size_a + size_b - intersection) if intersection > 0 else 0.0


@jit()
def compute_bev_overlap(box_a: np.ndarray, box_b: np.ndarray) -> float:
    """Return the BEV intersection area of (7,) `box_a` and `box_b` in m²; 0 if either is empty or non-finite."""
    return _compute_intersection_area(_to_float64(box_a), _to_float64(box_b))


@jit()
def compute_iou_matrix(boxes_a: np.ndarray, boxes_b: np.ndarray, use_3d: bool) -> np.ndarray:
    """Return the (N, M) float64 IoU of (N, 7) `boxes_a` and (M, 7) `boxes_b`: 3D if `use_3d`, otherwise BEV."""
    result = np.empty((len(boxes_a), len(boxes_b)))
    for row in range(len(boxes_a)):
        box = _to_float64(boxes_a[row])
        for column in range(len(boxes_b)):
            result[row, column] = _compute_iou(box, _to_float64(boxes_b[column]), use_3d)
    return result


@jit()
def _fill_box_params(boxes: np.ndarray, margin: float, box_params: np.ndarray) -> None:
    """Fill (K, 8) `box_params` with center, half sizes, cos(yaw) and sin(yaw). A non-finite box gets half length -1."""
    for index in range(len(boxes)):
        box = _to_float64(boxes[index])
        params = box_params[index]
        for axis in range(3):
            params[axis] = box[axis]
            params[3 + axis] = box[3 + axis] / 2 + margin
        params[6] = math.cos(box[6])
        params[7] = math.sin(box[6])
        if not math.isfinite(box[0] + box[1] + box[3] + box[4] + box[6]):
            params[3] = -1.0


@jit()
def _compute_bin_index(position: float, scale: float) -> int:
    return math.floor(_clamp(position * scale, -1e15, 1e15))


@jit()
def _compute_bin_ranges(params: np.ndarray, scale: float) -> tuple[int, int, int, int]:
    """Return the start and exclusive end of the bins that a box overlaps along x, then along y, before wrapping."""
    half_x = abs(params[3] * params[6]) + abs(params[4] * params[7]) + 1e-6
    half_y = abs(params[3] * params[7]) + abs(params[4] * params[6]) + 1e-6
    x0 = _compute_bin_index(params[0] - half_x, scale)
    x1 = _compute_bin_index(params[0] + half_x, scale)
    y0 = _compute_bin_index(params[1] - half_y, scale)
    y1 = _compute_bin_index(params[1] + half_y, scale)
    return x0, min(x1 + 1, x0 + BINS_PER_AXIS), y0, min(y1 + 1, y0 + BINS_PER_AXIS)


@jit()
def _hash_bin(x: int, y: int) -> int:
    return (y & (BINS_PER_AXIS - 1)) * BINS_PER_AXIS + (x & (BINS_PER_AXIS - 1))


@jit()
def _build_spatial_hash(box_params: np.ndarray) -> Bins:
    """Return bins per meter, `starts` and `members`: bin b holds the boxes members[starts[b] : starts[b + 1]],
    ascending.
    """
    log_size = 0.0
    count = 0
    for params in box_params:
        if params[3] >= 0 and params[4] >= 0:
            log_size += math.log(params[3] + params[4] + 0.1)
            count += 1
    scale = math.exp(-log_size / max(count, 1))
    starts = np.zeros(BINS_PER_AXIS * BINS_PER_AXIS + 1, np.int64)
    members = np.empty(0, np.int32)
    for is_fill_pass in (False, True):
        for index in range(len(box_params) - 1, -1, -1):
            if box_params[index, 3] >= 0 and box_params[index, 4] >= 0:
                x0, x1, y0, y1 = _compute_bin_ranges(box_params[index], scale)
                for y in range(y0, y1):
                    for x in range(x0, x1):
                        starts[_hash_bin(x, y)] += -1 if is_fill_pass else 1
                        if is_fill_pass:
                            members[starts[_hash_bin(x, y)]] = index
        if not is_fill_pass:
            for cell in range(BINS_PER_AXIS * BINS_PER_AXIS):
                starts[cell + 1] += starts[cell]
            members = np.empty(starts[-1], np.int32)
    return scale, starts, members


@jit()
def _locate_points(points: np.ndarray, box_params: np.ndarray, bins: Bins, box_indices: np.ndarray) -> None:
    scale, starts, members = bins
    for point in range(len(points)):
        box_indices[point] = -1
        x = np.float64(points[point, 0])
        y = np.float64(points[point, 1])
        z = np.float64(points[point, 2])
        if not math.isfinite(x + y + z):
            continue
        cell = _hash_bin(_compute_bin_index(x, scale), _compute_bin_index(y, scale))
        for slot in range(starts[cell], starts[cell + 1]):
            box = members[slot]
            dx = x - box_params[box, 0]
            dy = y - box_params[box, 1]
            cos = box_params[box, 6]
            sin = box_params[box, 7]
            abs_x = abs(dx * cos + dy * sin)
            abs_y = abs(dy * cos - dx * sin)
            abs_z = abs(z - box_params[box, 2])
            if (abs_x <= box_params[box, 3]) & (abs_y <= box_params[box, 4]) & (abs_z <= box_params[box, 5]):
                box_indices[point] = box
                break


@jit()
def find_containing_boxes(points: np.ndarray, boxes: np.ndarray, margin: float) -> np.ndarray:
    """Return, for each of (N, 3+) `points`, the int32 index of the first of (K, 7) `boxes` that contains it, or -1.

    Boxes are enlarged by `margin` meters on each side.
    """
    box_params = np.empty((len(boxes), 8))
    box_indices = np.empty(len(points), np.int32)
    _fill_box_params(boxes, margin, box_params)
    _locate_points(points, box_params, _build_spatial_hash(box_params), box_indices)
    return box_indices


@jit(parallel=True)
def compute_box_iou(boxes_a: np.ndarray, boxes_b: np.ndarray, use_3d: bool, result: np.ndarray) -> None:
    """Fill (B, N, M) `result` with the IoU of (B, N, 7) `boxes_a` and (B, M, 7) `boxes_b`: 3D if `use_3d`, otherwise
    BEV.
    """
    batch_size, row_count, column_count = result.shape
    for index in prange(batch_size * row_count):
        batch_index, row = divmod(np.int64(index), row_count)
        box = _to_float64(boxes_a[batch_index, row])
        for column in range(column_count):
            result[batch_index, row, column] = _compute_iou(box, _to_float64(boxes_b[batch_index, column]), use_3d)


@jit()
def _compute_valid_box_params(boxes: np.ndarray, valid: np.ndarray, margin: float) -> np.ndarray:
    box_params = np.empty((len(boxes), 8))
    _fill_box_params(boxes, margin, box_params)
    for index in range(len(boxes)):
        if not valid[index]:
            box_params[index, 3] = -1.0
    return box_params


@jit()
def _suppress_boxes(
    boxes: np.ndarray, order: np.ndarray, groups: np.ndarray, valid: np.ndarray, threshold: float, keep_mask: np.ndarray
) -> None:
    box_params = _compute_valid_box_params(boxes, valid, 0.0)
    scale, starts, members = _build_spatial_hash(box_params)
    is_candidate = valid.copy()
    compared_with = np.full(len(boxes), -1)
    for index in order:
        keep_mask[index] = is_candidate[index]
        is_candidate[index] = False
        if not (keep_mask[index] and box_params[index, 3] >= 0 and box_params[index, 4] >= 0):
            continue
        box = _to_float64(boxes[index])
        x0, x1, y0, y1 = _compute_bin_ranges(box_params[index], scale)
        for y in range(y0, y1):
            for x in range(x0, x1):
                for slot in range(starts[_hash_bin(x, y)], starts[_hash_bin(x, y) + 1]):
                    other_index = members[slot]
                    if (
                        is_candidate[other_index]
                        and groups[other_index] == groups[index]
                        and compared_with[other_index] != index
                    ):
                        compared_with[other_index] = index
                        is_candidate[other_index] = (
                            _compute_iou(_to_float64(boxes[other_index]), box, False) <= threshold
                        )


@jit(parallel=True)
def apply_box_nms(
    boxes: np.ndarray, order: np.ndarray, groups: np.ndarray, valid: np.ndarray, threshold: float, keep_mask: np.ndarray
) -> None:
    """Fill (B, K) `keep_mask` by NMS of the `valid` `boxes` within `groups`, visited in `order`, at the IoU
    `threshold`.
    """
    for batch_index in prange(len(boxes)):
        _suppress_boxes(
            boxes[batch_index],
            order[batch_index],
            groups[batch_index],
            valid[batch_index],
            threshold,
            keep_mask[batch_index],
        )


@jit()
def _locate_runs(
    points: np.ndarray,
    batch_index: np.ndarray,
    sample_index: int,
    box_params: np.ndarray,
    bins: Bins,
    box_indices: np.ndarray,
) -> None:
    """Call `_locate_points` on each run of consecutive points whose `batch_index` is `sample_index`."""
    start = 0
    for end in range(len(points) + 1):
        if end == len(points) or batch_index[end] != sample_index:
            if start < end:
                _locate_points(points[start:end], box_params, bins, box_indices[start:end])
            start = end + 1


@jit(parallel=True)
def _locate_sample_points(
    points: np.ndarray,
    batch_index: np.ndarray,
    sample_index: int,
    box_params: np.ndarray,
    bins: Bins,
    box_indices: np.ndarray,
) -> None:
    scale, starts, members = bins
    for chunk in prange((len(points) + 4095) // 4096):
        start = chunk * 4096
        end = chunk * 4096 + 4096
        _locate_runs(
            points[start:end],
            batch_index[start:end],
            sample_index,
            box_params,
            (scale, starts, members),
            box_indices[start:end],
        )


def locate_points_in_boxes(
    points: np.ndarray,
    boxes: np.ndarray,
    batch_index: np.ndarray,
    valid: np.ndarray,
    margin: float,
    box_indices: np.ndarray,
) -> None:
    """Fill (N,) `box_indices`. The inputs are those of `lidarpan_ops.boxes.points_in_boxes`."""
    box_indices.fill(-1)
    for index in range(len(boxes)):
        box_params = _compute_valid_box_params(boxes[index], valid[index], float(margin))
        _locate_sample_points(points, batch_index, index, box_params, _build_spatial_hash(box_params), box_indices)
