"""The GT sampling database: objects cropped from training frames, for pasting into other frames."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lidarpan.augment.ground_height import compute_z_ranges, estimate_ground_heights
from lidarpan.augment.objects import BOX_MARGIN, GROUND_LAYER_HEIGHT, Objects, assign_points_to_objects, find_objects
from lidarpan.structures import IGNORE, Sample, Taxonomy
from lidarpan_ops.cpu.boxes import find_containing_boxes


@dataclass(frozen=True)
class ObjectDatabase:
    """Object crops as arrays that can be memory-mapped. Objects are sorted by `label` and keep their original poses."""

    label: np.ndarray
    """(M,) indices into the taxonomy's `labels`."""
    box_label: np.ndarray
    """(M,) indices into the taxonomy's `box_classes`; -1 for a box that was fitted to instance points."""
    geometry: np.ndarray
    """(M, 7) boxes whose bottom face is at ground height."""
    velocity: np.ndarray
    starts: np.ndarray
    """(M + 1,) object i has the rows from starts[i] to starts[i + 1] of `points` and `semantic`."""
    points: np.ndarray
    semantic: np.ndarray

    @classmethod
    def from_samples(cls, samples: Iterable[Sample], taxonomy: Taxonomy, min_points: int, max_per_class: int) -> Self:
        """Collect from `samples` the first `max_per_class` objects of each class of `taxonomy`.

        An object needs at least `min_points` points in the newest sweep.
        """
        entries: list[tuple[int, int, np.ndarray, np.ndarray, np.ndarray, np.ndarray]] = []
        class_counts = np.zeros(len(taxonomy.labels), int)
        for sample in samples:
            objects = find_objects(sample, taxonomy)
            selected_indices = np.flatnonzero((objects.label >= 0) & (class_counts[objects.label] < max_per_class))
            if not len(selected_indices):
                continue
            object_indices = assign_points_to_objects(sample, objects, taxonomy)
            point_counts = np.bincount(object_indices[sample.points[:, 4] == 0] + 1, minlength=len(objects.label) + 1)[
                1:
            ]
            boxes = objects.boxes
            geometry = boxes.geometry if sample.boxes is not None else _extend_boxes_to_ground(sample, boxes.geometry)
            velocity = np.full((len(boxes), 2), np.nan) if boxes.velocity is None else boxes.velocity
            for index in selected_indices.tolist():
                label = objects.label[index]
                if (
                    point_counts[index] >= min_points
                    and class_counts[label] < max_per_class
                    and np.isfinite(geometry[index]).all()
                ):
                    class_counts[label] += 1
                    crop = _crop_object(sample, objects, object_indices, index)
                    entries.append((label, boxes.label[index], geometry[index], velocity[index], *crop))
            class_names = taxonomy.things if sample.boxes is None else taxonomy.box_classes
            if all(class_counts[taxonomy.labels.index(name)] >= max_per_class for name in class_names):
                break
        entries.sort(key=lambda entry: entry[0])
        labels, box_labels, geometries, velocities, points, semantics = (
            [entry[column] for entry in entries] for column in range(6)
        )
        return cls(
            np.array(labels, np.int64),
            np.array(box_labels, np.int64),
            np.array(geometries, np.float32).reshape(-1, 7),
            np.array(velocities, np.float32).reshape(-1, 2),
            np.cumsum([0, *map(np.size, semantics)]),
            np.concatenate(points) if points else np.zeros((0, 5), np.float32),
            np.concatenate([np.zeros(0, np.int32), *semantics]),
        )


def _extend_boxes_to_ground(sample: Sample, fitted_boxes: np.ndarray) -> np.ndarray:
    """Extend (M, 7) `fitted_boxes` down to the ground, since an object's base may be occluded.

    NaN if no ground is observed.
    """
    top = fitted_boxes[:, 2] + fitted_boxes[:, 5] / 2
    bottom = np.minimum(
        estimate_ground_heights(compute_z_ranges(sample.points), fitted_boxes)[0], top - fitted_boxes[:, 5]
    )
    extended_boxes = fitted_boxes.copy()
    extended_boxes[:, 2] = (top + bottom) / 2
    extended_boxes[:, 5] = top - bottom
    return extended_boxes


def _crop_object(
    sample: Sample, objects: Objects, object_indices: np.ndarray, index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the points of object `index` and their labels, which come from its box if `sample` has no point labels."""
    box = objects.boxes[index : index + 1]
    point_mask = object_indices == index
    time_lag = sample.points[:, 4]
    min_z = box.center[0, 2] - box.size[0, 2] / 2 + GROUND_LAYER_HEIGHT
    if box.velocity is not None and np.hypot(*box.velocity[0]) * time_lag.max() > BOX_MARGIN:
        # Include a moving object's points from past sweeps, from which a model estimates its velocity.
        past_indices = np.flatnonzero(time_lag > 0)
        compensated_points = sample.points.take(past_indices, axis=0)
        compensated_points[:, :2] += compensated_points[:, 4:5] * box.velocity
        point_mask[past_indices] = (find_containing_boxes(compensated_points, box.geometry, BOX_MARGIN) == 0) & (
            compensated_points[:, 2] > min_z
        )
    crop = replace(sample, instance=None).select_points(np.flatnonzero(point_mask))
    if crop.semantic is not None:
        return crop.points, crop.semantic
    is_confident = (crop.points[:, 4] == 0) & (crop.points[:, 2] > min_z)
    return crop.points, np.where(is_confident, objects.label[index], IGNORE).astype(np.int32)
