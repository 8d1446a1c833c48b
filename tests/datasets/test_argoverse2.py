"""Tests the Argoverse 2 reader and its submission file."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from lidarpan.datasets.official import score_saved, scorer_for, submission_for
from lidarpan.datasets.opening import DataSettings
from lidarpan.errors import InputError
from lidarpan.structures import Prediction
from lidarpan_ops.cpu.boxes import find_containing_boxes
from tests.support import synthetic_argoverse2 as argoverse2
from tests.support import synthetic_datasets as synthetic
from tests.support.synthetic_argoverse2 import get_axle_pose, to_timestamp, write_argoverse2

TRAIN_LOG = "sensor/train/train-log"


def edit_feather(path, **columns):
    """Replace `columns` of the table at `path` by constants; None removes a column."""
    table = argoverse2.read_feather(path)
    values = table.to_pydict() | {name: [value] * len(table) for name, value in columns.items()}
    argoverse2.write_feather(path, {name: column for name, column in values.items() if column[0] is not None})


@pytest.mark.parametrize("subdirectory", ["", "sensor", "sensor/val", "sensor/val/val-log"])
def test_layout_is_detected_at_each_level(subdirectory, dataset_factory, tmp_path):
    dataset = dataset_factory(write_argoverse2(tmp_path, frame_count=1) / subdirectory, split="val")
    assert dataset.info.layout == "argoverse2"
    assert dataset.list_frame_names() == [f"val-log_{to_timestamp(0)}"]


def test_splits_are_disjoint_and_test_has_no_boxes(dataset_factory, tmp_path):
    root = write_argoverse2(tmp_path, ("train", "val", "test"), frame_count=1)
    for split in ("train", "val", "test"):
        dataset = dataset_factory(root, split=split)
        assert dataset.list_frame_names() == [f"{split}-log_{to_timestamp(0)}"]
        assert (dataset[0].boxes is None) == (split == "test")
    with pytest.raises(InputError, match="no scenes in its val split"):
        dataset_factory(root, split="val", train_scenes="val-log")


def test_sweeps_boxes_and_poses_recover_street_coordinates(dataset_factory, tmp_path):
    dataset = dataset_factory(write_argoverse2(tmp_path), sweeps=3)
    sample = dataset[2]
    street_from_ego = get_axle_pose(0.2)
    expected_points = [synthetic.generate_scan(time, street_from_ego).points[:, :3] for time in (0.2, 0.1, 0)]
    np.testing.assert_allclose(sample.points[:, :3], np.concatenate(expected_points), atol=0.02)  # stored as float16
    np.testing.assert_allclose(np.unique(sample.points[:, 4]), [0, 0.1, 0.2], atol=1e-7)
    np.testing.assert_allclose(sample.points[:, 3], 0.2)
    assert sample.boxes.label.tolist() == [
        *map(dataset.info.taxonomy.things.index, ["regular_vehicle", "bollard"]),
        -1,
        -1,
    ]
    street_boxes = sample.boxes.apply_transform(street_from_ego)
    np.testing.assert_allclose(street_boxes.geometry[0], [*synthetic.get_car_center(0.2), 4, 2, 1.5, 0], atol=1e-5)
    np.testing.assert_allclose(street_boxes.velocity[:2], [[synthetic.CAR_SPEED, 0], [0, 0]], atol=1e-5)
    assert sample.boxes.track.tolist() == dataset[0].boxes.track.tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(
        dataset.get_frame_metadata(2).world_from_sensor, synthetic.CITY_FROM_STREET @ street_from_ego, atol=1e-9
    )


def test_sweep_accumulation_stops_at_missing_sweep(dataset_factory, tmp_path, caplog):
    root = write_argoverse2(tmp_path, ("train",), frame_count=4)
    (root / TRAIN_LOG / f"sensors/lidar/{to_timestamp(0.1)}.feather").unlink()
    dataset = dataset_factory(root, sweeps=3)
    assert [len(np.unique(dataset[index].points[:, 4])) for index in range(3)] == [1, 1, 2]
    assert "some past sweeps are not on disk" in caplog.text


def test_map_layers_match_street_geometry(dataset_factory, tmp_path):
    dataset = dataset_factory(write_argoverse2(tmp_path, ("train",)))
    assert dataset.info.taxonomy.map_layers == ("drivable_area", "ped_crossing", "divider")
    cell_centers = np.stack([*np.meshgrid(*[np.arange(-29.75, 30, 0.5)] * 2), np.zeros((120, 120))], -1).reshape(-1, 3)
    x, y, _ = synthetic.transform_xyz(get_axle_pose(0.2), cell_centers).T
    signed_distances = np.array([abs(y) - 4, np.maximum(abs(y) - 4, abs(x - 22) - 2), abs(y) - 0.5])
    is_clear = abs(signed_distances) > 0.15
    actual = dataset[2].bev.sample_values(cell_centers[:, :2])
    np.testing.assert_array_equal(actual[is_clear], signed_distances[is_clear] < 0)


def test_camera_uses_nearest_image_and_its_ego_pose(dataset_factory, tmp_path):
    root = write_argoverse2(tmp_path, ("train",), cameras=True)
    assert dataset_factory(root)[1].cameras == ()
    dataset = dataset_factory(root, cameras={})
    (camera,) = dataset[1].cameras
    assert camera.name == "ring_front_center"
    assert (camera.image[..., 0] > 240).all()  # undistortion would leave black borders
    np.testing.assert_allclose(camera.intrinsics, argoverse2.INTRINSICS)
    expected = np.linalg.inv(get_axle_pose(0.12) @ argoverse2.EGO_FROM_CAMERA) @ get_axle_pose(0.1)
    np.testing.assert_allclose(camera.camera_from_lidar, expected, atol=1e-9)
    np.testing.assert_allclose(dataset.frame_from_laser(1)[:3, 3], [1.3, 0, 1.6])
    stereo_dataset = dataset_factory(root, cameras={"names": ["stereo_front_left"]})
    assert [camera.name for camera in stereo_dataset[1].cameras] == ["stereo_front_left"]


@pytest.mark.parametrize(
    ("file_name", "corrupt_file", "message"),
    [
        ("annotations.feather", lambda path: path.unlink(), "no such file"),
        ("annotations.feather", lambda path: path.write_bytes(path.read_bytes()[:200]), "not a complete Feather"),
        ("annotations.feather", lambda path: edit_feather(path, category="TANK"), "unknown category 'TANK'"),
        ("annotations.feather", lambda path: edit_feather(path, tx_m=None), "column 'tx_m'"),
        ("annotations.feather", lambda path: edit_feather(path, width_m=np.nan), "'width_m' has a value that is not"),
        ("city_SE3_egovehicle.feather", lambda path: edit_feather(path, timestamp_ns=1), "no pose within 10 ms"),
        ("map/log_map_archive_log.json", lambda path: path.write_text("[]"), "not a complete vector map"),
        ("calibration/intrinsics.feather", lambda path: path.unlink(), "no such file"),
        ("calibration/intrinsics.feather", lambda path: edit_feather(path, height_px=64), "is for 96×64 pixels"),
    ],
)
def test_invalid_file_raises_error_with_its_path(file_name, corrupt_file, message, dataset_factory, tmp_path):
    root = write_argoverse2(tmp_path, ("train",), frame_count=1, cameras=True)
    corrupt_file(root / TRAIN_LOG / file_name)
    with pytest.raises(InputError, match=message) as error_info:
        dataset_factory(root, cameras={})[0]
    assert file_name in str(error_info.value)


def write_ground_truth_submission(dataset, directory):
    """Submit the ground truth of `dataset`, and return its metrics as scored in memory."""
    scorer = scorer_for(dataset)
    with submission_for(dataset, directory) as submission:
        for index in range(len(dataset)):
            sample = dataset[index]
            prediction = Prediction(dataset.info.taxonomy, boxes=replace(sample.boxes, score=np.full(4, 0.9)))
            scorer.update(index, sample, prediction)
            submission.add(index, sample, prediction)
        assert submission.finish() == [directory / "detection.feather"]
    return scorer.compute()


def test_submission_of_ground_truth_scores_one_inside_region_of_interest(dataset_factory, tmp_path, caplog):
    root = write_argoverse2(tmp_path / "data", ("val",))
    metrics = write_ground_truth_submission(dataset_factory(root, split="val"), tmp_path / "submission")
    assert [metrics[f"argoverse2/{name}/CDS"] for name in ("regular_vehicle", "bollard")] == pytest.approx(
        [1, 0], abs=1e-6
    )
    assert metrics["argoverse2/CDS"] == pytest.approx(1 / 26, abs=1e-6)
    settings = DataSettings(sources=[root])
    actual = score_saved(settings, "val", tmp_path / "submission").compute()
    assert actual == pytest.approx({name: metrics[name] for name in metrics if "argoverse2/" in name}, abs=1e-9)

    shutil.rmtree(root / "sensor/val/val-log/map")
    assert score_saved(settings, "val", tmp_path / "submission").compute()["argoverse2/bollard/AP"] == 1
    assert "omit the official region-of-interest filter" in caplog.text

    edit_feather(tmp_path / "submission/detection.feather", log_id="other-log")
    with pytest.raises(InputError, match="log val-log is missing"):
        score_saved(settings, "val", tmp_path / "submission")


def test_real_boxes_contain_their_recorded_point_counts(dataset_factory, real_data):
    dataset = dataset_factory(real_data / "argoverse2", split="val")
    samples = [dataset[index] for index in range(len(dataset))]
    assert [(len(sample.points), len(sample.boxes)) for sample in samples] == [(99229, 81), (99466, 81), (100660, 47)]
    for index, sample in enumerate(samples):
        expected = dataset.reader.get_log(index).get_annotations(dataset.reader.get_frame_key(index)[1]).point_counts
        actual = [(find_containing_boxes(sample.points, box[None], 0.0) == 0).sum() for box in sample.boxes.geometry]
        np.testing.assert_allclose(actual, expected, rtol=0.01, atol=1)
        assert sample.bev.sample_values(np.zeros((1, 2)))[0, 0] == 1


def test_real_velocities_predict_next_sweep(dataset_factory, real_data):
    dataset = dataset_factory(real_data / "argoverse2", split="val")
    start, end = (dataset[index].boxes.apply_transform(dataset.reader.get_pose(index)) for index in (0, 1))
    start = start[np.argsort(start.track)]
    end = end[np.argsort(end.track)]
    assert start.track.tolist() == end.track.tolist()
    assert np.hypot(*start.velocity.T).max() > 5
    np.testing.assert_allclose(start.center[:, :2] + 0.1 * start.velocity, end.center[:, :2], atol=0.05)
