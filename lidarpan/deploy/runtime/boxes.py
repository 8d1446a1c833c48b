"""Rotated IoU, NMS and points-in-boxes tests. A box is center x, y, z, length, width, height and yaw."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

_CORNER_SIGNS = np.array([[1 + 1j], [-1 + 1j], [-1 - 1j], [1 - 1j]])


@dataclass(frozen=True)
class Detections:
    """Boxes in descending score, with the fields of `lidarpan.structures.Boxes`. Indexing selects rows."""

    geometry: np.ndarray
    """(M, 7) in meters and radians."""
    label: np.ndarray
    """(M,) indices into the model's `box_names`."""
    score: np.ndarray
    velocity: np.ndarray | None = None
    """(M, 2) in meters per second."""

    @classmethod
    def from_outputs(cls, outputs: Mapping[str, np.ndarray]) -> Self:
        """Read the candidates in a graph's `outputs`, without the padding rows of a static graph."""
        candidates = cls(outputs["boxes"], outputs["labels"], outputs["scores"], outputs.get("velocity"))
        return candidates[candidates.score >= 0]

    def __len__(self) -> int:
        return len(self.score)

    def __getitem__(self, index: Any) -> Self:
        velocity = None if self.velocity is None else self.velocity[index]
        return type(self)(self.geometry[index], self.label[index], self.score[index], velocity)


def _compute_intersection_areas(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the BEV intersection areas of corresponding columns of (7, P) `a` and `b`.

    As in the kernels, the boundary of `a` is clamped into `b`, and x dy is integrated along its four edges.
    """
    offsets = (_CORNER_SIGNS.real * a[3] + 1j * _CORNER_SIGNS.imag * a[4]) / 2 * np.exp(1j * a[6])
    corners = (a[0] - b[0] + 1j * (a[1] - b[1]) + offsets) * np.exp(-1j * b[6])
    edges = corners[[1, 2, 3, 0]] - corners
    half_x, half_y = b[3:5] / 2
    clamped_y = np.stack([corners.imag, corners.imag + edges.imag]).clip(-half_y, half_y)
    fractions = (clamped_y - corners.imag) / np.where(edges.imag == 0, 1, edges.imag)
    low, high = np.sort(corners.real + edges.real * fractions.clip(0, 1), axis=0)
    span = np.maximum(high - low, 1e-30)
    left_fraction = ((-half_x - low) / span).clip(0, 1)
    right_fraction = ((high - half_x) / span).clip(0, 1)
    middle = (low.clip(-half_x, half_x) + high.clip(-half_x, half_x)) / 2
    mean_x = (right_fraction - left_fraction) * half_x + (1 - left_fraction - right_fraction) * middle
    areas = ((clamped_y[1] - clamped_y[0]) * mean_x).sum(0)
    return np.where(areas > 1e-12, areas, 0)


def compute_bev_iou(boxes_a: np.ndarray, boxes_b: np.ndarray) -> np.ndarray:
    """Return the (N, M) BEV IoU of (N, 7) `boxes_a` and (M, 7) `boxes_b`."""
    a = boxes_a.T.astype(np.float64)
    b = boxes_b.T.astype(np.float64)
    radius_sums = (np.hypot(a[3], a[4])[:, None] + np.hypot(b[3], b[4])) / 2
    rows, columns = np.nonzero((a[0, :, None] - b[0]) ** 2 + (a[1, :, None] - b[1]) ** 2 < radius_sums**2)
    iou = np.zeros(radius_sums.shape)
    if len(rows):
        intersections = _compute_intersection_areas(a[:, rows], b[:, columns])
        unions = (a[3] * a[4])[rows] + (b[3] * b[4])[columns] - intersections
        iou[rows, columns] = intersections / np.maximum(unions, 1e-30)
    return iou


def select_by_nms(geometry: np.ndarray, iou_threshold: float, max_count: int | None = None) -> np.ndarray:
    """Return the indices of up to `max_count` boxes that greedy NMS at `iou_threshold` keeps.

    `geometry` is (M, 7), in descending score.
    """
    remaining_indices = np.arange(len(geometry))
    keep_indices: list[int] = []
    while len(remaining_indices) and len(keep_indices) != max_count:
        keep_indices.append(remaining_indices[0])
        iou = compute_bev_iou(geometry[remaining_indices[:1]], geometry[remaining_indices[1:]])[0]
        remaining_indices = remaining_indices[1:][iou <= iou_threshold]
    return np.array(keep_indices, np.intp)


def suppress_candidates(candidates: Detections, nms: Mapping[str, Any] | None) -> tuple[Detections, bool]:
    """Return the `candidates` that pass the metadata entry `nms`, and whether its `max_boxes` dropped any."""
    if nms is None:
        return candidates, False
    groups = np.array(nms["groups"])[candidates.label]
    max_boxes = nms["max_boxes"]
    keep_mask = np.zeros(len(candidates), bool)
    is_truncated = False
    for group in set(nms["groups"]):
        indices = np.flatnonzero(groups == group)
        keep_indices = select_by_nms(candidates.geometry[indices], nms["iou"], max_boxes and max_boxes + 1)
        keep_mask[indices[keep_indices[:max_boxes]]] = True
        is_truncated |= max_boxes is not None and len(keep_indices) > max_boxes
    return candidates[keep_mask], is_truncated


def find_containing_boxes(xyz: np.ndarray, geometry: np.ndarray, margin: float) -> np.ndarray:
    """Return, for each of (N, 3) `xyz`, the index of the first box of (K, 7) `geometry` that contains it, or -1.

    Boxes are enlarged by `margin` meters on each side. A point with a NaN is in no box.
    """
    box_indices = np.full(len(xyz), -1, np.int32)
    order = np.argsort(xyz[:, 0])
    x, y, z = xyz.take(order, axis=0).T.astype(np.float64, order="C")
    for index, box in reversed(list(enumerate(geometry.astype(np.float64)))):
        half_size = box[3:6] / 2 + margin
        radius = np.hypot(*half_size[:2]) + 1e-6
        window = slice(*np.searchsorted(x, [box[0] - radius, box[0] + radius]))
        local_xy = (x[window] - box[0] + 1j * (y[window] - box[1])) * np.exp(-1j * box[6])
        is_inside = (abs(local_xy.real) <= half_size[0]) & (abs(local_xy.imag) <= half_size[1])
        box_indices[order[window][is_inside & (abs(z[window] - box[2]) <= half_size[2])]] = index
    return box_indices
