"""`Predictor`: input types, output frames, test-time augmentation and warnings."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import lidarpan
import lidarpan.inference.profiling
from lidarpan.datasets.opening import DataSettings
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.geometry.points import transform_points
from lidarpan.inference.evaluation import evaluate_predictor, open_for_model
from lidarpan.inference.ground import SensorPose
from lidarpan.inference.predictor import Predictor
from lidarpan.inference.tta import merge_boxes
from lidarpan.models.parts import Decoded
from lidarpan.structures import Raster, Scan, Sensor
from lidarpan.structures.batch import BoxBatch
from lidarpan_ops.conv import SubmanifoldConv3d
from lidarpan_ops.sparse import SparseTensor
from lidarpan_ops.winograd import Conv2d
from tests.support import builders
from tests.support.builders import load_starter


@pytest.fixture(scope="module")
def starter():
    return lidarpan.load(device="cpu")


@pytest.fixture(scope="module")
def points():
    return SimulatedStreets("val", SimulatorSettings(beams=32))[0].points


def test_predictor_labels_every_point_in_input_order(starter, points):
    edge_case_points = np.float32(
        [[np.nan, 0, 0, 0, 0], [0, 0, 0, 0, 0], [0.3, 0.2, -0.4, 0, 0], [500, -300, 40, 0, 0]]
    )
    order = np.random.default_rng(0).permutation(len(points) + len(edge_case_points))
    inputs = np.concatenate([edge_case_points, points])[order]
    original = inputs.copy()
    result = starter(inputs)
    baseline = starter(points)
    semantic = result.semantic[order.argsort()]
    np.testing.assert_array_equal(inputs, original)
    assert semantic[:4].tolist() == [-1] * 4
    assert (semantic[4:] == baseline.semantic).mean() > 0.999
    assert not result.instance[(result.semantic < 0) | (result.semantic >= 3)].any()


def test_file_array_and_tensor_inputs_give_same_prediction(starter, points, tmp_path):
    points[:, :4].tofile(tmp_path / "scan.bin")
    expected = starter(points)
    for source in (tmp_path / "scan.bin", str(tmp_path / "scan.bin"), torch.tensor(points[:, :4]).double()):
        actual = starter(source)
        np.testing.assert_array_equal(actual.instance, expected.instance)
        np.testing.assert_array_equal(actual.boxes.geometry, expected.boxes.geometry)
    assert starter(points[:, :3]).semantic.shape == (len(points),)
    assert starter(points[:0]).instance.shape == (0,)
    assert starter(Scan(points[:1][::-1]), min_score=torch.tensor(0.5)).instance.shape == (1,)


@pytest.mark.parametrize("min_score", [0.05, None, 0.6])
def test_instance_ids_index_boxes(starter, points, min_score):
    result = starter(points, min_score=min_score)
    boxes = result.boxes
    instance_ids = np.unique(result.instance)
    assert len(boxes) and (np.diff(boxes.score) <= 0).all() and boxes.score.min() >= (min_score or 0.3)
    np.testing.assert_array_equal(np.diff(instance_ids[instance_ids > len(boxes)], prepend=len(boxes)), 1)
    for instance_id in instance_ids[(instance_ids > 0) & (instance_ids <= len(boxes))]:
        instance_mask = result.instance == instance_id
        assert (result.semantic[instance_mask] == boxes.label[instance_id - 1]).all()
        assert (
            np.linalg.norm(np.median(points[instance_mask, :2], 0) - boxes.center[instance_id - 1, :2])
            < boxes.size[instance_id - 1, 0] + 1
        )


@pytest.mark.parametrize(("model_forward", "scan_forward"), [("x", "y"), ("y", "x")])
def test_prediction_is_in_input_frame(model_forward, scan_forward):
    network = builders.build_calibrated_network()
    scan = builders.get_dataset()[2].points  # the grid is neither square nor centered
    network.spec = network.spec.model_copy(update={"sensor": Sensor(forward=model_forward, height=1.75)})
    predictor = Predictor(network, "cpu")
    rotation = 1j if scan_forward == "y" else -1j
    scan = np.round(scan * 256) / 256
    xy = (scan[:, 0] + 1j * scan[:, 1]) * rotation
    transformed_points = np.column_stack([xy.real, xy.imag, scan[:, 2] - 0.5, scan[:, 3:]]).astype(np.float32)
    baseline = predictor(Scan(scan))
    result = predictor(Scan(transformed_points, Sensor(forward=scan_forward, height=2.25)))

    np.testing.assert_array_equal(result.semantic, baseline.semantic)
    assert len(baseline.boxes) > 3
    np.testing.assert_allclose(
        result.boxes.center @ [1, 1j, 0], baseline.boxes.center @ [1, 1j, 0] * rotation, atol=1e-4
    )
    np.testing.assert_allclose(result.boxes.center[:, 2], baseline.boxes.center[:, 2] - 0.5, atol=1e-4)
    np.testing.assert_allclose(np.exp(1j * result.boxes.yaw), np.exp(1j * baseline.boxes.yaw) * rotation, atol=1e-4)
    maps = [
        Raster.from_extent((prediction.bev * 100).astype(np.int8), prediction.bev_extent)
        for prediction in (result, baseline)
    ]
    probes = np.random.default_rng(0).uniform(-25, 25, (500, 2))
    rotated_probes = (probes @ [1, 1j] * rotation).view(float).reshape(-1, 2)
    np.testing.assert_array_equal(maps[0].sample_values(rotated_probes), maps[1].sample_values(probes))


def test_predictor_warns_when_most_points_are_outside_grid(starter, points, caplog):
    starter(points)
    assert "outside" not in caplog.text
    starter(points[:, :3] + [0, 0, 30], sensor_pose=SensorPose(1.73))
    assert "outside the model's grid" in caplog.text


def test_predictor_warns_when_candidates_are_truncated(caplog):
    Predictor(builders.build_calibrated_network("model.heads.detection.max_candidates=2"))(
        builders.get_dataset()[2].points
    )
    assert "max_candidates" in caplog.text


def test_starter_metrics_match_model_card(starter, real_data):
    data = DataSettings(sources=[real_data / "semantickitti"])
    assert len(open_for_model(data, "train", starter.spec)) == 34  # though it has no dividers
    dataset = open_for_model(data, "val", starter.spec)
    metrics = evaluate_predictor(starter, dataset, range(len(dataset))).compute()
    model_card = (Path(__file__).parents[2] / "docs" / "starter.md").read_text(encoding="utf-8")
    documented_ious = {
        name: float(value) for name, value in re.findall(r"^\| `(\w+)` \| ([\d.]+) \|", model_card, re.MULTILINE)
    }
    assert documented_ious == pytest.approx(
        {name: metrics[f"semantic/{name}/IoU"] for name in starter.spec.taxonomy.classes}, abs=0.011
    )


def test_absent_class_is_allowed_in_model_renames_but_not_user_renames(starter, points, tmp_path):
    for subdirectory in ("points", "labels"):
        (tmp_path / subdirectory).mkdir()
    for name in "ab":
        np.save(tmp_path / "points" / name, points[::10])
        (tmp_path / "labels" / f"{name}.txt").write_text("9 0 -1 4 2 1.5 0 van\n0 9 -1 1 1 1.8 0 walker\n")
    spec = starter.spec.model_copy(update={"renames": {"folder": {"van": "vehicle", "walker": None, "cone": None}}})

    def read_labels(**rename):
        return open_for_model(DataSettings(sources=[{"path": tmp_path, "rename": rename}]), "val", spec)[0].boxes.label

    assert read_labels().tolist() == [0, -1] and read_labels(Walker="pedestrian").tolist() == [0, 1]
    with pytest.raises(lidarpan.InputError, match="'rename' names 'cone'"):
        read_labels(cone=None)


@pytest.mark.parametrize("quarter_turns", [False, True])
def test_flip_tta_is_flip_equivariant(points, quarter_turns):
    predictor = Predictor(load_starter(quarter_turns=quarter_turns), "cpu", tta=True)
    for axis in range(2):
        signs = np.where(np.arange(5) == axis, -1, 1).astype(np.float32)
        result = predictor(points)
        flipped = predictor(points * signs)
        assert (result.semantic == flipped.semantic).mean() > 0.9999
        np.testing.assert_allclose(np.flip(flipped.bev, 2 - axis), result.bev, atol=1e-5)
        assert len(result.boxes) > 3
        np.testing.assert_allclose(flipped.boxes.center * signs[:3], result.boxes.center, atol=1e-3)
        np.testing.assert_allclose(np.cos(flipped.boxes.yaw) * signs[0], np.cos(result.boxes.yaw), atol=1e-3)
        np.testing.assert_allclose(np.sin(flipped.boxes.yaw) * signs[1], np.sin(result.boxes.yaw), atol=1e-3)


def test_rotation_tta_is_rotation_equivariant(points):
    predictor = Predictor(load_starter(quarter_turns=True), "cpu")
    rotation = np.eye(4)
    rotation[:2, :2] = [[0, -1], [1, 0]]
    result = predictor(points)
    rotated = predictor(transform_points(points, rotation))
    assert len(result.boxes) > 3 and (result.semantic == rotated.semantic).mean() > 0.9999
    np.testing.assert_allclose(np.rot90(rotated.bev, axes=(1, 2)), result.bev, atol=1e-5)
    expected = result.boxes.apply_transform(rotation)
    np.testing.assert_allclose(rotated.boxes.center, expected.center, atol=1e-3)
    np.testing.assert_allclose(np.cos(rotated.boxes.yaw - expected.yaw), 1, atol=1e-4)
    with pytest.raises(lidarpan.InputError, match="quarter_turns: the grid must be square"):
        builders.build_settings("model.quarter_turns=true").build_model_spec(builders.get_dataset().info)


def test_score_powers_exponentiate_class_scores():
    key = "model.heads.detection.score_powers"
    scan = builders.get_dataset()[2].points
    all_squared = dict.fromkeys(builders.get_dataset().info.taxonomy.box_classes, 2)
    baseline, squared = (
        Predictor(builders.build_calibrated_network(f"{key}={powers}"))(scan, min_score=0).boxes
        for powers in ({}, all_squared)
    )
    assert len(baseline) > 3
    np.testing.assert_allclose(squared.score, baseline.score**2, rtol=1e-5)
    with pytest.raises(lidarpan.InputError, match="'tram' is not a box class"):
        builders.build_network(f"{key}={{tram: 2}}")


def test_merge_boxes_weights_geometry_by_score():
    def build_box_batch(*rows):
        geometry = torch.tensor([[[x, 0, 0, 4, 2, 1.5, yaw] for x, yaw, _ in rows]])
        score = torch.tensor([[row[2] for row in rows]])
        return BoxBatch(geometry, torch.zeros_like(score).long(), score > 0, None, score)

    merged = merge_boxes(
        [
            build_box_batch((10, 0.1, 0.9), (30, 0, 0.8)),
            build_box_batch((10.4, np.pi - 0.3, 0.3)),
            build_box_batch((50, 0, -1)),
        ]
    )
    torch.testing.assert_close(merged.score, torch.tensor([[0.4, 0.8 / 3]]))
    torch.testing.assert_close(merged.geometry[0, :, [0, 6]], torch.tensor([[10.1, 0.0], [30, 0]]))


def test_sparse_conv_flops_count_only_occupied_neighbors():
    layer = SubmanifoldConv3d(5, 7)
    coordinates = torch.tensor([[0, 1, 1, 1], [0, 1, 1, 2], [0, 5, 5, 5]])
    with FlopCounterMode(display=False) as counter:
        layer(SparseTensor.from_coordinates(torch.ones(3, 5), coordinates, (8, 8, 8)))
    assert counter.get_total_flops() == 2 * 5 * 7 * (3 + 2)


def test_winograd_flops_are_those_of_direct_convolution():
    with FlopCounterMode(display=False) as counter:
        Conv2d(16, 24, 3, padding=1)(torch.ones(2, 16, 32, 40))
    assert counter.get_flop_counts()["Global"][torch.ops.lidarpan.convolve_planes] == 2 * (2 * 32 * 40) * 9 * 16 * 24


def test_ego_box_is_dropped_and_box_far_below_sensor_is_kept(monkeypatch):
    geometry = torch.tensor([[[1.5, 0, -1, 4, 2, 1.5, 0], [1.9, 0, -1, 4, 2, 1.5, 1.57], [0, 0, -4, 4, 2, 1.5, 0]]])
    score = torch.tensor([[0.9, 0.8, 0.7]])
    boxes = BoxBatch(geometry, torch.zeros(1, 3).long(), score > 0, None, score)
    predictor = Predictor(builders.build_network(), "cpu")
    decoded = Decoded(boxes, instance=torch.tensor([0, 1, 2, 3, 8]).int())
    monkeypatch.setattr(predictor.network, "forward", lambda *inputs: decoded)
    result = predictor(np.full((5, 3), [5, 5, -1]))
    np.testing.assert_allclose(result.boxes.geometry, geometry[0, 1:], atol=1e-6)
    assert result.instance.tolist() == [0, 3, 1, 2, 4]


def test_flip_tta_averages_point_values():
    predictor = Predictor(builders.build_calibrated_network("model.heads.inside={type: foreground}"), "cpu", tta=True)
    points = builders.get_dataset()[0].points
    values = [predictor(points * np.float32([1, sign, 1, 1, 1])).point_values["foreground"] for sign in (1, -1)]
    assert np.nanstd(values[0]) > 1e-3
    np.testing.assert_allclose(*values, atol=1e-5)


def test_georeferenced_cloud_ignores_sensor_height(points):
    predictor = Predictor(load_starter(), "cpu")
    georeferenced_points = points[::4, :4] + np.array([4e5, 5e6, 300, 0])
    np.testing.assert_array_equal(
        predictor(georeferenced_points, sensor_pose=SensorPose(120)).semantic, predictor(georeferenced_points).semantic
    )
