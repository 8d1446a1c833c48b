"""`view` on sequences, through the Rerun recordings that it saves."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import lidarpan as package
from lidarpan.structures import Boxes, Prediction, Scan, Taxonomy
from lidarpan.viz.playback import PlaybackFrame, play_frames
from tests.cli.test_infer_sequences import POINTS, FixedBoxPredictor, write_scans
from tests.support.ros_recordings import RecordingBuilder

RrdReader = pytest.importorskip("rerun.chunk").RrdReader


@pytest.fixture(autouse=True)
def model(monkeypatch):
    monkeypatch.setattr(package, "load", lambda *arguments, **options: FixedBoxPredictor())


def read_column(path, entity, column):
    """Return the values of `column` of `entity` in the recording `path`, in frame order."""
    value_by_frame = {}
    for chunk in RrdReader(path).stream():
        batch = chunk.to_record_batch()
        if chunk.entity_path == entity and column in batch.schema.names:
            value_by_frame.update(zip(batch["frame"].to_pylist(), batch[column].to_pylist(), strict=True))
    return [value_by_frame[frame] for frame in sorted(value_by_frame)]


def test_bag_plays_saved_results_with_stamps_and_poses(lidarpan):
    builder = RecordingBuilder("db3")
    for index in range(3):
        builder.add_transform(index / 5, "odom", "lidar", (1e6 + index / 8, 0.0, 0.0, 0.0)).add_cloud(index / 5, POINTS)
    bag = builder.save(Path())
    assert lidarpan("infer", bag, "--no-picture")[0] == 0
    results = [json.loads(path.read_text())["boxes"][::-1] for path in sorted(Path("results").glob("*.json"))]
    for source in (["--result", "results"], ["--predict"]):
        assert lidarpan("view", bag, *source, "--out", "drive.rrd")[0] == 0
        labels = read_column("drive.rrd", "/world/sensor/boxes", "Boxes3D:labels")
        assert [sorted(frame_labels) for frame_labels in labels] == [
            sorted(f"{box['label']} #{box['track']} {box['score']:.2f}" for box in boxes) for boxes in results
        ]
    translations = read_column("drive.rrd", "/world/sensor", "Transform3D:translation")
    np.testing.assert_allclose(np.reshape(translations, (3, 3))[:, 0], [0, 0.125, 0.25], atol=1e-4)
    times = [time.total_seconds() for time in read_column("drive.rrd", "/world/sensor/points", "time")]
    assert times == pytest.approx([0, 0.2, 0.4], abs=1e-5)


def test_directory_skips_invalid_scan_and_keeps_foreign_file(lidarpan):
    write_scans("drive/2.npy", "drive/10.npy")
    Path("drive/5.npy").write_text("no scan")
    Path("drive.rrd").write_text("another program's file")
    assert "--overwrite" in lidarpan("view", "drive", "--out", "drive.rrd")[2]
    assert ".rrd" in lidarpan("view", "drive", "--out", "drive.html")[2]
    exit_code, _, stderr = lidarpan("view", "drive", "--out", "drive.rrd", "--overwrite")
    assert exit_code == 1 and stderr.count("Error") == 1 and "5.npy" in stderr
    positions = read_column("drive.rrd", "/world/sensor/points", "Points3D:positions")
    np.testing.assert_allclose(positions, [POINTS[:, :3], POINTS[:, :3] + np.float32([0, 0, 1])])


def test_dataset_plays_from_given_frame(lidarpan):
    write_scans(*(f"data/points/{index}.npy" for index in range(3)))
    Path("data/labels").mkdir()
    for index in range(3):
        Path(f"data/labels/{index}.txt").write_text(f"{10 + index} 0 0 4 2 1.5 0 car\n")
    Path("data/ImageSets").mkdir()
    Path("data/ImageSets/val.txt").write_text("0\n1\n2\n")
    exit_code, _, stderr = lidarpan("view", "--data", "data", "--frame", 1, "--out", "data.rrd")
    assert exit_code == 0, stderr
    assert read_column("data.rrd", "/world/sensor/boxes", "Boxes3D:centers") == [[[11, 0, 0]], [[12, 0, 0]]]


def test_boxes_and_map_are_relative_to_origin_and_cleared_in_next_frame(tmp_path):
    origin = (500_000.0, 4_000_000.0, 0.0)
    scan = Scan(np.float32([[1, 2, 3, 0, 0]]), origin=origin)
    boxes = Boxes(np.float32([[10, 2, 1, 4, 2, 1.5, np.pi / 2]]), np.array([0]))
    taxonomy = Taxonomy(things=("car",), map_layers=("road",))
    prediction = Prediction(taxonomy, boxes, bev=np.float32([[[0, 0, 1], [0, 0, 0]]]), bev_extent=(0, 6, 0, 2))
    frames = [
        PlaybackFrame(scan, prediction.translate_origin(origin), "a", 0),
        PlaybackFrame(scan, Prediction(taxonomy), "b", 1),
    ]
    path = tmp_path / "a.rrd"
    assert play_frames(frames, 10, path) == 2
    assert read_column(path, "/world/sensor/boxes", "Boxes3D:centers") == [[[10, 2, 1]], []]
    quaternions = read_column(path, "/world/sensor/boxes", "Boxes3D:quaternions")
    np.testing.assert_allclose(quaternions[0], [[0, 0, 0.5**0.5, 0.5**0.5]], atol=1e-6)
    assert read_column(path, "/world/sensor/map/road", "Points3D:positions")[0][0][:2] == [5, 0.5]
    assert read_column(path, "/world/sensor/map/road", "Clear:is_recursive") == [[False]]


def test_missing_rerun_gives_install_command(lidarpan, monkeypatch):
    monkeypatch.setitem(sys.modules, "rerun", None)
    write_scans("drive/0.npy")
    assert "pip install rerun-sdk" in lidarpan("view", "drive", "--out", "drive.rrd")[2]
