import re

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from lidarpan.geometry.assignment import solve_prefix_assignments
from lidarpan.metrics.waymo import WaymoAP, WaymoFrame
from lidarpan.structures import Boxes


def build_vehicle_boxes(xs, yaws=0.0, scores=None):
    geometry = np.tile([0.0, 0, 0, 4, 2, 2, 0], (len(xs), 1))
    geometry[:, 0] = xs
    geometry[:, 6] = yaws
    return Boxes(geometry, np.zeros(len(xs), np.int64), None if scores is None else np.array(scores))


def score_frame(gt_boxes, is_level_2, predicted_boxes, overlaps_no_label_zone=False):
    metric = WaymoAP()
    metric.add_frame(
        WaymoFrame(
            gt_boxes,
            np.array(is_level_2),
            predicted_boxes,
            np.broadcast_to(overlaps_no_label_zone, len(predicted_boxes)),
        )
    )
    return metric.compute()


def test_prefix_assignments_match_scipy():
    rng = np.random.default_rng(0)
    for _ in range(100):
        shape = rng.integers(0, 9, 2)
        weight = rng.integers(1, 9, shape) * (rng.random(shape) < 0.5).astype(float)
        for row_count, row_of_column in enumerate(solve_prefix_assignments(weight)):
            columns = np.flatnonzero(row_of_column >= 0)
            assert len(set(row_of_column[columns])) == len(columns)
            expected = weight[linear_sum_assignment(weight[:row_count], maximize=True)].sum()
            assert weight[:row_count][row_of_column[columns], columns].sum() == expected


def test_level_2_true_positive_counts_at_level_1():
    metrics = score_frame(build_vehicle_boxes([10, 20]), [True, False], build_vehicle_boxes([10], scores=[0.9]))
    assert metrics["waymo/vehicle/L1/AP"] == metrics["waymo/vehicle/L2/AP"] == pytest.approx(0.5)


def test_aph_weights_heading_and_no_label_zones_ignore_false_positives():
    gt_boxes = build_vehicle_boxes([10, 20])
    predicted_boxes = build_vehicle_boxes([10, -10, 20], [0, 0, np.pi], [0.905, 0.805, 0.705])
    metrics = score_frame(gt_boxes, [False, False], predicted_boxes)
    assert metrics["waymo/vehicle/L1/AP"] == pytest.approx(0.841667, abs=1e-6)
    assert metrics["waymo/vehicle/L1/APH"] == pytest.approx(0.683333, abs=1e-6)
    assert score_frame(gt_boxes, [False, False], predicted_boxes, [True, True, False])[
        "waymo/vehicle/L1/AP"
    ] == pytest.approx(1)


def test_no_predictions_score_zero():
    assert set(score_frame(build_vehicle_boxes([10]), [False], build_vehicle_boxes([])).values()) == {0}


def test_metrics_match_official_package(shared):
    directory = shared / "golden" / "waymo_eval"
    arrays = dict(np.load(directory / "detection_arrays.npz"))
    gt_boxes = Boxes(arrays["gt_box"], arrays["gt_type"].astype(np.int64) - 1)
    predicted_boxes = Boxes(arrays["pred_box"], arrays["pred_type"].astype(np.int64) - 1, arrays["pred_score"])
    metric = WaymoAP()
    for frame in np.union1d(arrays["gt_frame"], arrays["pred_frame"]):
        gt_mask = arrays["gt_frame"] == frame
        frame_boxes = predicted_boxes[arrays["pred_frame"] == frame]
        metric.add_frame(
            WaymoFrame(
                gt_boxes[gt_mask], arrays["gt_level"][gt_mask] == 2, frame_boxes, np.zeros(len(frame_boxes), bool)
            )
        )
    metrics = metric.compute()

    pattern = r"_TYPE_([A-Z]+)_(?:\[(\d+).*\)_)?LEVEL_(\d): \[mAP (\S+)\] \[mAPH (\S+)\]"
    lines = re.findall(pattern, (directory / "expected_detection_v1.6.7.txt").read_text())
    assert len(lines) == 32
    for name, start, level, ap, aph in lines:
        band = {"": "", "0": "_0-30m", "30": "_30-50m", "50": "_50m+"}[start]
        assert metrics[f"waymo/{name.lower()}/L{level}/AP{band}"] == pytest.approx(float(ap), abs=1e-5)
        assert metrics[f"waymo/{name.lower()}/L{level}/APH{band}"] == pytest.approx(float(aph), abs=1e-5)
