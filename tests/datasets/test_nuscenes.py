import json
import shutil
import sys

import numpy as np
import pytest

from lidarpan.datasets import caching
from lidarpan.datasets.nuscenes import index
from lidarpan.datasets.nuscenes.metadata import get_official_splits
from lidarpan.errors import InputError
from tests.support import synthetic_datasets as synthetic

STREET_FROM_SENSOR = synthetic.get_ego_pose(0.5) @ synthetic.EGO_FROM_NUSCENES_LIDAR
CLASS_IDS = synthetic.generate_scan(0.5, np.eye(4)).class_ids


def test_boxes_and_velocities_are_in_sensor_frame(dataset_factory, tmp_path):
    dataset = dataset_factory(synthetic.write_nuscenes(tmp_path, tables="any-name"), sweeps=1)
    sample = dataset[1]
    things = dataset.info.taxonomy.things
    assert (dataset.info.labels, dataset.info.taxonomy.stuff) == ({"boxes", "velocity", "instance"}, ())
    assert sample.boxes.label.tolist() == [things.index("car"), -1]  # No point hit the pedestrian.
    world_boxes = sample.boxes.apply_transform(STREET_FROM_SENSOR)
    np.testing.assert_allclose(
        world_boxes.geometry[0], [*synthetic.get_car_center(0.5), *synthetic.CAR_SIZE, 0], atol=1e-3
    )
    np.testing.assert_allclose(world_boxes.velocity, [[synthetic.CAR_SPEED, 0], [0, 0]], atol=1e-3)
    np.testing.assert_array_equal(sample.instance, CLASS_IDS == synthetic.CAR)
    assert np.unique(sample.points[:, 3:], axis=0).tolist() == [[0.5, 0]]
    assert sample.boxes.track[0] == dataset[2].boxes.track[0]


def test_reader_exposes_tokens_poses_and_annotations(dataset_factory, tmp_path):
    reader = dataset_factory(synthetic.write_nuscenes(tmp_path), split="val").reader
    frame = reader.frame(0)
    annotations = reader.annotations(0)
    assert (frame.sample_token, frame.lidar_token) == ("scene-0003-sample0", "scene-0003-scan0")
    global_from_ego = synthetic.CITY_FROM_STREET @ synthetic.get_ego_pose(0)
    np.testing.assert_allclose(frame.global_from_sensor, global_from_ego @ synthetic.EGO_FROM_NUSCENES_LIDAR, atol=1e-9)
    np.testing.assert_allclose(frame.ego_position, global_from_ego[:3, 3])
    assert annotations.category.tolist() == ["vehicle.car", "human.pedestrian.adult", "static_object.bicycle_rack"]
    assert annotations.attribute.tolist() == ["vehicle.moving", "", ""]
    assert (annotations.lidar_points.tolist(), annotations.radar_points.tolist()) == ([100, 0, 3], [1, 1, 1])
    np.testing.assert_allclose(
        annotations.velocity[0], synthetic.CITY_FROM_STREET[:3, 0] * synthetic.CAR_SPEED, atol=1e-5
    )
    assert np.isnan(annotations.velocity[2]).all()


def test_sweeps_are_ego_motion_compensated(dataset_factory, tmp_path):
    dataset = dataset_factory(synthetic.write_nuscenes(tmp_path, extras=["lidarseg"]))
    assert dataset.info.sensor.sweeps == 10
    assert [len(np.unique(sample.points[:, 4])) for sample in dataset] == [1, 6, 10]
    sample = dataset[1]
    sweep_points = sample.points[len(CLASS_IDS) :]
    np.testing.assert_allclose(np.unique(sweep_points[:, 4]), [0.1, 0.2, 0.3, 0.4, 0.5], atol=1e-6)
    world_points = synthetic.transform_xyz(STREET_FROM_SENSOR, sweep_points)
    np.testing.assert_allclose(world_points[world_points[:, 1] > 8, 1], np.full(1500, synthetic.WALL_Y), atol=1e-3)
    oldest_points = synthetic.transform_xyz(
        np.linalg.inv(synthetic.get_ego_pose(0) @ synthetic.EGO_FROM_NUSCENES_LIDAR),
        world_points[sweep_points[:, 4] == 0.5],
    )
    assert dataset.info.sensor.compute_valid_mask(oldest_points).all()
    assert (sample.semantic[len(CLASS_IDS) :] == -1).all()


def test_sweep_carrier_sets_ego_region_of_past_sweeps(dataset_factory, tmp_path):
    source = {"path": synthetic.write_nuscenes(tmp_path), "sweep_carrier": (1000, 1000)}
    assert len(dataset_factory(source)[1].points) == len(CLASS_IDS)


def test_missing_sweeps_are_logged_once(dataset_factory, tmp_path, caplog):
    shutil.rmtree(synthetic.write_nuscenes(tmp_path) / "sweeps")
    assert [dataset_factory(tmp_path, split=split).info.sensor.sweeps for split in ("train", "val")] == [1, 1]
    assert caplog.text.count("sweeps are not on disk") == 1


@pytest.mark.parametrize("extras", [["lidarseg"], ["panoptic"], ["lidarseg", "panoptic"]])
def test_reader_maps_lidarseg_and_panoptic_labels(dataset_factory, tmp_path, extras):
    dataset = dataset_factory(synthetic.write_nuscenes(tmp_path, extras=extras), sweeps=1)
    sample = dataset[1]
    np.testing.assert_array_equal(sample.semantic + 1, np.array([11, 13, 15, 4])[CLASS_IDS])  # The challenge's numbers.
    np.testing.assert_array_equal(sample.instance, CLASS_IDS == synthetic.CAR)
    assert dataset.info.taxonomy.map_layers == ("drivable_area", "walkway")
    assert set(sample.segment) == {24000, 26000, 28000, 17003} if "panoptic" in extras else sample.segment is None


def test_map_expansion_is_aligned_with_scan(dataset_factory, tmp_path):
    dataset = dataset_factory(synthetic.write_nuscenes(tmp_path, extras=["map"]), sweeps=1)
    bev = dataset[1].bev
    layers = dataset.info.taxonomy.map_layers
    assert bev.values.shape == (6, 200, 200)
    expected = {
        (5, 2.5): ["drivable_area"],
        (5, 0): ["drivable_area", "divider"],
        (22, 2.5): ["drivable_area", "ped_crossing"],
        (18, -2.5): ["drivable_area", "stop_line"],
        (40, 6): ["walkway"],
        (5, -15): ["carpark_area"],
        (-25, 0): [],
        (5, 20): [],
    }
    positions = synthetic.transform_xyz(np.linalg.inv(STREET_FROM_SENSOR), [(*xy, 0) for xy in expected])
    actual = bev.sample_values(positions[:, :2]).T
    assert [[name for name, value in zip(layers, row, strict=True) if value] for row in actual] == [*expected.values()]


def test_map_polygons_have_no_offset(dataset_factory, tmp_path):
    bev = dataset_factory(synthetic.write_nuscenes(tmp_path, extras=["map"]), sweeps=1)[1].bev
    rows, columns = np.nonzero(bev.values[4])
    center = np.linalg.solve(bev.cell_from_xy, [columns.mean() + 0.5, rows.mean() + 0.5, 1])
    expected_center = synthetic.transform_xyz(np.linalg.inv(STREET_FROM_SENSOR), (5, -15, 0))
    np.testing.assert_allclose(center[:2], expected_center[:2], atol=0.12)


def test_map_error_names_missing_package(dataset_factory, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(InputError, match=r"boston-seaport\.json: .*pip install opencv-python-headless"):
        dataset_factory(synthetic.write_nuscenes(tmp_path, extras=["map"], keyframes=1))


def test_reader_selects_release_by_split_and_path(dataset_factory, tmp_path):
    synthetic.write_nuscenes(tmp_path)
    synthetic.write_nuscenes(tmp_path, scenes=["scene-0077"], tables="v1.0-test", annotated=False)
    synthetic.write_nuscenes(tmp_path, scenes=["scene-0002"], tables="extract", keyframes=1)
    assert dataset_factory(tmp_path).reader.frame(0).scene == "scene-0001"
    assert dataset_factory(tmp_path / "extract").reader.frame(0).scene == "scene-0002"
    test = dataset_factory(tmp_path, split="test")
    assert (test.reader.frame(0).scene, test.info.labels, test[0].boxes) == ("scene-0077", set(), None)
    assert dataset_factory(tmp_path, split="test", classes={"things": ["car"]}).info.taxonomy.classes == ("car",)


def test_official_splits_have_expected_scenes():
    full_splits = get_official_splits([])
    assert [len(full_splits[split]) for split in ("train", "val", "test")] == [700, 150, 150]
    assert len({scene for scenes in full_splits.values() for scene in scenes}) == 1000
    mini_scenes = [f"scene-{number:04}" for number in (61, 103, 553, 655, 757, 796, 916, 1077, 1094, 1100)]
    assert get_official_splits(mini_scenes)["val"] == ["scene-0103", "scene-0916"]


def test_index_is_cached_and_rebuilt_after_corruption(dataset_factory, tmp_path, monkeypatch):
    synthetic.write_nuscenes(tmp_path)
    files = set(tmp_path.rglob("*"))
    builds = []
    build_index = index._build_index
    monkeypatch.setattr(index, "_build_index", lambda *arguments: builds.append(1) or build_index(*arguments))
    key = dataset_factory(tmp_path).cache_key
    assert (dataset_factory(tmp_path).cache_key, len(builds), set(tmp_path.rglob("*"))) == (key, 1, files)
    (cache_directory,) = (path for path in caching.get_cache_directory().glob("datasets/*") if path.is_dir())
    (cache_directory / "arrays.json").unlink()  # Simulates a process killed during the build.
    assert (len(dataset_factory(tmp_path)), len(builds)) == (3, 2)
    (cache_directory / "box_center.npy").unlink()
    (cache_directory / "box_center.npy").write_bytes(b"")
    assert (len(dataset_factory(tmp_path)[0].boxes), len(builds)) == (3, 3)
    table = tmp_path / "v1.0-trainval/sample_annotation.json"
    table.write_text(json.dumps(json.loads(table.read_text())[1:]))
    assert len(dataset_factory(tmp_path)[0].boxes) == 2
    assert dataset_factory(tmp_path).cache_key != key


@pytest.mark.parametrize(
    ("file", "corrupt", "message"),
    [
        ("lidarseg/v1.0-trainval/scene-0001-scan5_lidarseg.bin", None, "No such file"),
        ("lidarseg/v1.0-trainval/scene-0001-scan5_lidarseg.bin", lambda content: content[:-1], "labels for the"),
        ("panoptic/v1.0-trainval/scene-0001-scan5_panoptic.npz", None, "No such file"),
        ("samples/LIDAR_TOP/scene-0001__LIDAR_TOP__1535639716500000.pcd.bin", None, "No such file"),
        ("maps/expansion/boston-seaport.json", None, "lacks this city"),
        ("maps/expansion/boston-seaport.json", lambda content: b"{}", "not a whole map"),
        ("v1.0-trainval/lidarseg.json", lambda content: b"[]", "lists no labels"),
        ("v1.0-trainval/ego_pose.json", None, "no such table"),
        ("v1.0-trainval/ego_pose.json", lambda content: content[:-9], "not valid JSON"),
        ("v1.0-trainval/sample_annotation.json", lambda content: content.replace(b"size", b"side"), "lacks the field"),
        (
            "v1.0-trainval/instance.json",
            lambda content: content.replace(b'"vehicle.car', b'"gone'),
            "category.json lacks",
        ),
        (
            "v1.0-trainval/category.json",
            lambda content: content.replace(b'"name": "noise', b'"name": "ufo'),
            "class 'ufo'",
        ),
    ],
)
def test_open_error_names_corrupt_file(dataset_factory, tmp_path, file, corrupt, message):
    path = (
        synthetic.write_nuscenes(tmp_path, scenes=["scene-0001"], extras=["lidarseg", "panoptic", "map"], keyframes=2)
        / file
    )
    path.write_bytes(corrupt(path.read_bytes())) if corrupt else path.unlink()
    with pytest.raises(InputError, match=f"{file}.*{message}"):
        dataset_factory(tmp_path)
