"""GT sampling: paste objects from a database into a sample."""

from dataclasses import replace

import numpy as np

from lidarpan.augment.concatenation import concatenate_boxes, concatenate_points
from lidarpan.augment.database import ObjectDatabase
from lidarpan.augment.ground_height import compute_z_ranges, estimate_ground_heights
from lidarpan.augment.objects import (
    compute_outside_box_mask,
    find_objects,
    is_inside_region,
    move_boxes,
    select_collision_free_boxes,
    transform_object_points,
)
from lidarpan.structures import Boxes, Sample, Taxonomy

_MAX_ATTEMPTS = 6
_MIN_FRAME_POINTS = 3
"""Fewer points span no surface, so the frame has no scene in which to place objects."""
_MAX_HEIGHT_OFFSET = 0.8
"""In meters. A surface farther than this from an object's original ground height is rejected as a roof or a pit."""


def _sample_database_indices(
    database: ObjectDatabase, missing_counts: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw up to `missing_counts` indices into `database` for each label, shuffled so no class is placed first."""
    bounds = np.searchsorted(database.label, np.arange(len(missing_counts) + 1))
    labels = np.repeat(np.arange(len(missing_counts)), np.maximum(missing_counts, 0) * (np.diff(bounds) > 0))
    return rng.permutation(rng.integers(bounds[labels], bounds[labels + 1]))


def _generate_candidates(
    source_geometry: np.ndarray, rotations: np.ndarray, z_ranges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return (K, T, 7) boxes rotated about the sensor, and a (K, T) mask of those that stand on free ground.

    The rotation preserves an object's range and viewing angle, so its point pattern remains realistic. A box is moved
    to the ground height in `z_ranges`, and keeps its own height where no ground is observed.
    """
    candidates = np.repeat(source_geometry[:, None], rotations.shape[1], axis=1)
    center = (source_geometry[:, :1] + 1j * source_geometry[:, 1:2]) * np.exp(1j * rotations)
    candidates[..., 0] = center.real
    candidates[..., 1] = center.imag
    candidates[..., 6] += rotations
    ground_heights, is_free = estimate_ground_heights(z_ranges, candidates.reshape(-1, 7))
    grounded_z = ground_heights.reshape(rotations.shape) + source_geometry[:, 5:6] / 2
    has_ground = np.abs(grounded_z - source_geometry[:, 2:3]) < _MAX_HEIGHT_OFFSET
    candidates[..., 2] = np.where(has_ground, grounded_z, source_geometry[:, 2:3])
    return candidates, is_free.reshape(rotations.shape) & has_ground


def _place_objects(
    sample: Sample,
    existing_geometry: np.ndarray,
    database: ObjectDatabase,
    missing_counts: np.ndarray,
    max_rotation: float,
    rng: np.random.Generator,
    fill_quota: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (K,) indices into `database` of the objects that fit into `sample`, and their (K, 7) new boxes."""
    z_ranges = compute_z_ranges(sample.points)
    geometry = existing_geometry
    placed_indices = []
    for requires_free_ground in (True, False) if fill_quota else (True,):
        indices = _sample_database_indices(database, missing_counts, rng)
        rotations = rng.uniform(-max_rotation, max_rotation, (len(indices), _MAX_ATTEMPTS))
        candidates, is_on_free_ground = _generate_candidates(database.geometry[indices], rotations, z_ranges)
        is_annotated = is_inside_region(sample.annotated_region, candidates)
        allowed_mask = is_on_free_ground & is_annotated
        if not requires_free_ground:  # the same candidates again, after those on free ground
            candidates = np.concatenate([candidates, candidates], axis=1)
            allowed_mask = np.hstack([allowed_mask, is_annotated])
        slots = len(geometry) + np.arange(len(indices))
        geometry = np.vstack([geometry, np.zeros((len(indices), 7), np.float32)])
        is_placed = select_collision_free_boxes(geometry, slots, candidates, allowed_mask) >= 0
        geometry = np.delete(geometry, slots[~is_placed], axis=0)
        placed_indices.append(indices[is_placed])
        missing_counts = np.bincount(database.label[indices[~is_placed]], minlength=len(missing_counts))
        if is_placed.all():
            break
    return np.concatenate(placed_indices), geometry[len(existing_geometry) :]


def paste_objects(
    sample: Sample,
    taxonomy: Taxonomy,
    database: ObjectDatabase,
    target_counts: np.ndarray,
    max_rotation: float,
    rng: np.random.Generator,
    fill_quota: bool = False,
) -> Sample:
    """Paste objects from `database` into `sample`, up to `target_counts` objects for each label of `taxonomy`.

    Objects are drawn from `rng`, rotated about the sensor by up to `max_rotation` radians and placed on free ground.
    With `fill_quota`, those that find none are replaced with others that only have to avoid boxes, as in OpenPCDet.
    """
    if (sample.boxes is None and sample.semantic is None) or len(sample.points) < _MIN_FRAME_POINTS:
        return sample
    existing_objects = find_objects(sample, taxonomy)
    missing_counts = target_counts - np.bincount(existing_objects.label + 1, minlength=len(target_counts) + 1)[1:]
    database_indices, new_geometry = _place_objects(
        sample, existing_objects.boxes.geometry, database, missing_counts, max_rotation, rng, fill_quota
    )
    if not len(database_indices):
        return sample
    boxes = Boxes(
        database.geometry[database_indices],
        database.box_label[database_indices],
        velocity=database.velocity[database_indices],
    )
    point_slices = [slice(database.starts[index], database.starts[index + 1]) for index in database_indices]
    points = np.concatenate([database.points[point_slice] for point_slice in point_slices])
    semantic = np.concatenate([database.semantic[point_slice] for point_slice in point_slices])
    object_indices = np.repeat(
        np.arange(len(database_indices), dtype=np.int32),
        [point_slice.stop - point_slice.start for point_slice in point_slices],
    )
    transform_object_points(points, object_indices, boxes.geometry, new_geometry)

    instance = (
        None if sample.instance is None else (object_indices + sample.instance.max(initial=0) + 1) * (semantic >= 0)
    )
    pasted = Sample(
        sample.name, points, None if sample.semantic is None else semantic, instance, feature_names=sample.feature_names
    )
    # Drop past sweeps if the frame has none, since they would identify the pasted objects.
    sweep_mask = (points[:, 4] == 0) | (points[:, 4].any() and sample.points[:, 4].any())
    combined = concatenate_points((sample, compute_outside_box_mask(sample.points, new_geometry)), (pasted, sweep_mask))
    if sample.boxes is None:
        return combined
    boxes = replace(boxes, velocity=None) if sample.boxes.velocity is None else boxes
    return replace(combined, boxes=concatenate_boxes(sample.boxes, move_boxes(boxes, new_geometry)))
