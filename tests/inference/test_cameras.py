"""`Predictor` and `Stream` with camera images."""

from copy import copy, deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch

from lidarpan.errors import InputError
from lidarpan.geometry.cameras import compute_in_image_mask, project_points
from lidarpan.geometry.transforms import build_translation, build_z_rotation
from lidarpan.inference.camera_inputs import NO_IMAGES_NOTICE, UNUSED_IMAGES_NOTICE
from lidarpan.inference.ground import SensorPose
from lidarpan.inference.predictor import Predictor
from lidarpan.inference.stream import Stream
from lidarpan.inference.tta import TtaTransform
from lidarpan.structures import Scan, Sensor
from lidarpan.structures.camera import fit_camera
from tests.support import builders, camera_networks
from tests.support.camera_networks import CAMERA_ONLY_OVERRIDES, build_camera_network, build_random_camera
from tests.support.cuda_emulation import DEVICE, track_graph_captures

DEPTH_HEAD = "model.heads.depth={type: depth}"
CAMERAS = tuple(map(build_random_camera, range(3)))


@pytest.fixture(scope="module")
def fused_network():
    return build_camera_network(DEPTH_HEAD)


@pytest.fixture(scope="module")
def camera_only_network():
    network = build_camera_network(*CAMERA_ONLY_OVERRIDES, DEPTH_HEAD)
    head = network.heads["detection"]
    head.layers[-1].bias.data[head.channel_slices["heat"]] = -1.0
    return network


@pytest.fixture(scope="module")
def points():
    return builders.get_dataset()[0].points[:, :4].copy()


def replace_spec(network, *, model=None, **changes):
    network = deepcopy(network)
    network.spec = network.spec.model_copy(update={"model": network.spec.model.model_copy(update=model), **changes})
    return network


def record_batches(predictor, monkeypatch):
    batches = []
    decode_heads = predictor.network.decode_heads
    monkeypatch.setattr(
        predictor.network, "decode_heads", lambda batch, *rest: batches.append(batch) or decode_heads(batch, *rest)
    )
    return batches


TILT = SensorPose(0, 0.2, -0.3).compute_leveled_from_scan()


@pytest.mark.parametrize(
    ("input_from_sensor", "model_changes", "options", "min_pass_count"),
    [
        (TILT, {"finds_ground": True}, {}, 1),
        (np.diag([1.0, -1, -1, 1]), {}, {"sensor_pose": SensorPose(2.5, np.pi, 0.1)}, 1),
        (build_translation([40, -25, 3]), {}, {}, 1),
        (build_translation([500_000, 4_000_000, 80]) @ build_z_rotation(1), {}, {}, 1),
        (np.eye(4), {}, {"tta": True}, 2),
        (TILT, {"finds_ground": True}, {"tile": True}, 3),
    ],
    ids=["leveling", "sensor_pose", "recentering", "map_coordinates", "tta", "tiling"],
)
def test_points_project_to_the_same_pixels_in_every_forward_pass(
    fused_network, points, input_from_sensor, model_changes, options, min_pass_count, monkeypatch
):
    xyz = points[:, :3].astype(np.float64)
    point_ids = np.arange(len(xyz)) / 2**16  # carried by the intensity, which no transform changes
    array = np.column_stack([xyz @ input_from_sensor[:3, :3].T + input_from_sensor[:3, 3], point_ids])
    options = dict(options)
    predictor = Predictor(replace_spec(fused_network, model=model_changes), "cpu", tta=options.pop("tta", False))
    batches = record_batches(predictor, monkeypatch)
    prediction = predictor(array, cameras=[camera.apply_transform(input_from_sensor) for camera in CAMERAS], **options)
    assert len(batches) >= min_pass_count
    assert prediction.depth.names == tuple(camera.name for camera in CAMERAS)
    checked_count = 0
    for batch in batches:
        model_points = batch.points.numpy()
        source_xyz = xyz[np.rint(model_points[:, 3] * 2**16).astype(int)]
        for index, camera in enumerate(CAMERAS):
            expected, depth = project_points(source_xyz, camera.intrinsics, camera.camera_from_lidar)
            mask = compute_in_image_mask(expected, camera.image_size) & (depth > 2)
            matrices = (batch.cameras.intrinsics[0, index], batch.cameras.camera_from_lidar[0, index])
            actual, _ = project_points(model_points[mask], *(matrix.numpy() for matrix in matrices))
            np.testing.assert_allclose(actual, expected[mask], atol=0.01)
            homogeneous = np.column_stack([expected * depth[:, None], depth, np.ones_like(depth)])[mask]
            lifted = homogeneous @ batch.cameras.lidar_from_pixel[0, index].numpy().T
            np.testing.assert_allclose(lifted[:, :3], model_points[mask, :3], atol=0.002)
            checked_count += mask.sum()
    assert checked_count > 500
    assert np.abs(model_points[:, :3] - array[np.rint(model_points[:, 3] * 2**16).astype(int), :3]).max() > 0.5


@pytest.mark.parametrize(("flip_axes", "quarter_turns"), [((), 1), ((0,), 3), ((0, 1), 0)])
def test_tta_about_an_offset_center_preserves_camera_coordinates(flip_axes, quarter_turns):
    batch = camera_networks.build_camera_batch(1)
    transformed = TtaTransform(flip_axes, quarter_turns, (0, 40, -10, 30)).transform_batch(batch)
    actual, expected = (
        torch.nn.functional.pad(item.points[:, :3], (0, 1), value=1) @ item.cameras.camera_from_lidar[0, 0].T
        for item in (transformed, batch)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_result_does_not_depend_on_the_axes_of_the_input(fused_network, points):
    predictor = Predictor(fused_network, "cpu")
    expected = predictor(points, cameras=CAMERAS, probabilities=True, ego_size=(2, 2))
    rotated = np.column_stack([-points[:, 1], points[:, 0], points[:, 2:], np.zeros(len(points))]).astype("f4")
    scan = Scan(rotated, Sensor(forward="y", height=predictor.spec.sensor.height))
    cameras = [camera.apply_transform(build_z_rotation(np.pi / 2)) for camera in CAMERAS]
    actual = predictor(scan, cameras=cameras, probabilities=True, ego_size=(2, 2))
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-3)
    np.testing.assert_allclose(actual.depth.values, expected.depth.values, atol=1e-2)


def test_images_of_any_size_are_fitted_and_depth_has_their_intrinsics(fused_network, points):
    predictor = Predictor(fused_network, "cpu")
    cameras = [build_random_camera(0, (90, 96)), build_random_camera(1, (40, 120))]
    fitted_cameras = [fit_camera(camera, predictor.spec.cameras) for camera in cameras]
    actual = predictor(points, cameras=cameras)
    np.testing.assert_array_equal(actual.bev, predictor(points, cameras=fitted_cameras).bev)
    scale = actual.depth.values.shape[2] / camera_networks.IMAGE_SIZE[1]
    np.testing.assert_allclose(actual.depth.intrinsics[:, :2], [scale * item.intrinsics[:2] for item in fitted_cameras])
    assert actual.depth.uses_scored_points


def test_fused_model_reports_missing_and_ignored_cameras(fused_network, points):
    names = tuple(camera.name for camera in CAMERAS)
    predictor = Predictor(replace_spec(fused_network, camera_names=names), "cpu")
    complete, partial, lidar_only = (predictor(points, cameras=CAMERAS[:count]) for count in (3, 1, 0))
    assert complete.notices == () and lidar_only.notices == (NO_IMAGES_NOTICE,) and lidar_only.depth is None
    assert "camera_0, camera_1, camera_2, but a scan has only camera_0." in partial.notices[0]
    assert (complete.bev != partial.bev).any() and (partial.bev != lidar_only.bev).any()
    ignored = predictor(points, cameras=CAMERAS, use_images=False)
    assert ignored.notices == () and (ignored.bev == lidar_only.bev).all()

    settings = predictor.spec.cameras.model_copy(update={"names": names[:1]})
    selected = Predictor(replace_spec(fused_network, cameras=settings), "cpu")(points, cameras=CAMERAS)
    assert selected.notices == ("The model uses only the cameras camera_0, not camera_1, camera_2.",)
    np.testing.assert_array_equal(selected.bev, partial.bev)


def test_lidar_only_model_reports_unused_images(points):
    predictor = Predictor(builders.build_network(), "cpu")
    assert predictor(points, cameras=CAMERAS).notices == (UNUSED_IMAGES_NOTICE,)


@pytest.mark.parametrize(
    ("has_points", "cameras", "message"),
    [
        (True, [CAMERAS[0].image], "list of lidarpan.structures.CameraImage"),
        (True, CAMERAS[0], "list of lidarpan.structures.CameraImage"),
        (True, CAMERAS[:1] * 2, "distinct names"),
        (False, CAMERAS, "requires LiDAR points"),
    ],
)
def test_invalid_inputs_are_rejected(fused_network, points, has_points, cameras, message):
    with pytest.raises(InputError, match=message):
        Predictor(fused_network, "cpu")(points if has_points else None, cameras=cameras)


def test_camera_only_model_ignores_points_and_requires_images(camera_only_network, points):
    predictor = Predictor(replace_spec(camera_only_network, model={"finds_ground": True}), "cpu")
    expected = predictor(None, cameras=CAMERAS, min_score=0)
    assert len(expected.boxes) and expected.notices == () and not expected.depth.uses_scored_points
    for array in (points[:0], points * [1, -1, -1, 1] + [30, 0, 0, 0]):
        actual = predictor(array, cameras=CAMERAS, min_score=0)
        np.testing.assert_array_equal(actual.bev, expected.bev)
        np.testing.assert_array_equal(actual.boxes.geometry, expected.boxes.geometry)
    for options in ({}, {"cameras": CAMERAS, "use_images": False}, {"cameras": CAMERAS, "tile": True}):
        with pytest.raises(InputError, match="camera-only"):
            predictor(points, **options)


def test_stream_passes_the_images_of_the_current_scan(fused_network, points, monkeypatch):
    sensor = fused_network.spec.sensor.model_copy(update={"sweeps": 2})
    predictor = Predictor(replace_spec(fused_network, sensor=sensor), "cpu")
    batches = record_batches(predictor, monkeypatch)
    stream = Stream(predictor)
    for index, camera in enumerate(CAMERAS[:2]):
        prediction = stream(points, 0.1 * index, build_translation([index, 0, 0]), cameras=[camera])
        assert prediction.depth.names == (camera.name,) and len(prediction.semantic) == len(points)
        np.testing.assert_array_equal(batches[-1].cameras.images[0, 0].permute(1, 2, 0), camera.image)
    assert batches[-1].points[:, 4].any()


@pytest.mark.gpu
@pytest.mark.parametrize("model_kind", ["fused", "fused_tta", "map_only"])
def test_images_and_matrices_are_inputs_of_the_graph(fused_network, points, model_kind, monkeypatch):
    network = fused_network
    if model_kind == "map_only":  # it has no buffer with a data-dependent size
        network = build_camera_network(*CAMERA_ONLY_OVERRIDES, "model.heads.detection=null", DEPTH_HEAD)
    captures = track_graph_captures(monkeypatch)
    predictor = Predictor(network, DEVICE, tta=model_kind == "fused_tta")
    eager_predictor = copy(predictor)
    eager_predictor.replays = None
    predictor.replays = predictor.replays or predictor._pipeline.build_replays(DEVICE)
    other_cameras = [replace(build_random_camera(seed), name=f"other_{seed}") for seed in (7, 8, 9)]
    camera_sets = [CAMERAS, CAMERAS, other_cameras, other_cameras[1:], *([()] * 2 if model_kind == "fused" else [])]
    results = [predictor(points, cameras=cameras) for cameras in camera_sets]
    assert len(captures) == (2 if model_kind == "fused" else 1)
    tolerance = 1e-4 if torch.device("cpu") == DEVICE else 0.02
    for cameras, actual in list(zip(camera_sets, results, strict=True))[1:]:
        expected = eager_predictor(points, cameras=cameras)
        np.testing.assert_allclose(actual.bev, expected.bev, atol=tolerance)
        if cameras:
            np.testing.assert_allclose(actual.depth.values, expected.depth.values, rtol=tolerance)
    assert np.abs(results[1].bev - results[2].bev).max() > 1e-3
