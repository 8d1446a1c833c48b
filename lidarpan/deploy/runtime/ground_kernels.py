"""The `GroundKernels` of `lidarpan.inference.ground` in NumPy."""

import numpy as np

from lidarpan.geometry import point_distribution

compute_weiszfeld_step = point_distribution.compute_weiszfeld_step


def compute_voxel_centroids(points: np.ndarray, low: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    """See `GroundKernels`."""
    cells = np.ascontiguousarray(points[:, :3].T) - low.astype(np.float32)[:, None]
    is_in_range = ((cells >= 0) & (cells < np.array(shape, np.float32)[:, None])).all(0)
    keys = np.ravel_multi_index(tuple(cells.compress(is_in_range, axis=1).astype(np.intp)), shape)
    _, voxel_indices, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.array([np.bincount(voxel_indices, points[is_in_range, axis]) / counts for axis in range(3)])


def select_centroids(xyz: np.ndarray, max_range: int) -> np.ndarray:
    """See `GroundKernels`."""
    x, y, _ = xyz = xyz.astype(np.float64)
    return xyz.compress((np.maximum(abs(x), abs(y)) > 1) & (x * x + y * y < max_range**2), axis=1)


def sample_planes(
    xyz: np.ndarray, weights: np.ndarray, draws: np.ndarray, max_range: int, min_normal_z: float
) -> np.ndarray:
    """See `GroundKernels`."""
    column, row = (xyz[:2] + max_range).astype(np.intp) // 2
    min_z = np.full((max_range + 1, max_range + 1), np.inf)
    np.minimum.at(min_z, (column, row), xyz[2])
    cumulative_weights = np.cumsum(weights * (xyz[2] == min_z[column, row]))
    a, b, c = xyz.T[np.searchsorted(cumulative_weights, draws.T * cumulative_weights[-1])]
    normals = np.cross(b - a, c - a)
    lengths = np.copysign(np.linalg.norm(normals, axis=1), normals[:, 2])
    keep_mask = abs(normals[:, 2]) > abs(lengths) * min_normal_z
    planes = np.column_stack([normals, -(normals * a).sum(1)])
    return (planes[keep_mask] / lengths[keep_mask, None]).astype(np.float32)


def score_planes(planes: np.ndarray, xyz: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """See `GroundKernels`."""
    distances = planes[:, :3] @ xyz + planes[:, 3:]
    return ((abs(distances) < 0.25).astype(np.float32) - (distances < -0.5)) @ weights


def refine_plane(
    plane: np.ndarray,
    xyz: np.ndarray,
    weights: np.ndarray,
    thresholds: np.ndarray,
    min_count: int,
    tolerance_range: float,
) -> bool:
    """See `GroundKernels`."""
    is_near = abs(plane[:3] @ xyz + plane[3]) < 1
    xyz = xyz.compress(is_near, axis=1)
    weights = weights[is_near]
    for threshold in thresholds:
        previous_plane = plane.copy()
        tukey_roots = (1 - ((plane[:3] @ xyz + plane[3]) / threshold) ** 2).clip(min=0)
        if np.count_nonzero(tukey_roots) < min_count:
            return False
        inlier_weights = weights * tukey_roots**2
        mean = xyz @ inlier_weights / inlier_weights.sum()
        centered_xyz = xyz - mean[:, None]
        scatter_matrix = centered_xyz * inlier_weights @ centered_xyz.T
        adjugate = np.cross(scatter_matrix[[1, 2, 0]], scatter_matrix[[2, 0, 1]])
        normal = adjugate @ plane[:3]  # one step of inverse iteration
        length = np.copysign(np.linalg.norm(normal), normal[2])
        if abs(length) < 1e-9:
            return False
        plane[:3] = normal / length
        plane[3] = -plane[:3] @ mean
        change = abs(plane - previous_plane)
        if tolerance_range * change[:3].max() + change[3] < 1e-4 and threshold == thresholds[-1]:
            break
    return True
