import numpy as np
import pytest
from PIL import Image

from lidarpan.errors import InputError
from lidarpan.geometry.cameras import project_points
from lidarpan.structures import CameraImage, CameraSettings, Sample
from lidarpan.structures.batch import Batch
from lidarpan.structures.camera import fit_camera

OPTICAL_FROM_FORWARD = np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1.0]])


def build_random_camera(height, width):
    image = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    return CameraImage("front", image, [[100, 0, width / 2], [0, 100, height / 2], [0, 0, 1]], OPTICAL_FROM_FORWARD)


def test_project_points_matches_values_computed_by_hand():
    camera = build_random_camera(40, 60)
    pixels, depth = project_points(np.array([[10, 1, -2], [-5, 0, 0.0]]), camera.intrinsics, camera.camera_from_lidar)
    np.testing.assert_allclose(pixels, [[20, 40], [np.nan, np.nan]])
    np.testing.assert_allclose(depth, [10, -5])


def test_fit_camera_reproduces_the_bevfusion_resize_and_crop():
    camera = build_random_camera(900, 1600)
    settings = CameraSettings(resize_width=768, crop="bottom")
    fitted = fit_camera(camera, settings)
    expected = np.asarray(Image.fromarray(camera.image).resize((768, 432)).crop((32, 176, 736, 432)))
    assert abs(fitted.image.astype(int) - expected).max() <= 1
    np.testing.assert_allclose(fitted.intrinsics, [[0.48, 0, -32], [0, 0.48, -176], [0, 0, 1]] @ camera.intrinsics)
    assert fit_camera(fitted, settings) is fitted


@pytest.mark.parametrize("source_size", [(37, 124), (205, 155), (9, 16), (1, 500)])
def test_default_fit_keeps_the_horizontal_field_of_view_and_the_center(source_size):
    fitted = fit_camera(build_random_camera(*source_size), CameraSettings(image_size=(32, 64)))
    assert fitted.image_size == (32, 64)
    assert fitted.intrinsics[0, 0] == pytest.approx(100 * 64 / source_size[1])
    np.testing.assert_allclose(fitted.intrinsics[:2, 2], [32, 16], atol=0.51)


def test_batch_pads_missing_cameras_and_inverts_the_projection():
    camera = build_random_camera(40, 60)
    samples = [Sample("a", np.ones((1, 3)), cameras=(camera, camera)), Sample("b", np.ones((1, 3)))]
    cameras = Batch.from_samples(samples).to("cpu").cameras
    assert cameras.valid.tolist() == [[True, True], [False, False]]
    np.testing.assert_array_equal(cameras.images[0, 1].permute(1, 2, 0), camera.image)
    np.testing.assert_array_equal(cameras.lidar_from_pixel[1, 0], np.eye(4))
    np.testing.assert_allclose(cameras.lidar_from_pixel[0, 0].numpy() @ [200, 400, 10, 1], [10, 1, -2, 1], atol=1e-5)
    assert Batch.from_samples(samples[1:]).cameras is None


def test_batch_rejects_images_of_different_sizes():
    sample = Sample("a", np.ones((1, 3)), cameras=(build_random_camera(4, 6), build_random_camera(4, 8)))
    with pytest.raises(InputError, match="fit_camera"):
        Batch.from_samples([sample])


@pytest.mark.parametrize(
    ("field_name", "value"),
    [
        ("image", np.zeros((4, 6, 3), np.float32)),
        ("image", np.zeros((3, 4, 6), np.uint8)),
        ("intrinsics", np.eye(4)),
        ("intrinsics", np.diag([0, 0, 1])),
        ("intrinsics", [[100, 0, 0], [0, 100, 0], [30, 20, 1]]),
        ("camera_from_lidar", np.full((4, 4), np.nan)),
        ("camera_from_lidar", "identity"),
    ],
)
def test_camera_rejects_an_invalid_field(field_name, value):
    with pytest.raises(InputError, match=f"front: CameraImage.{field_name}"):
        CameraImage(**vars(build_random_camera(4, 6)) | {field_name: value})
