import math

import numpy as np
import pytest

from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan.metrics.detection import DetectionAP
from lidarpan.structures import Boxes, Prediction, Sample, Taxonomy

TAXONOMY = Taxonomy(things=("car",))


def build_boxes(yaws):
    geometry = np.array([[10 * index, 0, 0, 4, 2, 1.5, yaw] for index, yaw in enumerate(yaws)], np.float32)
    return Boxes(geometry, np.zeros(len(yaws), np.int64), np.linspace(0.9, 0.5, len(yaws)))


def score_frames(*frames):
    metric = DetectionAP(TAXONOMY.box_classes)
    for index, (predicted_yaws, reliable_headings) in enumerate(frames):
        points = np.zeros((0, 5), np.float32)
        sample = Sample("frame", points, boxes=build_boxes([0, 0, 0, 0]), reliable_headings=reliable_headings)
        metric.update(index, sample, Prediction(TAXONOMY, build_boxes(predicted_yaws)))
    return metric.compute()


def test_heading_metrics_match_manual_calculation():
    metrics = score_frames(([0, math.pi, math.tau], True))
    assert metrics["detection/mAP"] == pytest.approx(0.75)
    # The weighted precisions are 1, 1/2 and 2/3, and interpolation raises the second to 2/3.
    assert metrics["detection/mAPH"] == pytest.approx((1 + 2 / 3 + 2 / 3) / 4)
    assert metrics["detection/car/heading_error"] == pytest.approx(math.pi / 3)
    assert metrics["detection/heading_accuracy"] == pytest.approx(2 / 3)


def test_frames_with_unreliable_headings_count_only_toward_ap():
    unreliable_frame = [math.pi, math.pi], False
    metrics = score_frames(([0, 0, 0, 0], True), unreliable_frame)
    assert metrics["detection/mAP"] == pytest.approx(0.75)
    assert metrics["detection/mAPH"] == 1
    assert metrics["detection/heading_error"] == 0
    assert math.isnan(score_frames(unreliable_frame)["detection/mAPH"])


@pytest.mark.parametrize(
    ("dataset_yaml", "source_keys", "expected"),
    [
        ("{}", {}, True),
        ("{}", {"reliable_headings": False}, False),
        ("reliable_headings: false", {}, False),
        ("reliable_headings: false", {"reliable_headings": True}, True),
    ],
)
def test_folder_source_declares_unreliable_headings(tmp_path, dataset_yaml, source_keys, expected):
    for name in ("points", "labels"):
        (tmp_path / "train" / name).mkdir(parents=True)
    np.save(tmp_path / "train/points/0.npy", np.array([[5, 0, 0], [6, 1, -1]], np.float32))
    (tmp_path / "train/labels/0.txt").write_text("5 0 0 4 2 1.5 0 car\n")
    (tmp_path / "dataset.yaml").write_text(dataset_yaml)
    settings = DataSettings(sources=[{"path": str(tmp_path), **source_keys}])
    assert open_dataset(settings, "train")[0].reliable_headings is expected


def test_source_of_another_type_declares_unreliable_headings():
    source = {"type": "simulated", "reliable_headings": False}
    settings = DataSettings(sources=[source], simulator={"beams": 16, "columns": 64})
    assert not open_dataset(settings, "train")[0].reliable_headings
