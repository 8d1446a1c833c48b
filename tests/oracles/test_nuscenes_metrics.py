"""Metrics and submission files against nuscenes-devkit."""

import json

import numpy as np
import pytest

from benchmarks.metrics import DEVKIT, build_perturbed_frames, run_devkit, score_frames, write_submission
from lidarpan.datasets.official import score_saved
from lidarpan.datasets.opening import open_dataset
from tests.support.labeled_nuscenes import build_data_settings, write_labeled_nuscenes

pytestmark = pytest.mark.skipif(not DEVKIT.exists(), reason="`make oracles` sets up nuscenes-devkit")


def assert_metrics_match(metrics, expected, prefix):
    expected = {f"{prefix}/{name}": value for name, value in expected.items() if name != "seconds"}
    assert len(expected) > 60
    assert {name: metrics.get(name) for name in expected} == pytest.approx(expected, abs=1e-6)


@pytest.fixture(scope="module")
def nuscenes(real_data, tmp_path_factory):
    """The dataset root, a submission of perturbed ground truth, and its metrics as validation computes them."""
    root = write_labeled_nuscenes(real_data / "nuscenes", tmp_path_factory.mktemp("nuscenes"))
    dataset = open_dataset(build_data_settings(root, sweeps=1), "val")
    directory = tmp_path_factory.mktemp("submission")
    frames = build_perturbed_frames(dataset, 100)
    write_submission(dataset, frames, directory)
    return root, directory, score_frames(dataset, frames)


def test_detection_metrics_match_devkit(nuscenes):
    root, directory, metrics = nuscenes
    expected = run_devkit("detection", root, directory / "detection.json")
    assert 0.05 < expected["mAP"] < 0.9
    assert_metrics_match(metrics, expected, "nuscenes")
    assert_metrics_match(
        score_saved(build_data_settings(root), "val", directory / "detection.json").compute(), expected, "nuscenes"
    )


def test_third_party_submission_metrics_match_devkit(nuscenes, tmp_path):
    root, directory, _ = nuscenes
    document = json.loads((directory / "detection.json").read_text())
    rng = np.random.default_rng(0)
    tokens = rng.permutation(list(document["results"])).tolist()
    document["results"] = {token: rng.permutation(document["results"][token]).tolist() for token in tokens}
    document["results"][tokens[0]] = []
    for box in (box for boxes in document["results"].values() for box in boxes[::3]):
        box["rotation"] = (box["rotation"] + rng.normal(0, 0.1, 4)).tolist()
        box["attribute_name"] = str(rng.choice(["", "vehicle.stopped", "pedestrian.sitting_lying_down"]))
        box["velocity"] = [np.nan, np.nan]
    (tmp_path / "results.json").write_text(json.dumps(document))
    metrics = score_saved(build_data_settings(root), "val", tmp_path / "results.json").compute()
    assert_metrics_match(metrics, run_devkit("detection", root, tmp_path / "results.json"), "nuscenes")


def test_lidarseg_and_panoptic_metrics_match_devkit(nuscenes):
    root, directory, metrics = nuscenes
    expected = run_devkit("points", root, directory)
    assert 0.1 < expected["PQ"] < 0.9
    assert_metrics_match(metrics, expected, "nuscenes")
    assert_metrics_match(score_saved(build_data_settings(root), "val", directory).compute(), expected, "nuscenes")


def test_semantickitti_metrics_match_devkit(real_data, tmp_path):
    settings = build_data_settings(real_data / "semantickitti")
    dataset = open_dataset(settings, "val")
    frames = build_perturbed_frames(dataset, 0)
    write_submission(dataset, frames, tmp_path)
    expected = run_devkit("semantickitti", real_data / "semantickitti", tmp_path)
    assert 0.1 < expected["PQ"] < 0.9
    assert_metrics_match(score_frames(dataset, frames), expected, "semantickitti")
    assert_metrics_match(score_saved(settings, "val", tmp_path).compute(), expected, "semantickitti")
