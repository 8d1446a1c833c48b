"""Per-object random translation and rotation."""

from dataclasses import replace

import numpy as np

from lidarpan.augment.concatenation import concatenate_points
from lidarpan.augment.objects import (
    assign_points_to_objects,
    compute_outside_box_mask,
    find_objects,
    is_inside_region,
    move_boxes,
    select_collision_free_boxes,
    transform_object_points,
)
from lidarpan.structures import Sample, Taxonomy

_MAX_ATTEMPTS = 3
_MAX_STATIC_SPEED = 0.3
"""In meters per second."""


def perturb_objects(
    sample: Sample, taxonomy: Taxonomy, translation_std: float, max_rotation: float, rng: np.random.Generator
) -> Sample:
    """Translate each object of `sample` in x and y and rotate it about its center, unless it collides.

    Offsets are drawn from `rng`, with a standard deviation of `translation_std` meters and up to `max_rotation`
    radians. `taxonomy` defines the object classes.
    """
    objects = find_objects(sample, taxonomy)
    old_geometry = objects.boxes.geometry
    velocity = objects.boxes.velocity
    movable = (objects.label >= 0) & is_inside_region(sample.annotated_region, old_geometry)
    if velocity is not None and sample.points[:, 4].any():
        # A moving object has past-sweep points outside its box, which would not move with it.
        movable &= np.hypot(*velocity.T) < _MAX_STATIC_SPEED
    box_indices = np.flatnonzero(movable)
    candidates = np.repeat(old_geometry[box_indices, None], _MAX_ATTEMPTS, axis=1)
    candidates[..., :2] += rng.normal(0, translation_std, (len(box_indices), _MAX_ATTEMPTS, 2))
    candidates[..., 6] += rng.uniform(-max_rotation, max_rotation, (len(box_indices), _MAX_ATTEMPTS))
    new_geometry = old_geometry.copy()
    movable[box_indices] = (
        select_collision_free_boxes(
            new_geometry, box_indices, candidates, is_inside_region(sample.annotated_region, candidates)
        )
        >= 0
    )
    if not movable.any():
        return sample
    object_indices = assign_points_to_objects(sample, objects, taxonomy)
    point_indices = np.flatnonzero(object_indices >= 0)
    point_indices = point_indices[movable[object_indices[point_indices]]]
    moved_sample = sample.select_points(point_indices)
    transform_object_points(moved_sample.points, object_indices[point_indices], old_geometry, new_geometry)
    keep_mask = compute_outside_box_mask(sample.points, new_geometry[movable])
    keep_mask[point_indices] = False
    combined = concatenate_points((sample, keep_mask), (moved_sample, np.ones(len(point_indices), bool)))
    return combined if sample.boxes is None else replace(combined, boxes=move_boxes(sample.boxes, new_geometry))
