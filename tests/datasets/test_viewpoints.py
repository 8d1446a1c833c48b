"""PCD files in a map frame are transformed to their VIEWPOINT sensor frame for training, inference and evaluation."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from lidarpan.datasets.official.scoring import score_saved
from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.io.results import read_result, result_taxonomy, write_result
from lidarpan.io.scans import read_scan
from lidarpan.models.serialization import save_model
from lidarpan.structures import Boxes, Prediction, Raster, Taxonomy
from tests.support.builders import load_starter
from tests.support.point_cloud_files import encode_pcd

POSITION = np.array([300.0, -200.0, 12.0])
HEADING = 2.2
ROTATION = Rotation.from_euler("z", HEADING)


@pytest.fixture(scope="module")
def points_and_boxes():
    sample = SimulatedStreets("val", SimulatorSettings(beams=32))[0]
    return sample.points[:, :4], sample.boxes.geometry[sample.boxes.label == 0]


@pytest.fixture
def dataset_root(points_and_boxes, tmp_path):
    points, boxes = (values.astype(float) for values in points_and_boxes)
    points[:, :3] = ROTATION.apply(points[:, :3]) + POSITION
    boxes[:, :3] = ROTATION.apply(boxes[:, :3]) + POSITION
    boxes[:, 6] += HEADING
    viewpoint = " ".join(map(str, [*POSITION, *ROTATION.as_quat()[[3, 0, 1, 2]]]))
    for subdirectory in ("points", "labels"):
        (tmp_path / "data" / subdirectory).mkdir(parents=True)
    for name in "ab":
        (tmp_path / "data/points" / f"{name}.pcd").write_bytes(encode_pcd(points, size=8, VIEWPOINT=viewpoint))
        np.savetxt(tmp_path / "data/labels" / f"{name}.txt", boxes, "%.6f " * 7 + "vehicle")
    return tmp_path / "data"


def test_samples_are_in_sensor_frame(dataset_root, points_and_boxes):
    sample = open_dataset(DataSettings(sources=[str(dataset_root)]), "train")[0]
    (points, boxes) = points_and_boxes
    np.testing.assert_allclose(sample.points[:, :4], points, atol=1e-4)
    np.testing.assert_allclose(sample.boxes.geometry[:, :6], boxes[:, :6], atol=1e-4)
    np.testing.assert_allclose(np.cos(sample.boxes.yaw - boxes[:, 6]), 1, atol=1e-6)


def test_saved_results_are_evaluated_in_file_frame(dataset_root, tmp_path):
    settings = DataSettings(sources=[str(dataset_root)])
    geometry = np.loadtxt(dataset_root / "labels/b.txt", usecols=range(7))
    boxes = Boxes(geometry, np.zeros(len(geometry), int), np.full(len(geometry), 0.9, np.float32))
    write_result(Prediction(open_dataset(settings, "val").info.taxonomy, boxes), tmp_path / "out", "b")
    assert score_saved(settings, "val", tmp_path / "out").compute()["detection/mAP"] == pytest.approx(1)


def test_dataset_inference_matches_file_inference(dataset_root, lidarpan, tmp_path):
    save_model(load_starter(), tmp_path / "model.safetensors")  # The ground fit varies by millimeters with the axes.
    options = "--model", "model.safetensors", "--min-score", 0.3, "--write", "pcd"
    for out, source in {"frame": ("--data", dataset_root), "file": (dataset_root / "points/b.pcd",)}.items():
        status, _, errors = lidarpan("infer", *source, "--out", out, *options)
        assert not status, errors
    dataset_result, file_result = (read_result(out, "b", result_taxonomy(out, "b")) for out in ("frame", "file"))
    assert len(file_result.boxes) > 3 and (dataset_result.semantic == file_result.semantic).mean() > 0.999
    np.testing.assert_allclose(dataset_result.boxes.geometry, file_result.boxes.geometry, atol=0.02)
    np.testing.assert_allclose(dataset_result.bev_extent, file_result.bev_extent, atol=1e-3)
    assert ((dataset_result.bev > 0.5) == (file_result.bev > 0.5)).mean() > 0.999
    written_scan = read_scan(tmp_path / "frame/b.labelled.pcd")
    input_scan = read_scan(dataset_root / "points/b.pcd")
    assert (written_scan.origin, written_scan.heading) == (input_scan.origin, pytest.approx(input_scan.heading))
    np.testing.assert_allclose(written_scan.points, input_scan.points, atol=1e-4)


def test_rotating_tilted_prediction_preserves_corners_and_map():
    def compute_box_corner(result):
        axes = result.rotation.T @ Rotation.from_euler("z", result.boxes.yaw[0]).as_matrix()
        return result.boxes.center[0] + axes @ result.boxes.size[0] / 2

    def sample_map_at_box(result):
        return Raster.from_extent(result.bev.round().astype(np.int8), result.bev_extent).sample_values(
            result.upright().boxes.center[:, :2]
        )

    bev = np.zeros((1, 20, 20), np.float32)
    tilt = Rotation.from_euler("xy", [0.2, -0.1]).as_matrix()
    bev[0, 11:16, 14:19] = 1
    boxes = Boxes(np.float32([[6, 3, -1, 4, 2, 1.5, 0.3]]), np.array([0]))
    taxonomy = Taxonomy(things=("vehicle",), map_layers=("drivable_area",))
    before = Prediction(taxonomy, boxes, bev=bev, bev_extent=(-10, 10, -10, 10), rotation=tilt)
    np.testing.assert_allclose(
        compute_box_corner(before.rotate_z(HEADING)), ROTATION.apply(compute_box_corner(before)), atol=1e-5
    )
    assert sample_map_at_box(before) == sample_map_at_box(before.rotate_z(HEADING)) == 1
