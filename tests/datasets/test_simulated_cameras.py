import numpy as np
import pytest

from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.datasets.simulated.camera_rig import CAMERA_OFFSET_Z, CameraRig
from lidarpan.errors import InputError
from lidarpan.geometry.cameras import project_points
from lidarpan.structures import CameraSettings

SETTINGS = SimulatorSettings(beams=32, columns=512, scene_frames=1, taxis=True)
CAMERAS = CameraSettings(image_size=(96, 192))
STREETS = SimulatedStreets("train", SETTINGS, CAMERAS)
CLASSES = STREETS.info.taxonomy.classes


@pytest.fixture(scope="module")
def frames():
    return [STREETS[index] for index in range(10)]


def sample_colors(xyz, cameras):
    """Return the (N, 3) color of the pixel onto which each of `xyz` projects, or NaN outside every image."""
    colors = np.full((len(xyz), 3), np.nan)
    for camera in cameras:
        pixels, depth = project_points(xyz, camera.intrinsics, camera.camera_from_lidar)
        is_visible = (depth > 0) & ((pixels >= 0) & (pixels < camera.image_size[::-1])).all(1)
        columns, rows = pixels[is_visible].astype(int).T
        colors[is_visible] = camera.image[rows, columns]
    return colors


@pytest.mark.parametrize("camera_count", [4, 6])
def test_pixel_shows_panorama_in_direction_of_its_calibrated_ray(camera_count):
    rig = CameraRig(camera_count, (40, 64), None)
    azimuth, slope = np.meshgrid(np.arange(rig.column_count) * 2 * np.pi / rig.column_count, rig.slopes, indexing="ij")
    panorama = np.rint(128 + 120 * np.stack([np.cos(azimuth), np.sin(azimuth), slope], -1)).astype(np.uint8)
    v, u = np.mgrid[:40, :64] + 0.5
    for camera in rig.extract_images(panorama):
        x, y, z, _ = np.tensordot(camera.lidar_from_pixel, np.stack([u, v, u**0, u**0]), 1)
        expected = 128 + 120 * np.stack([x, y, z - CAMERA_OFFSET_Z], -1) / np.hypot(x, y)[..., None]
        np.testing.assert_allclose(camera.image, expected, atol=1.05)


def test_points_project_onto_color_of_their_class(frames):
    red, green, blue = np.concatenate([sample_colors(frame.points[:, :3], frame.cameras) for frame in frames]).T
    semantic = np.concatenate([frame.semantic for frame in frames])

    def compute_fraction(color_mask, name):
        return color_mask[np.isfinite(red) & (semantic == CLASSES.index(name))].mean()

    is_yellow = (red > 2 * blue) & (green > 2 * blue)
    is_green = (green > red + 10) & (green > blue + 10)
    assert compute_fraction(is_yellow, "taxi") > 0.6  # the rest is glass and tires
    assert compute_fraction(is_yellow, "vehicle") < 0.03 and compute_fraction(is_yellow, "road") < 0.02
    assert compute_fraction(is_green, "terrain") > 0.85 and compute_fraction(is_green, "road") < 0.02


def test_cameras_and_taxis_change_only_images_and_class_indices(frames):
    plain_streets = SimulatedStreets("train", SETTINGS.model_copy(update={"taxis": False}))
    plain_classes = plain_streets.info.taxonomy.classes
    plain_labels = np.array([*(plain_classes.index(name.replace("taxi", "vehicle")) for name in CLASSES), -1])
    for index, frame in enumerate(frames):
        expected = plain_streets[index]
        assert expected.cameras == () and frame.semantic.dtype == np.int32
        assert np.array_equal(frame.points, expected.points) and np.array_equal(frame.instance, expected.instance)
        assert np.array_equal(plain_labels[frame.semantic], expected.semantic)
        assert np.array_equal(plain_labels[frame.boxes.label], expected.boxes.label)
        object_mask = frame.instance > 0
        assert np.array_equal(frame.boxes.label[frame.instance[object_mask] - 1], frame.semantic[object_mask])
    box_counts = np.bincount(np.concatenate([frame.boxes.label for frame in frames]))
    assert 0.7 < box_counts[CLASSES.index("taxi")] / box_counts[CLASSES.index("vehicle")] < 1.4


def test_data_cameras_selects_images_by_name(frames):
    cameras = CameraSettings(image_size=CAMERAS.image_size, names=("camera_3",))
    (camera,) = open_dataset(DataSettings(simulator=SETTINGS, cameras=cameras), "train")[2].cameras
    assert camera.name == "camera_3" and np.array_equal(camera.image, frames[2].cameras[3].image)
    with pytest.raises(InputError, match=r"data\.cameras\.names.*no camera 'CAM_FRONT'.*camera_5"):
        SimulatedStreets("train", cameras=CameraSettings(names=("CAM_FRONT",)))


def test_simulate_command_writes_directory_that_reads_back(lidarpan, tmp_path):
    arguments = ("simulate", "--out", "streets", "--beams", 16, "--frame", 1, "--frames", 2, "--cameras")
    assert lidarpan(*arguments)[0] == 0
    dataset = open_dataset(DataSettings(sources="streets", cameras=CameraSettings()), "test")
    expected = SimulatedStreets("val", SimulatorSettings(beams=16), CameraSettings())[2]
    assert len(dataset) == 2 and np.array_equal(dataset[1].points, expected.points)
    for camera, expected_camera in zip(dataset[1].cameras, expected.cameras, strict=True):
        assert camera.name == expected_camera.name and np.array_equal(camera.image, expected_camera.image)
        np.testing.assert_allclose(camera.lidar_from_pixel, expected_camera.lidar_from_pixel, atol=1e-9)

    (tmp_path / "streets/calibration.yaml").write_text("edited")
    status, _, errors = lidarpan(*arguments)
    assert status and "--overwrite" in errors and (tmp_path / "streets/calibration.yaml").read_text() == "edited"
    status, _, errors = lidarpan("simulate", "--out", "scan.bin", "--cameras")
    assert status and "without a suffix" in errors and not (tmp_path / "scan.bin").exists()
