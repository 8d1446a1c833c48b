"""Waymo metrics and submission files against the official package."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from benchmarks.metrics import ROOT, build_perturbed_frames, score_frames, write_submission
from lidarpan.datasets.opening import open_dataset
from lidarpan.datasets.waymo.metadata import POINT_CLASSES
from tests.support.crowded_waymo import write_crowded_waymo
from tests.support.labeled_nuscenes import build_data_settings

WAYMO_PYTHON = ROOT / ".venv-waymo" / "bin" / "python"


@pytest.mark.skipif(not WAYMO_PYTHON.exists(), reason="`make oracles` sets up waymo-open-dataset")
def test_submission_metrics_match_official_package(tmp_path):
    generated = write_crowded_waymo(tmp_path)
    dataset = open_dataset(build_data_settings(tmp_path), "val")
    frames = build_perturbed_frames(dataset, 150)
    write_submission(dataset, frames, tmp_path / "out")
    command = [WAYMO_PYTHON, Path(__file__).with_name("waymo_submission_official.py"), tmp_path, tmp_path / "out"]
    official = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
    metrics = score_frames(dataset, frames)

    assert len(official["detection"]) == 32
    for breakdown, expected in official["detection"].items():
        name, start, level = re.search(r"_TYPE_([A-Z]+)_(?:\[(\d+).*\)_)?LEVEL_(\d)", breakdown).groups()
        band = {None: "", "0": "_0-30m", "30": "_30-50m", "50": "_50m+"}[start]
        actual = [metrics[f"waymo/{name.lower()}/L{level}/{metric_name}{band}"] for metric_name in ("AP", "APH")]
        assert actual == pytest.approx(expected, abs=1e-5), breakdown

    gt_labels = []
    predicted_labels = []
    for index, (context, timestamp, image) in enumerate(official["images"]):
        frame = generated[context, timestamp]
        labels = frame["labels"][index % 2][..., 1] * (frame["images"][1, index % 2][..., 0] > 0)
        gt_labels = np.append(gt_labels, labels[labels > 0])
        predicted_labels = np.append(predicted_labels, np.array(image)[labels > 0])
    for label, name in list(enumerate(POINT_CLASSES))[1:]:
        iou = ((gt_labels == label) & (predicted_labels == label)).sum() / (
            (gt_labels == label) | (predicted_labels == label)
        ).sum()
        assert metrics[f"waymo/{name}/IoU"] == pytest.approx(iou)
