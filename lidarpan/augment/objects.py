"""Object extraction from boxes or instance labels, with collision tests and per-object transforms."""

import math
from dataclasses import dataclass

import numpy as np

from lidarpan.structures import IGNORE, Boxes, Raster, Sample, Taxonomy
from lidarpan_ops.cpu.boxes import compute_bev_overlap, find_containing_boxes
from lidarpan_ops.jit import jit

BOX_MARGIN = 0.1
"""In meters. Points within this distance of a box belong to it. Also the minimum gap between placed boxes."""
GROUND_LAYER_HEIGHT = 0.15
"""In meters. Points within this distance of the bottom of a box may be ground."""


@dataclass(frozen=True)
class Objects:
    """The boxes and class labels of the objects in a sample."""

    boxes: Boxes
    """The annotated boxes, or if there are none, boxes fitted to the instances, with label -1."""
    label: np.ndarray
    """(M,) indices into the taxonomy's `labels`, or -1."""


@jit()
def _fit_boxes(points: np.ndarray, object_indices: np.ndarray, object_count: int) -> np.ndarray:
    """Fit (`object_count`, 7) boxes to the `points` of each object, with the minimum perimeter among 12 yaw angles."""
    boxes = np.full((object_count, 7), np.inf, np.float32)
    for step in range(12):
        yaw = step * math.pi / 24
        cos = math.cos(yaw)
        sin = math.sin(yaw)
        low = np.full((object_count, 3), np.inf)
        high = np.full((object_count, 3), -np.inf)
        for point_index in range(len(points)):
            x = points[point_index, 0]
            y = points[point_index, 1]
            index = object_indices[point_index]
            for axis, value in enumerate((x * cos + y * sin, y * cos - x * sin, np.float64(points[point_index, 2]))):
                low[index, axis] = min(low[index, axis], value)
                high[index, axis] = max(high[index, axis], value)
        for index in range(object_count):
            box = boxes[index]
            half_perimeter = high[index, 0] - low[index, 0] + high[index, 1] - low[index, 1]
            if half_perimeter + 2 * BOX_MARGIN < box[3] + box[4]:
                for axis in range(3):
                    box[axis] = (low[index, axis] + high[index, axis]) / 2
                    box[3 + axis] = high[index, axis] - low[index, axis] + BOX_MARGIN
                box[0], box[1], box[6] = box[0] * cos - box[1] * sin, box[0] * sin + box[1] * cos, yaw
    return boxes


def _compact_instance_ids(instance: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the indices of points with an `instance` ID, those IDs renumbered from 0, and the instance count."""
    point_indices = np.flatnonzero(instance > 0)
    instance_ids = np.unique(instance[point_indices])
    return point_indices, np.searchsorted(instance_ids, instance[point_indices]), len(instance_ids)


def _compute_majority_vote(group_indices: np.ndarray, group_count: int, votes: np.ndarray) -> np.ndarray:
    """Return the (`group_count`,) most frequent value of `votes` in each group. Votes are >= -1."""
    value_count = int(votes.max(initial=0)) + 2
    return (
        np.bincount(group_indices * value_count + votes + 1, minlength=group_count * value_count)
        .reshape(group_count, value_count)
        .argmax(1)
        - 1
    )


def find_objects(sample: Sample, taxonomy: Taxonomy) -> Objects:
    """Return the objects of `sample`, from its boxes or else its instance labels, with label indices into
    `taxonomy`.
    """
    if sample.boxes is not None:
        labels = np.array([*map(taxonomy.labels.index, taxonomy.box_classes), IGNORE])
        return Objects(sample.boxes, labels[sample.boxes.label])
    if sample.instance is None or sample.semantic is None:
        return Objects(Boxes(np.zeros((0, 7), np.float32), np.zeros(0, np.int64)), np.zeros(0, np.int64))
    point_indices, group_indices, instance_count = _compact_instance_ids(sample.instance)
    geometry = _fit_boxes(sample.points.take(point_indices, axis=0), group_indices, instance_count)
    return Objects(
        Boxes(geometry, np.full(instance_count, IGNORE)),
        _compute_majority_vote(group_indices, instance_count, sample.semantic[point_indices]),
    )


def assign_points_to_objects(sample: Sample, objects: Objects, taxonomy: Taxonomy) -> np.ndarray:
    """Return the (N,) index into `objects` of each point of `sample`, or -1.

    Point labels, interpreted with `taxonomy`, take precedence over box membership.
    """
    object_indices = find_containing_boxes(sample.points, objects.boxes.geometry, BOX_MARGIN)
    if sample.semantic is not None:
        may_be_thing = np.append(
            taxonomy.build_membership_matrix(taxonomy.labels)[:, : len(taxonomy.things)].any(axis=1), True
        )
        inside_indices = np.flatnonzero(object_indices >= 0)
        object_indices[inside_indices[~may_be_thing[sample.semantic[inside_indices]]]] = -1
    if sample.instance is not None and len(objects.boxes):
        point_indices, group_indices, instance_count = _compact_instance_ids(sample.instance)
        object_indices[point_indices] = (
            group_indices
            if sample.boxes is None
            else _compute_majority_vote(group_indices, instance_count, object_indices[point_indices])[group_indices]
        )
    return object_indices


def compute_nonempty_box_mask(geometry: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return an (M,) mask of the boxes in (M, 7) `geometry` that contain at least one of (N, 3+) `points`.

    A point is assigned only to the first box that contains it, so the remaining boxes are tested again.
    """
    is_nonempty = np.zeros(len(geometry), bool)
    while len(points) and len(remaining_indices := np.flatnonzero(~is_nonempty)):
        box_indices = find_containing_boxes(points, geometry[remaining_indices], 0.0)
        inside_indices = np.flatnonzero(box_indices >= 0)
        is_nonempty[remaining_indices[box_indices[inside_indices]]] = True
        points = points.take(inside_indices, axis=0)
    return is_nonempty


def is_inside_region(region: Raster | None, geometry: np.ndarray) -> np.ndarray:
    """Return a (...,) mask of the boxes in (..., 7) `geometry` with all corners in the annotated `region` (None:
    everywhere).
    """
    if region is None:
        return np.ones(geometry.shape[:-1], bool)
    flat_geometry = geometry.reshape(-1, 7)
    corners = Boxes(flat_geometry, np.zeros(len(flat_geometry), np.int64)).compute_bev_corners().reshape(-1, 2)
    return (region.sample_values(corners)[0] == 1).reshape(-1, 4).all(axis=1).reshape(geometry.shape[:-1])


@jit()
def select_collision_free_boxes(
    boxes: np.ndarray, box_indices: np.ndarray, candidates: np.ndarray, allowed_mask: np.ndarray
) -> np.ndarray:
    """Set each of the K `box_indices` of (M, 7) `boxes`, in place, to the first of its (K, T, 7) `candidates` that
    collides with no other box.

    Only candidates in the (K, T) `allowed_mask` are tried. Returns the (K,) selected candidate indices, -1 where the
    box is unchanged.
    """
    selected_attempts = np.full(len(box_indices), -1)
    padded_box = np.empty(7, np.float32)
    for index in range(len(box_indices)):
        for attempt in range(candidates.shape[1]):
            is_free = allowed_mask[index, attempt]
            for column in range(7):
                padded_box[column] = candidates[index, attempt, column] + 2 * BOX_MARGIN * (3 <= column < 5)
            for other_index in range(len(boxes) if is_free else 0):
                is_free = is_free and (
                    other_index == box_indices[index] or compute_bev_overlap(padded_box, boxes[other_index]) == 0
                )
            if is_free:
                selected_attempts[index] = attempt
                for column in range(7):
                    boxes[box_indices[index], column] = candidates[index, attempt, column]
                break
    return selected_attempts


@jit()
def transform_object_points(
    points: np.ndarray, object_indices: np.ndarray, old_geometry: np.ndarray, new_geometry: np.ndarray
) -> None:
    """Move (N, 3+) `points` in place with their boxes, from (M, 7) `old_geometry` to `new_geometry`.

    `object_indices` is the (N,) box index of each point.
    """
    rotations = np.empty((len(old_geometry), 2))
    for index in range(len(old_geometry)):
        yaw_delta = new_geometry[index, 6] - old_geometry[index, 6]
        rotations[index, 0] = math.cos(yaw_delta)
        rotations[index, 1] = math.sin(yaw_delta)
    for point_index in range(len(points)):
        index = object_indices[point_index]
        x = points[point_index, 0] - old_geometry[index, 0]
        y = points[point_index, 1] - old_geometry[index, 1]
        cos = rotations[index, 0]
        sin = rotations[index, 1]
        points[point_index, 0] = new_geometry[index, 0] + x * cos - y * sin
        points[point_index, 1] = new_geometry[index, 1] + x * sin + y * cos
        points[point_index, 2] += new_geometry[index, 2] - old_geometry[index, 2]


def move_boxes(boxes: Boxes, geometry: np.ndarray) -> Boxes:
    """Return `boxes` with the new (M, 7) `geometry`, yaw wrapped to [-π, π] and velocities rotated by the yaw
    change.
    """
    velocity = boxes.velocity
    if velocity is not None:
        rotated_velocity = (velocity[:, 0] + 1j * velocity[:, 1]) * np.exp(1j * (geometry[:, 6] - boxes.yaw))
        velocity = np.column_stack([rotated_velocity.real, rotated_velocity.imag]).astype(np.float32)
    wrapped_geometry = geometry.copy()
    wrapped_geometry[:, 6] -= math.tau * np.round(geometry[:, 6] / math.tau)
    return Boxes(wrapped_geometry, boxes.label, boxes.score, velocity, boxes.track)


def compute_outside_box_mask(points: np.ndarray, geometry: np.ndarray) -> np.ndarray:
    """Return an (N,) mask of the `points` outside all boxes of (M, 7) `geometry`. A box's ground layer counts as
    outside.
    """
    raised_geometry = geometry + np.array([0, 0, GROUND_LAYER_HEIGHT / 2, 0, 0, -GROUND_LAYER_HEIGHT, 0], np.float32)
    return find_containing_boxes(points, raised_geometry, 0.0) < 0
