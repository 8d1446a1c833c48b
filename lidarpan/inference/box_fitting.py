"""Fits boxes to large, confident instances that the detection head missed. All geometry is in the model's frame."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lidarpan.geometry.box_direction import Layers
from lidarpan.inference.alignment import FrameAlignment
from lidarpan.inference.instance_boxes import BoxFitter, FittedBox
from lidarpan.inference.preprocessing import is_at_ego_height
from lidarpan.models.parts import Decoded
from lidarpan.models.spec import ModelSpec
from lidarpan.structures import Boxes, Prediction
from lidarpan_ops.cpu.boxes import compute_iou_matrix


def _insert_box(prediction: Prediction, box: FittedBox, fitter: BoxFitter) -> Prediction:
    boxes = prediction.boxes
    assert boxes is not None and boxes.score is not None and prediction.instance is not None
    keep_mask, instance = fitter.remove_duplicates(box, boxes.geometry, boxes.score, prediction.instance)
    index, instance = box.insert_instance(instance, boxes.score[keep_mask])

    def insert_row(array: np.ndarray, row: Any) -> np.ndarray:
        array = array[keep_mask]
        return np.concatenate([array[:index], np.full((1, *array.shape[1:]), row, array.dtype), array[index:]])

    boxes = Boxes(
        insert_row(boxes.geometry, box.geometry),
        insert_row(boxes.label, box.label),
        insert_row(boxes.score, box.score),
        None if boxes.velocity is None else insert_row(boxes.velocity, 0),
    )
    return replace(prediction, boxes=boxes, instance=instance)


def add_fitted_boxes(
    prediction: Prediction,
    decoded: Decoded,
    points: Tensor,
    alignment: FrameAlignment,
    spec: ModelSpec,
    min_score: float,
    direction_layers: Layers = (),
) -> Prediction:
    """Return `prediction`, in the frame of the model `spec`, with a box for each large, confident instance.

    `decoded` holds its class probabilities and its boxes before thresholding, and `alignment` transforms
    the scan's (N, 3 or more) `points`. Both are read from the device only if an instance without a box has
    `fusion.fit_min_points` points. No box scores below `min_score`. `direction_layers` is as in `BoxFitter`.
    """
    fusion = spec.model.fusion
    instance = prediction.instance
    semantic = prediction.semantic
    if fusion.fit_min_points is None or prediction.boxes is None or instance is None or semantic is None:
        return prediction
    probabilities = decoded.probabilities
    assert probabilities is not None

    def read_detections() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        boxes = decoded.boxes
        assert boxes is not None and boxes.score is not None
        # `valid` already reflects `min_score`, so it is not used. Suppressed and padding rows score -1.
        geometry, labels, scores = boxes.geometry.float(), boxes.label, boxes.score.float()
        return geometry[0].numpy(force=True), labels[0].numpy(force=True), scores[0].numpy(force=True)

    def compute_ego_mask(geometry: np.ndarray) -> np.ndarray:
        ego_radius = math.hypot(*alignment.ego_region.half_size)
        if (np.hypot(*geometry.T[:2]) > np.hypot(*geometry.T[3:5]) / 2 + ego_radius).all():  # disjoint circumcircles
            return np.zeros(len(geometry), bool)
        tensors = alignment.to_tensors()
        boxes = torch.from_numpy(geometry).float()
        is_on_ego = tensors.compute_ego_overlap_mask(boxes) & is_at_ego_height(boxes, tensors.ego_z)
        return is_on_ego.numpy() & spec.model.masks_points

    model_from_scan = alignment.model_from_scan
    fitter = BoxFitter(
        class_names=spec.taxonomy.classes,
        thing_count=len(spec.taxonomy.things),
        box_names=spec.taxonomy.box_classes,
        sensor_height=spec.sensor.height,
        min_points=fusion.fit_min_points,
        fusion_min_score=fusion.min_score,
        direction_layers=direction_layers,
        read_xyz=lambda indices: (
            points[indices, :3].numpy(force=True) @ model_from_scan[:3, :3].T + model_from_scan[:3, 3]
        ),
        read_mean_probability=lambda indices, class_index: probabilities[indices, class_index].float().mean().item(),
        read_detections=read_detections,
        compute_iou=lambda boxes_a, boxes_b: compute_iou_matrix(boxes_a, boxes_b, False),
        compute_ego_mask=compute_ego_mask,
    )
    for box in fitter.fit_boxes(semantic, instance, len(prediction.boxes), min_score):
        prediction = _insert_box(prediction, box, fitter)
    return prediction
