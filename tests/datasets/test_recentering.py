"""Training on a `folder` dataset of odometry-frame scans, or of clouds that exceed the grid."""

import numpy as np

from lidarpan.augment.pipeline import AugmentSettings
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.datasets.training import TrainingSamples
from lidarpan.io.scans import read_scan
from tests.support.synthetic_datasets import write_file


def write_dataset(root, points, box_centers):
    for split in ("train", "val"):
        write_file(root / split / "points" / "0.npy", np.float32(points))
        write_file(
            root / split / "labels" / "0.txt", "".join(f"{x} {y} {z} 4 2 1.5 0 car\n" for x, y, z in box_centers)
        )
    return root


def test_scan_in_an_odometry_frame_is_recentered_with_its_boxes(dataset_factory, tmp_path):
    offset = np.array([60, -30, 5])
    points = SimulatedStreets("val", SimulatorSettings(beams=32, columns=512))[0].points[:, :4]
    root = write_dataset(tmp_path, points + np.append(offset, 0), [offset + np.array([10, 2, -1])])
    sample = dataset_factory({"path": root})[0]
    np.testing.assert_allclose(sample.origin, offset, atol=1.5)
    np.testing.assert_allclose(sample.boxes.center[0] + sample.origin, offset + np.array([10, 2, -1]), atol=1e-3)
    np.testing.assert_allclose(sample.points[:, :3] + sample.origin, points[:, :3] + offset, atol=1e-3)

    site_grid = {"low": [20, -70, 0], "high": [100, 10, 8]}
    for settings in ({"version": 1}, {"grid": site_grid}):
        assert dataset_factory({"path": root}, **settings)[0].origin is None


def test_real_scans_in_their_sensor_frame_are_not_recentered(dataset_factory, real_data, tmp_path):
    for index, pattern in enumerate(("kitti/**/*.bin", "semantickitti/**/*.bin", "nuscenes/**/*.pcd.bin")):
        points = read_scan(min(real_data.glob(pattern))).points[:, :4]
        assert dataset_factory({"path": write_dataset(tmp_path / str(index), points, [(9, 0, 0)])})[0].origin is None


def test_one_epoch_covers_every_point_of_a_large_cloud(dataset_factory, tmp_path):
    slope = 0.03
    points = np.random.default_rng(0).uniform([-200, -10, 0, 0], [200, 10, 0.01, 0], (20_000, 4))
    points[:, 2] += slope * points[:, 0]
    points[:, 3] = (points[:, 0] + 200) / 400  # the intensity identifies a point's original x
    dataset = dataset_factory({"path": write_dataset(tmp_path, points, [(150, 0, slope * 150 + 0.75)])})
    training_samples = TrainingSamples(dataset, AugmentSettings(), seed=0, total=40)
    assert training_samples.epoch_length == 9  # cores of 51.2 m
    samples = [training_samples[index] for index in range(9)]

    tile_points = np.concatenate([sample.points for sample in samples])
    assert abs(tile_points[:, :2]).max() <= 51.2
    is_off_ego = abs(points[:, :2]).max(axis=1) > 1
    assert np.isin(np.float32(points[is_off_ego, 3]), tile_points[:, 3]).all()
    assert abs(np.median(tile_points[:, 2]) + dataset.info.sensor.height) < 1
    boxed_samples = [sample for sample in samples if abs(sample.boxes.center[0, :2]).max() < 45]
    assert boxed_samples
    for sample in boxed_samples:
        nearest_index = np.linalg.norm(sample.points[:, :3] - sample.boxes.center[0], axis=1).argmin()
        assert abs(sample.points[nearest_index, 3] * 400 - 200 - 150) < 2
