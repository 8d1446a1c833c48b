"""Images and calibration files beside the scans of the plain layout."""

import json

import numpy as np
import pytest
import yaml
from PIL import Image

from lidarpan.datasets.calibration_files import read_calibrations
from lidarpan.datasets.camera_files import read_scan_cameras
from lidarpan.errors import FileError, InputError
from tests.support import synthetic_datasets as synthetic
from tests.support.marker_images import compute_marker_error, project_brown_conrady, write_marker_image

POINT = [10.5, -4.0, -1.2]
POINT_IN_CAMERA = [4.0, 1.0, 10.0]
CAMERA_MATRIX = [200, 0, 160, 0, 210, 100, 0, 0, 1]
CAMERA_FROM_LIDAR = [[0, -1, 0, 0], [0, 0, -1, -0.2], [1, 0, 0, -0.5], [0, 0, 0, 1]]
COEFFICIENTS = [-0.3, 0.1, 0.005, -0.004, 0.01]
CAMERA = {
    "image_width": 320,
    "image_height": 200,
    "camera_matrix": CAMERA_MATRIX,
    "camera_from_lidar": CAMERA_FROM_LIDAR,
}
CAMERA_INFO = {
    "image_width": 320,
    "image_height": 200,
    "camera_name": "narrow_stereo",
    "camera_matrix": {"rows": 3, "cols": 3, "data": CAMERA_MATRIX},
    "distortion_model": "plumb_bob",
    "distortion_coefficients": {"rows": 1, "cols": 5, "data": COEFFICIENTS},
    "rectification_matrix": {"rows": 3, "cols": 3, "data": [0.96, 0, -0.28, 0, 1, 0, 0.28, 0, 0.96]},
    "projection_matrix": {"rows": 3, "cols": 4, "data": [180, 0, 150, -20, 0, 180, 90, 0, 0, 0, 1, 0]},
}
PINHOLE_PIXEL = (240, 121)
DISTORTED_PIXEL = project_brown_conrady(POINT_IN_CAMERA, 200, 210, 160, 100, *COEFFICIENTS)
RECTIFIED_PIXEL = project_brown_conrady([0.96 * 4 - 2.8, 1, 0.28 * 4 + 9.6], 180, 180, 150, 90)
OPTICAL_POSE = {"translation": [0.5, 0, -0.2], "quaternion_xyzw": [-0.5, 0.5, -0.5, 0.5]}
BODY_POSE = {"lidar_from_camera": {"translation": [0.5, 0, -0.2], "rpy": [0, 0, 0]}, "axes": "body"}
KITTI_TEXT = (
    "P2: 200 0 160 -100 0 210 100 0 0 0 1 0\nP3: 0 0 0 0 0 0 0 0 0 0 0 0\nTr: 0 -1 0 0.5 0 0 -1 -0.2 1 0 0 -0.5\n"
)


def write_files(root, files):
    for name, content in files.items():
        serialize = json.dumps if name.endswith(".json") else yaml.safe_dump
        synthetic.write_file(root / name, content if isinstance(content, str) else serialize(content))


@pytest.mark.parametrize(
    ("image_name", "files", "pixel"),
    [
        ("images/front/a.png", {"calibration.yaml": {"cameras": {"front": CAMERA, "rear": CAMERA}}}, PINHOLE_PIXEL),
        ("images/a.JPG", {"calibration.yaml": CAMERA}, PINHOLE_PIXEL),
        ("images/a.png", {"calibration.yaml": {"cameras": {"front": CAMERA}}}, PINHOLE_PIXEL),
        ("images/a.png", {"calib/a.txt": KITTI_TEXT, "calibration.yaml": "unused"}, PINHOLE_PIXEL),
        ("images/front/a.png", {"calib/front.yaml": CAMERA_INFO | BODY_POSE}, DISTORTED_PIXEL),
        ("images/front/a.png", {"calib/front.yaml": CAMERA_INFO | BODY_POSE | {"rectified": True}}, RECTIFIED_PIXEL),
        (
            "images/front/a.png",
            {
                "ost.yaml": CAMERA_INFO,
                "calibration.yaml": {
                    "cameras": {"front": {"camera_info": "ost.yaml", "lidar_from_camera": OPTICAL_POSE}}
                },
            },
            DISTORTED_PIXEL,
        ),
        (
            "camera/front/a.jpg",
            {
                "calib/camera/front.json": {
                    "intrinsic": CAMERA_MATRIX,
                    "extrinsic": np.ravel(CAMERA_FROM_LIDAR).tolist(),
                }
            },
            PINHOLE_PIXEL,
        ),
    ],
)
def test_point_projects_onto_marker_for_each_calibration_format(image_name, files, pixel, tmp_path):
    write_files(tmp_path, files)
    write_marker_image(tmp_path / image_name, (200, 320), pixel)
    (camera,) = read_scan_cameras(tmp_path / "points" / "a.bin")
    assert compute_marker_error(camera, POINT) < 0.15
    assert read_scan_cameras(tmp_path / "points" / "b.bin") == ()


@pytest.mark.parametrize(
    ("update", "message"),
    [
        ({"camera_from_lidar": None}, "lidar_from_camera: give either"),
        (BODY_POSE, "lidar_from_camera: give either"),
        ({"camera_from_lidar": np.transpose(CAMERA_FROM_LIDAR).tolist()}, "camera_from_lidar: not a rigid"),
        ({"camera_from_lidar": {"translation": [0, 0, 0]}}, "camera_from_lidar: expected a 3×4"),
        ({"camera_from_lidar": OPTICAL_POSE | {"quaternion_xyzw": [0] * 4}}, "camera_from_lidar: not a rigid"),
        ({"camera_matrix": [0] * 9}, "camera_matrix: .* positive fx"),
        ({"camera_matrix": [200, 210, 160, 100]}, "camera_matrix: has 4 values"),
        ({"distortion_coefficients": [0.1]}, "distortion_coefficients: .* 4 or 5"),
        ({"distortion_coefficients": [0.1], "distortion_model": "fov"}, "distortion_coefficients: unknown .* 'fov'"),
        ({"image_height": None}, "image_width: give both"),
        ({"camera_matrx": 1}, "camera_matrx: unknown key. Did you mean 'camera_matrix'"),
    ],
)
def test_invalid_calibration_names_the_file_and_key(update, message, tmp_path):
    write_files(tmp_path, {"calibration.yaml": {"cameras": {"front": CAMERA | update}}})
    with pytest.raises(InputError, match=f"calibration.yaml: cameras.front.{message}"):
        read_calibrations(tmp_path / "calibration.yaml")


@pytest.mark.parametrize(
    ("files", "file_name", "message"),
    [
        ({}, "calibration.yaml", "no such file"),
        ({"calibration.yaml": CAMERA}, "calibration.yaml", "no calibration for camera 'front'"),
        ({"calibration.yaml": {"cameras": {"front": CAMERA}}}, "calibration.yaml", "no calibration for camera 'rear'"),
        ({"calib/front.yaml": {"camera_info": "ost.yaml"}}, "calib/ost.yaml", "no such calibration file"),
        ({"calib/front.yaml": CAMERA | {"image_width": 640}}, "images/front/a.png", "front.yaml is for 640×200"),
        ({"calib/front.yaml": CAMERA, "images/front/a.png": "text"}, "images/front/a.png", "not a supported image"),
    ],
)
def test_missing_or_contradictory_file_is_named(files, file_name, message, tmp_path):
    for camera_name in ("front", "rear"):
        write_marker_image(tmp_path / "images" / camera_name / "a.png", (200, 320), PINHOLE_PIXEL)
    write_files(tmp_path, files)
    with pytest.raises(FileError, match=message) as error:
        read_scan_cameras(tmp_path / "points" / "a.bin")
    assert error.value.path == tmp_path / file_name


def test_recentered_scan_keeps_its_projection(dataset_factory, tmp_path):
    offset = np.array([500_000.0, 4_000_000.0, 30.0])
    xyz = np.vstack([POINT, synthetic.generate_scan(0, synthetic.EGO_FROM_VELODYNE).points[:, :3]])
    synthetic.write_file(tmp_path / "train" / "points" / "a.npy", xyz + offset)
    synthetic.write_file(tmp_path / "train" / "labels" / "a.txt", "500010 4000000 30 4 2 1.5 0 car")
    pose = OPTICAL_POSE | {"translation": (offset + OPTICAL_POSE["translation"]).tolist()}
    write_files(tmp_path, {"train/calib/a.yaml": CAMERA | {"camera_from_lidar": None, "lidar_from_camera": pose}})
    write_marker_image(tmp_path / "train" / "images" / "a.png", (200, 320), PINHOLE_PIXEL)
    sample = dataset_factory(tmp_path, cameras={})[0]
    assert sample.origin is not None
    assert compute_marker_error(sample.cameras[0], sample.points[0, :3]) < 0.1


def test_check_draws_projections_and_reports_a_missing_calibration(lidarpan, tmp_path):
    root = synthetic.write_folder_dataset(tmp_path / "data", frame_count=2)
    write_marker_image(root / "images" / "front" / "000000.png", (200, 320), PINHOLE_PIXEL)
    status, _, errors = lidarpan("check", root)
    assert status and "calibration.yaml" in errors
    write_files(root, {"calibration.yaml": CAMERA})
    status, output, _ = lidarpan("check", root)
    assert not status and "Cameras, train" in output
    for name in ("before_cameras.png", "after_cameras.png"):
        red, green, _ = np.asarray(Image.open(tmp_path / "results" / "check" / name), int).T[:3]
        assert (green - red > 60).sum() > 200
