"""Cameras from nuScenes, the KITTI layouts and Waymo: a point projects onto a marker that was placed independently."""

import io
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from lidarpan import build_model
from lidarpan.augment.pipeline import AugmentSettings
from lidarpan.datasets.training import TrainingSamples, load_object_database
from lidarpan.errors import FileError, InputError
from lidarpan.inference.evaluation import open_for_model
from lidarpan.inference.predictor import Predictor
from lidarpan.inference.sequence import write_submission
from lidarpan.structures.camera import fit_camera
from tests.support import builders
from tests.support import synthetic_datasets as synthetic
from tests.support import synthetic_waymo as waymo
from tests.support.camera_networks import CAMERA_ONLY_OVERRIDES, CAMERA_OVERRIDES
from tests.support.marker_images import compute_marker_error, project_brown_conrady, render_marker, write_marker_image

POINT = np.array([8.0, -3.0, -0.5])
KITTI_IMAGE_SIZE = (375, 1242)
KITTI_LAYOUTS = {
    "kitti": (synthetic.write_kitti, "training/image_2/000000.png"),
    "kitti_tracking": (synthetic.write_kitti_tracking, "training/image_02/0000/000000.png"),
    "semantickitti": (synthetic.write_semantickitti, "dataset/sequences/00/image_2/000000.jpg"),
}


def write_kitti_with_image(root, layout, image_size=KITTI_IMAGE_SIZE):
    write_dataset, image_name = KITTI_LAYOUTS[layout]
    write_dataset(root)
    u, v, depth = synthetic.P2 @ synthetic.CAMERA_FROM_LIDAR @ [*POINT, 1]
    write_marker_image(root / image_name, image_size, (u / depth, v / depth))
    return root / image_name


@pytest.mark.parametrize("layout", KITTI_LAYOUTS)
def test_kitti_point_projects_onto_marker_and_missing_image_is_absent(layout, dataset_factory, tmp_path):
    write_kitti_with_image(tmp_path, layout)
    dataset = dataset_factory(tmp_path, cameras={"image_size": [96, 300]})
    assert dataset.info.camera_names == ("image_2",)
    (camera,) = dataset[0].cameras
    assert camera.image_size == ((94, 311) if layout == "semantickitti" else KITTI_IMAGE_SIZE)
    assert compute_marker_error(camera, POINT) < 0.1
    assert dataset[1].cameras == ()


@pytest.mark.parametrize("layout", KITTI_LAYOUTS)
def test_kitti_image_of_another_size_names_the_image(layout, dataset_factory, tmp_path):
    image_path = write_kitti_with_image(tmp_path, layout, (188, 621))
    with pytest.raises(FileError, match=r"621×188 pixels, but camera 'image_2' in .*\.txt") as error:
        dataset_factory(tmp_path, cameras={})[0]
    assert error.value.path == image_path


def test_missing_odometry_calibration_is_an_error_only_with_cameras(dataset_factory, tmp_path):
    calibration_path = write_kitti_with_image(tmp_path, "semantickitti").parents[1] / "calib.txt"
    calibration_path.unlink()
    assert dataset_factory(tmp_path)[0].cameras == ()
    with pytest.raises(FileError, match="have no calibration") as error:
        dataset_factory(tmp_path, cameras={})[0]
    assert error.value.path == calibration_path


def test_lidar_only_reads_and_caches_open_no_image(dataset_factory, tmp_path, monkeypatch):
    write_kitti_with_image(tmp_path, "semantickitti")
    monkeypatch.setattr(Image, "open", lambda *arguments, **options: pytest.fail("an image was opened"))
    lidar_dataset = dataset_factory(tmp_path)
    assert (
        TrainingSamples(lidar_dataset, AugmentSettings(), 0, 1).augment_frame(0, np.random.default_rng(0)).cameras == ()
    )
    camera_dataset = dataset_factory(tmp_path, cameras={})
    assert camera_dataset.cache_key == lidar_dataset.cache_key
    assert len(load_object_database(camera_dataset, AugmentSettings().paste).label) == 3


def test_mixed_sources_keep_cameras_consistent_in_the_common_frame(dataset_factory, tmp_path):
    synthetic.write_nuscenes(tmp_path / "nuscenes")
    write_kitti_with_image(tmp_path / "kitti", "semantickitti")
    dataset = dataset_factory(tmp_path / "nuscenes", tmp_path / "kitti", cameras={}, sweeps=2)
    assert dataset.info.camera_names == ("image_2",)
    (camera,) = dataset[len(dataset.datasets[0])].cameras
    assert compute_marker_error(camera, [3.0, 8.0, -0.5 + 1.73 - 1.84]) < 0.1


def test_training_rejects_unknown_camera_names_and_data_without_images(dataset_factory, tmp_path):
    image_path = write_kitti_with_image(tmp_path, "semantickitti")
    with pytest.raises(InputError, match=r"data.cameras.names: .* 'front'. They have: image_2"):
        dataset_factory(tmp_path, cameras={"names": ["image_2", "front"]})
    image_path.unlink()
    with pytest.raises(InputError, match="no source has images"):
        TrainingSamples(dataset_factory(tmp_path, cameras={}), AugmentSettings(), 0, 1)


def test_cameras_key_inside_a_source_is_rejected(dataset_factory, tmp_path):
    with pytest.raises(InputError, match=r"Move it to data\.cameras"):
        dataset_factory({"path": tmp_path, "cameras": {}})


def edit_table(path, edit_rows):
    path.write_text(json.dumps(edit_rows(json.loads(path.read_text()))))


def to_pose_record(matrix):
    rotation = Rotation.from_matrix(matrix[:3, :3]).as_quat(scalar_first=True)
    return {"rotation": rotation.tolist(), "translation": matrix[:3, 3].tolist()}


@pytest.fixture
def nuscenes_tables(tmp_path):
    """nuScenes with one image, taken 40 ms before its scan, that has a marker at the center of the car."""
    synthetic.write_nuscenes(tmp_path, ["scene-0001"], keyframes=1)
    tables = tmp_path / "v1.0-trainval"
    ego_from_camera = np.array([[0, 0, 1, 1.7], [-1, 0, 0, 0], [0, -1, 0, 1.5], [0, 0, 0, 1]])
    street_from_ego = synthetic.get_ego_pose(-0.04)
    calibration = {"camera_intrinsic": [[400, 0, 320], [0, 400, 180], [0, 0, 1]], **to_pose_record(ego_from_camera)}
    edit_table(tables / "calibrated_sensor.json", lambda rows: [rows[0], rows[1] | calibration])
    ego_pose = {"token": "image", **to_pose_record(synthetic.CITY_FROM_STREET @ street_from_ego)}
    edit_table(tables / "ego_pose.json", lambda rows: [*rows, ego_pose])
    image = {"ego_pose_token": "image", "width": 640, "height": 360}
    edit_table(tables / "sample_data.json", lambda rows: [rows[0] | image, rows[1]])
    xyz = synthetic.transform_xyz(np.linalg.inv(street_from_ego @ ego_from_camera), synthetic.get_car_center(0))
    write_marker_image(tmp_path / "samples/CAM_FRONT/a.jpg", (360, 640), project_brown_conrady(xyz, 400, 400, 320, 180))
    return tables


def test_nuscenes_uses_the_ego_pose_of_the_image(dataset_factory, nuscenes_tables):
    sample = dataset_factory(nuscenes_tables, cameras={"image_size": [128, 320]})[0]
    assert [(camera.name, camera.image_size) for camera in sample.cameras] == [("CAM_FRONT", (180, 320))]
    assert compute_marker_error(sample.cameras[0], sample.boxes.center[0]) < 0.1


@pytest.mark.parametrize("table_name", ["calibrated_sensor.json", "ego_pose.json"])
def test_nuscenes_missing_row_names_the_table(table_name, dataset_factory, nuscenes_tables):
    edit_table(nuscenes_tables / table_name, lambda rows: rows[:-1])
    with pytest.raises(FileError, match=rf"{table_name}: no valid .* samples/CAM_FRONT/a.jpg"):
        dataset_factory(nuscenes_tables, cameras={})[0]


@pytest.mark.parametrize(
    ("overrides", "use_images", "expected"),
    [
        (CAMERA_OVERRIDES[:1], True, (True, False)),
        (CAMERA_OVERRIDES, True, (True, True)),
        (CAMERA_OVERRIDES, False, (True, False)),
        (CAMERA_OVERRIDES + CAMERA_ONLY_OVERRIDES, True, (False, True)),
    ],
    ids=["lidar_only", "fused", "fused_without_images", "camera_only"],
)
def test_nuscenes_submission_declares_the_sensors_used(overrides, use_images, expected, nuscenes_tables, tmp_path):
    settings = builders.build_settings(*overrides, f"data.sources={nuscenes_tables}")
    predictor = Predictor(build_model(settings), "cpu")
    dataset = open_for_model(settings.data, "train", predictor.spec)
    write_submission(dataset, tmp_path / "submission", predictor, use_images=use_images)
    meta = json.loads((tmp_path / "submission/detection.json").read_text())["meta"]
    assert (meta["use_lidar"], meta["use_camera"]) == expected


def test_real_nuscenes_cameras_match_openpcdet(dataset_factory, real_data, shared):
    directory = shared / "golden" / "openpcdet" / "bevfusion"
    expected = np.load(directory / "cameras.npz")
    sample_token = json.loads((directory / "manifest.json").read_text())["settings"]["sample_token"]
    dataset = dataset_factory(real_data / "nuscenes", split="val", cameras={"resize_width": 768, "crop": "bottom"})
    index = [dataset.reader.frame(index).sample_token for index in range(len(dataset))].index(sample_token)
    cameras = {camera.name: fit_camera(camera, dataset.info.cameras) for camera in dataset[index].cameras}
    assert sorted(cameras) == sorted(expected["names"])
    for camera_index, name in enumerate(expected["names"]):
        camera = cameras[name]
        lidar_from_camera = np.linalg.inv(camera.camera_from_lidar)
        np.testing.assert_allclose(lidar_from_camera, expected["camera_to_lidar"][camera_index], atol=1e-5)
        intrinsics = [[0.48, 0, -32], [0, 0.48, -176], [0, 0, 1]] @ expected["intrinsics"][camera_index, :3, :3]
        np.testing.assert_allclose(camera.intrinsics, intrinsics, atol=1e-3)
        image = np.asarray(Image.open(directory / "images" / f"{name}.png"), float)
        assert abs(camera.image - image).mean() < 1.5


WAYMO_PARAMETERS = [300.0, 310.0, 205.0, 115.0, 0.1, -0.3, 0.004, -0.003, 0.05]
WAYMO_EXTRINSICS = {
    1: waymo.build_rigid_transform(0.01, 0.02, 0, 1.5, 0, 2.1),
    3: waymo.build_rigid_transform(0, 0.02, -0.8, 1.5, -0.1, 2.1),
}
WAYMO_POINT = np.array([12.0, -4.0, 0.5])


def generate_waymo_images(frame):
    """Return (camera id, JPEG, world-from-vehicle pose) rows with a marker at `WAYMO_POINT` of the vehicle frame."""
    rows = []
    for camera_id, extrinsic in WAYMO_EXTRINSICS.items():
        motion = waymo.build_rigid_transform(0, 0, 0.01, 0.2 * camera_id + frame["time"] % 10**6 / 10**6, 0, 0)
        forward, left, up, _ = np.linalg.solve(motion @ extrinsic, [*WAYMO_POINT, 1])
        pixel = project_brown_conrady([-left, -up, forward], *WAYMO_PARAMETERS)
        Image.fromarray(render_marker((240, 400), pixel)).save(data := io.BytesIO(), "JPEG", quality=95, subsampling=0)
        rows.append((camera_id, data.getvalue(), (frame["pose"] @ motion).ravel().tolist()))
    return rows


def write_v1_with_images(directory, lasers, frames, calibrated_ids):
    encode = waymo.encode_field
    calibrations = [
        encode(1, camera_id)
        + encode(2, *WAYMO_PARAMETERS)
        + encode(3, encode(1, *WAYMO_EXTRINSICS[camera_id].ravel()))
        + encode(4, 400)
        + encode(5, 240)
        for camera_id in calibrated_ids
    ]
    for frame in frames:
        images = [
            encode(1, camera_id) + encode(2, data) + encode(3, encode(1, *pose))
            for camera_id, data, pose in generate_waymo_images(frame)
        ]
        frame["encoded_cameras"] = encode(2, *calibrations), encode(4, *images)
    return waymo.write_v1_segment(directory, "1_2", lasers, frames)


def write_v2_with_images(directory, lasers, frames, calibrated_ids):
    waymo.write_v2_segment(directory, "1_2", lasers, frames)
    images = [
        {
            "key.frame_timestamp_micros": frame["time"],
            "key.camera_name": camera_id,
            "[CameraImageComponent].image": data,
            "[CameraImageComponent].pose.transform": pose,
        }
        for frame in frames[::-1]
        for camera_id, data, pose in generate_waymo_images(frame)
    ]
    parameter_names = (f"intrinsic.{name}" for name in ("f_u", "f_v", "c_u", "c_v", "k1", "k2", "p1", "p2", "k3"))
    values = dict(zip(parameter_names, WAYMO_PARAMETERS, strict=True)) | {"width": 400, "height": 240}
    calibrations = [
        {f"[CameraCalibrationComponent].{name}": value for name, value in values.items()}
        | {"key.camera_name": camera_id}
        | {"[CameraCalibrationComponent].extrinsic.transform": WAYMO_EXTRINSICS[camera_id].ravel().tolist()}
        for camera_id in calibrated_ids
    ]
    for component, rows in (("camera_image", images), ("camera_calibration", calibrations)):
        (directory / component).mkdir()
        pq.write_table(pa.Table.from_pylist(rows), directory / component / "1_2.parquet", row_group_size=3)
    return directory / "camera_calibration" / "1_2.parquet"


@pytest.mark.parametrize("write_segment", [write_v1_with_images, write_v2_with_images])
def test_waymo_point_projects_onto_marker_after_undistortion(write_segment, dataset_factory, tmp_path):
    write_segment(tmp_path / "training", *waymo.generate_segment(0), [1, 3])
    for sample in dataset_factory(tmp_path, cameras={"image_size": [64, 200]}):
        assert [camera.name for camera in sample.cameras] == ["FRONT", "FRONT_RIGHT"]
        for camera in sample.cameras:
            assert camera.image_size == (120, 200)
            assert compute_marker_error(camera, WAYMO_POINT) < 0.15


@pytest.mark.parametrize("write_segment", [write_v1_with_images, write_v2_with_images])
def test_waymo_missing_calibration_names_the_file(write_segment, dataset_factory, tmp_path):
    path = write_segment(tmp_path / "training", *waymo.generate_segment(0), [1])
    assert len(dataset_factory(tmp_path, cameras={"names": ["FRONT"]})[0].cameras) == 1
    with pytest.raises(FileError, match="calibration of camera FRONT_RIGHT") as error:
        dataset_factory(tmp_path, cameras={})[0]
    assert error.value.path == path


def test_waymo_without_the_image_component_has_no_cameras(dataset_factory, tmp_path):
    write_v2_with_images(tmp_path / "training", *waymo.generate_segment(0), [1, 3])
    shutil.rmtree(tmp_path / "training" / "camera_image")
    dataset = dataset_factory(tmp_path, cameras={})
    assert dataset.info.camera_names == dataset[0].cameras == ()
