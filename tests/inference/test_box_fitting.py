from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lidarpan.augment.transform import transform_points
from lidarpan.datasets.simulated import SimulatedStreets
from lidarpan.inference.box_fitting import add_fitted_boxes
from lidarpan.inference.ego import EgoRegion
from lidarpan.inference.predictor import Predictor
from lidarpan.inference.preprocessing import AlignmentTensors, flatten_alignment
from lidarpan.models.parts import Decoded
from lidarpan.models.postprocessing.panoptic import FusionSettings
from lidarpan.structures import Boxes, Prediction, Sensor, Taxonomy
from lidarpan.structures.batch import BoxBatch
from lidarpan_ops.cpu.boxes import compute_iou_matrix
from tests.support import builders

TAXONOMY = Taxonomy(things=("vehicle",), stuff=("building",))
BUS = np.array([11, 6, -0.2, 12, 2.5, 3.2, 0.3])
CAR = np.array([-20, 0, -1, 4, 2, 1.5, 0])


def sample_faces(box, side_count=2000, end_count=400):
    """Return points on the right side and the rear of `box`."""
    unit_xyz = np.random.default_rng(0).uniform(-0.5, 0.5, (side_count + end_count, 3))
    unit_xyz[:side_count, 1] = -0.5
    unit_xyz[side_count:, 0] = -0.5
    local_xyz = unit_xyz * box[3:6]
    xy = (local_xyz[:, 0] + 1j * local_xyz[:, 1]) * np.exp(1j * box[6])
    return np.column_stack([xy.real, xy.imag, local_xyz[:, 2]]) + box[:3]


def fit_boxes(
    xyz, stuff_xyz=(), probability=0.9, detected=CAR, min_score=0.0, fit_min_points=150, weak=None, ego_half_size=(1, 1)
):
    """Fit instance 4, the points `xyz`. Instances 1 to 3 have one point each, and the first two have a box.

    `weak` is the geometry of a third detection, which scores 0.2.
    """
    points = np.vstack([np.full((3, 3), 40.0), xyz, np.reshape(stuff_xyz, (-1, 3))])
    instance = np.concatenate([[1, 2, 3], np.full(len(xyz), 4), np.zeros(len(stuff_xyz))]).astype(np.int32)
    boxes = Boxes(np.array([detected, CAR + 30], np.float32), np.zeros(2, np.int64), np.array([0.9, 0.35], np.float32))
    if weak is not None:
        boxes = Boxes(np.float32([*boxes.geometry, weak]), np.zeros(3, np.int64), np.float32([*boxes.score, 0.2]))
        instance += (instance > 2) * (min_score <= 0.2)
    geometry, label, score = (torch.from_numpy(values)[None] for values in (boxes.geometry, boxes.label, boxes.score))
    decoded = Decoded(
        boxes=BoxBatch(geometry, label, score >= min_score, score=score),
        probabilities=torch.tensor([probability, 1 - probability]).expand(len(points), 2),
    )
    fusion = FusionSettings(fit_min_points=fit_min_points)
    spec = SimpleNamespace(
        taxonomy=TAXONOMY, sensor=Sensor(height=1.8), model=SimpleNamespace(fusion=fusion, masks_points=True)
    )
    model_from_scan = np.eye(4)
    model_from_scan[2, 3] = 5
    ego_region = EgoRegion(ego_half_size)
    tensors = AlignmentTensors.from_flat(torch.from_numpy(flatten_alignment(np.eye(4), np.eye(4), ego_region)))
    alignment = SimpleNamespace(model_from_scan=model_from_scan, ego_region=ego_region, to_tensors=lambda: tensors)
    prediction = Prediction(
        TAXONOMY, boxes[(boxes.score >= min_score) | (boxes.score > 0.3)], (instance == 0).astype(np.int32), instance
    )
    return add_fitted_boxes(prediction, decoded, torch.from_numpy(points - [0, 0, 5]), alignment, spec, min_score)


def test_bus_without_box_gets_fitted_box_and_its_instance_id():
    prediction = fit_boxes(sample_faces(BUS))
    assert prediction.boxes.score == pytest.approx([0.9, 0.45, 0.35])
    assert prediction.boxes.geometry[1, :6] == pytest.approx(BUS[:6], abs=0.15)
    assert prediction.boxes.yaw[1] == pytest.approx(BUS[6], abs=0.02)
    assert prediction.instance[:3].tolist() == [1, 3, 4]
    assert set(prediction.instance[3:]) == {2}


@pytest.mark.parametrize("min_score", [0.0, 0.3])
@pytest.mark.parametrize(("side_count", "shift"), [(0, 0), (2000, 0), (2000, 3)])
def test_weak_detection_is_promoted_if_it_covers_the_instance_and_is_never_duplicated(side_count, shift, min_score):
    weak = BUS + shift * np.array([np.cos(BUS[6]), np.sin(BUS[6]), 0, 0, 0, 0, 0]) + [0, 0, 0, 0.4, 0, 0, 0]
    prediction = fit_boxes(sample_faces(BUS, side_count), min_score=min_score, weak=weak)
    assert prediction.boxes.score == pytest.approx([0.9, 0.45, 0.35])
    assert prediction.boxes.geometry[1] == pytest.approx(BUS if shift else weak, abs=0.15)
    assert prediction.instance[:3].tolist() == [1, 3, 4]
    assert set(prediction.instance[3:]) == {2}


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param({"fit_min_points": None}, id="disabled"),
        pytest.param({"probability": 0.7}, id="low probability"),
        pytest.param({"min_score": 0.5}, id="below min_score"),
        pytest.param({"detected": BUS * [1, 1, 1, 0.4, 1, 1, 1]}, id="overlaps a detection"),
        pytest.param({"xyz": sample_faces(BUS, 100, 20)}, id="few points"),
        pytest.param({"xyz": sample_faces(BUS, end_count=0)}, id="flat wall"),
        pytest.param({"probability": 0.7, "weak": BUS, "min_score": 0.3}, id="weak detection, low probability"),
        pytest.param({"xyz": sample_faces(BUS * [1, 1, 1, 1, 3, 1, 1])}, id="too wide"),
        pytest.param({"stuff_xyz": sample_faces(BUS) + np.array([0, 0, 3.2])}, id="corner of a taller building"),
        pytest.param({"xyz": sample_faces(BUS * [0, 0, 1, 1, 1, 1, 1])}, id="ego vehicle"),
        pytest.param({"ego_half_size": (12, 8)}, id="on the ego mask"),
        pytest.param({"ego_half_size": (12, 8), "weak": BUS, "min_score": 0.3}, id="weak detection on the ego mask"),
    ],
)
def test_no_box_is_fitted(arguments):
    assert len(fit_boxes(**{"xyz": sample_faces(BUS)} | arguments).boxes) == 2


def test_predictor_fits_boxes_to_vehicles_that_the_head_misses():
    network = builders.load_starter(fusion=FusionSettings(fit_min_points=150))
    head = network.heads["detection"]
    head.layers[2].bias.data[head.channel_slices["heat"]] = -100
    predictor = Predictor(network, "cpu")
    sample = SimulatedStreets("val")[0]
    vehicles = sample.boxes[sample.boxes.label == 0]
    for scan_from_sample in (np.eye(4), np.diag([-1.0, -1, 1, 1])):
        boxes = predictor(transform_points(sample.points, scan_from_sample)).boxes
        expected = vehicles.apply_transform(scan_from_sample)
        iou = compute_iou_matrix(boxes.geometry, expected.geometry, False)
        assert len(boxes) and (iou.max(axis=1) > 0.5).all()
        assert (np.cos(boxes.yaw - expected.yaw[iou.argmax(axis=1)]) > 0.9).all()
