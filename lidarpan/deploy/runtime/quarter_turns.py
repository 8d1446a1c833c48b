"""Averaging over four 90° rotations of a scan, as `lidarpan.inference.tta` does for `model.quarter_turns`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lidarpan.deploy.runtime.boxes import Detections, compute_bev_iou, select_by_nms


def rotate_xy(values: np.ndarray, quarter_turns: int, center: Sequence[float] = (0, 0)) -> np.ndarray:
    """Return (N, 2 or more) `values` with x and y rotated by `quarter_turns` × 90° about `center`."""
    if not quarter_turns:
        return values
    x = values[:, 0] - center[0]
    y = values[:, 1] - center[1]
    for _ in range(quarter_turns % 4):
        x, y = -y, x
    rotated = values.copy()
    rotated[:, 0] = x + center[0]
    rotated[:, 1] = y + center[1]
    return rotated


def _rotate_boxes(boxes: Detections, quarter_turns: int, center: Sequence[float]) -> Detections:
    geometry = rotate_xy(boxes.geometry, quarter_turns, center).copy()
    if quarter_turns:
        geometry[:, 6] = (geometry[:, 6] + (quarter_turns + 2) * np.pi / 2) % (2 * np.pi) - np.pi
    velocity = None if boxes.velocity is None else rotate_xy(boxes.velocity, quarter_turns)
    return replace(boxes, geometry=geometry, velocity=velocity)


def _pack_boxes(boxes: Detections) -> np.ndarray:
    """Return the (M, 9 or 11) geometry, score, label and optional velocity of `boxes`."""
    velocity = [] if boxes.velocity is None else [boxes.velocity]
    return np.column_stack([boxes.geometry, boxes.score, boxes.label.astype(np.float32), *velocity])


def merge_boxes(boxes_by_turn: Sequence[Detections], settings: Mapping[str, Any]) -> Detections:
    """Merge `boxes_by_turn`, the boxes of each pass in its own frame, by the metadata entry `settings`.

    The rule is that of `lidarpan.inference.tta.merge_boxes`.
    """
    packed_by_turn = [
        _pack_boxes(_rotate_boxes(boxes, -turn, settings["center"])) for turn, boxes in enumerate(boxes_by_turn)
    ]
    all_boxes = np.concatenate(packed_by_turn)
    all_boxes = all_boxes[np.argsort(-all_boxes[:, 7], kind="stable")]
    reference_boxes = all_boxes[select_by_nms(all_boxes[:, :7], settings["iou"])]
    score_sum = np.zeros_like(reference_boxes[:, 7])
    direction_votes = np.zeros_like(score_sum)
    weighted_difference = np.zeros_like(reference_boxes)
    for packed in filter(len, packed_by_turn):
        iou = compute_bev_iou(reference_boxes[:, :7], packed[:, :7]) * (reference_boxes[:, 8:9] == packed[:, 8])
        matches = packed[iou.argmax(1)]
        weight = matches[:, 7] * (iou.max(1) > settings["iou"])
        difference = matches - reference_boxes
        direction_votes += weight * np.sign(np.cos(difference[:, 6]))
        difference[:, 6] = (difference[:, 6] + np.pi / 2) % np.pi - np.pi / 2
        score_sum += weight
        weighted_difference += weight[:, None] * difference
    merged = reference_boxes + weighted_difference / score_sum.clip(min=1e-9)[:, None]
    if settings["vote_direction"]:
        merged[:, 6] = np.where(direction_votes >= 0, merged[:, 6], merged[:, 6] % (2 * np.pi) - np.pi)
    velocity = merged[:, 9:] if merged.shape[1] > 9 else None
    boxes = Detections(merged[:, :7], reference_boxes[:, 8].astype(np.int32), score_sum / len(boxes_by_turn), velocity)
    return boxes[np.argsort(-boxes.score, kind="stable")]


def merge_output(kind: str, values_by_turn: Sequence[np.ndarray]) -> np.ndarray:
    """Merge `values_by_turn`, one output of each pass in its own frame. `kind` is that of its `OutputSpec`."""
    if kind == "view_dependent" or len(values_by_turn) == 1:
        return values_by_turn[0]
    if kind == "vector":
        values_by_turn = [rotate_xy(values, -turn) for turn, values in enumerate(values_by_turn)]
    elif kind == "bev":
        values_by_turn = [np.rot90(values, turn, (-2, -1)) for turn, values in enumerate(values_by_turn)]
    return sum(values_by_turn[1:], values_by_turn[0].astype(np.float32)) / len(values_by_turn)
