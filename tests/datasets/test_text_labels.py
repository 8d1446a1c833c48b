"""Class lists and box files in the forms that people and spreadsheets write."""

import numpy as np
import pytest

from lidarpan.datasets.folder.class_list import read_class_list
from lidarpan.datasets.folder.labels import read_boxes
from lidarpan.errors import InputError
from tests.support import synthetic_datasets as synthetic


def write_text(tmp_path, text):
    (tmp_path / "a.txt").write_text(text, newline="")
    return tmp_path / "a.txt"


@pytest.mark.parametrize(
    "text",
    [
        "road 3\ntraffic cone 0\ncar 7\n",
        "3 road\n0 traffic cone\n\n7 car\n",
        "names:\n  3: road\n  0: traffic cone\n  7: car # parked\n",
        "id,name\n3,road\n0,traffic cone\n7,car\n",
        'name;id\n"road";3\n"traffic cone";0\n"car";7\n;\n',
        "road=3\ntraffic cone = 0\ncar\t7",
        ",0\n3,road\n0,traffic cone\n7,car\n",
        ",id,name\n0,3,road\n1,0,traffic cone\n2,7,car\n",
    ],
)
def test_class_list_with_ids_is_read(tmp_path, text):
    assert read_class_list(write_text(tmp_path, text), True) == {3: "road", 0: "traffic cone", 7: "car"}


@pytest.mark.parametrize(
    "text",
    [
        "road\nlane 1\nlane 2\n\n\n",
        "# My classes\n\nroad # paved\n\n# markings\nlane 1\nlane 2",
        "0\nroad\nlane 1\nlane 2\n",
        'road,\n"lane 1",\n"lane 2",\n',
        "road\r\r\nlane 1\r\r\nlane 2\r\r\n",
        "- road\n- lane 1\n- lane 2",
    ],
)
def test_class_list_without_ids_is_numbered_from_zero(tmp_path, text):
    assert read_class_list(write_text(tmp_path, text), True) == {0: "road", 1: "lane 1", 2: "lane 2"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("road\n\ncar\npole", "line 2: a blank line"),
        ("\nroad\ncar", "line 1: a blank line"),
        ("Campus classes\nroad\ncar", "line 1: .*title"),
        ("Exported from the annotation tool\nroad\ncar", "line 1: .*title"),
        ("Campus\n======\nroad", "line 2"),
        ("car\nroad 3\npole", "line 2: only some lines"),
        ("1 road\n1 car", "line 2"),
        ("0 road 128 64 128\n1 car 0 0 142", "line 1"),
        ("road,car,pole", "line 1"),
        ("1. road\n2. car", "line 1"),
    ],
)
def test_ambiguous_class_list_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_class_list(write_text(tmp_path, text), True)


def test_class_list_ids_label_points(dataset_factory, tmp_path):
    root = synthetic.write_folder_dataset(tmp_path, point_labels=True)
    expected = dataset_factory(root)
    lines = [f"{name} {class_id}" for class_id, name in enumerate((root / "classes.txt").read_text().split())]
    (root / "classes.txt").write_text("\n".join(lines[::-1]))
    actual = dataset_factory(root)
    actual_names, expected_names = (np.take(data.info.taxonomy.labels, data[0].semantic) for data in (actual, expected))
    np.testing.assert_array_equal(actual_names, expected_names)


@pytest.mark.parametrize(
    "text",
    [
        "1.5 2 3 4 5 6 0.5 car # parked",
        "# x y z l w h yaw class\n1.5 2 3 4 5 6 0.5 car#parked",
        "1.5 2 3 4 5 6 0.5 'car' // parked",
        "sep=;\n1,5;2;3;4;5;6;0,5;car;\n;;;;;;;;\n",
        "1,5\t2\t3\t4\t5\t6\t0,5\tcar",
    ],
)
def test_box_line_forms_give_same_box(tmp_path, text):
    geometry, names = read_boxes(write_text(tmp_path, text))
    assert (geometry.tolist(), names) == ([[1.5, 2, 3, 4, 5, 6, 0.5]], ["car"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3,4,5,6,0.5,car,parked", "line 1"),
        ("0,1,,3,4,5,6,0.5,car", "line 1"),
        ("0 1 2 3 4 5 6 1e-05 car", "line 1"),
        ("1 2 3 4 5 6 90 car", "degrees"),
        ("# x y z w l h yaw class\n1 2 3 4 5 6 0 car", "another order"),
        ("1200 300 -90 440 180 150 0.5 car", "centimeters"),
    ],
)
def test_ambiguous_box_line_is_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_boxes(write_text(tmp_path, text))


@pytest.mark.parametrize(("unit", "expected"), [("degrees", np.pi / 2), ("radians", 90)])
def test_yaw_unit_is_applied(dataset_factory, tmp_path, unit, expected):
    for path in synthetic.write_folder_dataset(tmp_path).glob("labels/*.txt"):
        path.write_text("1 2 3 4 5 6 90 car")
    assert dataset_factory({"path": tmp_path, "yaw_unit": unit})[0].boxes.geometry[0, 6] == pytest.approx(expected)
