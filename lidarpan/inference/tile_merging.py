"""Merges the predictions of overlapping tiles into one for the whole cloud."""

import math
from dataclasses import replace

import numpy as np

from lidarpan.inference.preprocessing import compute_in_bounds_mask
from lidarpan.inference.tiling import Tile
from lidarpan.structures import IGNORE, Boxes, Prediction, Taxonomy
from lidarpan.structures.depth import DepthMaps

MAX_MAP_CELLS = 2**24
"""A merged map that would have more cells per layer gets coarser cells."""
_BOX_MARGIN = 1.0
"""Meters around a core in which its boxes are kept, since two tiles may each place a center in the other's core."""
_INSTANCE_MARGIN = 10.0
"""Meters around a core in which its instances are compared with those of neighboring tiles."""
_MAX_DUPLICATE_DISTANCE = 4.0


def _expand_bounds(bounds: list[tuple[float, float]], margin: float) -> list[tuple[float, float]]:
    return [(low - margin, high + margin) for low, high in bounds]


def _concatenate_boxes(boxes_per_tile: list[Boxes]) -> Boxes:
    arrays = {
        name: np.concatenate([getattr(boxes, name) for boxes in boxes_per_tile])
        for name, values in vars(boxes_per_tile[0]).items()
        if values is not None
    }
    return Boxes(**arrays)


def _find_duplicate_boxes(boxes: Boxes, tile_indices: np.ndarray) -> np.ndarray:
    """Return a mask of the `boxes`, sorted by score, whose center is inside a higher-scoring box of another tile."""
    from scipy.spatial import KDTree

    higher, lower = KDTree(boxes.center[:, :2]).query_pairs(_MAX_DUPLICATE_DISTANCE, output_type="ndarray").T
    offsets = (boxes.center[lower] - boxes.center[higher]) @ [1, 1j, 0] * np.exp(-1j * boxes.yaw[higher])
    is_inside = (abs(offsets.real) < boxes.size[higher, 0] / 2) & (abs(offsets.imag) < boxes.size[higher, 1] / 2)
    is_match = is_inside & (tile_indices[higher] != tile_indices[lower])
    is_duplicate = np.zeros(len(boxes), bool)
    for higher_index, lower_index in sorted(zip(higher[is_match], lower[is_match], strict=True)):
        is_duplicate[lower_index] |= not is_duplicate[higher_index]
    return is_duplicate


class TileMerger:
    """Accumulates tiles of a cloud with `point_count` points, whose cores span `extent` (x min, x max, y min, y max).

    A point, a box center and a map cell belong to the core that contains them. Each tile's instances get provisional
    ids, which are joined where two tiles group the same points.
    """

    def __init__(self, taxonomy: Taxonomy, point_count: int, extent: tuple[float, float, float, float]) -> None:
        self._result = Prediction(taxonomy)
        self._point_count = point_count
        self._extent = extent
        self._id_count = 0
        self._depth_distance = math.inf
        self._boxes: list[Boxes] = []
        self._box_ids: list[np.ndarray] = []
        self._overlaps: list[np.ndarray] = []
        """For each tile, (3, M) point indices, provisional ids and classes of instance points outside its core."""

    def add_tile(self, tile: Tile, prediction: Prediction) -> None:
        """Add the `prediction` for `tile.points`, which is in the tile's frame."""
        result = self._result
        instance = prediction.instance
        box_count = len(prediction.boxes or ())
        if prediction.boxes is not None:
            geometry = prediction.boxes.geometry + np.pad(tile.offset, (0, 4)).astype(np.float32)
            keep_mask = compute_in_bounds_mask(geometry, _expand_bounds(tile.core_bounds, _BOX_MARGIN))
            self._boxes.append(replace(prediction.boxes, geometry=geometry)[keep_mask])
            self._box_ids.append(np.flatnonzero(keep_mask) + 1 + self._id_count)
        if instance is not None:
            id_count = max(box_count, instance.max(initial=0))
            instance = np.where(instance > 0, instance + self._id_count, 0).astype(np.int32)
            self._record_overlap(tile, instance, prediction.semantic)
            self._id_count += int(id_count)
        point_values = {
            name: self._scatter_core_values(result.point_values.get(name), values, tile, np.nan)
            for name, values in prediction.point_values.items()
        }
        self._result = replace(
            self._paste_map(tile, prediction),
            semantic=self._scatter_core_values(result.semantic, prediction.semantic, tile, IGNORE),
            instance=self._scatter_core_values(result.instance, instance, tile, 0),
            probabilities=self._scatter_core_values(result.probabilities, prediction.probabilities, tile, 0),
            confidence=self._scatter_core_values(result.confidence, prediction.confidence, tile, 0),
            point_values=point_values,
        ).add_notices(*prediction.notices)
        if prediction.depth is not None:
            self._select_depth(tile, prediction.depth)

    def _select_depth(self, tile: Tile, depth: DepthMaps) -> None:
        """Keep the `depth` of the `tile` whose core is nearest to the cameras, as it has most of the points in view."""
        position = np.mean([camera.lidar_from_pixel[:2, 3] for camera in tile.cameras], axis=0) + tile.offset[:2]
        if (distance := math.dist(position, np.mean(tile.core_bounds, axis=1))) < self._depth_distance:
            self._depth_distance = distance
            self._result = replace(self._result, depth=depth)

    def _scatter_core_values[Values: np.ndarray | None](
        self, merged: np.ndarray | None, values: Values, tile: Tile, fill_value: float
    ) -> np.ndarray | Values:
        if values is None:
            return values
        if merged is None:
            merged = np.full((self._point_count, *values.shape[1:]), fill_value, values.dtype)
        merged[tile.indices[tile.is_core]] = values[tile.is_core]
        return merged

    def _record_overlap(self, tile: Tile, instance: np.ndarray, semantic: np.ndarray | None) -> None:
        indices = np.flatnonzero((instance > 0) & ~tile.is_core)
        xy = tile.points[indices, :2] + tile.offset[:2]
        indices = indices[compute_in_bounds_mask(xy, _expand_bounds(tile.core_bounds, _INSTANCE_MARGIN))]
        classes = np.zeros_like(indices) if semantic is None else semantic[indices]
        self._overlaps.append(np.array([tile.indices[indices], instance[indices], classes], np.int32))

    def _paste_map(self, tile: Tile, prediction: Prediction) -> Prediction:
        """Return the result with the map cells of the core of `tile` sampled from `prediction`."""
        result = self._result
        if prediction.bev is None or prediction.bev_extent is None:
            return result
        tile_low = np.array(prediction.bev_extent[::2]) + tile.offset[:2]
        tile_shape = np.array(prediction.bev.shape[:0:-1])
        tile_cell_size = np.subtract(prediction.bev_extent[1::2], prediction.bev_extent[::2]) / tile_shape
        low = np.array(self._extent[::2])
        size = self._extent[1::2] - low
        cell_size = tile_cell_size * math.ceil(math.sqrt((size / tile_cell_size).prod() / MAX_MAP_CELLS))
        shape = np.ceil(size / cell_size - 1e-3).astype(int)
        bev = np.zeros((len(prediction.bev), shape[1], shape[0]), np.float32) if result.bev is None else result.bev
        merged_cells = []
        tile_cells = []
        for axis in (1, 0):
            centers = low[axis] + (np.arange(shape[axis]) + 0.5) * cell_size[axis]
            cells = np.flatnonzero(compute_in_bounds_mask(centers[:, None], [tile.core_bounds[axis]]))
            merged_cells.append(cells)
            tile_cells.append(((centers[cells] - tile_low[axis]) // tile_cell_size[axis]).astype(int))
        bev[:, merged_cells[0][:, None], merged_cells[1]] = prediction.bev[:, tile_cells[0][:, None], tile_cells[1]]
        high = low + shape * cell_size
        return replace(result, bev=bev, bev_extent=(float(low[0]), float(high[0]), float(low[1]), float(high[1])))

    def build_prediction(self) -> Prediction:
        """Return the merged prediction, in the cloud's frame."""
        boxes = None
        box_ids = np.zeros(0, np.intp)
        if self._boxes:
            boxes = _concatenate_boxes(self._boxes)
            assert boxes.score is not None
            order = np.argsort(-boxes.score, kind="stable")
            tile_indices = np.repeat(np.arange(len(self._boxes)), [len(tile_boxes) for tile_boxes in self._boxes])
            order = order[~_find_duplicate_boxes(boxes[order], tile_indices[order])]
            boxes = boxes[order]
            box_ids = np.concatenate(self._box_ids)[order]
        instance = self._result.instance
        if instance is not None:
            instance = self._compute_final_ids(instance, box_ids)[instance]
        return replace(self._result, boxes=boxes, instance=instance)

    def _compute_final_ids(self, instance: np.ndarray, box_ids: np.ndarray) -> np.ndarray:
        """Map provisional ids to final ones: k for box k - 1, whose provisional id is in `box_ids`, then the rest."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        id_count = self._id_count + 1
        point_counts = np.bincount(instance, minlength=id_count)
        is_used = point_counts > 0
        is_used[box_ids] = True
        point_indices, neighbor_ids, classes = np.concatenate(self._overlaps, axis=1)
        core_ids = instance[point_indices]
        is_vote = (core_ids > 0) & is_used[neighbor_ids]
        if self._result.semantic is not None:
            is_vote &= self._result.semantic[point_indices] == classes
        pairs, votes = np.unique([neighbor_ids[is_vote], core_ids[is_vote]], axis=1, return_counts=True)
        edges = pairs[:, 2 * votes > point_counts[pairs[1]]]
        graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(id_count, id_count))
        component_count, components = connected_components(graph, directed=False)

        box_numbers = np.arange(1, len(box_ids) + 1)
        component_ids = np.zeros(component_count, np.int32)
        boxed_components, best_boxes = np.unique(components[box_ids], return_index=True)
        component_ids[boxed_components] = box_numbers[best_boxes]
        other_components = np.setdiff1d(components[1:][is_used[1:]], boxed_components)
        component_ids[other_components] = len(box_ids) + 1 + np.arange(len(other_components))
        final_ids = component_ids[components]
        final_ids[box_ids] = box_numbers
        return final_ids
