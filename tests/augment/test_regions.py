import numpy as np
import pytest
from scipy.spatial.distance import cdist

from lidarpan.augment.pipeline import AugmentSettings
from lidarpan.augment.regions import (
    RegionSettings,
    cluster_with_dbscan,
    compute_heights_above_ground,
    find_regions,
    sample_keypoints,
)
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.errors import InputError

STREETS = SimulatedStreets("train", SimulatorSettings(beams=32, columns=512, scene_frames=1))


def test_ground_height_matches_minimum_over_nearby_points():
    xyz = np.random.default_rng(0).uniform([-9, -6, -2], [9, 6, 1], (150, 3))
    cell_offsets = np.abs(np.floor(xyz[:, None, :2]) - np.floor(xyz[:, :2]))
    ground_z = np.where(cell_offsets.max(2) <= 3, xyz[:, 2] + 0.1 * cell_offsets.sum(2), np.inf).min(1)
    np.testing.assert_allclose(compute_heights_above_ground(xyz), xyz[:, 2] - ground_z, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_dbscan_matches_breadth_first_search_on_repeated_points(seed):
    rng = np.random.default_rng(seed)
    xyz = rng.uniform(0, [9, 9, 1], (120, 3))
    point_counts = rng.integers(1, 3, len(xyz))
    is_neighbor = cdist(xyz, xyz) <= 0.75
    is_core = (cdist(xyz, xyz.repeat(point_counts, 0)) <= 0.75).sum(1) >= 5
    actual = cluster_with_dbscan(xyz, point_counts, 0.75, 5)
    assert len(set(actual)) > 4 and (~is_core & (actual >= 0)).any() and (actual < 0).any()
    for index in range(len(xyz)):
        if not is_core[index]:
            assert actual[index] in (set(actual[is_neighbor[index] & is_core]) or {-1})
            continue
        reached = np.arange(len(xyz)) == index
        while (expanded := is_neighbor[reached].any(0) & is_core).sum() > reached.sum():
            reached = expanded
        assert np.array_equal(is_core & (actual == actual[index]), reached)


def test_regions_exclude_sloped_ground_and_long_or_high_clusters():
    def build_wall(x, y, length, height):
        """Return points 0.4 m above the ground and higher, along a diagonal."""
        along, z = np.mgrid[0:length:0.25, 0.4:height:0.25].reshape(2, -1)
        return np.column_stack([x + along * 0.5**0.5, y + along * 0.5**0.5, z])

    ground = np.column_stack([*np.mgrid[-15:15:0.5, -15:15:0.5].reshape(2, -1), np.zeros(3600)])
    sizes = [(2, 1.5), (14, 3), (17, 2), (2, 5.5)]
    parts = [ground, *(build_wall(-14 + 5 * index, -12, *size) for index, size in enumerate(sizes))]
    xyz = np.concatenate(parts)
    xyz[:, 2] += 0.08 * xyz[:, 0]
    region_ids = find_regions(xyz, np.ones(len(xyz)), RegionSettings())
    part_ids = np.split(region_ids, np.cumsum(list(map(len, parts)))[:-1])
    (ground_id,), (short_id,), (bus_id,), (long_id,), (high_id,) = map(set, part_ids)
    assert ground_id == long_id == high_id == -1 < min(short_id, bus_id) and short_id != bus_id


def test_keypoints_are_scan_points_whose_regions_follow_objects():
    object_counts = np.zeros(3)
    for index in range(4):
        sample = STREETS[index]
        settings = RegionSettings(region_keypoints=300, background_keypoints=100)
        keypoints = sample_keypoints(sample.points, STREETS.info.grid, settings, np.random.default_rng(0))
        distances = cdist(keypoints.xyz, sample.points[:, :3])
        assert not distances.min(1).any() and (keypoints.region < 0).sum() == 100 < len(keypoints.xyz) <= 400
        region_mask = keypoints.region >= 0
        assert (sample.semantic[distances.argmin(1)][region_mask] == 3).mean() < 0.02  # road
        instance = sample.instance[distances.argmin(1)] * region_mask
        same_object = (instance[:, None] == instance) & (instance > 0)
        same_region = (keypoints.region[:, None] == keypoints.region) & (instance > 0)
        object_counts += (same_object & same_region).sum(), same_object.sum(), same_region.sum()
    assert (object_counts[0] / object_counts[1:] > 0.6).all()


@pytest.mark.parametrize("point_count", [0, 1])
def test_scan_without_regions_gives_only_background_keypoints(point_count):
    points = np.ones((point_count, 5), np.float32)
    keypoints = sample_keypoints(points, STREETS.info.grid, RegionSettings(), np.random.default_rng(0))
    assert keypoints.region.tolist() == [-1] * point_count and keypoints.xyz.shape == (point_count, 3)


@pytest.mark.parametrize("values", [{"laser_mix": 0.5}, {"object_shift": 1}, {"paste": {"counts": {"car": 2}}}])
def test_regions_reject_augmentation_that_edits_objects(values):
    with pytest.raises(InputError, match=f"'{next(iter(values))}.*'regions'"):
        AugmentSettings.parse({"regions": {}, **values}, "config")
