import shutil

import numpy as np
import pytest

from lidarpan.errors import InputError
from tests.support import synthetic_datasets as synthetic

CLASS_IDS = synthetic.generate_scan(0, np.eye(4)).class_ids


def test_reader_accepts_openpcdet_custom_layout(dataset_factory, tmp_path):
    synthetic.write_folder_dataset(tmp_path)
    (tmp_path / "labels/000004.txt").write_bytes(b"\xef\xbb\xbf# x y z\r\n\r\n1\t2 3 4 5 6 0.5 Traffic Cone\r\n")
    train = dataset_factory(tmp_path)
    val = dataset_factory(tmp_path, split="val")
    assert train.info == val.info
    assert (len(train), train.info.taxonomy.things) == (4, ("Traffic Cone", "Vehicle"))
    assert train.info.labels == {"boxes", "instance"}
    np.testing.assert_array_equal(train[0].instance, CLASS_IDS == synthetic.CAR)
    assert (val[0].boxes.geometry.tolist(), val[0].boxes.label.tolist()) == ([[1, 2, 3, 4, 5, 6, 0.5]], [0])


def test_reader_combines_boxes_and_point_labels(dataset_factory, tmp_path):
    dataset = dataset_factory(synthetic.write_folder_dataset(tmp_path, point_labels=True))
    taxonomy = dataset.info.taxonomy
    assert (taxonomy.things, taxonomy.stuff) == (("Vehicle",), ("road", "sidewalk", "wall"))
    assert dataset.info.labels == {"boxes", "semantic", "instance", "map"}
    np.testing.assert_array_equal(dataset[0].semantic, (CLASS_IDS + 1) % 4)


def test_source_settings_override_dataset_yaml_in_split_directories(dataset_factory, tmp_path):
    scan = synthetic.generate_scan(0, synthetic.EGO_FROM_VELODYNE)
    for split in ("train", "val"):
        synthetic.write_file(tmp_path / split / "velodyne/a.bin", scan.points * np.float32([1, 1, 1, 100]))
        synthetic.write_file(
            tmp_path / split / "labels/a.label", np.array([5, 5, 9, 20 | 3 << 16], "<u4")[scan.class_ids]
        )
    (tmp_path / "dataset.yaml").write_text("labels: {5: floor, 9: null, 20: cart}\nthings: [cart]\nintensity_max: 100")
    dataset = dataset_factory({"path": tmp_path / "val", "intensity_max": 200, "sensor": {"forward": "y"}}, split="val")
    sample = dataset[0]
    assert (sample.name, sample.points[0, 3], dataset.info.sensor.forward) == ("val_a", 0.25, "y")
    assert (dataset.info.labels, dataset.info.taxonomy.map_layers) == ({"semantic", "instance"}, ())
    np.testing.assert_array_equal(sample.semantic, np.array([1, 1, -1, 0])[CLASS_IDS])
    np.testing.assert_array_equal(sample.instance, CLASS_IDS == synthetic.CAR)


def test_unlabeled_scans_open_only_as_test_split(dataset_factory, tmp_path):
    shutil.rmtree(synthetic.write_folder_dataset(tmp_path) / "labels")
    assert [sample.boxes for sample in dataset_factory(tmp_path, split="test")] == [None] * 5
    with pytest.raises(InputError, match=r"labels/000000\.txt: no such file"):
        dataset_factory(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("labels/000001.txt", None, "no such file"),
        ("labels/000001.npy", None, "no such file"),
        ("labels/000001.npy", np.zeros(7, int), "7 labels for the"),
        ("labels/000001.npy", np.zeros(7), "Save integers"),
        ("labels/000001.npy", "0 1 2", "not a NumPy array"),
        ("labels/000001.txt", "1 2 3 4 5 6 0 Boat", "unknown class 'Boat'"),
        ("labels/000001.txt", "1 2 3 4 5 6 0", "line 1"),
        ("labels/000001.txt", "1 2 3 4 0 6 0 Vehicle", "line 1"),
        ("labels/000001.txt", "1 2 3 4 5 6 0 Vehicle 0.9", "line 1"),
        ("labels/000001.txt", "\n1,5 2 3 4 5 6 0 Vehicle", "line 2"),
        ("classes.txt", None, "one a line"),
        ("classes.txt", "0: road\nsidewalk", "line 1"),
        ("dataset.yaml", "label: [road]", "Did you mean 'labels'"),
    ],
)
def test_open_error_names_corrupt_file(dataset_factory, tmp_path, file, content, message):
    path = synthetic.write_folder_dataset(tmp_path, point_labels=True) / file
    path.unlink() if content is None else synthetic.write_file(path, content)
    with pytest.raises(InputError, match=f"{file}.*{message}"):
        dataset_factory(tmp_path)


@pytest.mark.parametrize("unknown_id", [4, -2, 10**6])
def test_unknown_class_id_raises(dataset_factory, tmp_path, unknown_id):
    synthetic.write_file(
        synthetic.write_folder_dataset(tmp_path, point_labels=True) / "labels/000000.npy",
        np.full(len(CLASS_IDS), unknown_id),
    )
    with pytest.raises(InputError, match=rf"000000\.npy: unknown class id {unknown_id}"):
        dataset_factory(tmp_path)[0]


def test_reader_tolerates_case_and_delimiter_variants(dataset_factory, tmp_path):
    reference_root, root = (
        synthetic.write_folder_dataset(tmp_path / name, point_labels=True) for name in ("clean", "été [1]")
    )
    for file_index, path in enumerate(sorted(root.glob("labels/*.txt"))):
        path.write_text(
            path.read_text().replace(" ", [";", ",", ", ", "\t", " "][file_index]).replace("Vehicle", '"VEHICLE"')
        )
    (root / "ImageSets/train.txt").write_text("0;1\r\npoints\\000002.npy\r\n")
    (root / "ImageSets/val.txt").write_text('"000004"\t3')
    (reference_root / "ImageSets/train.txt").write_text("000000\n000001\n000002\n")
    (reference_root / "ImageSets/val.txt").unlink()
    for path in sorted(root.rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.upper()))
    for split in ("train", "val"):
        actual = dataset_factory(root, split=split)
        expected = dataset_factory(reference_root, split=split)
        assert actual.info == expected.info and len(actual) == len(expected)
        for index in range(len(actual)):
            np.testing.assert_array_equal(actual[index].boxes.geometry, expected[index].boxes.geometry)
            np.testing.assert_array_equal(actual[index].semantic, expected[index].semantic)


@pytest.mark.parametrize(
    ("name", "header"), [("classes.txt", "Class name"), ("labels/000000.txt", "x y z l w h yaw c")]
)
def test_header_row_error_names_file_and_line(dataset_factory, tmp_path, name, header):
    path = synthetic.write_folder_dataset(tmp_path, point_labels=True) / name
    path.write_text(f"{header}\n{path.read_text()}")
    with pytest.raises(InputError, match=rf"{name}, line 1: .*title"):
        dataset_factory(tmp_path)


def test_instances_in_one_of_many_files_are_read(dataset_factory, tmp_path):
    for index in range(40):
        synthetic.write_file(tmp_path / f"points/{index:02}.npy", np.full((2, 3), 5.0))
        synthetic.write_file(tmp_path / f"labels/{index:02}.npy", np.array([[0, 0], [0, int(index == 1)]]))
    dataset = dataset_factory({"path": tmp_path, "labels": ["cart"], "things": ["cart"]})
    assert dataset[1].instance.tolist() == [0, 1]
