"""Pre-labeling with `infer --write dataset`, and boxes to and from annotation tools."""

import json
import math
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import lidarpan as package
from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan.io.results import read_result
from lidarpan.io.scans import read_scan, write_scan
from lidarpan.structures import Boxes, Prediction, Sensor, Taxonomy

TOOLS = ["sustechpoints", "labelcloud", "cvat"]
TAXONOMY = Taxonomy(things=("car", "person"), stuff=("road",))
GEOMETRY = np.float32([[10, 2, -1, 4.4, 1.8, 1.5, -2.5], [5, -3, -1, 0.5, 0.8, 1.7, 0.3], [30, 0, -1, 4, 2, 1.5, 0]])
POINTS = np.float32([[10, 2, -1, 0.1], [5, -3, -1, 0.2], [20, 5, -1, 0.3], [7, 7, -1.7, 0.4], [np.nan, 0, 0, 0]])


class StubPredictor:
    """Returns two confident boxes and a weak one. The first box's score falls with the scan's first intensity."""

    spec = SimpleNamespace(
        cameras=None,
        is_camera_only=False,
        sensor=Sensor(),
        model=SimpleNamespace(fusion=SimpleNamespace(min_score=0.3)),
    )
    taxonomy = TAXONOMY
    rotation = None
    offset = 0.0

    def __call__(self, scan, **options):
        boxes = Boxes(
            GEOMETRY + np.float32(self.offset), np.array([0, 1, 0]), np.float32([1 - scan.points[0, 3], 0.5, 0.2])
        )
        return Prediction(
            self.taxonomy,
            boxes,
            np.int32([0, 1, 2, 2, -1]),
            np.int32([1, 2, 0, 0, 0]),
            rotation=self.rotation,
            confidence=np.float32([0.9, 0.8, 0.7, 0.4, 0]),
            sensor=Sensor(height=0.9),
        )


@pytest.fixture
def model(lidarpan, monkeypatch):
    """The predictor of `infer`. The directory `scans` holds six scans, of which 2 is the least certain, then 4."""
    predictor = StubPredictor()
    monkeypatch.setattr(package, "load", lambda *arguments, **options: predictor)
    for index, intensity in enumerate([0.1, 0.1, 0.4, 0.1, 0.3, 0.1]):
        write_scan(f"scans/{index}.npy", np.vstack([[10, 2, -1, intensity], POINTS[1:]]))
    return predictor


def prelabel_scans(lidarpan, *arguments):
    return lidarpan("infer", "scans", "--write", "dataset", "--no-picture", *arguments)


def open_split(path, split="train"):
    return open_dataset(DataSettings(sources=[path]), split)


def read_geometry(path):
    return np.loadtxt(path, usecols=range(7), ndmin=2)


def read_directory(path):
    return {entry: entry.read_bytes() for entry in Path(path).rglob("*") if entry.is_file()}


def test_written_dataset_opens_with_confident_labels_and_summary_ranks_frames(lidarpan, model):
    exit_code, stdout, _ = prelabel_scans(lidarpan)
    assert exit_code == 0 and "(expected box errors): 2 (1.1), 4 (1.0), 0 (0.8)" in stdout
    dataset = open_split("results")
    sample = dataset[0]
    assert dataset.info.taxonomy.classes == TAXONOMY.classes and dataset.info.sensor.height == 0.9
    np.testing.assert_array_equal(sample.points[:, :4], POINTS)
    np.testing.assert_allclose(sample.boxes.geometry, GEOMETRY[:2], atol=1e-6)
    assert sample.semantic.tolist() == [0, 1, 2, -1, -1] and sample.instance.tolist() == [1, 2, 0, 0, 0]
    np.testing.assert_allclose(read_result("results", "0", TAXONOMY).confidence, [0.9, 0.8, 0.7, 0.4, 0], atol=1e-3)
    assert "1 of the val split's 1 frames are model-labelled" in " ".join(
        "".join(lidarpan("check", "results/dataset")[1:]).split()
    )


@pytest.mark.parametrize(("tilt", "expected_tilt"), [(0.4, 0.4), (0.05, 0)])
def test_strongly_tilted_scan_is_leveled_with_its_boxes(lidarpan, model, tilt, expected_tilt):
    model.rotation = Rotation.from_euler("y", tilt).as_matrix()
    prelabel_scans(lidarpan)
    sample = open_split("results/dataset")[0]
    np.testing.assert_allclose(
        sample.points[:4, :3], Rotation.from_euler("y", expected_tilt).apply(POINTS[:4, :3]), atol=1e-5
    )
    np.testing.assert_allclose(sample.boxes.center, sample.points[:2, :3], atol=1e-5)


def test_rerun_keeps_corrected_frames_even_with_overwrite(lidarpan, model):
    prelabel_scans(lidarpan)
    Path("results/dataset/labels/1.txt").write_text("1 2 3 4 2 1 0 car\n")
    np.save("results/dataset/labels/2.npy", np.int32([2, 2, 2, 2, 2]))
    before = read_directory("results/dataset/labels")
    model.offset = 0.25
    assert prelabel_scans(lidarpan, "--overwrite")[0] == 0
    changed_names = {
        path.name for path, content in read_directory("results/dataset/labels").items() if content != before[path]
    }
    assert changed_names == {"0.txt", "3.txt", "4.txt", "5.txt"}


def test_other_datasets_and_other_classes_are_refused(lidarpan, model):
    write_scan("mine/dataset/points/0.npy", POINTS)
    exit_code, _, stderr = prelabel_scans(lidarpan, "--out", "mine")
    assert exit_code == 1 and "not a model-labelled dataset" in stderr and len(read_directory("mine")) == 1
    prelabel_scans(lidarpan)
    before = read_directory("results")
    model.taxonomy = Taxonomy(things=("person", "car"), stuff=("road",))
    assert "other classes" in prelabel_scans(lidarpan)[2] and read_directory("results") == before


@pytest.mark.parametrize("project", ["project", "project.zip"])
@pytest.mark.parametrize("tool", TOOLS)
def test_round_trip_is_exact(lidarpan, model, tool, project):
    prelabel_scans(lidarpan)
    before = read_directory("results")
    assert lidarpan("export-boxes", "results", "--tool", tool, "--out", project)[0] == 0
    assert "Unchanged: 6" in lidarpan("import-boxes", project, "--data", "results")[1]
    assert read_directory("results") == before
    assert lidarpan("import-boxes", project, "--data", "copy")[0] == 0
    sample = open_split("copy")[0]
    np.testing.assert_allclose(sample.boxes.geometry, GEOMETRY[:2], atol=1e-5)
    np.testing.assert_array_equal(sample.points[:, :4], POINTS[:4])
    assert sample.boxes.label.tolist() == [0, 1]


def test_corrections_update_boxes_classes_and_point_labels_and_are_protected(lidarpan, model):
    prelabel_scans(lidarpan)
    lidarpan("export-boxes", "results", "--tool", "labelcloud", "--out", "project", "--top", 2)
    assert sorted(path.name for path in Path("project/pointclouds").iterdir()) == ["2.pcd", "4.pcd"]
    shutil.copytree("project", "stale")
    document = json.loads(Path("project/labels/2.json").read_text())
    assert document["objects"][0]["rotations"]["z"] == pytest.approx(360 - math.degrees(2.5))
    document["objects"][1] |= {"name": "forklift", "centroid": {"x": 20, "y": 5, "z": -1}}
    Path("project/labels/2.json").write_text(json.dumps(document))
    assert lidarpan("import-boxes", "project", "--data", "results")[0] == 0
    dataset = open_split("results")
    assert [dataset.info.taxonomy.box_classes[label] for label in dataset[2].boxes.label] == ["car", "forklift"]
    names = [(*dataset.info.taxonomy.classes, None)[label] for label in dataset[2].semantic]
    assert names == ["car", None, "forklift", None, None]

    before = read_directory("results/dataset")
    assert "2.txt: is not model-labelled" in lidarpan("import-boxes", "stale", "--data", "results")[2]
    assert "is not empty" in lidarpan("export-boxes", "results", "--tool", "cvat", "--out", "project")[2]
    assert prelabel_scans(lidarpan)[0] == 0 and read_directory("results/dataset") == before
    lidarpan("export-boxes", "results", "--tool", "cvat", "--out", "next", "--top", 1)
    assert [path.name for path in Path("next/ds0/pointcloud").iterdir()] == ["4.pcd"]
    assert lidarpan("import-boxes", "stale", "--data", "results", "--overwrite")[0] == 0
    np.testing.assert_allclose(read_geometry("results/dataset/labels/2.txt"), GEOMETRY[:2], atol=1e-5)


def test_rounding_by_cvat_is_not_a_correction(lidarpan, model):
    model.offset = 0.0137
    prelabel_scans(lidarpan)
    lidarpan("export-boxes", "results", "--tool", "cvat", "--out", "project")
    for path in Path("project/ds0/ann").iterdir():
        path.write_text(json.dumps(json.loads(path.read_text(), parse_float=lambda text: round(float(text), 2))))
    assert "Unchanged: 6" in lidarpan("import-boxes", "project", "--data", "results")[1]


def test_datumaro_import_makes_long_side_the_length_of_a_car(lidarpan, model):
    prelabel_scans(lidarpan)
    annotations = [
        {"type": "cuboid_3d", "label_id": label, "position": [1, 2, 3], "rotation": [0, 0, 0.5], "scale": scale}
        for label, scale in [(1, [2, 5, 1.5]), (0, [0.4, 0.9, 1.7])]
    ]
    categories = {"label": {"labels": [{"name": "person"}, {"name": "car"}]}}
    with zipfile.ZipFile("task.zip", "w") as archive:
        document = {"categories": categories, "items": [{"id": "drive/3", "annotations": annotations}]}
        archive.writestr("annotations/default.json", json.dumps(document))
    assert lidarpan("import-boxes", "task.zip", "--data", "results")[0] == 0
    expected = [[1, 2, 3, 5, 2, 1.5, 0.5 + math.pi / 2], [1, 2, 3, 0.4, 0.9, 1.7, 0.5]]
    np.testing.assert_allclose(read_geometry("results/dataset/labels/3.txt"), expected, atol=1e-6)


@pytest.mark.parametrize("tool", TOOLS)
def test_map_coordinates_are_exported_near_origin_and_restored(lidarpan, tool):
    origin = np.array([4e5, 5e6, 100])
    for directory in ("data/points", "data/labels"):
        Path(directory).mkdir(parents=True)
    np.save("data/points/a.npy", np.random.default_rng(0).uniform(-20, 20, (300, 3)) + origin)
    Path("data/labels/a.txt").write_text("400003.1234 5000001.5678 99.5 4 2 1.5 1 car\n")
    expected = read_geometry("data/labels/a.txt")
    lidarpan("export-boxes", "data", "--tool", tool, "--out", "project")
    assert read_scan(next(Path("project").rglob("a.pcd"))).origin is None
    Path("data/labels/a.txt").unlink()
    assert lidarpan("import-boxes", "project", "--data", "data")[0] == 0
    np.testing.assert_allclose(read_geometry("data/labels/a.txt"), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("tool", TOOLS)
def test_real_sustechpoints_file_survives_every_tool(lidarpan, shared, tool):
    def read_values(path):
        records = json.loads(Path(path).read_text())
        keys = [(key, axis) for key in ("position", "scale", "rotation") for axis in "xyz"]
        return records, np.array([[record["psr"][key][axis] for key, axis in keys] for record in records])

    Path("scene/label").mkdir(parents=True)
    records, expected = read_values(shutil.copy(shared / "data/annotation_samples/000950.json", "scene/label"))
    write_scan("first/points/000950.npy", POINTS)
    assert lidarpan("import-boxes", "scene", "--data", "first")[0] == 0
    lidarpan("export-boxes", "first", "--tool", tool, "--out", "project")
    lidarpan("import-boxes", "project", "--data", "second")
    lidarpan("export-boxes", "second", "--tool", "sustechpoints", "--out", "final")
    actual_records, actual = read_values("final/label/000950.json")
    np.testing.assert_allclose(actual[:, :6], expected[:, :6], atol=1e-5)
    np.testing.assert_allclose(np.exp(1j * actual[:, 6:]), np.exp(1j * expected[:, 6:]), atol=1e-5)
    for key in ["obj_type", "obj_id"][: 1 + (tool == "sustechpoints")]:
        assert [record[key] for record in actual_records] == [record[key] for record in records]


def test_labelcloud_angle_unit_comes_from_class_file_or_is_unambiguous(lidarpan, shared):
    Path("project/labels").mkdir(parents=True)
    label_path = Path(shutil.copy(shared / "data/annotation_samples/exemplary.json", "project/labels"))
    write_scan("project/pointclouds/exemplary.bin", POINTS[:4])
    assert lidarpan("import-boxes", "project", "--data", "degrees")[0] == 0
    expected = [-0.1908196, -0.236028, 0.0804618, 0.75, 0.55, 0.15, math.radians(235 - 360)]
    np.testing.assert_allclose(read_geometry("degrees/labels/exemplary.txt")[0], expected, atol=1e-6)
    label_path.write_text(label_path.read_text().replace("235", "2"))
    assert "may be degrees" in lidarpan("import-boxes", "project", "--data", "radians")[2]
    Path("project/labels/_classes.json").write_text('{"format": "centroid_rel"}')
    lidarpan("import-boxes", "project", "--data", "radians")
    assert read_geometry("radians/labels/exemplary.txt")[0, 6] == 2


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ('"psr"', '"box"', "'psr' is missing"),
        ("4.4", "NaN", "finite values"),
        ("[", "", "invalid"),
        ('"x": 0.0', '"x": 1.5', "tilted"),
    ],
)
def test_invalid_file_is_reported_before_anything_is_written(lidarpan, model, old_text, new_text, message):
    prelabel_scans(lidarpan)
    lidarpan("export-boxes", "results", "--tool", "sustechpoints", "--out", "project")
    path = Path("project/label/5.json")
    path.write_text(path.read_text().replace(old_text, new_text))
    exit_code, _, stderr = lidarpan("import-boxes", "project", "--data", "copy")
    assert exit_code == 1 and "5.json" in stderr and message in stderr and not Path("copy").exists()
