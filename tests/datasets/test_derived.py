import numpy as np

from lidarpan.datasets import derived
from lidarpan.datasets.derived import DRIVABLE, OTHER_GROUND, STRUCTURE, WALKWAY
from lidarpan.structures import Boxes, Sample, Sensor, Taxonomy

TAXONOMY = Taxonomy(things=("car", "person"), stuff=("road",), coarse={"any": ("road",)})


def build_points(*rows):
    return np.array([[*row, 0, 0][:5] for row in rows], np.float32)


def test_derived_map_labels_only_observed_cells():
    cells = [
        ([(DRIVABLE, -1.7)], [1, 0]),
        ([(DRIVABLE, -1.7), (WALKWAY, -1.6), (WALKWAY, -1.6)], [0, 1]),
        ([(OTHER_GROUND, -1.7)], [0, 0]),
        ([(-1, -1.0)], [-1, -1]),  # Only a car.
        ([(STRUCTURE, 2.0)], [-1, -1]),  # Only a tree's crown.
        ([(STRUCTURE, 2.0), (STRUCTURE, 2.1), (DRIVABLE, -1.7)], [1, 0]),
        ([(STRUCTURE, -1.4), (STRUCTURE, 2.0)], [0, 0]),  # A wall.
        ([], [-1, -1]),
    ]
    observations = [
        (5 + 0.4 * cell, 1, z, surface_type)
        for cell, (cell_points, _) in enumerate(cells)
        for surface_type, z in cell_points
    ]
    observations += [(-30.2, 1, -6, DRIVABLE), (-31, 1, -2, STRUCTURE), (np.nan, 1, 0, DRIVABLE)]  # A crown over a dip.
    bev = derived.derive_map_from_points(
        build_points(*observations), np.array([row[3] for row in observations], np.int8), 40, Sensor()
    )
    assert bev.sample_values(np.array([[5 + 0.4 * cell, 1] for cell in range(len(cells))])).T.tolist() == [
        case[1] for case in cells
    ]
    assert bev.sample_values(np.array([[-31, 1]])).T.tolist() == [[-1, -1]]


def test_derived_instances_require_compatible_point_class():
    geometry = np.array([[5, 0, 0, 4, 2, 2, 0], [6, 0, 0, 1, 1, 2, 0], [20, 0, 0, 4, 2, 2, 0]], np.float32)
    boxes = Boxes(geometry, np.array([0, 1, -1]))
    cloud = build_points((4, 0, 0), (6, 0, 0), (4, 0, -0.9), (20, 0, 0), (9, 0, 0), (4, 0, 0, 0, 0.1))
    semantic = np.array([0, 1, 2, 0, 0, -1], np.int32)
    assert derived.derive_instances_from_boxes(cloud, boxes, semantic, TAXONOMY).tolist() == [1, 2, 0, 0, 0, 0]
    assert derived.derive_instances_from_boxes(cloud, boxes, None, TAXONOMY).tolist() == [1, 1, 1, 0, 0, 0]


def test_derived_semantic_ignores_points_near_box_boundary():
    boxes = Boxes(np.array([[5, 0, 0, 4, 2, 2, 0], [20, 0, 0, 4, 2, 2, 0]], np.float32), np.array([1, -1]))
    cloud = build_points((5, 0, 0), (5, 0, -0.9), (7.1, 0, 0), (8, 0, 0), (20, 0, 0), (8, 0, 0, 0, 0.1), (0.2, 0, 0))
    assert derived.derive_semantic_from_boxes(Sample("a", cloud), boxes, TAXONOMY, Sensor()).tolist() == [
        1,
        -1,
        -1,
        3,
        -1,
        -1,
        -1,
    ]
