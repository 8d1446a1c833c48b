"""Frame sampling, GT sampling coverage and cache keys on datasets on disk."""

import os
import shutil

import numpy as np
import pytest

from lidarpan.augment.objects import find_objects
from lidarpan.augment.pipeline import AugmentSettings, PasteSettings
from lidarpan.datasets.sampling import FrameSampler, count_objects
from lidarpan.datasets.training import TrainingSamples, load_object_database
from lidarpan.errors import InputError
from tests.datasets.test_training_samples import StubDataset
from tests.support import synthetic_datasets as synthetic
from tests.support.synthetic_waymo import generate_segment, write_v2_segment


class IndexedDataset(StubDataset):
    def read_object_labels(self, index):
        return np.array([self.labels[index]])


def write_waymo(root):
    segment = generate_segment(0)
    write_v2_segment(root / "training", "segment", *segment)
    return segment


@pytest.mark.parametrize(
    "write_dataset",
    [
        synthetic.write_kitti,
        synthetic.write_kitti_tracking,
        synthetic.write_semantickitti,
        synthetic.write_nuscenes,
        synthetic.write_folder_dataset,
        write_waymo,
    ],
)
def test_classes_are_counted_without_reading_frames(write_dataset, dataset_factory, tmp_path, monkeypatch):
    write_dataset(tmp_path)
    dataset = dataset_factory(str(tmp_path))
    expected = [set(find_objects(sample, dataset.info.taxonomy).label.tolist()) - {-1} for sample in dataset]
    monkeypatch.setattr(type(dataset), "__getitem__", None)
    assert any(expected)
    assert [set(np.flatnonzero(counts).tolist()) for counts in count_objects(dataset)] == expected


@pytest.mark.usefixtures("dataset_factory")
def test_extended_epoch_counts_a_frame_once_per_class():
    dataset = IndexedDataset([0] * 6)
    dataset.read_object_labels = lambda index: np.array([0, 0, 1] if index < 2 else [0])
    sampler = FrameSampler(dataset, AugmentSettings(balance=1, extend_epoch=True), 0)
    assert sampler.epoch_length == 8
    # Each class has 4 draws: class 1 within its 2 frames, and class 0 within all 6.
    assert sum(sampler.get_frame_index(position) < 2 for position in range(8)) in (5, 6)


def test_segmenter_draws_only_waymo_frames_with_point_labels(dataset_factory, tmp_path):
    write_waymo(tmp_path)
    dataset = dataset_factory(str(tmp_path))
    labeled_indices = {index for index, sample in enumerate(dataset) if sample.semantic is not None}
    assert 0 < len(labeled_indices) < len(dataset)
    sampler = FrameSampler(dataset, AugmentSettings(), 0, [{"semantic"}])
    assert sampler.epoch_length == len(labeled_indices)
    assert set(map(sampler.get_frame_index, range(20))) == labeled_indices
    assert FrameSampler(dataset, AugmentSettings(), 0, [{"semantic"}, {"boxes"}]).epoch_length == len(dataset)


@pytest.mark.usefixtures("dataset_factory")
def test_database_finds_every_rare_object_and_skips_abundant_classes():
    dataset = IndexedDataset([0] * 2995 + [2] * 5)
    database = load_object_database(dataset, PasteSettings(min_points=1, database_objects=5))
    assert database.label.tolist() == [0] * 5 + [2] * 5
    assert dataset.read_count < 40


@pytest.mark.usefixtures("dataset_factory")
@pytest.mark.parametrize(("fill_quota", "expected_count"), [(True, 4), (False, 1)])
def test_quota_is_filled_where_no_ground_is_observed(fill_quota, expected_count):
    settings = AugmentSettings(paste={"count": 4, "min_points": 1, "fade": 0, "fill_quota": fill_quota})
    assert [len(sample.boxes) for sample in TrainingSamples(StubDataset([0]), settings, 0, 5)] == [expected_count] * 5


def test_cache_key_changes_with_poses(dataset_factory, tmp_path):
    synthetic.write_semantickitti(tmp_path)
    original_key = dataset_factory(str(tmp_path), sweeps=2).cache_key
    assert dataset_factory(str(tmp_path), sweeps=2).cache_key == original_key
    (poses_path,) = tmp_path.glob("**/00/poses.txt")
    poses = np.loadtxt(poses_path)
    poses[1, 3] += 1
    np.savetxt(poses_path, poses)
    assert dataset_factory(str(tmp_path), sweeps=2).cache_key != original_key


def test_cache_key_distinguishes_files_with_equal_names_sizes_and_times(dataset_factory, tmp_path):
    synthetic.write_kitti(tmp_path / "original")
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    keys = [dataset_factory(str(tmp_path / name)).cache_key for name in ("original", "copy")]
    scan_path = dataset_factory(str(tmp_path / "copy")).reader.get_frame_files(0)[0]
    status = scan_path.stat()
    np.fromfile(scan_path, "<f4").reshape(-1, 4)[::-1].tofile(scan_path)
    os.utime(scan_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert len({*keys, dataset_factory(str(tmp_path / "copy")).cache_key}) == 3


def test_waymo_elongation_reaches_augmented_samples(dataset_factory, tmp_path):
    _, frames = write_waymo(tmp_path)
    dataset = dataset_factory(str(tmp_path), point_features=["elongation"], sweeps=2)
    images = [image for frame in frames for image in frame["images"].values()]
    elongations = np.concatenate([image[image[..., 0] > 0, 2] for image in images]).astype(np.float32)
    assert len(np.unique(elongations)) > 50
    settings = AugmentSettings(polar_mix=0.5, laser_mix=0.5, drop_points=0.5, paste={"count": 5, "min_points": 1})
    for sample in TrainingSamples(dataset, settings, 0, 4):
        assert sample.feature_names == ("elongation",)
        assert np.isin(sample.points[:, 5], elongations).all()


def test_missing_point_feature_is_reported_on_opening(dataset_factory, tmp_path):
    synthetic.write_kitti(tmp_path)
    with pytest.raises(InputError, match="no feature 'elongation'"):
        dataset_factory(str(tmp_path), point_features=["elongation"])
