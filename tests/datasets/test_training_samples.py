from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from lidarpan.augment.pipeline import AugmentSettings, PasteSettings
from lidarpan.datasets.base import Dataset
from lidarpan.datasets.concat import ConcatDataset
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.datasets.training import TrainingSamples, load_object_database
from lidarpan.errors import InputError
from lidarpan.structures import Boxes, Sample

STREETS = SimulatedStreets("train", SimulatorSettings(train_frames=4, columns=256))


class StubDataset(Dataset):
    """One box per frame, with the classes in `labels`. Every point's intensity is `marker`, which identifies the
    dataset.
    """

    def __init__(self, labels, marker=0):
        self.labels = labels
        self.marker = marker
        self.read_count = 0
        self.info = replace(STREETS.info, layout=f"frames{marker}")

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        self.read_count += 1
        coordinates = [(9, 0, 0), (-9, 0, 0), (9, 0, 0.1), (9, 0, 0.2), (0.5, 0.5, 0), (np.nan, 0, 0)]
        points = np.float32([[x, y, 0, self.marker, lag] for x, y, lag in coordinates])
        boxes = Boxes(np.float32([[9, 0, 0, 1, 1, 1, 0]]), np.array([self.labels[index]]))
        return Sample(f"{self.marker}-{index}", points, boxes=boxes)


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIDARPAN_CACHE", str(tmp_path))


def test_each_epoch_is_new_permutation_of_frames():
    samples = TrainingSamples(StubDataset([0] * 49), AugmentSettings(), 0, 98)
    names = [sample.name for sample in samples]
    assert (len(samples), samples.epoch_length) == (98, 49)
    assert len(set(names[:49])) == len(set(names[49:])) == 49 and names[:49] != names[49:]


def test_invalid_points_are_removed_and_oldest_sweeps_dropped_first():
    lags = {tuple(sample.points[:, 4] * 10) for sample in TrainingSamples(StubDataset([0]), AugmentSettings(), 0, 60)}
    assert lags == {(0, 0), (0, 0, 1), (0, 0, 1, 2)}


def test_sample_depends_only_on_seed_and_index():
    settings = AugmentSettings(paste={"count": 40}, polar_mix=0.5, object_shift=0.2, drop_points=0.2, balance=0.5)
    expected = list(TrainingSamples(STREETS, settings, 1, 9))
    actual = TrainingSamples(STREETS, settings, 1, 9)
    for index in (8, 2, 5, 2):
        assert np.array_equal(actual[index].points, expected[index].points)
        assert np.array_equal(actual[index].boxes.geometry, expected[index].boxes.geometry)
    assert not np.array_equal(TrainingSamples(STREETS, settings, 2, 9)[2].points, expected[2].points)


def test_gt_sampling_stops_in_fade_period():
    original_box_counts = {frame.name: len(frame.boxes) for frame in STREETS}
    samples = TrainingSamples(STREETS, AugmentSettings(paste={"count": 60, "fade": 0.25}), 0, 8)
    assert [len(sample.boxes) > original_box_counts[sample.name] for sample in samples] == [True] * 6 + [False] * 2


def test_object_database_is_cached_per_settings():
    dataset = StubDataset([0, 1, 1])
    assert load_object_database(dataset, PasteSettings(min_points=1)).label.tolist() == [0, 1, 1]
    read_count = dataset.read_count
    assert not load_object_database(dataset, PasteSettings(min_points=1, count=9)).points.flags.owndata
    assert dataset.read_count == read_count
    assert load_object_database(dataset, PasteSettings(min_points=1, database_objects=1)).label.tolist() == [0, 1]
    assert len(load_object_database(dataset, PasteSettings(min_points=2)).label) == 0


@pytest.mark.parametrize(("balance", "expected_count"), [(0, 4), (0.5, 12), (1, 20)])
def test_balance_repeats_frames_with_rare_classes(balance, expected_count):
    samples = TrainingSamples(StubDataset([0] * 36 + [2] * 4), AugmentSettings(balance=balance), 0, 40)
    assert sum(sample.boxes.label[0] == 2 for sample in samples) == expected_count


@pytest.mark.parametrize(("weights", "expected"), [(None, {0: 30, 1: 10}), ([1, 3], {0: 10, 1: 30})])
def test_sources_follow_weights_and_mix_only_within_source(weights, expected):
    concatenated = ConcatDataset([StubDataset([0] * 30), StubDataset([0] * 10, marker=1)], weights)
    samples = TrainingSamples(concatenated, AugmentSettings(polar_mix=1), 0, 40)
    assert Counter(sample.points[:, 3].mean() for sample in samples) == expected


def test_empty_split_raises():
    with pytest.raises(InputError, match="empty"):
        TrainingSamples(StubDataset([]), AugmentSettings(), 0, 1)
