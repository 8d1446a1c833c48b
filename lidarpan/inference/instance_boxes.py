"""Fits boxes to large, confident instances. All geometry is in the model's frame. Importing it loads only NumPy."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lidarpan.geometry import box_direction

MIN_PROBABILITY = 0.8
"""Of the instance's class, averaged over its points."""
SCORE_FACTOR = 0.5
"""A fitted box's score is this times that probability, so it ranks below confident detections."""
MIN_SIZE = (3.0, 0.5, 1.0)
MAX_SIZE = (20.0, 3.6, 4.6)
"""Length, width and height of the points in meters. A thinner instance is indistinguishable from a wall."""
CONTEXT_MARGINS = (1.0, 0.3, 0.5)
MAX_CONTEXT_FRACTION = 0.05
"""An instance is part of a larger structure if stuff points within these margins, in meters along its axes, number more
than this fraction of its points."""
GROUND_CLEARANCE = 0.5
"""In meters above the instance's lowest point. Lower stuff points may be ground."""
MAX_OVERLAP_IOU = 0.05
MIN_WEAK_SCORE = 0.1
"""A weak detection scores at least this, and less than the fusion's `min_score`."""
MIN_COVERED_FRACTION = 0.8
"""A weak detection becomes an instance's box if it holds this fraction of its points."""
MIN_DUPLICATE_IOU = 0.3
MAX_SEARCH_POINTS = 400
_SEARCH_YAWS = np.radians(np.arange(-45, 45, 1.5))
_SEARCH_AXES = np.exp(1j * (_SEARCH_YAWS + np.array([[0], [np.pi / 2]]))).view(np.float64).reshape(-1, 2)
"""Unit vectors: the x axis of each of `_SEARCH_YAWS`, then the y axis of each."""
_EXTENT_QUANTILES = np.array([0.005, 0.995])


def _subsample_points(points: np.ndarray) -> np.ndarray:
    return points[:: len(points) // MAX_SEARCH_POINTS + 1]


def _estimate_yaw(xy: np.ndarray) -> float:
    """Return the yaw of the long axis, within ±π/2, of the rectangle whose edges are closest to (N, 2) `xy`.

    The minimum-area rectangle is not used, as for the two visible sides of a vehicle it may follow the diagonal.
    """
    coordinates = _subsample_points(xy) @ _SEARCH_AXES.T
    low = coordinates.min(axis=0)
    high = coordinates.max(axis=0)
    edge_distances = np.minimum(coordinates - low, high - coordinates).reshape(-1, 2, len(_SEARCH_YAWS))
    best_index = np.minimum(edge_distances[:, 0], edge_distances[:, 1]).sum(axis=0).argmin()
    yaw = _SEARCH_YAWS[best_index] + np.pi / 2 * (high - low).reshape(2, -1)[:, best_index].argmax()
    return float((yaw + np.pi / 2) % np.pi - np.pi / 2)


class _Extent(NamedTuple):
    """The (3,) bounds of an instance along its own axes."""

    yaw: float
    box_from_model: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def from_points(cls, xyz: np.ndarray) -> "_Extent":
        yaw = _estimate_yaw(xyz[:, :2])
        box_from_model = np.array([[np.cos(yaw), np.sin(yaw), 0], [-np.sin(yaw), np.cos(yaw), 0], [0, 0, 1]])
        indices = np.arange(len(xyz))
        quantile_indices = _EXTENT_QUANTILES * indices[-1]  # `np.quantile` takes several times as long
        low, high = np.array([np.interp(quantile_indices, indices, row) for row in np.sort(box_from_model @ xyz.T)]).T
        return cls(yaw, box_from_model, low, high)

    def has_vehicle_size(self) -> bool:
        size = self.high - self.low
        return bool(((size >= MIN_SIZE) & (size <= MAX_SIZE)).all())

    def contains_sensor(self) -> bool:
        return bool((self.low[:2] < 0).all() and (self.high[:2] > 0).all())

    def count_adjacent_points(self, xyz: np.ndarray) -> int:
        local_xyz = xyz @ self.box_from_model.T
        low = np.append((self.low - CONTEXT_MARGINS)[:2], self.low[2] + GROUND_CLEARANCE)
        return int(((local_xyz > low) & (local_xyz < self.high + CONTEXT_MARGINS)).all(axis=1).sum())

    def to_geometry(self, ground_z: float) -> np.ndarray:
        """Return the (1, 7) box, extended to `ground_z` if that is just below it, and to a vehicle's width on the side
        that faces away from the sensor.
        """
        low = self.low.copy()
        high = self.high.copy()
        if 0 < low[2] - ground_z < 2 * GROUND_CLEARANCE:
            low[2] = ground_z
        width = max(high[1] - low[1], np.clip(0.8 * (high[2] - low[2]), 1.7, 2.5))
        if low[1] + high[1] > 0:
            high[1] = low[1] + width
        else:
            low[1] = high[1] - width
        return np.array([[*((low + high) / 2 @ self.box_from_model), *(high - low), self.yaw]], np.float32)


def _orient_box(geometry: np.ndarray, xyz: np.ndarray, layers: box_direction.Layers) -> np.ndarray:
    """Return the (1, 7) box `geometry`, facing the end at which `layers` find the front of its (P, 3) points `xyz`."""
    steps = np.arange(box_direction.POINTS_PER_BOX)
    indices = box_direction.select_box_points(np.zeros(1, int), np.array([len(xyz)]), steps)
    yaw = box_direction.correct_yaws(xyz[indices], geometry, len(xyz), layers, np, prior_logit=0)
    return np.column_stack([geometry[:, :6], yaw])


def _find_covering_box(geometry: np.ndarray, xyz: np.ndarray) -> np.ndarray:
    """Return the first of the (K, 7) boxes `geometry` that covers the (P, 3) points `xyz`, as (1, 7), or (0, 7)."""
    subsample = _subsample_points(xyz)
    local_xyz = box_direction.rotate_into_boxes(subsample - geometry[:, None, :3], geometry[:, 6], np)
    is_inside = (abs(local_xyz) <= geometry[:, None, 3:6] / 2 + box_direction.BOX_MARGIN).all(axis=2)
    return geometry[is_inside.mean(axis=1) >= MIN_COVERED_FRACTION][:1]


class FittedBox(NamedTuple):
    geometry: np.ndarray
    """(1, 7)."""
    label: int
    score: float
    point_indices: np.ndarray

    def insert_instance(self, instance: np.ndarray, box_scores: np.ndarray) -> tuple[int, np.ndarray]:
        """Return this box's index among the descending `box_scores`, and (N,) `instance` renumbered for it."""
        index = int((box_scores >= np.float32(self.score)).sum())
        instance = instance + ((instance > index) & (instance < instance[self.point_indices[0]]))
        instance[self.point_indices] = index + 1
        return index, instance


class BoxFitter(NamedTuple):
    """A model's settings for fitting, and callbacks that read a scan's values, which may be on a device."""

    class_names: Sequence[str]
    thing_count: int
    box_names: Sequence[str]
    sensor_height: float
    min_points: int
    fusion_min_score: float
    direction_layers: box_direction.Layers
    """The model's direction classifier. If empty, a box takes the direction that is closer to +x."""
    read_xyz: Callable[[np.ndarray], np.ndarray]
    """Maps (P,) point indices to (P, 3) positions."""
    read_mean_probability: Callable[[np.ndarray, int], float]
    """Maps (P,) point indices and a class index to the mean probability."""
    read_detections: Callable[[], tuple[np.ndarray, np.ndarray, np.ndarray]]
    """Returns the (K, 7) geometry, (K,) labels and descending (K,) scores of all boxes, weak ones included."""
    compute_iou: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """Maps (N, 7) and (M, 7) boxes to their (N, M) BEV IoU."""
    compute_ego_mask: Callable[[np.ndarray], np.ndarray]
    """Maps (K, 7) boxes to a (K,) mask of those on the ego vehicle."""

    def _fit_geometry(self, extent: _Extent, xyz: np.ndarray, semantic: np.ndarray) -> np.ndarray:
        """Return the (1, 7) box of the points `xyz` with `extent`, or (0, 7) unless they are a detached vehicle."""
        if extent.has_vehicle_size():
            stuff_xyz = self.read_xyz(np.flatnonzero(semantic >= self.thing_count))
            if extent.count_adjacent_points(stuff_xyz) <= MAX_CONTEXT_FRACTION * len(xyz):
                geometry = extent.to_geometry(-self.sensor_height)
                return _orient_box(geometry, xyz, self.direction_layers) if self.direction_layers else geometry
        return np.zeros((0, 7), np.float32)

    def remove_duplicates(
        self, box: FittedBox, geometry: np.ndarray, scores: np.ndarray, instance: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a (K,) mask of the boxes with `geometry` and `scores` that `box` does not replace, and (N,) `instance`
        renumbered for them. Only boxes below `fusion_min_score` are replaced, which have no points.
        """
        is_duplicate = (scores < self.fusion_min_score) & (
            self.compute_iou(box.geometry, geometry)[0] > MIN_DUPLICATE_IOU
        )
        if duplicate_count := int(is_duplicate.sum()):
            instance = np.where(instance > len(scores), instance - duplicate_count, instance)
        return ~is_duplicate, instance

    def fit_boxes(
        self, semantic: np.ndarray, instance: np.ndarray, box_count: int, min_score: float
    ) -> Iterator[FittedBox]:
        """Yield a box of at least `min_score` for each large, confident instance without one, largest first.

        It is a weak detection that covers the instance, or else is fitted to its points if they have a vehicle's size.
        `semantic` and `instance` are (N,) labels, and the instances up to `box_count` have boxes.
        """
        unboxed_indices = (instance > box_count).nonzero()[0]
        unboxed_ids = instance[unboxed_indices]
        point_counts = np.bincount(unboxed_ids)
        instance_ids = np.flatnonzero(point_counts >= self.min_points)
        if not len(instance_ids):
            return
        detected_geometry, detected_labels, detected_scores = self.read_detections()
        occupied = detected_geometry[detected_scores >= self.fusion_min_score]
        is_weak = (detected_scores >= MIN_WEAK_SCORE) & (detected_scores < self.fusion_min_score)
        for instance_id in instance_ids[np.argsort(-point_counts[instance_ids], kind="stable")]:
            indices = unboxed_indices[unboxed_ids == instance_id]
            class_index = int(semantic[indices[0]])
            class_name = self.class_names[class_index]
            probability = self.read_mean_probability(indices, class_index)
            score = max(SCORE_FACTOR * probability, self.fusion_min_score)
            if class_name not in self.box_names or probability < MIN_PROBABILITY or score < min_score:
                continue
            label = self.box_names.index(class_name)
            xyz = self.read_xyz(indices)
            extent = _Extent.from_points(xyz)
            if extent.contains_sensor():
                continue
            geometry = _find_covering_box(detected_geometry[is_weak & (detected_labels == label)], xyz)
            if not len(geometry):
                geometry = self._fit_geometry(extent, xyz, semantic)
            if not len(geometry) or self.compute_ego_mask(geometry).any():
                continue
            if not (self.compute_iou(geometry, occupied) > MAX_OVERLAP_IOU).any():
                occupied = np.vstack([occupied, geometry])
                yield FittedBox(geometry, label, score, indices)
