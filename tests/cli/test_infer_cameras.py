"""`infer` and `evaluate` with camera images."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import lidarpan as library
from lidarpan.inference.camera_inputs import NO_IMAGES_NOTICE, UNUSED_IMAGES_NOTICE
from lidarpan.io.scans import write_scan
from lidarpan.structures import CameraImage
from lidarpan.utils.logging import log_once
from tests.support import builders
from tests.support.camera_networks import CAMERA_ONLY_OVERRIDES, build_camera_network

CAMERA = CameraImage(
    "front",
    np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8),
    [[60, 0, 48], [0, 60, 32], [0, 0, 1]],
    [[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]],
)
SIMULATOR_OVERRIDE = "data.simulator={beams: 16, columns: 256, val_frames: 1, camera_count: 2}"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    networks = {
        "fused": build_camera_network("model.heads.depth={type: depth}"),
        "camera_only": build_camera_network(*CAMERA_ONLY_OVERRIDES),
        "lidar_only": builders.build_network(),
    }
    for name, network in networks.items():
        library.save_model(network, directory / f"{name}.safetensors")
    return {name: directory / f"{name}.safetensors" for name in networks}


@pytest.fixture(scope="module")
def points():
    return builders.get_dataset()[0].points[:, :4]


@pytest.fixture(scope="module")
def expected_map(models, points):
    return library.load(models["fused"], device="cpu")(points, cameras=[CAMERA]).bev


@pytest.fixture
def drive(tmp_path, points):
    """A directory with the scans a, b and c, of which c has no image."""
    root = tmp_path / "drive"
    (root / "images/front").mkdir(parents=True)
    (root / "points").mkdir()
    for name in "abc":
        write_scan(root / f"points/{name}.npy", points)
    for name in "ab":
        Image.fromarray(CAMERA.image).save(root / f"images/front/{name}.png")
    entry = {"camera_matrix": CAMERA.intrinsics.tolist(), "camera_from_lidar": CAMERA.camera_from_lidar.tolist()}
    (root / "calibration.yaml").write_text(yaml.safe_dump({"cameras": {"front": entry}}))
    return root


def read_map(path):
    return np.load(path)["bev"]


def join_lines(text):
    return " ".join(text.split())


def test_images_beside_scans_are_used_and_depth_is_written(lidarpan, models, drive, expected_map):
    status, output, _ = lidarpan("infer", drive / "points", "--model", models["fused"], "--no-picture")
    assert status == 0 and NO_IMAGES_NOTICE in join_lines(output)
    np.testing.assert_allclose(read_map("results/a.npz"), expected_map, atol=1e-5)
    assert np.load("results/a.npz")["depth_map_names"].tolist() == ["front"]
    assert "depth_maps" not in np.load("results/c.npz")

    log_once.cache_clear()
    arguments = "--model", models["fused"], "--no-picture", "--no-images", "--out", "lidar"
    status, output, _ = lidarpan("infer", drive / "points/a.npy", *arguments)
    assert status == 0 and NO_IMAGES_NOTICE not in join_lines(output)
    np.testing.assert_array_equal(read_map("lidar/a.npz"), read_map("results/c.npz"))


def test_loose_image_is_used_with_a_calibration_file(lidarpan, models, drive, expected_map):
    calibration_path = (drive / "calibration.yaml").rename(drive / "rig.yaml")
    arguments = "--model", models["fused"], "--no-picture"
    status, _, errors = lidarpan("infer", drive / "points", *arguments, "--out", "failed")
    assert status == 1 and join_lines(errors).count("have no calibration") == 1
    arguments += "--camera", drive / "images/front/a.png", "--calibration", calibration_path
    assert lidarpan("infer", drive / "points/c.npy", *arguments)[0] == 0
    np.testing.assert_allclose(read_map("results/c.npz"), expected_map, atol=1e-5)
    assert "--camera names one image" in join_lines(lidarpan("infer", drive / "points", *arguments)[2])


def test_lidar_only_model_reads_images_only_on_request_and_never_replaces_them(lidarpan, models, drive):
    arguments = "infer", drive / "points/a.npy", "--model", models["lidar_only"]
    (drive / "images/front/b.png").write_bytes(b"invalid")
    assert lidarpan("infer", drive / "points/b.npy", *arguments[2:], "--no-picture")[0] == 0
    status, output, _ = lidarpan(*arguments, "--images", "--no-picture")
    assert status == 0 and UNUSED_IMAGES_NOTICE in join_lines(output)
    assert lidarpan(*arguments, "--images", "--out", drive / "images/front", "--overwrite")[0] != 0
    np.testing.assert_array_equal(Image.open(drive / "images/front/a.png"), CAMERA.image)


def test_camera_only_model_without_images_is_one_error(lidarpan, models, drive):
    (drive / "images").rename(drive / "other")
    status, _, errors = lidarpan("infer", drive / "points", "--model", models["camera_only"])
    assert status == 1 and join_lines(errors).count("camera-only") == 1 and not list(Path().glob("results/*.npz"))
    status, _, errors = lidarpan("infer", "--data", drive, "--split", "test", "--model", models["camera_only"])
    assert status == 1 and join_lines(errors).count("camera-only") == 1


@pytest.mark.parametrize("has_camera_info", [True, False])
def test_bag_images_are_used(lidarpan, models, drive, points, expected_map, has_camera_info):
    pytest.importorskip("rosbags")
    from tests.support.ros_recordings import RecordingBuilder

    builder = RecordingBuilder("mcap").add_cloud(0, points).add_image(0.01, "/left/image_raw", CAMERA.image)
    if has_camera_info:
        builder.add_camera_info(0, "/left/camera_info", CAMERA.image_size, CAMERA.intrinsics)
        builder.add_transform(0, "lidar", "optical", (0, 0, 0), "/tf_static", (-0.5, 0.5, -0.5, 0.5))
    arguments = "infer", builder.save(drive, "bag"), "--model", models["fused"], "--no-picture"
    if not has_camera_info:
        status, _, errors = lidarpan(*arguments)
        assert status == 1 and "/left/image_raw has no calibration" in join_lines(errors)
        arguments += "--calibration", drive / "calibration.yaml"
    assert lidarpan(*arguments)[0] == 0
    np.testing.assert_allclose(read_map(next(Path("results").glob("*.npz"))), expected_map, atol=1e-4)


def test_dataset_is_predicted_and_scored_with_and_without_images(lidarpan, models):
    arguments = "--data", "simulated", SIMULATOR_OVERRIDE, "--model", models["fused"]
    assert lidarpan("infer", *arguments)[0] == 0
    assert len(np.load(next(Path("results").glob("*.npz")))["depth_maps"]) == 2
    status, output, _ = lidarpan("evaluate", *arguments, "--json", "scores.json")
    assert status == 0 and "without images" in output and NO_IMAGES_NOTICE not in join_lines(output)
    scores = json.loads(Path("scores.json").read_text())
    assert "depth/AbsRel" in scores and "without_images/depth/AbsRel" not in scores
    assert scores["without_images/semantic/accuracy"] != scores["semantic/accuracy"]
    assert lidarpan("infer", *arguments, "--no-images", "--out", "lidar")[0] == 0
    assert lidarpan("evaluate", *arguments, "--predictions", "lidar", "--json", "lidar.json")[0] == 0
    lidar_scores = json.loads(Path("lidar.json").read_text())
    assert scores["without_images/semantic/mIoU"] == pytest.approx(lidar_scores["semantic/mIoU"])
