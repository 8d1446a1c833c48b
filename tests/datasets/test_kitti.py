import numpy as np
import pytest

from lidarpan.datasets.kitti.labels import read_labels
from lidarpan.datasets.semantickitti import SUBMISSION_IDS
from lidarpan.errors import InputError
from tests.support import synthetic_datasets as synthetic


def get_label_names(dataset, labels):
    return [dataset.info.taxonomy.labels[label] if label >= 0 else None for label in labels]


def test_semantickitti_preserves_points_and_raw_labels(dataset_factory, tmp_path):
    dataset = dataset_factory(synthetic.write_semantickitti(tmp_path), split="val")
    sample = dataset[1]
    scan = synthetic.generate_scan(0.1, synthetic.get_velodyne_pose(1))
    assert (sample.name, dataset.reader.frame(1)) == ("08_000001", ("08", 1))
    assert dataset.info.labels == {"semantic", "instance", "map"}
    np.testing.assert_array_equal(sample.points[:, :4], scan.points)
    assert get_label_names(dataset, sample.semantic) == [
        ("road", "sidewalk", "building", "car")[class_id] for class_id in scan.class_ids
    ]
    np.testing.assert_array_equal(sample.instance, scan.class_ids == synthetic.CAR)
    assert set(sample.segment) == {40, 60, 48, 50, 252 | 7 << 16}
    expected_ids = [10, 11, 15, 18, 20, 30, 31, 32, 40, 44, 48, 49, 50, 51, 70, 71, 72, 80, 81]
    assert [SUBMISSION_IDS[name] for name in dataset.info.taxonomy.classes] == expected_ids


def test_same_instance_id_in_two_classes_gives_two_instances(dataset_factory, tmp_path):
    path = synthetic.write_semantickitti(tmp_path) / "dataset/sequences/00/labels/000000.label"
    raw_labels = np.fromfile(path, "<u4")
    raw_labels[:3] = [30 | 7 << 16, 10 | 65535 << 16, 40 | 7 << 16]
    raw_labels.tofile(path)
    instance = dataset_factory(tmp_path)[0].instance
    assert len({instance[0], instance[1], instance[-1]} - {0}) == 3
    assert instance[2] == 0


@pytest.mark.parametrize(
    ("write_dataset", "period"), [(synthetic.write_semantickitti, 0.104), (synthetic.write_kitti_tracking, 0.1)]
)
def test_sweeps_align_static_geometry(dataset_factory, tmp_path, write_dataset, period):
    dataset = dataset_factory(write_dataset(tmp_path), sweeps=5)
    sample = dataset[2]
    keyframe_point_count = len(synthetic.generate_scan(0.2, np.eye(4)).class_ids)
    assert dataset.info.sensor.sweeps == 3
    np.testing.assert_allclose(np.unique(sample.points[:, 4]), [0, period, 2 * period], atol=1e-6)
    world_points = synthetic.transform_xyz(synthetic.get_velodyne_pose(2), sample.points[keyframe_point_count:])
    wall_mask = world_points[:, 1] > 8
    assert wall_mask.sum() == 600
    np.testing.assert_allclose(world_points[wall_mask, 1], synthetic.WALL_Y, atol=1e-3)
    assert not sample.instance[keyframe_point_count:].any()
    assert sample.semantic is None or (sample.semantic[keyframe_point_count:] == -1).all()
    assert not dataset[0].points[:, 4].any()


def test_sweeps_stop_at_sequence_gap(dataset_factory, tmp_path, caplog):
    (synthetic.write_semantickitti(tmp_path, frame_count=4) / "dataset/sequences/00/velodyne/000001.bin").unlink()
    dataset = dataset_factory(tmp_path, sweeps=4)
    assert [len(np.unique(sample.points[:, 4])) for sample in dataset] == [1, 1, 2]
    assert "not on disk" in caplog.text


def test_kitti_boxes_contain_their_points(dataset_factory, tmp_path):
    dataset = dataset_factory(synthetic.write_kitti(tmp_path))
    sample = dataset[1]
    assert (sample.name, dataset.info.labels) == ("000002", {"boxes", "instance"})
    assert sample.semantic is None
    assert get_label_names(dataset, sample.boxes.label) == ["car", None]
    center = synthetic.transform_xyz(np.linalg.inv(synthetic.get_velodyne_pose(2)), synthetic.get_car_center(0.2))
    np.testing.assert_allclose(sample.boxes.geometry[0], [*center, 4, 2, 1.5, -0.14], atol=1e-4)
    np.testing.assert_array_equal(sample.instance, synthetic.generate_scan(0.2, np.eye(4)).class_ids == synthetic.CAR)


def test_annotated_region_is_camera_field_of_view(dataset_factory, tmp_path):
    region = dataset_factory(synthetic.write_kitti(tmp_path))[0].annotated_region
    expected = {(20, 0): True, (20, 15): True, (20, 19): False, (20, -19): False, (-20, 0): False}
    expected |= {(50, 0): False, (50, 4): True}  # Behind the DontCare region, and beside it.
    assert (region.sample_values(np.array(list(expected)))[0] == 1).tolist() == list(expected.values())


def test_non_default_types_can_be_mapped_to_classes(dataset_factory, tmp_path):
    synthetic.write_kitti(tmp_path)
    assert dataset_factory({"path": tmp_path, "rename": {"Van": "car"}})[0].boxes.label.tolist() == [0, 0]
    assert dataset_factory({"path": tmp_path, "rename": {"van": "van"}})[0].boxes.label.tolist() == [0, 3]
    dataset = dataset_factory(tmp_path, classes={"things": ["Van", "Car", "pedestrian", "cyclist"]})
    assert dataset[0].boxes.label.tolist() == [1, 0]


def test_tracking_reader_returns_track_ids(dataset_factory, tmp_path):
    dataset = dataset_factory(synthetic.write_kitti_tracking(tmp_path), split="val")
    assert [sample.name for sample in dataset] == ["0001_000000", "0001_000001", "0001_000002"]
    assert dataset[2].boxes.track.tolist() == [4, 9]
    np.testing.assert_array_equal(
        dataset[2].instance, synthetic.generate_scan(0.2, np.eye(4)).class_ids == synthetic.CAR
    )


def test_read_labels_needs_no_scans(tmp_path):
    path = tmp_path / "000000.txt"
    path.write_bytes(b"\xef\xbb\xbfCar 0.5 2 -1 1 2 3 4 1.5 1.6 3.9 7 8 9 0.25 0.9\r\n\r\n")
    labels = read_labels(path)
    assert (labels.types[0], labels.truncation[0], labels.occlusion[0], labels.score[0]) == ("Car", 0.5, 2, 0.9)
    assert (labels.dimensions.tolist(), labels.location.tolist()) == ([[1.5, 1.6, 3.9]], [[7, 8, 9]])


@pytest.mark.parametrize("write_dataset", [synthetic.write_semantickitti, synthetic.write_kitti])
def test_test_split_has_no_labels(dataset_factory, tmp_path, write_dataset):
    dataset = dataset_factory(write_dataset(tmp_path), split="test")
    assert not dataset.info.labels
    assert (dataset[0].semantic, dataset[0].boxes, dataset[0].instance) == (None, None, None)


def test_empty_label_file_gives_no_boxes(dataset_factory, tmp_path):
    (synthetic.write_kitti(tmp_path) / "training/label_2/000000.txt").write_text("")
    sample = dataset_factory(tmp_path)[0]
    assert len(sample.boxes) == 0
    assert not sample.instance.any()


@pytest.mark.parametrize(
    ("write_dataset", "file", "corrupt", "message"),
    [
        (synthetic.write_semantickitti, "dataset/sequences/00/labels/000001.label", None, "No such file"),
        (
            synthetic.write_semantickitti,
            "dataset/sequences/00/labels/000001.label",
            lambda content: content[:-8],
            "labels for the",
        ),
        (
            synthetic.write_semantickitti,
            "dataset/sequences/00/velodyne/000001.bin",
            lambda content: content[:-3],
            "cut short",
        ),
        (
            synthetic.write_semantickitti,
            "dataset/sequences/00/poses.txt",
            lambda content: content.splitlines()[0],
            "no pose",
        ),
        (synthetic.write_kitti, "training/label_2/000002.txt", None, "No such file"),
        (synthetic.write_kitti, "training/label_2/000002.txt", lambda content: content[:30], "line 1"),
        (
            synthetic.write_kitti,
            "training/label_2/000002.txt",
            lambda content: content.replace(b"Van", b"Boat"),
            "unknown class 'Boat'",
        ),
        (
            synthetic.write_kitti,
            "training/label_2/000002.txt",
            lambda content: content.replace(b"2.2", b"nan"),
            "line 2",
        ),
        (synthetic.write_kitti, "training/calib/000002.txt", None, "No such file"),
        (synthetic.write_kitti_tracking, "training/label_02/0000.txt", lambda content: b"", "no labels"),
        (synthetic.write_kitti_tracking, "training/oxts/0000.txt", None, "No such file"),
    ],
)
def test_open_error_names_corrupt_file(dataset_factory, tmp_path, write_dataset, file, corrupt, message):
    path = write_dataset(tmp_path) / file
    path.write_bytes(corrupt(path.read_bytes())) if corrupt else path.unlink()
    with pytest.raises(InputError, match=f"{file}.*{message}"):
        dataset_factory(tmp_path, sweeps=2)


def test_unknown_class_id_raises(dataset_factory, tmp_path):
    path = synthetic.write_semantickitti(tmp_path) / "dataset/sequences/00/labels/000000.label"
    np.full(path.stat().st_size // 4, 9, "<u4").tofile(path)
    with pytest.raises(InputError, match=r"000000\.label: unknown class id 9"):
        dataset_factory(tmp_path)[0]
