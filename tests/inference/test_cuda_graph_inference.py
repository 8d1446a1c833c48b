"""Compares the CUDA graph path of `Predictor` with eager execution."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from copy import copy, deepcopy

import numpy as np
import pytest
import torch

import lidarpan
from lidarpan.datasets.opening import DataSettings
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.inference import device_scan
from lidarpan.inference.evaluation import evaluate_predictor, open_for_model
from lidarpan.inference.ground import SensorPose
from lidarpan.inference.predictor import Predictor
from lidarpan.io.scans import scan_from_array
from lidarpan.models.parts import Decoded
from lidarpan.structures import Scan, Sensor
from lidarpan.structures.batch import BoxBatch
from lidarpan_ops import registry
from tests.support import builders
from tests.support.cuda_emulation import DEVICE, requires_gpu, track_graph_captures

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def scans():
    streets = SimulatedStreets("val", SimulatorSettings(beams=32, columns=512))
    return [streets[frame].points for frame in (0, -1)]


def build_graphed_predictor(network, **options):
    predictor = Predictor(network, DEVICE, **options)
    predictor.replays = predictor.replays or predictor._pipeline.build_replays(DEVICE)
    return predictor


def copy_as_eager(predictor):
    eager_predictor = copy(predictor)
    eager_predictor.replays = None
    return eager_predictor


def assert_predictions_close(actual, expected):
    """With different row counts, GPU libraries may sum in a different order, which is visible in float16."""
    min_agreement, tolerance = (1, 1e-4) if DEVICE.type == "cpu" else (0.999, 0.02)
    assert (actual.semantic == expected.semantic).mean() >= min_agreement
    assert (actual.instance > 0).any() and ((actual.instance > 0) == (expected.instance > 0)).mean() >= min_agreement
    assert DEVICE.type == "cuda" or (actual.instance == expected.instance).all()
    np.testing.assert_allclose(actual.boxes.geometry, expected.boxes.geometry, atol=tolerance)
    np.testing.assert_allclose(actual.boxes.score, expected.boxes.score, atol=tolerance)
    np.testing.assert_allclose(actual.bev, expected.bev, atol=tolerance)


@pytest.mark.parametrize(("quarter_turns", "tta"), [(False, False), (True, False), (False, True)])
def test_graph_is_reused_across_scans_poses_and_min_scores(scans, quarter_turns, tta, monkeypatch):
    captures = track_graph_captures(monkeypatch)
    point_count = min(map(len, scans)) // 2048 * 2048
    predictor = build_graphed_predictor(builders.load_starter(quarter_turns=quarter_turns), tta=tta)
    calls = [
        (Scan(scans[0][:point_count]), {}),
        (Scan(scans[1][: point_count - 9]), {"min_score": 0.1, "sensor_pose": SensorPose(1.8, 0.01, -0.02)}),
        (Scan(scans[0][: point_count - 99], Sensor(forward="y", carrier=(9, 6))), {"min_score": 0.2}),
    ]
    for scan, options in calls * 2:  # until the buffers are large enough for all
        predictor(scan, **options)
    captures.clear()
    for scan, options in calls:
        assert_predictions_close(result := predictor(scan, **options), copy_as_eager(predictor)(scan, **options))
        assert len(result.boxes)
    assert not captures and all(entry.replay for entry in predictor.replays._buckets.values())


def test_graph_matches_eager_after_buffers_grow_tenfold(scans, monkeypatch):
    track_graph_captures(monkeypatch)
    predictor = build_graphed_predictor(builders.load_starter(quarter_turns=True))
    points = scans[0]
    subset = points[: len(points) // 10]
    for warmup_points in (
        subset,
        subset,
        *[np.resize(subset, points.shape)] * 2,
    ):  # as many points, in a tenth of the voxels
        predictor(warmup_points)
    assert_predictions_close(predictor(points), copy_as_eager(predictor)(points))


def test_speculative_pass_is_repeated_only_if_the_mounting_differs(scans, monkeypatch):
    track_graph_captures(monkeypatch)
    predictor = build_graphed_predictor(builders.load_starter(quarter_turns=False))
    points = scans[0]
    moved_points = points + np.float32([20, -9, 0, 0, 0])
    for warmup_points in (moved_points, points) * 2:
        predictor(warmup_points)
    launches = []
    launch = predictor.replays.launch
    monkeypatch.setattr(predictor.replays, "launch", lambda *inputs: launches.append(1) or launch(*inputs))
    inputs = points, moved_points, moved_points, points, points
    results = []
    launch_counts = []
    for scan in inputs:
        launches.clear()
        results.append(predictor(scan))
        launch_counts.append(len(launches))
    assert launch_counts == [1, 2, 1, 1, 1]
    expected_results = {id(scan): copy_as_eager(predictor)(scan) for scan in inputs[:2]}
    for scan, result in zip(inputs, results, strict=True):  # later calls have not overwritten any result
        assert_predictions_close(result, expected_results[id(scan)])


def test_speculative_pass_uses_the_ego_height_of_its_own_scan(monkeypatch):
    track_graph_captures(monkeypatch)
    geometry = torch.tensor([[[0, 0, -2, 4, 2, 1, 0.0]]], device=DEVICE)  # it reaches a body at z = -0.5 or lower
    score = geometry.new_ones(1, 1)
    predictor = build_graphed_predictor(builders.build_network())
    decoded = Decoded(BoxBatch(geometry, score.long(), score > 0, None, score))
    monkeypatch.setattr(predictor.network, "forward", lambda *inputs: decoded)
    roof_heights = -0.1, -0.1, -0.2, -0.8, -0.7, -0.1
    results = [predictor(np.float32([[0.5, 0.5, z]] * 9), sensor_pose=SensorPose(1.73)) for z in roof_heights]
    assert [len(result.boxes) for result in results] == [1, 1, 1, 0, 0, 1]


def test_pass_that_starts_before_the_input_checks_is_repeated_if_they_convert_the_input(scans, monkeypatch):
    track_graph_captures(monkeypatch)
    predictor = build_graphed_predictor(builders.build_network())
    assert not predictor.spec.model.finds_ground
    monkeypatch.setattr(
        predictor.network, "forward", lambda batch, *inputs: Decoded(point_values={"intensity": batch.points[:, 3]})
    )
    events = []
    summarize_points = device_scan.summarize_points

    def summarize_with_triton(*inputs):
        with monkeypatch.context() as patch:
            patch.setattr(registry, "triton_on_cpu", DEVICE.type == "cpu")
            points, wait_for_summary = summarize_points(*inputs[:3], (2, 512))
        return points, lambda: events.append("wait") or wait_for_summary()

    launch = predictor.replays.launch
    monkeypatch.setattr(predictor.replays, "launch", lambda *inputs: events.append("launch") or launch(*inputs))
    monkeypatch.setattr(device_scan, "uses_triton", lambda tensor: True)
    monkeypatch.setattr(device_scan, "summarize_points", summarize_with_triton)
    unit_points = scans[0][:: len(scans[0]) // 250, :4].copy()
    byte_points = unit_points * np.float32([1, 1, 1, 255])
    for points, expected_events in [
        (unit_points, ["wait", "launch"]),
        (unit_points, ["launch", "wait"]),
        (byte_points, ["launch", "wait", "launch"]),
        (byte_points, ["wait", "launch"]),
        (unit_points, ["wait", "launch"]),
        (unit_points[::-1], ["launch", "wait"]),
    ]:
        events.clear()
        actual = predictor(points).point_values["intensity"]
        is_labeled = np.isfinite(actual)
        assert events == expected_events and is_labeled.sum() > 20
        np.testing.assert_allclose(actual[is_labeled], scan_from_array(points).points[is_labeled, 3], rtol=1e-6)


def test_predictions_are_deterministic(scans):
    first, second = (lidarpan.load(device=DEVICE) for _ in range(2))
    for expected, actual in [(first(scans[0]), second(scans[0])) for _ in range(3)]:  # eager, capture and replay
        for name in ("semantic", "instance", "bev"):
            np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
        np.testing.assert_array_equal(actual.boxes.geometry, expected.boxes.geometry)


@requires_gpu
def test_starter_metrics_match_in_float16_and_float32():
    cpu_predictor, gpu_predictor = (lidarpan.load(device=device) for device in ("cpu", "cuda"))
    dataset = open_for_model(DataSettings(), "val", cpu_predictor.spec)
    expected, actual = (
        evaluate_predictor(predictor, dataset, range(0, len(dataset), 4)).compute()
        for predictor in (cpu_predictor, gpu_predictor)
    )
    for name in ("semantic/mIoU", "panoptic/PQ", "detection/mAP", "bev/mIoU"):
        assert actual[name] == pytest.approx(expected[name], abs=0.01), name


def test_predictor_is_thread_safe(scans):
    predictor = build_graphed_predictor(builders.load_starter())
    point_count = min(map(len, scans))
    inputs = [points[:point_count] for points in scans]
    expected = [copy_as_eager(predictor)(points) for points in inputs]
    with ThreadPoolExecutor(4) as executor:
        for index, result in enumerate(executor.map(predictor, inputs * 6)):
            assert_predictions_close(result, expected[index % 2])


def test_predictor_frees_graphs_without_garbage_collection(scans, monkeypatch):
    """Each validation creates a predictor, and collecting one during a later graph capture would invalidate the
    capture.
    """
    predictor = build_graphed_predictor(builders.load_starter())
    predictor(scans[0]), predictor(scans[0])
    replays = weakref.ref(predictor.replays)
    gc.disable()
    try:
        del predictor
        assert replays() is None
    finally:
        gc.enable()


def build_five_column_points(points, intensity_scale=1, fifth_column=0, translation=0):
    return np.column_stack(
        [points[:, :3] + translation, points[:, 3] * intensity_scale, np.resize(fifth_column, len(points))]
    ).astype("f4")


@pytest.mark.parametrize(
    ("modify_points", "stays_on_device"),
    [
        (lambda points: points[:, :3], True),
        (lambda points: points[:, :4], True),
        (lambda points: build_five_column_points(points, 255), True),
        (lambda points: build_five_column_points(points, np.resize([4000, -1, np.nan, np.inf], len(points))), True),
        (lambda points: build_five_column_points(points, 1.5, np.repeat([0, 0.1, np.nan, 0.2], 200)), True),
        (lambda points: build_five_column_points(points, 1, np.arange(32)), False),
        (lambda points: build_five_column_points(points, translation=[900, -700, 30]), False),
        (lambda points: points[:50], False),
        (lambda points: points.astype(float), False),
    ],
)
@pytest.mark.parametrize("is_array", [False, True] if DEVICE.type == "cuda" else [True])
def test_input_read_on_device_matches_input_read_on_host(scans, modify_points, stays_on_device, is_array, monkeypatch):
    with np.errstate(invalid="ignore"):
        array = modify_points(scans[0] if DEVICE.type == "cuda" else scans[0][::16])
    expected = scan_from_array(array)
    tensor = torch.tensor(array, device=DEVICE)
    host_copies = []
    original = deepcopy(tensor)
    original_to_scan = device_scan.to_scan
    monkeypatch.setattr(device_scan, "to_scan", lambda *inputs: host_copies.append(1) or original_to_scan(*inputs))
    spec = builders.build_network().spec
    monkeypatch.setattr(registry, "triton_on_cpu", DEVICE.type == "cpu")
    actual = device_scan.DeviceScan.from_input(array if is_array else tensor, spec, DEVICE)
    np.testing.assert_allclose(torch.as_tensor(actual.points).cpu(), expected.points, rtol=1e-6)
    assert (actual.subsample.origin, actual.subsample.sensor) == (expected.origin, expected.sensor)
    assert actual.has_sweeps == expected.points[:, 4].any() and stays_on_device == (not host_copies)
    torch.testing.assert_close(tensor, original, rtol=0, atol=0, equal_nan=True)
