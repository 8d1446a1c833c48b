"""Compares the Argoverse 2 and Lyft metrics with closed-form cases and with the official packages' output."""

import json
import lzma
import shutil

import numpy as np
import pyarrow as arrow
import pytest
from pyarrow import csv
from scipy.ndimage import distance_transform_edt

from lidarpan.datasets import caching
from lidarpan.datasets.argoverse2.maps import RegionOfInterest
from lidarpan.datasets.official import score_saved
from lidarpan.datasets.opening import DataSettings
from lidarpan.metrics import lyft
from lidarpan.metrics.argoverse2 import Argoverse2AP
from lidarpan.structures import Boxes
from tests.support.synthetic_argoverse2 import read_feather, write_feather


def build_boxes(*x_positions, size=(4, 2, 2), yaw=0.0):
    """Boxes of class 0 along the x axis, in descending score order."""
    geometry = np.array([[x, 0, 0, *size, yaw] for x in x_positions], np.float64).reshape(-1, 7)
    return Boxes(geometry, np.zeros(len(geometry), np.int64), np.linspace(0.9, 0.1, len(geometry)))


def compute_argoverse2_metrics(*frame):
    metric = Argoverse2AP()
    metric.add_frame(*frame)
    return {name.rpartition("/")[2]: value for name, value in metric.compute().items() if "articulated_bus" in name}


def test_argoverse2_errors_and_cds_match_closed_form():
    actual = compute_argoverse2_metrics(build_boxes(10), build_boxes(11, size=(2, 4, 2), yaw=-np.pi / 2))
    expected_cds = 0.5 * (0.5 + 0.25 + 0.5) / 3
    assert actual == pytest.approx({"AP": 0.5, "ATE": 1, "ASE": 0.75, "AOE": np.pi / 2, "CDS": expected_cds})


def test_argoverse2_distant_prediction_blocks_lower_scoring_match():
    assert compute_argoverse2_metrics(build_boxes(10), build_boxes(30, 10))["AP"] == 0


@pytest.mark.parametrize(("excluded_x", "count", "expected"), [(-50, 99, 1), (-50, 100, 0), (150, 100, 1)])
def test_argoverse2_box_limit_applies_after_range_and_before_region(excluded_x, count, expected):
    predictions = build_boxes(*[excluded_x] * count, 10)
    assert (
        compute_argoverse2_metrics(build_boxes(10), predictions, lambda boxes: boxes.center[:, 0] > 0)["AP"] == expected
    )


def test_argoverse2_region_equals_distance_transform():
    mask = np.zeros((200, 260), bool)
    mask[0:130, 0:120] = mask[170, 200] = True
    pixels = np.argwhere(np.ones_like(mask))
    region = RegionOfInterest(mask, np.array([30.0, -7.0]))
    actual = region.contains_points((pixels[:, ::-1] + 0.5) / 10 + [30, -7])
    np.testing.assert_array_equal(actual.reshape(mask.shape), distance_transform_edt(~mask) <= 50)
    assert not region.contains_points(np.array([[29.0, -6.0]]))[0]


@pytest.mark.parametrize("variant", ["roi", "no_roi"])
def test_argoverse2_metrics_equal_official_output(variant, shared, real_data, tmp_path, monkeypatch):
    monkeypatch.setattr(caching, "get_cache_directory", lambda: tmp_path / "cache")
    ignored_names = ["sensors", "*.npy", *(["map"] if variant == "no_roi" else [])]
    root = shutil.copytree(real_data / "argoverse2", tmp_path / "data", ignore=shutil.ignore_patterns(*ignored_names))
    for log_directory in root.glob("sensor/val/*"):
        (log_directory / "sensors" / "lidar").mkdir(parents=True)
        for timestamp in np.unique(read_feather(log_directory / "annotations.feather")["timestamp_ns"])[::16]:
            (log_directory / "sensors" / "lidar" / f"{timestamp}.feather").touch()
    golden_directory = shared / "golden" / "argoverse2_eval"
    csv_bytes = lzma.decompress((golden_directory / "argoverse2_predictions.csv.xz").read_bytes())
    write_feather(tmp_path / "boxes.feather", csv.read_csv(arrow.BufferReader(csv_bytes)).to_pydict())
    actual = score_saved(DataSettings(sources=[root]), "val", tmp_path / "boxes.feather").compute()

    golden = json.loads((golden_directory / "argoverse2_expected.json").read_text())[variant]["metrics"]
    averages = golden.pop("AVERAGE_METRICS")
    expected = {f"argoverse2/{'' if name == 'CDS' else 'm'}{name}": value for name, value in averages.items()}
    for category, values in golden.items():
        expected |= {f"argoverse2/{category.lower()}/{name}": value for name, value in values.items()}
    assert actual == pytest.approx(expected, abs=1e-6)


def test_lyft_prediction_is_matched_per_threshold_without_second_choice():
    metric = lyft.LyftAP()
    # The IoUs with the first box are 0.78 and 1. The second prediction has an IoU of 0.54 with the other box.
    metric.add_frame(build_boxes(0, 1.2), build_boxes(-0.5, 0))
    actual = metric.compute()
    assert [actual[f"lyft/mAP_{threshold}"] for threshold in (0.5, 0.75, 0.8)] == pytest.approx([0.5, 0.5, 0.25])
    assert actual["lyft/mAP"] == actual["lyft/car/AP"] == pytest.approx(0.4)
    assert "lyft/bus/AP" not in actual


def test_metrics_are_zero_without_predictions():
    metric = lyft.LyftAP()
    metric.add_frame(build_boxes(10), build_boxes())
    assert metric.compute()["lyft/mAP"] == compute_argoverse2_metrics(build_boxes(10), build_boxes())["CDS"] == 0


def test_lyft_metrics_equal_official_output(shared):
    golden = json.loads(lzma.decompress((shared / "golden" / "lyft_eval" / "lyft.json.xz").read_bytes()))

    def parse_boxes(records, token):
        records = [record for record in records if record["sample_token"] == token]
        center, size, rotation = (
            np.array([record[key] for record in records]) for key in ("translation", "size", "rotation")
        )
        return Boxes(
            np.column_stack([center, size[:, [1, 0, 2]], 2 * np.arctan2(rotation[:, 3], rotation[:, 0])]),
            np.array([lyft.CLASSES.index(record["name"]) for record in records]),
            np.array([record.get("score", 1) for record in records]),
        )

    metric = lyft.LyftAP()
    for token in {record["sample_token"] for record in golden["ground_truth"] + golden["predictions"]}:
        metric.add_frame(parse_boxes(golden["ground_truth"], token), parse_boxes(golden["predictions"], token))
    actual = metric.compute()
    expected = {"lyft/mAP": golden["mean"]}
    for threshold, class_aps in golden["average_precision"].items():
        expected |= {f"lyft/{name}/AP_{float(threshold):g}": value for name, value in class_aps.items()}
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-6)
