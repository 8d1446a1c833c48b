"""`infer --write mcap`."""

import json
from pathlib import Path

import numpy as np
import pytest

import lidarpan as package
from lidarpan.inference.predictor import Predictor
from lidarpan.io.ros.messages import build_result_messages
from lidarpan.io.ros.recording import RecordingDirectory
from lidarpan.io.scans import scan_from_array
from lidarpan.structures import Boxes, Prediction, Scan, Sensor, Taxonomy
from tests.cli.test_infer_sequences import POINTS, FixedBoxPredictor, write_scans
from tests.support.builders import load_starter
from tests.support.ros_decoding import decode_points, get_transforms, get_xyz, read_recording, to_matrix
from tests.support.ros_recordings import START_TIME, RecordingBuilder, build_pose_matrix

INFER = ("infer", "--no-picture", "--write", "mcap")
TAXONOMY = Taxonomy(things=("car",), stuff=("road",), boxes=("car",), map_layers=("drivable area", "2nd"))


@pytest.fixture(autouse=True)
def model(monkeypatch):
    model = FixedBoxPredictor()
    monkeypatch.setattr(package, "load", lambda *arguments, **options: model)
    return model


def list_recordings():
    return sorted(path.name for path in Path("results").glob("*.mcap"))


def write_and_read_messages(directory, scan, prediction):
    with RecordingDirectory(directory, [], overwrite=False).open_recording("scan", []) as recording:
        recording.write_frame(build_result_messages(scan, prediction, 5, "/os1"), 5)
    return {topic: message for topic, (message,) in read_recording(directory / "scan.labelled.mcap").items()}


def test_bag_recording_matches_result_files_stamps_and_poses(lidarpan):
    builder = RecordingBuilder("db3")
    for index in range(3):
        builder.add_transform(index / 10, "odom", "lidar", (index / 10, 2.0, 0.0, 0.3)).add_cloud(index / 10, POINTS)
    exit_code, stdout, _ = lidarpan(*INFER, builder.save(Path()))
    assert exit_code == 0 and "drive.labelled.mcap" in stdout
    messages = read_recording("results/drive.labelled.mcap")
    assert {len(topic_messages) for topic_messages in messages.values()} == {3}
    for index, json_path in enumerate(sorted(Path("results").glob("*.json"))):
        cloud = messages["/lidarpan/points"][index]
        assert (cloud.header.stamp.sec, cloud.header.stamp.nanosec) == (START_TIME, index * 10**8)
        points = decode_points(cloud)
        np.testing.assert_array_equal(np.column_stack([points[axis] for axis in "xyz"]), POINTS[:, :3])
        with np.load(json_path.with_suffix(".npz")) as arrays:
            np.testing.assert_array_equal(points["semantic"], arrays["semantic"])
            np.testing.assert_array_equal(points["instance"], arrays["instance"])
        boxes = json.loads(json_path.read_text())["boxes"]
        delete_marker, *markers = messages["/lidarpan/markers"][index].markers
        assert delete_marker.action == 3 and len(markers) == 3 * len(boxes) == 6
        detections = messages["/lidarpan/detections"][index].detections
        for box, detection, cube, text in zip(boxes, detections, markers[::3], markers[2::3], strict=True):
            hypothesis = detection.results[0].hypothesis
            assert (detection.id, cube.id, hypothesis.class_id) == (str(box["track"]), box["track"], box["label"])
            assert hypothesis.score == pytest.approx(box["score"])
            assert text.text == f"{box['label']} #{box['track']} {box['score']:.2f}"
            for pose, size in ((detection.bbox.center, detection.bbox.size), (cube.pose, cube.scale)):
                np.testing.assert_allclose(to_matrix(pose), build_pose_matrix(*box["center"], box["yaw"]), atol=1e-5)
                np.testing.assert_allclose(get_xyz(size), box["size"], atol=1e-5)
        world_from_lidar = get_transforms(messages["/tf"][index])["world", "lidar"]
        np.testing.assert_allclose(world_from_lidar, build_pose_matrix(index / 10, 2, 0, 0.3), atol=1e-5)


def test_tilted_scan_in_map_coordinates_keeps_boxes_and_map_in_position(tmp_path):
    origin = (500_000.0, 4_000_000.0, 100.0)
    rotation = np.array([[0.8, 0, 0.6], [0, 1, 0], [-0.6, 0, 0.8]])
    boxes = Boxes(np.float32([[10, 2, 1, 4, 2, 1.5, np.pi / 2]]), np.array([0]), np.float32([0.9]))
    bev = np.float32([[[0, 0.25], [0.5, 1]], [[0, 0], [0, 0]]])
    prediction = Prediction(
        TAXONOMY, boxes, np.int32([0, -1]), None, bev, (-4, 4, 0, 4), rotation=rotation, sensor=Sensor(height=2)
    )
    scan = Scan(np.float32([[10, 2, 1, 0.5, 0], [np.nan, 0, 0, 0, 0]]), origin=origin)
    messages = write_and_read_messages(tmp_path, scan, prediction.translate_origin(origin))

    transforms = get_transforms(messages["/tf"])
    assert transforms["os1", "os1_origin"][:3, 3].tolist() == list(origin)
    np.testing.assert_allclose(transforms["os1_origin", "os1_ground"][:3, 3], [1.2, 0, -1.6])
    assert messages["/lidarpan/points"].header.frame_id == "os1_origin"
    colors = decode_points(messages["/lidarpan/points"])["rgb"].view("<u4")
    assert colors.tolist() == [0x38B6FF, 0x666666]
    (detection,) = messages["/lidarpan/detections"].detections
    expected_pose = [[0, -0.8, -0.6, 10], [1, 0, 0, 2], [0, -0.6, 0.8, 1], [0, 0, 0, 1]]
    np.testing.assert_allclose(to_matrix(detection.bbox.center), expected_pose, atol=1e-6)
    grid = messages["/lidarpan/map/drivable_area"]
    assert (grid.info.resolution, grid.info.width, grid.info.height) == (2, 4, 2)
    assert list(grid.data) == [0, 0, 25, 25, 50, 50, 100, 100]
    np.testing.assert_allclose(get_xyz(grid.info.origin.position), [-2, 0, -4], atol=1e-6)
    assert "/lidarpan/map/layer_1" in messages


def test_empty_scan_without_boxes_clears_markers(tmp_path):
    boxes = Boxes(np.zeros((0, 7), np.float32), np.zeros(0, np.int64))
    scan = Scan(scan_from_array(POINTS).points[:0])
    messages = write_and_read_messages(tmp_path, scan, Prediction(TAXONOMY, boxes))
    assert [marker.action for marker in messages["/lidarpan/markers"].markers] == [3]
    assert decode_points(messages["/lidarpan/points"]).dtype.names == ("x", "y", "z", "intensity")


def test_recording_of_same_source_is_replaced_and_of_other_source_is_kept(lidarpan):
    write_scans("a/drive/0.npy", "a/drive/1.npy", "b/drive/2.npy", "b/drive/3.npy")
    assert lidarpan(*INFER, "a/drive")[0] == lidarpan(*INFER, "a/drive", "--rate", 4)[0] == 0
    assert list_recordings() == ["drive.labelled.mcap"]
    assert lidarpan(*INFER, "b/drive")[0] == lidarpan(*INFER, "b/drive")[0] == 0
    assert list_recordings() == ["drive-2.labelled.mcap", "drive.labelled.mcap"]
    stamps = [cloud.header.stamp for cloud in read_recording("results/drive.labelled.mcap")["/lidarpan/points"]]
    assert [(stamp.sec, stamp.nanosec) for stamp in stamps] == [(1, 0), (1, 250_000_000)]
    assert lidarpan(*INFER, "a/drive", "b/drive", "--overwrite")[0] == 0
    assert len(list_recordings()) == 2 and not list(Path("results").glob(".*"))


def test_foreign_file_is_refused_before_inference_and_input_is_never_replaced(lidarpan, model):
    write_scans("scan.npy")
    path = RecordingBuilder("bare-mcap").add_cloud(0, POINTS).save(Path("results"), "own")
    path = path.rename("results/scan.labelled.mcap")
    content = path.read_bytes()
    exit_code, _, stderr = lidarpan(*INFER, "scan.npy")
    assert exit_code == 1 and "scan.labelled.mcap" in stderr and "--overwrite" in stderr
    exit_code, _, stderr = lidarpan(*INFER, "scan.npy", path, "--overwrite")
    assert exit_code == 1 and "one of the inputs" in stderr
    assert not model.inputs and path.read_bytes() == content
    assert lidarpan(*INFER, "scan.npy", "--overwrite")[0] == 0 and "/lidarpan/markers" in read_recording(path)


def test_interrupted_run_keeps_earlier_recording(lidarpan, monkeypatch):
    write_scans("drive/0.npy", "drive/1.npy")
    lidarpan(*INFER, "drive")
    content = Path("results/drive.labelled.mcap").read_bytes()

    def interrupt_second_scan(predictor, scan, **options):
        if len(predictor.inputs) == 3:
            raise KeyboardInterrupt
        return predictor.predict(scan)

    monkeypatch.setattr(FixedBoxPredictor, "__call__", interrupt_second_scan)
    assert lidarpan(*INFER, "drive")[0] != 0
    assert Path("results/drive.labelled.mcap").read_bytes() == content and not list(Path("results").glob(".*"))


def test_dataset_recording_has_one_cloud_for_each_frame(lidarpan, monkeypatch):
    monkeypatch.setattr(package, "load", lambda *arguments, **options: Predictor(load_starter()))
    write_scans("data/val/points/0.npy", "data/val/points/1.npy")
    Path("data/val/labels").mkdir()
    for index in range(2):
        Path(f"data/val/labels/{index}.txt").write_text("10 0 0 4 2 1.5 0 vehicle\n")
    exit_code, _, stderr = lidarpan(*INFER, "--data", "data", "--min-score", 0.3)
    assert exit_code == 0, stderr
    clouds = read_recording("results/folder.labelled.mcap")["/lidarpan/points"]
    assert [(cloud.header.stamp.nanosec, cloud.width) for cloud in clouds] == [(0, len(POINTS)), (10**8, len(POINTS))]
