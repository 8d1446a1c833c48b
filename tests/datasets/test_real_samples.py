"""Tests the readers on real recordings against independent information in the same files."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from lidarpan.errors import InputError


def test_nuscenes_box_point_counts_match_tables(dataset_factory, real_data):
    dataset = dataset_factory(real_data / "nuscenes", split="val")
    assert (len(dataset), dataset.info.sensor.sweeps) == (81, 1)
    actual = []
    expected = []
    for index in range(0, 81, 8):
        sample = dataset[index]
        valid_mask = sample.boxes.label >= 0
        actual += np.bincount(sample.instance, minlength=len(valid_mask) + 1)[1:][valid_mask].tolist()
        expected += dataset.reader.annotations(index).lidar_points[valid_mask].tolist()
    assert 0.9 < np.median(np.divide(actual, expected)) < 1.2
    assert np.corrcoef(actual, expected)[0, 1] > 0.98


def test_empty_split_error_suggests_override(dataset_factory, real_data):
    with pytest.raises(InputError, match=r"data.train_scenes=scene-0523 data.val_scenes=scene-0916$"):
        dataset_factory(real_data / "nuscenes")
    assert len(dataset_factory(real_data / "nuscenes", train_scenes="scene-0523", val_scenes="scene-0916")) == 40


@pytest.mark.parametrize(("directory_name", "frame_count"), [("kitti", 40), ("kitti_tracking", 31)])
def test_kitti_nearby_cars_contain_points(dataset_factory, real_data, directory_name, frame_count):
    dataset = dataset_factory(real_data / directory_name, split="val")
    counts = []
    assert len(dataset) == frame_count
    for index, sample in enumerate(dataset):
        labels = dataset.reader.get_labels(index)
        labels = labels[~labels.dont_care]
        visible_mask = (
            (sample.boxes.label == 0) & (labels.location[:, 2] < 25) & (labels.occlusion + labels.truncation == 0)
        )
        counts += np.bincount(sample.instance, minlength=len(visible_mask) + 1)[1:][visible_mask].tolist()
        assert (sample.annotated_region.sample_values(sample.boxes.center[visible_mask, :2]) == 1).all()
    assert len(counts) > 10
    assert min(counts) > 50


@pytest.mark.parametrize("directory_name", ["semantickitti", "kitti_tracking"])
def test_transformed_sweep_aligns_with_keyframe(dataset_factory, real_data, directory_name):
    dataset = dataset_factory(real_data / directory_name, split="val", sweeps=3)
    points = dataset[2].points
    elevated_points = points[(points[:, 2] > -1) & (points[:, 0] > 5)]
    tree = KDTree(elevated_points[elevated_points[:, 4] == 0, :3])
    oldest_points = elevated_points[elevated_points[:, 4] > 0.15, :3]
    translations = np.concatenate([np.zeros((1, 3)), 0.15 * np.eye(3), -0.15 * np.eye(3)])
    median_distances = [np.median(tree.query(oldest_points + translation)[0]) for translation in translations]
    assert np.argmin(median_distances) == 0
    assert median_distances[0] < np.median(
        tree.query(tree.data, 2)[0][:, 1]
    )  # The spacing of the newest scan's own points.


def test_semantickitti_derived_map_matches_point_labels(dataset_factory, real_data):
    dataset = dataset_factory(real_data / "semantickitti", split="val")
    sample = dataset[0]
    classes = dataset.info.taxonomy.classes
    for name, expected in {"road": [1, 0], "sidewalk": [0, 1], "terrain": [0, 0]}.items():
        actual = sample.bev.sample_values(sample.points[sample.semantic == classes.index(name), :2]).T
        assert (actual == expected).all(axis=1).mean() > 0.85
