"""The inputs of the second stage's graph, which runs after NMS on the points inside boxes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lidarpan.deploy.runtime.boxes import find_containing_boxes
from lidarpan.deploy.runtime.graph import Arrays, pad_rows

POINT_FEATURES = "refinement/point_features"
BEV_FEATURES = "refinement/bev_features"


def build_refinement_inputs(
    xyz: np.ndarray, outputs: Arrays, geometry: np.ndarray, settings: Mapping[str, Any]
) -> tuple[np.ndarray, Arrays]:
    """Return the (P,) indices of the (N, 3) `xyz` inside the (K, 7) boxes `geometry`, and the graph's inputs.

    `outputs` are those of the first graph, and `settings` is its metadata entry "refinement".
    """
    box_indices = find_containing_boxes(xyz, geometry, settings["margin"])
    point_indices = np.flatnonzero(box_indices >= 0)

    def select_points(values: np.ndarray, fill_value: float = 0) -> np.ndarray:
        return pad_rows(values[point_indices], settings["max_points"], fill_value, "points inside boxes")

    return point_indices, {
        "boxes": pad_rows(geometry, settings["max_boxes"], 0, "boxes"),
        "bev_features": outputs[BEV_FEATURES],
        "xyz": select_points(xyz),
        "point_features": select_points(outputs[POINT_FEATURES]),
        "box_indices": select_points(box_indices, -1),
        "first_stage": select_points(outputs["all_probabilities"]),
    }
