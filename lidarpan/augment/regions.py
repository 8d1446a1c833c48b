"""Unsupervised regions of a scan, and the keypoints that pre-training samples from them."""

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from lidarpan.config import Settings
from lidarpan.structures import IGNORE, Grid
from lidarpan.structures.keypoints import Keypoints

_VOXEL_SIZE = 0.3
"""One point represents each voxel of this size in meters, which bounds the cost and evens out the density."""
_GROUND_CELL_SIZE = 1.0
_GROUND_SEARCH_CELLS = 3
_MAX_GROUND_SLOPE = 0.1


class RegionSettings(Settings):
    """How regions are found and keypoints are sampled. Lengths are in meters."""

    ground_margin: PositiveFloat = 0.25
    """Points up to this height above the local ground belong to no region."""
    cluster_radius: float = Field(default=0.75, gt=0, le=2)
    min_points: PositiveInt = 5
    """With `cluster_radius`, the parameters of DBSCAN."""
    max_length: PositiveFloat = 15
    max_height: PositiveFloat = 4.5
    """Clusters that are longer, or whose top is higher above the ground, are not regions."""
    region_keypoints: int = Field(default=1024, ge=1, le=4096)
    background_keypoints: int = Field(default=1024, ge=0, le=4096)
    """The maximum number of keypoints per frame inside regions, and outside them."""


def compute_heights_above_ground(xyz: np.ndarray) -> np.ndarray:
    """Return the (N,) heights in meters of (N, 3) `xyz`, N > 0, above the local ground.

    The ground of a cell is the highest surface with a bounded slope that is below all points of the nearby cells.
    """
    from scipy.ndimage import grey_erosion

    cells = np.floor(xyz[:, :2] / _GROUND_CELL_SIZE).astype(np.int64)
    cells -= cells.min(0)
    ground_z = np.full(cells.max(0) + 1, np.inf, xyz.dtype)
    np.minimum.at(ground_z, tuple(cells.T), xyz[:, 2])
    rise = _MAX_GROUND_SLOPE * _GROUND_CELL_SIZE * np.abs(np.arange(-_GROUND_SEARCH_CELLS, _GROUND_SEARCH_CELLS + 1))
    for structure in (-rise[:, None], -rise[None]):
        ground_z = grey_erosion(ground_z, structure=structure, mode="constant", cval=np.inf)
    return xyz[:, 2] - ground_z[tuple(cells.T)]


def cluster_with_dbscan(xyz: np.ndarray, point_counts: np.ndarray, radius: float, min_points: int) -> np.ndarray:
    """Return the (N,) cluster id, below N, of each of (N, 3) `xyz`, or -1 for noise.

    Each position stands for its entry of (N,) `point_counts`. It is a core point if `min_points` points are within
    `radius` meters of it, including its own.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    count = len(xyz)
    pairs = KDTree(xyz).query_pairs(radius, output_type="ndarray").T
    neighbor_counts = np.bincount(pairs.ravel(), point_counts[pairs[::-1].ravel()], count)
    is_core = point_counts + neighbor_counts >= min_points
    is_core_pair = is_core[pairs].all(0)
    graph = coo_array((np.ones(is_core_pair.sum(), bool), pairs[:, is_core_pair]), shape=(count, count))
    core_ids = np.where(is_core, connected_components(graph, directed=False)[1], IGNORE).astype(np.int64)
    cluster_ids = core_ids.copy()
    border_pairs = pairs[:, ~is_core_pair]
    np.maximum.at(cluster_ids, border_pairs.ravel(), core_ids[border_pairs[::-1].ravel()])
    return cluster_ids


def find_regions(xyz: np.ndarray, point_counts: np.ndarray, settings: RegionSettings) -> np.ndarray:
    """Return the (N,) region id of each of (N, 3) `xyz`, or -1: a cluster above the ground that `settings` admits.

    Each position stands for its entry of (N,) `point_counts`.
    """
    region_ids = np.full(len(xyz), IGNORE)
    heights = compute_heights_above_ground(xyz) if len(xyz) else np.zeros(0)
    indices = np.flatnonzero(heights > settings.ground_margin)
    if not len(indices):
        return region_ids
    cluster_ids = cluster_with_dbscan(xyz[indices], point_counts[indices], settings.cluster_radius, settings.min_points)
    # Extents along 8 directions give a cluster's length to within 2% at any heading.
    angles = np.arange(16) * np.pi / 8
    values = np.column_stack([xyz[indices, :2] @ [np.cos(angles), np.sin(angles)], heights[indices]])
    order = cluster_ids.argsort()
    unique_ids, start_indices = np.unique(cluster_ids[order], return_index=True)
    maxima = np.maximum.reduceat(values[order], start_indices)
    lengths = (maxima[:, :8] + maxima[:, 8:16]).max(1)
    admitted_ids = unique_ids[(lengths <= settings.max_length) & (maxima[:, 16] <= settings.max_height)]
    region_ids[indices] = np.where(np.isin(cluster_ids, admitted_ids), cluster_ids, IGNORE)
    return region_ids


def sample_keypoints(points: np.ndarray, grid: Grid, settings: RegionSettings, rng: np.random.Generator) -> Keypoints:
    """Draw with `rng` the keypoints that `settings` specifies from the finite (N, 3+) `points` over `grid`."""
    xyz = points[:, :3]
    xyz = xyz[((xyz[:, :2] >= grid.low[:2]) & (xyz[:, :2] < grid.high[:2])).all(1)]
    voxel_keys = np.floor(xyz / _VOXEL_SIZE).astype(np.int64) @ [1 << 42, 1 << 21, 1]
    _, first_indices, point_counts = np.unique(voxel_keys, return_index=True, return_counts=True)
    xyz = xyz[first_indices]
    region_ids = find_regions(xyz, point_counts, settings)
    region_indices = rng.permutation(np.flatnonzero(region_ids >= 0))[: settings.region_keypoints]
    background_indices = rng.permutation(np.flatnonzero(region_ids < 0))[: settings.background_keypoints]
    compact_ids = np.unique(region_ids[region_indices], return_inverse=True)[1]
    return Keypoints(
        xyz[np.append(region_indices, background_indices)],
        np.append(compact_ids, np.full(len(background_indices), IGNORE)).astype(np.int64),
    )
