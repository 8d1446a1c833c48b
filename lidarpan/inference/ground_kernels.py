"""The compiled `GroundKernels` of `lidarpan.inference.ground`."""

import math

import numpy as np
from torch import Tensor

from lidarpan_ops.jit import inline_jit, jit
from lidarpan_ops.voxelize import voxelize


@jit(fastmath=True)
def compute_weiszfeld_step(x: np.ndarray, y: np.ndarray, center_x: float, center_y: float) -> tuple[float, float]:
    """See `GroundKernels`. It has no array reduction, because loading one from numba's cache imports SciPy."""
    total_weight = sum_x = sum_y = 0.0
    for index in range(len(x)):
        offset_x = x[index] - center_x
        offset_y = y[index] - center_y
        weight = 1 / math.sqrt(offset_x * offset_x + offset_y * offset_y + 0.1)
        total_weight += weight
        sum_x += weight * x[index]
        sum_y += weight * y[index]
    return sum_x / total_weight, sum_y / total_weight


@jit()
def _compute_voxel_keys(values: np.ndarray, low: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """Return each point's voxel as bit fields of x (7), y (7) and z (10) from (3,) `low`, or -1 if out of range.

    `values` is a flattened (N, 5) array: a constant stride lets the loop be vectorized.
    """
    keys = np.empty(len(values) // 5, np.int32)
    low_x, low_y, low_z = low
    size_xy = np.float32(shape[0])
    size_z = np.float32(shape[2])
    for index in range(len(keys)):
        x = values[5 * index] - low_x
        y = values[5 * index + 1] - low_y
        z = values[5 * index + 2] - low_z
        is_in_range = (x >= 0) & (x < size_xy) & (y >= 0) & (y < size_xy) & (z >= 0) & (z < size_z)
        key = np.int32(np.int32(x) << 17 | np.int32(y) << 10 | np.int32(z))
        keys[index] = key if is_in_range else np.int32(-1)
    return keys


@jit()
def _accumulate_voxel_centroids(points: np.ndarray, keys: np.ndarray, size_x: int) -> np.ndarray:
    """Return the (3, M) centroids of (N, 5) `points` for each of their non-negative voxel `keys`, in key order."""
    cell_count = size_x << 7
    # The voxels of each BEV cell form a linked list in ascending z. The first `cell_count` links are the list heads.
    next_links = np.empty(cell_count + len(keys), np.int32)
    next_links[:cell_count] = -1
    voxel_keys = np.empty(len(keys), np.int32)
    sums = np.empty((len(keys), 4))
    voxel_count = 0
    sum_x = sum_y = sum_z = 0.0
    run_start = 0
    for index in range(len(keys)):
        sum_x += points[index, 0]
        sum_y += points[index, 1]
        sum_z += points[index, 2]
        key = keys[index]
        if index + 1 < len(keys) and keys[index + 1] == key:
            continue  # consecutive points usually share a voxel, which is looked up once for each run
        if key >= 0:
            link = key >> 10
            voxel = next_links[link]
            while voxel >= 0 and voxel_keys[voxel] < key:
                link = cell_count + voxel
                voxel = next_links[link]
            if voxel < 0 or voxel_keys[voxel] != key:
                next_links[cell_count + voxel_count] = voxel
                next_links[link] = voxel = voxel_count
                voxel_keys[voxel] = key
                sums[voxel, 0] = sums[voxel, 1] = sums[voxel, 2] = sums[voxel, 3] = 0
                voxel_count += 1
            sums[voxel, 0] += sum_x
            sums[voxel, 1] += sum_y
            sums[voxel, 2] += sum_z
            sums[voxel, 3] += index + 1 - run_start
        sum_x = sum_y = sum_z = 0.0
        run_start = index + 1
    centroids = np.empty((3, voxel_count))
    output_index = 0
    for cell in range(cell_count):
        voxel = next_links[cell]
        while voxel >= 0:
            for axis in range(3):
                centroids[axis, output_index] = sums[voxel, axis] / sums[voxel, 3]
            output_index += 1
            voxel = next_links[cell_count + voxel]
    return centroids


def compute_voxel_centroids(points: np.ndarray | Tensor, low: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """See `GroundKernels`. `shape` is square and at most (128, 128, 1024). A tensor is voxelized on its device."""
    if isinstance(points, Tensor):
        xyz = points[:, :3].contiguous()
        return voxelize(xyz, low.tolist(), (1, 1, 1), shape).points.mean(xyz).numpy(force=True).T
    points = np.require(points if points.shape[1] == 5 else np.pad(points[:, :3], [(0, 0), (0, 2)]), "f4", ["C", "W"])
    keys = _compute_voxel_keys(points.ravel(), low.astype(np.float32), shape)
    return _accumulate_voxel_centroids(points, keys, shape[0])


@jit()
def select_centroids(xyz: np.ndarray, max_range: int) -> np.ndarray:
    """See `GroundKernels`."""
    indices = np.empty(xyz.shape[1], np.uint32)
    count = 0
    for index in range(len(indices)):
        x = np.float64(xyz[0, index])
        y = np.float64(xyz[1, index])
        indices[count] = index
        count += int(((abs(x) > 1) | (abs(y) > 1)) & (x * x + y * y < max_range * max_range))
    selected_xyz = np.empty((3, count))
    for axis in range(3):
        for index in range(count):
            selected_xyz[axis, index] = xyz[axis, indices[index]]
    return selected_xyz


@inline_jit
def _search_sorted(values: np.ndarray, count: int, target: float) -> int:
    """Return the first index of `count` ascending `values` that reaches `target`. No branch depends on the values."""
    index = 0
    while count > 1:
        half_count = count >> 1
        index += half_count * (values[np.uint64(index + half_count - 1)] < target)
        count -= half_count
    return index


@jit()
def sample_planes(
    xyz: np.ndarray, weights: np.ndarray, draws: np.ndarray, max_range: int, min_normal_z: float
) -> np.ndarray:
    """See `GroundKernels`."""
    min_z = np.full((max_range + 1) ** 2, np.inf)
    cells = np.empty(len(weights), np.uint32)
    for index in range(len(weights)):
        cells[index] = int(xyz[0, index] + max_range) // 2 * (max_range + 1) + int(xyz[1, index] + max_range) // 2
        min_z[cells[index]] = min(min_z[cells[index]], xyz[2, index])
    cumulative_weights = np.empty(len(weights))
    lowest_indices = np.empty(len(weights), np.uint32)
    lowest_count = 0
    total_weight = 0.0
    for index in range(len(weights)):
        is_lowest = xyz[2, index] == min_z[cells[index]]
        total_weight += weights[index] * is_lowest
        cumulative_weights[lowest_count] = total_weight
        lowest_indices[lowest_count] = index
        lowest_count += is_lowest
    planes = np.empty((len(draws), 4), np.float32)
    plane_count = 0
    for draw in range(len(draws)):
        a = lowest_indices[_search_sorted(cumulative_weights, lowest_count, draws[draw, 0] * total_weight)]
        b = lowest_indices[_search_sorted(cumulative_weights, lowest_count, draws[draw, 1] * total_weight)]
        c = lowest_indices[_search_sorted(cumulative_weights, lowest_count, draws[draw, 2] * total_weight)]
        x, y, z = _compute_cross_product(
            (xyz[0, b] - xyz[0, a], xyz[1, b] - xyz[1, a], xyz[2, b] - xyz[2, a]),
            (xyz[0, c] - xyz[0, a], xyz[1, c] - xyz[1, a], xyz[2, c] - xyz[2, a]),
        )
        length = math.copysign(math.sqrt(x * x + y * y + z * z), z)
        if abs(z) > abs(length) * min_normal_z:
            for column, value in enumerate((x, y, z, -(x * xyz[0, a] + y * xyz[1, a] + z * xyz[2, a]))):
                planes[plane_count, column] = value / length
            plane_count += 1
    return planes[:plane_count]


@jit()
def _compute_cross_product(a: tuple[float, float, float], b: tuple[float, float, float]) -> tuple[float, float, float]:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@jit(fastmath=True)
def score_planes(planes: np.ndarray, xyz: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """See `GroundKernels`."""
    scores = np.empty(len(planes), np.float32)
    for plane_index in range(len(planes)):
        x, y, z, height = planes[plane_index]
        total = np.float32(0)
        for index in range(len(weights)):
            distance = x * xyz[0, index] + y * xyz[1, index] + z * xyz[2, index] + height
            sign = np.float32(abs(distance) < np.float32(0.25)) - np.float32(distance < np.float32(-0.5))
            total += weights[index] * sign
        scores[plane_index] = total
    return scores


@jit(fastmath=True)
def refine_plane(
    plane: np.ndarray,
    xyz: np.ndarray,
    weights: np.ndarray,
    thresholds: np.ndarray,
    min_count: int,
    tolerance_range: float,
) -> bool:
    """See `GroundKernels`."""
    near_points = np.empty((4, len(weights)))
    near_count = 0
    normal_x, normal_y, normal_z, height = plane
    for index in range(len(weights)):
        for axis in range(3):
            near_points[axis, near_count] = xyz[axis, index]
        near_points[3, near_count] = weights[index]
        near_count += abs(normal_x * xyz[0, index] + normal_y * xyz[1, index] + normal_z * xyz[2, index] + height) < 1
    for threshold in thresholds:
        normal_x, normal_y, normal_z, height = plane
        inlier_count = total = sx = sy = sz = xx = xy = xz = yy = yz = zz = 0.0
        for index in range(near_count):
            x = near_points[0, index]
            y = near_points[1, index]
            z = near_points[2, index]
            residual = (normal_x * x + normal_y * y + normal_z * z + height) / threshold
            tukey_root = max(1 - residual * residual, 0.0)
            weight = near_points[3, index] * tukey_root * tukey_root
            inlier_count += 1.0 if tukey_root > 0 else 0.0
            total += weight
            sx += weight * x
            sy += weight * y
            sz += weight * z
            xx += weight * x * x
            xy += weight * x * y
            xz += weight * x * z
            yy += weight * y * y
            yz += weight * y * z
            zz += weight * z * z
        if inlier_count < min_count:
            return False
        # One step of inverse iteration: the covariance's adjugate maps the normal toward its smallest eigenvector.
        row_x = (xx - sx * sx / total, xy - sx * sy / total, xz - sx * sz / total)
        row_y = (row_x[1], yy - sy * sy / total, yz - sy * sz / total)
        row_z = (row_x[2], row_y[2], zz - sz * sz / total)
        adjugate = (
            _compute_cross_product(row_y, row_z),
            _compute_cross_product(row_z, row_x),
            _compute_cross_product(row_x, row_y),
        )
        for axis, row in enumerate(adjugate):
            plane[axis] = row[0] * normal_x + row[1] * normal_y + row[2] * normal_z
        length = math.copysign(math.sqrt(plane[0] ** 2 + plane[1] ** 2 + plane[2] ** 2), plane[2])
        if abs(length) < 1e-9:  # the inliers are collinear
            return False
        for axis in range(3):
            plane[axis] /= length
        plane[3] = -(plane[0] * sx + plane[1] * sy + plane[2] * sz) / total
        normal_change = max(abs(plane[0] - normal_x), abs(plane[1] - normal_y), abs(plane[2] - normal_z))
        if tolerance_range * normal_change + abs(plane[3] - height) < 1e-4 and threshold == thresholds[-1]:
            break
    return True
