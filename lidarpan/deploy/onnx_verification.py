"""Verifies ONNX Runtime's outputs against those of PyTorch with the native kernels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lidarpan.deploy.onnx_graph import BOX_OUTPUTS, is_point_value_output
from lidarpan.errors import InputError
from lidarpan.geometry.points import transform_points
from lidarpan.inference.ground import SensorPose, estimate_sensor_pose
from lidarpan.models.spec import ModelSpec
from lidarpan.structures import Scan, Sensor

TOLERANCE = 1e-3
"""Relative to an output's largest magnitude, or absolute if that magnitude is below 1."""
BOX_TOLERANCE = 0.01
"""Absolute, in meters and for the yaw's sine and cosine. The score's tolerance is a tenth of this."""
MAX_UNMATCHED_FRACTION = 0.01
"""This fraction of the candidates, plus two, may be unmatched, due to rounding at thresholds and in class ties."""
EDGE_CASE_POINTS = np.array(
    [[np.nan] * 5, [np.inf, 1, 1, 0, 0], [0] * 5, [900, -900, 90, 1, 0], [5, 5, -1, np.nan, 0]], "f4"
)

Outputs = Mapping[str, Tensor]


class VerificationReport(NamedTuple):
    point_count: int
    candidate_count: int
    max_error: float
    """The largest error of any output, normalized as `TOLERANCE` is."""


def _level_points(points: np.ndarray, sensor: Sensor) -> np.ndarray:
    pose = estimate_sensor_pose(points) or SensorPose(sensor.height)
    model_from_scan = pose.compute_leveled_from_scan()
    model_from_scan[2, 3] = pose.height - sensor.height
    return transform_points(points, model_from_scan)


def simulate_scans(spec: ModelSpec) -> list[Scan]:
    """Return two simulated scans with the point features of the model `spec`."""
    from lidarpan.datasets.simulated import SimulatedStreets

    feature_names = spec.sensor.point_features
    dataset = SimulatedStreets("val")
    rng = np.random.default_rng(0)
    return [
        Scan(
            np.hstack([points, rng.random((len(points), len(feature_names)), np.float32)]),
            dataset.info.sensor,
            feature_names=feature_names,
        )
        for points in (dataset[0].points, dataset[-1].points)
    ]


def align_scans(scans: Sequence[Scan], spec: ModelSpec) -> list[np.ndarray]:
    """Return the (N, 5 + K) points of `scans`, or of two simulated scans if it is empty, in the frame of `spec`."""
    sensor = spec.sensor
    scans = [scan.select_features(sensor.point_features) for scan in scans or simulate_scans(spec)]
    clouds = [transform_points(scan.points, sensor.compute_transform_from(scan.sensor or sensor)) for scan in scans]
    return [_level_points(points, sensor) for points in clouds] if spec.model.finds_ground else clouds


def build_verification_inputs(scans: Sequence[Scan], spec: ModelSpec) -> list[np.ndarray]:
    """Return `align_scans` of `scans` and `spec`, in at least two lengths and with `EDGE_CASE_POINTS` in the last."""
    clouds = align_scans(scans, spec)
    edge_case_points = np.pad(EDGE_CASE_POINTS, [(0, 0), (0, len(spec.sensor.point_features))])
    clouds[-1] = np.concatenate([clouds[-1], edge_case_points])
    return clouds if len(set(map(len, clouds))) > 1 else [*clouds, clouds[-1][::2].copy()]


def _pack_boxes(outputs: Outputs) -> Tensor:
    boxes = outputs["boxes"]
    extra_columns = [outputs[name] for name in ("labels", "velocity") if name in outputs]
    return torch.column_stack(
        [boxes[:, :6], boxes[:, 6].cos(), boxes[:, 6].sin(), 10 * outputs["scores"], *extra_columns]
    )


def _count_unmatched_boxes(query: Outputs, reference: Outputs) -> int:
    """Count the boxes of `query` with no match in `reference`.

    If the box limit truncated the output, boxes with tied scores are ignored, as either side may keep any of them.
    """
    query_boxes = _pack_boxes(query)
    reference_boxes = _pack_boxes(reference)
    scores = query["scores"]
    if not len(query_boxes) or not len(reference_boxes):
        return len(query_boxes)
    min_distances = torch.cat(
        [torch.cdist(chunk, reference_boxes, p=torch.inf).amin(1) for chunk in query_boxes.split(512)]
    )
    unmatched_mask = ~(min_distances <= BOX_TOLERANCE)
    if query.get("boxes_cut"):
        tie_mask = scores.diff().abs() <= 1e-6
        unmatched_mask[1:] &= ~tie_mask
        unmatched_mask[:-1] &= ~tie_mask
    return int(unmatched_mask.sum())


def _compute_output_error(name: str, actual: Outputs, expected: Outputs) -> float:
    actual_values = actual[name]
    expected_values = expected[name]
    if actual_values.shape != expected_values.shape:
        return torch.inf
    if name == "semantic" and torch.equal(
        actual_values < 0, expected_values < 0
    ):  # compare probabilities, so that ties pass
        actual_values, expected_values = (
            expected["probabilities"].gather(1, labels.clamp(min=0).long()[:, None])
            for labels in (actual_values, expected_values)
        )
    if is_point_value_output(name) and not expected_values.isnan().all():
        is_compared = ~(actual_values.isnan() & expected_values.isnan())
        actual_values = actual_values[is_compared]
        expected_values = expected_values[is_compared]
    if not expected_values.numel():
        return 0.0
    return float(
        (actual_values.float() - expected_values.float()).abs().max() / expected_values.float().abs().max().clamp(min=1)
    )


def verify_outputs(actual: Outputs, expected: Outputs, point_count: int) -> VerificationReport:
    """Compare ONNX Runtime's `actual` outputs with PyTorch's `expected` outputs for a scan of `point_count` points.

    Returns a report, or raises InputError if they differ by more than the tolerances.
    """
    message_prefix = f"on a scan of {point_count:,} points, ONNX Runtime and PyTorch"
    errors = {name: _compute_output_error(name, actual, expected) for name in expected if name not in BOX_OUTPUTS}
    for name, error in errors.items():
        if not error <= TOLERANCE:
            raise InputError(f"{message_prefix} differ in '{name}' by {error:.2g}, where {TOLERANCE:g} is allowed.")
    candidate_count = len(expected.get("boxes", ()))
    if "boxes" in expected:
        is_candidate = actual["scores"] >= 0  # a static graph pads its candidates
        actual = {name: values[is_candidate] if name in BOX_OUTPUTS else values for name, values in actual.items()}
        unmatched_count = max(_count_unmatched_boxes(actual, expected), _count_unmatched_boxes(expected, actual))
        if unmatched_count > min(
            2 + MAX_UNMATCHED_FRACTION * candidate_count, candidate_count - 1 if candidate_count else 1
        ):
            raise InputError(f"{message_prefix} differ in {unmatched_count:,} of {candidate_count:,} candidate boxes.")
    return VerificationReport(point_count, candidate_count, max(errors.values()))
