"""The direction classifier, which runs after NMS on the points inside boxes."""

from dataclasses import replace

import numpy as np

from lidarpan.deploy.runtime.boxes import Detections, find_containing_boxes
from lidarpan.geometry import box_direction


def correct_directions(boxes: Detections, xyz: np.ndarray, layers: box_direction.Layers) -> Detections:
    """Return `boxes`, reversed where `layers` find that the (N, 3) points `xyz` show their rear."""
    box_indices = find_containing_boxes(xyz, boxes.geometry, box_direction.BOX_MARGIN)
    order = np.flatnonzero(box_indices >= 0)
    if not len(order):
        return boxes
    order = order[box_indices[order].argsort(kind="stable")]
    counts = np.bincount(box_indices[order], minlength=len(boxes))
    indices = box_direction.select_box_points(counts.cumsum() - counts, counts, np.arange(box_direction.POINTS_PER_BOX))
    yaw = box_direction.correct_yaws(xyz[order.take(indices, mode="clip")], boxes.geometry, counts, layers, np)
    return replace(boxes, geometry=np.column_stack([boxes.geometry[:, :6], yaw]))
