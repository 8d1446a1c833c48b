"""Gives an exported model the interface of `Predictor`, so that it can be scored on a dataset."""

import math
from pathlib import Path

import numpy as np
import torch

from lidarpan.deploy.onnx_graph import is_ego_masked_in_graph
from lidarpan.deploy.runtime.model import ExportedModel
from lidarpan.geometry.points import transform_points
from lidarpan.geometry.transforms import build_z_rotation
from lidarpan.inference.ground import SensorPose
from lidarpan.models.spec import ModelSpec
from lidarpan.structures import Boxes, Prediction, Sample


class ExportedPredictor:
    """Runs the ONNX file `path`, exported from a model with `spec`, in ONNX Runtime on PyTorch's thread count."""

    def __init__(self, path: Path, spec: ModelSpec) -> None:
        self.spec = spec
        self.model = ExportedModel(path, thread_count=torch.get_num_threads())

    def __call__(self, sample: Sample, *, min_score: float | None = None, use_images: bool = True) -> Prediction:
        """Return the prediction for `sample` in its frame, with the boxes that score at least `min_score`.

        `use_images` has no effect, as an exported model reads no camera.
        """
        spec = self.spec
        sensor = sample.sensor or spec.sensor
        model_from_scan = spec.sensor.compute_transform_from(sensor)
        angle = math.atan2(model_from_scan[1, 0], model_from_scan[0, 0])
        half_size = np.array(sensor.model_copy(update={"forward": spec.sensor.forward}).ego_half_size)
        if is_ego_masked_in_graph(spec):
            half_size = np.maximum(half_size, spec.sensor.ego_half_size)
        result = self.model(
            transform_points(sample.points, build_z_rotation(angle)) if angle else sample.points,
            min_score=min_score,
            sensor_pose=None if spec.model.finds_ground else SensorPose(sensor.height),
            ego_size=None if sample.sensor is None else (2 * half_size[0], 2 * half_size[1]),
        )
        boxes = result.boxes
        return Prediction(
            spec.taxonomy,
            None if boxes is None else Boxes(boxes.geometry, boxes.label.astype(np.int64), boxes.score, boxes.velocity),
            result.semantic,
            result.instance,
            result.bev,
            result.bev_extent,  # type: ignore[arg-type]
            result.point_values,
            rotation=result.sensor_pose.compute_leveled_from_scan()[:3, :3] if result.sensor_pose.tilt else None,
        ).rotate_z(-angle)
