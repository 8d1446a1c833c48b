"""Scoring and submitting on miniatures of each layout, with past sweeps and test splits."""

import numpy as np
import pytest

from benchmarks.metrics import score_frames, write_submission
from lidarpan.datasets.official import score_saved
from lidarpan.datasets.opening import open_dataset
from lidarpan.errors import InputError
from lidarpan.structures import Boxes, Prediction
from tests.support import synthetic_datasets
from tests.support.labeled_nuscenes import build_data_settings


def build_gt_predictions(dataset):
    frames = []
    for index in range(len(dataset)):
        sample = dataset[index]
        boxes = None if sample.boxes is None else sample.boxes[sample.boxes.label >= 0]
        frames.append((index, sample, Prediction(dataset.info.taxonomy, boxes, sample.semantic, sample.instance)))
    return frames


def test_concatenated_datasets_get_only_default_metrics(tmp_path):
    sources = [synthetic_datasets.write_kitti(tmp_path / "a"), synthetic_datasets.write_kitti_tracking(tmp_path / "b")]
    dataset = open_dataset(build_data_settings(sources), "train")
    metrics = score_frames(dataset, build_gt_predictions(dataset))
    assert {name.split("/")[0] for name in metrics} == {"detection"}
    assert metrics == {name: 0 if name.endswith("heading_error") else 1 for name in metrics}


def test_nuscenes_map_iou_uses_best_threshold(tmp_path):
    dataset = open_dataset(build_data_settings(synthetic_datasets.write_nuscenes(tmp_path, extras=["map"])), "val")
    sample = dataset[0]
    cell_centers = np.arange(-50, 50, 0.25) + 0.125
    gt_map = sample.bev.sample_values(
        np.stack(np.meshgrid(cell_centers, cell_centers), axis=-1).reshape(-1, 2)
    ).reshape(-1, 400, 400)
    prediction = Prediction(dataset.info.taxonomy, bev=0.42 * (gt_map == 1), bev_extent=(-50, 50, -50, 50))
    metrics = score_frames(dataset, [(0, sample, prediction)])
    assert (metrics["bev/drivable_area/IoU"], metrics["nuscenes/drivable_area/map_IoU"]) == (0, 1)
    assert metrics["nuscenes/map_mIoU"] == (gt_map == 1).any(axis=(1, 2)).mean()


def test_submission_excludes_past_sweeps(tmp_path):
    settings = build_data_settings(
        synthetic_datasets.write_nuscenes(tmp_path / "data", extras=["lidarseg", "panoptic"])
    )
    dataset = open_dataset(settings, "val")
    frames = build_gt_predictions(dataset)
    assert frames[-1][1].points[:, 4].any()
    write_submission(dataset, frames, tmp_path / "out")
    metrics = score_saved(settings, "val", tmp_path / "out").compute()
    assert metrics["semantic/mIoU"] == metrics["panoptic/PQ"] == 1
    assert metrics["nuscenes/car/AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("write_dataset", "patterns"),
    [
        (synthetic_datasets.write_kitti, ["data/*.txt"]),
        (synthetic_datasets.write_semantickitti, ["sequences/11/predictions/*.label"]),
        (
            lambda root: synthetic_datasets.write_nuscenes(
                root, scenes=["scene-0077"], tables="v1.0-test", annotated=False
            ),
            ["lidarseg/lidarseg/test/*_lidarseg.bin", "panoptic/panoptic/test/*_panoptic.npz"],
        ),
    ],
)
def test_test_split_can_be_submitted_but_not_scored(tmp_path, write_dataset, patterns):
    settings = build_data_settings(write_dataset(tmp_path / "data"))
    dataset = open_dataset(settings, "test")
    frames = []
    boxes = Boxes(np.array([[10, 0, -1, 4, 2, 1.5, 0]], np.float32), np.zeros(1, np.int64))
    for index in range(len(dataset)):
        zeros = np.zeros(len(dataset[index].points), np.int32)
        frames.append((index, dataset[index], Prediction(dataset.info.taxonomy, boxes, zeros, zeros + 1)))
    write_submission(dataset, frames, tmp_path / "out")
    for pattern in patterns:
        assert sum(path.stat().st_size > 0 for path in (tmp_path / "out").glob(pattern)) == len(dataset)
    with pytest.raises(InputError, match="the test split has no labels"):
        score_saved(settings, "test", tmp_path / "out")
