"""Derives map, instance and semantic labels from other label types."""

import math
from collections.abc import Sequence
from itertools import compress

import numpy as np

from lidarpan.structures import IGNORE, Boxes, Raster, Sample, Sensor, Taxonomy
from lidarpan.structures.ground_classes import DRIVABLE, GROUND_TYPE_BY_CLASS, OTHER_GROUND, WALKWAY
from lidarpan.structures.taxonomy import normalize_class_name
from lidarpan_ops.cpu.boxes import find_containing_boxes
from lidarpan_ops.jit import jit

MAP_LAYERS = ("drivable_area", "walkway")
STRUCTURE = OTHER_GROUND + 1
"""The surface type of stuff that is not ground. Things and unlabeled points have type -1."""
CELL_SIZE = 0.4
_BLOCK_SIZE = 10
"""Side length, in cells, of the blocks in which the minimum ground height is tracked."""
_MAX_STRUCTURE_HEIGHT = 1.0
"""A structure point within this many meters of the nearby ground occupies its cell; a higher one may be an overhang."""
_BOX_MARGIN = 0.05
_BOX_BOTTOM_MARGIN = 0.15
_BOX_CLEARANCE = 0.3


def get_surface_type(aliases: Sequence[str], is_stuff: bool) -> int:
    """Return the surface type of the first ground class in `aliases`; else `STRUCTURE` if `is_stuff`, or -1."""
    surface_types = [
        GROUND_TYPE_BY_CLASS[name] for name in map(normalize_class_name, aliases) if name in GROUND_TYPE_BY_CLASS
    ]
    return surface_types[0] if surface_types else STRUCTURE if is_stuff else IGNORE


@jit()
def _rasterize_by_majority(
    points: np.ndarray, surface_types: np.ndarray, half_cell_count: int, default_ground_z: float
) -> np.ndarray:
    cell_count = 2 * half_cell_count
    votes = np.zeros((cell_count, cell_count, 3), np.int32)
    min_structure_z = np.empty((cell_count, cell_count), np.float32)
    min_structure_z[:] = np.inf
    min_ground_z = np.empty((cell_count // _BLOCK_SIZE + 3, cell_count // _BLOCK_SIZE + 3), np.float32)
    min_ground_z[:] = np.inf
    for point_index in range(len(points)):
        x = points[point_index, 0] / CELL_SIZE + half_cell_count
        y = points[point_index, 1] / CELL_SIZE + half_cell_count
        z = points[point_index, 2]
        surface_type = surface_types[point_index]
        if surface_type < 0 or not (0 <= x < cell_count and 0 <= y < cell_count and math.isfinite(z)):
            continue
        row = int(y)
        column = int(x)
        if surface_type == STRUCTURE:
            min_structure_z[row, column] = min(min_structure_z[row, column], z)
        else:
            votes[row, column, surface_type] += 1
            block = (row // _BLOCK_SIZE + 1, column // _BLOCK_SIZE + 1)
            min_ground_z[block] = min(min_ground_z[block], z)

    layers = np.empty((2, cell_count, cell_count), np.int8)
    for row in range(cell_count):
        for column in range(cell_count):
            drivable = votes[row, column, 0]
            walkway = votes[row, column, 1]
            other = votes[row, column, 2]
            is_observed = drivable + walkway + other > 0
            layers[DRIVABLE, row, column] = is_observed and drivable >= max(walkway, other)
            layers[WALKWAY, row, column] = walkway > drivable and walkway >= other
            if not is_observed and min_structure_z[row, column] < np.inf:
                ground_z = np.inf
                for neighbor in range(9):
                    ground_z = min(
                        ground_z, min_ground_z[row // _BLOCK_SIZE + neighbor // 3, column // _BLOCK_SIZE + neighbor % 3]
                    )
                is_observed = (
                    min_structure_z[row, column]
                    < (ground_z if ground_z < np.inf else default_ground_z) + _MAX_STRUCTURE_HEIGHT
                )
            if not is_observed:
                layers[DRIVABLE, row, column] = layers[WALKWAY, row, column] = IGNORE
    return layers


def derive_map_from_points(points: np.ndarray, surface_types: np.ndarray, max_range: float, sensor: Sensor) -> Raster:
    """Rasterize `MAP_LAYERS` within `max_range` meters by a majority vote of each cell's ground points.

    `points` is (N, 5) and `surface_types` is (N,). `sensor` gives the ground height where no ground is nearby.
    Unobserved cells are -1.
    """
    half_cell_count = math.ceil(max_range / CELL_SIZE - 1e-6)
    half_extent = half_cell_count * CELL_SIZE
    return Raster.from_extent(
        _rasterize_by_majority(points, surface_types, half_cell_count, -sensor.height),
        (-half_extent, half_extent, -half_extent, half_extent),
    )


def derive_instances_from_boxes(
    points: np.ndarray, boxes: Boxes, semantic: np.ndarray | None, taxonomy: Taxonomy
) -> np.ndarray:
    """Return (N,) int32 instance ids for (N, 5) `points`: k for keyframe points inside `boxes[k - 1]`, else 0.

    If (N,) `semantic` is given, a point's label must also be compatible with the box's class in `taxonomy`.
    """
    instance = np.zeros(len(points), np.int32)
    keyframe_mask = points[:, 4] == 0
    is_compatible = (
        taxonomy.build_membership_matrix(taxonomy.box_classes) @ taxonomy.build_membership_matrix(taxonomy.labels).T
    )
    labels = np.unique(boxes.label[boxes.label >= 0])
    for label_group in [labels] if semantic is None else labels[:, None]:
        box_indices = np.flatnonzero(np.isin(boxes.label, label_group))
        point_indices = np.flatnonzero(
            keyframe_mask
            if semantic is None
            else keyframe_mask & np.append(is_compatible[label_group[0]], False)[semantic]
        )
        containing_box = find_containing_boxes(
            points.take(point_indices, axis=0), boxes.geometry[box_indices], _BOX_MARGIN
        )
        instance[point_indices[containing_box >= 0]] = box_indices[containing_box[containing_box >= 0]] + 1
    return instance


def derive_semantic_from_boxes(sample: Sample, boxes: Boxes, taxonomy: Taxonomy, sensor: Sensor) -> np.ndarray:
    """Return (N,) int32 semantic labels for `sample` from `boxes`, whose labels index `taxonomy.labels`.

    Points near the bottom of a box or just outside it are ambiguous and are ignored, as are invalid points of `sensor`.
    """
    semantic = np.full(len(sample.points), IGNORE, np.int32)
    point_indices = np.flatnonzero((sample.points[:, 4] == 0) & sensor.compute_valid_mask(sample.points))
    points = sample.points.take(point_indices, axis=0)
    near_box_mask = find_containing_boxes(points, boxes.geometry, _BOX_CLEARANCE) >= 0
    background_classes = set(taxonomy.stuff)
    if sample.annotated_classes is not None:  # a point outside every box may belong to a class that is not annotated
        for name in compress(taxonomy.box_classes, ~sample.annotated_classes):
            background_classes.update(taxonomy.coarse.get(name, (name,)))
    if background_labels := [label for label, members in taxonomy.coarse.items() if set(members) == background_classes]:
        background_mask = (
            ~near_box_mask
            if sample.annotated_region is None
            else ~near_box_mask & (sample.annotated_region.sample_values(points[:, :2])[0] == 1)
        )
        semantic[point_indices[background_mask]] = taxonomy.labels.index(background_labels[0])
    trimmed_boxes = boxes.geometry + np.array([0, 0, _BOX_BOTTOM_MARGIN / 2, 0, 0, -_BOX_BOTTOM_MARGIN, 0], np.float32)
    semantic[point_indices[near_box_mask]] = np.append(boxes.label, IGNORE)[
        find_containing_boxes(points[near_box_mask], trimmed_boxes, 0.0)
    ]
    return semantic
