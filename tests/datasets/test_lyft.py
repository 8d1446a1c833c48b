"""Tests the Lyft Level 5 reader and its submission file."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from lidarpan.datasets.official import score_saved, scorer_for, submission_for
from lidarpan.datasets.opening import DataSettings
from lidarpan.datasets.source import Source
from lidarpan.errors import InputError
from lidarpan.inference.evaluation import get_source_layout
from lidarpan.structures import Prediction
from tests.support import synthetic_datasets as synthetic
from tests.support.synthetic_argoverse2 import EGO_FROM_CAMERA
from tests.support.synthetic_lyft import CAMERA_TIME_OFFSET, EGO_FROM_LIDAR, write_lyft

TRUNCATED_SCAN = "host-a011_lidar1_1233090652702363606.bin"


def get_street_from_sample(time):
    return synthetic.get_ego_pose(time) @ EGO_FROM_LIDAR @ synthetic.build_pose(yaw=np.pi)


def list_scenes(dataset):
    return sorted({dataset.get_frame_metadata(index).scene[:9] for index in range(len(dataset))})


@pytest.mark.parametrize(
    ("release", "tables", "prefix", "subdirectory"),
    [
        ("", "train_data", "train_", ""),
        ("", "train_data", "train_", "train_data"),
        ("", "train_data", "train_", "train_lidar"),
        ("", "v1.01-train", "", ""),
        ("v1.01-train", "v1.01-train", "", ""),
    ],
)
def test_layout_is_detected_for_each_release(release, tables, prefix, subdirectory, dataset_factory, tmp_path):
    write_lyft(tmp_path / release, frame_count=1, tables=tables, prefix=prefix)
    dataset = dataset_factory(tmp_path / subdirectory)
    assert dataset.info.layout == "lyft"
    assert dataset[0].name == f"host-a001-{tables}_0"


def test_data_version_1_reads_the_tables_as_nuscenes(dataset_factory, tmp_path):
    root = write_lyft(tmp_path, frame_count=1, tables="v1.01-train", prefix="")
    source = {"path": root, "rename": dict.fromkeys(("other_vehicle", "emergency_vehicle", "animal"))}
    dataset = dataset_factory(source, version=1, train_scenes="host-a000-v1.01-train")
    assert dataset.info.layout == "nuscenes"
    assert [get_source_layout(Source(path=str(root)), version) for version in (1, 2)] == ["nuscenes", "lyft"]


def test_splits_are_disjoint(dataset_factory, tmp_path):
    root = write_lyft(tmp_path, scene_count=7, frame_count=1)
    write_lyft(root, frame_count=1, tables="test_data", prefix="test_")
    assert list_scenes(dataset_factory(root, split="val")) == ["host-a000", "host-a006"]
    assert list_scenes(dataset_factory(root)) == [f"host-a00{index}" for index in range(1, 6)]
    test_dataset = dataset_factory(root, split="test")
    assert test_dataset.list_frame_names() == ["host-a000-test_data_0", "host-a001-test_data_0"]
    assert test_dataset[0].boxes is None

    expected = [f"host-a00{index}" for index in range(7) if index != 3]
    assert list_scenes(dataset_factory(root, val_scenes="host-a003-train_data")) == expected
    synthetic.write_file(root / "ImageSets" / "val.txt", "host-a003-train_data\n")
    assert list_scenes(dataset_factory(root)) == expected


def test_sample_faces_forward_and_recovers_street_coordinates(dataset_factory, tmp_path, caplog):
    dataset = dataset_factory(write_lyft(tmp_path))
    sample = dataset[2]
    street_from_sample = get_street_from_sample(0.4)
    keyframe_points = synthetic.generate_scan(0.4, street_from_sample).points[:, :3]
    np.testing.assert_allclose(sample.points[: len(keyframe_points), :3], keyframe_points, atol=1e-5)
    np.testing.assert_allclose(np.unique(sample.points[:, 4]), [0, 0.2, 0.4], atol=1e-6)
    street_points = synthetic.transform_xyz(street_from_sample, sample.points)
    np.testing.assert_allclose(street_points[street_points[:, 2] > 1.6, 1], synthetic.WALL_Y, atol=1e-4)
    assert not caplog.text
    assert sample.heading == np.pi
    assert sample.boxes.center[0, 0] > 10
    assert sample.boxes.label.tolist() == [dataset.info.taxonomy.things.index("car")]
    street_boxes = sample.boxes.apply_transform(street_from_sample)
    np.testing.assert_allclose(street_boxes.geometry[0], [*synthetic.get_car_center(0.4), 4, 2, 1.5, 0], atol=1e-3)
    np.testing.assert_allclose(street_boxes.velocity[0], [synthetic.CAR_SPEED, 0], atol=1e-2)
    assert sample.boxes.track.tolist() == dataset[0].boxes.track.tolist()


def test_camera_is_calibrated_against_rotated_sample(dataset_factory, tmp_path):
    root = write_lyft(tmp_path, cameras=True)
    assert dataset_factory(root)[1].cameras == ()
    (camera,) = dataset_factory(root, cameras={})[1].cameras
    street_from_camera = synthetic.get_ego_pose(0.2 + CAMERA_TIME_OFFSET) @ EGO_FROM_CAMERA
    expected = np.linalg.inv(street_from_camera) @ get_street_from_sample(0.2)
    np.testing.assert_allclose(camera.camera_from_lidar, expected, atol=1e-9)


def test_only_known_truncated_scan_is_completed(dataset_factory, tmp_path):
    root = write_lyft(tmp_path, frame_count=1)
    expected = dataset_factory(root)[0].points
    path = root / "train_lidar" / "host-a001-train_data_0.bin"
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(InputError, match="cut short"):
        dataset_factory(root)
    path.rename(path.with_name(TRUNCATED_SCAN))
    for table_path in (root / "train_data").iterdir():
        table_path.write_text(table_path.read_text().replace(path.name, TRUNCATED_SCAN))
    np.testing.assert_allclose(dataset_factory(root)[0].points, expected, rtol=1e-6)


def test_submission_holds_global_boxes_and_scores_one(dataset_factory, tmp_path):
    root = write_lyft(tmp_path / "data")
    dataset = dataset_factory(root, split="val")
    scorer = scorer_for(dataset)
    with submission_for(dataset, tmp_path / "submission") as submission:
        for index in range(len(dataset)):
            sample = dataset[index]
            prediction = Prediction(dataset.info.taxonomy, boxes=replace(sample.boxes, score=np.array([0.5])))
            scorer.update(index, sample, prediction)
            submission.add(index, sample, prediction)
        (path,) = submission.finish()
    header, first_row, *_ = path.read_text().splitlines()
    token, *values, class_name = first_row.replace(",", " ").split()
    assert (header, token, class_name) == ("Id,PredictionString", "host-a000-train_data_0", "car")
    center = synthetic.transform_xyz(synthetic.CITY_FROM_STREET, synthetic.get_car_center(0))
    np.testing.assert_allclose(np.array(values, float), [0.5, *center, 2, 4, 1.5, 0.7], atol=1e-5)
    assert scorer.compute()["lyft/mAP"] == pytest.approx(1)
    assert score_saved(DataSettings(sources=[root]), "val", path.parent).compute()["lyft/mAP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("token,boxes\n", "expected the header"),
        ("Id,PredictionString\nother,\n", "sample TOKEN is missing"),
        ("Id,PredictionString\nTOKEN,\nTOKEN,\n", "line 3: sample TOKEN is already on line 2"),
        ("Id,PredictionString\nTOKEN,1 0 0 0 2 4 1 car\n", "line 2: expected 'score x y z"),
        ("Id,PredictionString\nTOKEN,1 0 0 0 2 0 1 0 car\n", "sizes above 0"),
        ("Id,PredictionString\nTOKEN,1 0 0 0 2 4 1 0 tank\n", "unknown class 'tank'"),
    ],
)
@pytest.mark.usefixtures("dataset_factory")
def test_invalid_submission_raises_error(text, message, tmp_path):
    root = write_lyft(tmp_path / "data", frame_count=1)
    (tmp_path / "boxes.csv").write_text(text.replace("TOKEN", "host-a000-train_data_0"))
    with pytest.raises(InputError, match=message.replace("TOKEN", "host-a000-train_data_0")):
        score_saved(DataSettings(sources=[root]), "val", tmp_path / "boxes.csv")


def test_real_tables_give_boxes_that_score_one(dataset_factory, real_data, tmp_path):
    shutil.copytree(real_data / "lyft" / "v1.01-train", tmp_path / "v1.01-train")
    with pytest.raises(InputError, match="lidar: none of the scans"):
        dataset_factory(tmp_path, split="val")
    # The sample's own scan is not available, so an unrelated one takes its name.
    (tmp_path / "lidar").mkdir()
    shutil.copy(real_data / "lyft/lidar" / TRUNCATED_SCAN, tmp_path / "lidar/host-a101_lidar1_1240710385903083166.bin")
    shutil.copytree(real_data / "lyft" / "splits", tmp_path / "ImageSets")
    dataset = dataset_factory(tmp_path, split="val")
    sample = dataset[0]
    assert (len(sample.points), len(sample.boxes)) == (53146, 4)
    ego_poses = json.loads((tmp_path / "v1.01-train" / "ego_pose.json").read_text())
    w, x, y, z = next(pose["rotation"] for pose in ego_poses if pose["token"].startswith("b14dc8ee"))
    ego_forward = [1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)]
    assert dataset.get_frame_metadata(0).world_from_sensor[:3, 0] @ ego_forward > 0.999
    scorer = scorer_for(dataset)
    scorer.update(0, sample, Prediction(dataset.info.taxonomy, boxes=sample.boxes))
    assert scorer.compute()["lyft/mAP"] == pytest.approx(1)
