"""Compares the NumPy runtime with the library. PyTorch stands in for the graphs, as tracing is slow."""

import hashlib
import subprocess
import sys
from dataclasses import astuple

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from lidarpan import InputError
from lidarpan.datasets.simulated import SimulatedStreets
from lidarpan.deploy.onnx_graph import compute_outputs, compute_refined_probabilities
from lidarpan.deploy.onnx_metadata import build_metadata
from lidarpan.deploy.runtime import ground_kernels
from lidarpan.deploy.runtime import model as runtime_model
from lidarpan.deploy.runtime.boxes import compute_bev_iou, find_containing_boxes, select_by_nms
from lidarpan.deploy.runtime.graph import Graph
from lidarpan.inference.ground import SensorPose, estimate_sensor_pose
from lidarpan.inference.predictor import Predictor
from lidarpan.models.heads.refinement import BOX_MARGIN
from lidarpan.models.network import Network
from lidarpan.structures import Grid, Scan
from lidarpan_ops.boxes import iou_bev, nms, points_in_boxes
from tests.support import builders
from tests.support.predictions import assert_predictions_match

HEADER = b"\x12\x08lidarpan"


@pytest.fixture
def load_eager_model(tmp_path, monkeypatch):
    """Return a function that builds the `ExportedModel` of a network, with eager PyTorch in place of its graphs."""

    def load_model(network):
        @torch.no_grad()
        def run_graph(inputs):
            tensors = {name: torch.from_numpy(values) for name, values in inputs.items()}
            if "points" in inputs:
                return {name: values.numpy() for name, values in compute_outputs(network, tensors["points"]).items()}
            return {"probabilities": compute_refined_probabilities(network.refinement, tensors).numpy()}

        digest = hashlib.sha256(HEADER).hexdigest()
        settings = {"margin": BOX_MARGIN, "max_points": None, "max_boxes": None, "sha256": digest}
        metadata = build_metadata(network.eval(), refinement=settings if network.refinement else None)
        monkeypatch.setattr(runtime_model, "load_graph", lambda *_: Graph(run_graph, metadata))
        for name in ("model.onnx", "model.refinement.onnx"):
            (tmp_path / name).write_bytes(HEADER)
        return runtime_model.ExportedModel(tmp_path / "model.onnx")

    return load_model


def tilt_points(points, roll, pitch):
    xyz = Rotation.from_euler("xy", [roll, pitch]).apply(points[:, :3], inverse=True)
    return np.column_stack([xyz, points[:, 3:]]).astype(np.float32)


def test_runtime_imports_only_numpy():
    program = (
        "import sys, numpy; before = set(sys.modules); import lidarpan.deploy.runtime.model;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    packages = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {name for name in packages if not name.startswith(("_cython", "cython"))} <= {"lidarpan", "numpy"}


def test_box_operators_match_kernels():
    rng = np.random.default_rng(0)
    boxes = rng.uniform([-6, -6, -1, 0.3, 0.3, 1, -4], [6, 6, 1, 5, 2, 2, 4], (120, 7)).astype(np.float32)
    boxes[:30] = boxes[:30].round() * [1, 1, 1, 1, 1, 1, 0]  # shared edges and empty boxes
    boxes[30:40] = boxes[40:50]
    xyz = rng.uniform(-7, 7, (2000, 3)).astype(np.float32)
    xyz[::50, 0] = np.nan
    tensor = torch.from_numpy(boxes)
    np.testing.assert_allclose(compute_bev_iou(boxes, boxes), iou_bev(tensor, tensor), atol=1e-6)
    for threshold in (0.01, 0.3):
        expected_mask = nms(tensor, -torch.arange(120.0), threshold)
        np.testing.assert_array_equal(select_by_nms(boxes, threshold), np.flatnonzero(expected_mask))
    expected_indices = points_in_boxes(torch.from_numpy(xyz), tensor, margin=0.1)
    np.testing.assert_array_equal(find_containing_boxes(xyz, boxes, 0.1), expected_indices)


@pytest.mark.parametrize(("roll", "pitch"), [(0, 0), (0.1, -0.3), (3.1, 0.1)])
def test_ground_estimate_matches_compiled_kernels(roll, pitch):
    points = tilt_points(builders.get_dataset()[0].points, roll, pitch)
    points[::100] = np.nan
    pose = estimate_sensor_pose(points, kernels=ground_kernels)
    np.testing.assert_allclose(astuple(pose), astuple(estimate_sensor_pose(points)), atol=1e-6)
    np.testing.assert_allclose([pose.roll, pose.pitch], [roll, pitch], atol=0.05)
    assert estimate_sensor_pose(points[:0], kernels=ground_kernels) is None


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["model.tasks=[detection]"],
        ["model.tasks=[semantic, instance]"],
        ["model.tasks=[instance]"],
    ],
)
def test_prediction_matches_predictor(overrides, load_eager_model):
    network = builders.build_calibrated_network(*overrides)
    assert_model_matches_predictor(load_eager_model(network), network)


def test_quarter_turns_match_predictor(load_eager_model):
    spec = builders.build_network("model.fusion.min_score=0.2", "model.heads.detection.direction_weight=1").spec
    grid = Grid(low=(-10, -12.8, -3), high=(15.6, 12.8, 1.8), voxel=(0.4, 0.4, 0.4))
    model_settings = spec.model.model_copy(update={"quarter_turns": True})
    network = Network(spec.model_copy(update={"grid": grid, "model": model_settings}))
    builders.calibrate_batch_norms(network, builders.build_batch())
    head = network.heads["detection"]
    head.layers[-1].bias.data[head.channel_slices["heat"]] = -2.5
    head.layers[-1].bias.data[head.channel_slices["size"]] = 1.0
    assert_model_matches_predictor(load_eager_model(network), network)


def assert_model_matches_predictor(model, network):
    predictor = Predictor(network, "cpu")
    points = builders.get_dataset()[0].points.copy()
    points[::100, 1] = np.nan
    for options in ({}, {"min_score": 0.1}, {"min_score": 0.3, "sensor_pose": SensorPose(2.0)}):
        assert_predictions_match(model(points, **options), predictor(Scan(points, network.spec.sensor), **options))
    if not network.spec.model.quarter_turns:  # four passes on an empty scan give boxes with tied scores, in any order
        assert_predictions_match(model(points[:0]), predictor(points[:0]))
    assert model(points).instance.max() > 1


@pytest.mark.parametrize("quarter_turns", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_starter_on_tilted_scan_matches_predictor(quarter_turns, load_eager_model):
    network = builders.load_starter(finds_ground=True, quarter_turns=quarter_turns)
    points = tilt_points(SimulatedStreets("val")[1].points[::3], 0.05, -0.2)
    expected = Predictor(network, "cpu")(points)
    assert len(expected.boxes) > 2
    assert_predictions_match(load_eager_model(network)(points), expected)


@pytest.mark.parametrize(("signs", "offset"), [((1, 1, 1), (40, -25, 3)), ((1, -1, -1), (0, 0, 0))])
def test_offset_or_upside_down_scan_matches_predictor(signs, offset, load_eager_model):
    network = builders.build_calibrated_network()
    points = builders.get_dataset()[0].points[:, :4] * np.float32([*signs, 1]) + np.float32([*offset, 0])
    expected = Predictor(network, "cpu")(Scan(np.pad(points, [(0, 0), (0, 1)]), network.spec.sensor))
    actual = load_eager_model(network)(points)
    assert (expected.semantic >= 0).mean() > 0.5 and actual.notices == expected.notices
    assert_predictions_match(actual, expected)
    np.testing.assert_allclose(actual.bev_extent, expected.bev_extent, atol=1e-4)


def test_fitted_boxes_match_predictor(load_eager_model):
    fusion = builders.load_starter().spec.model.fusion.model_copy(update={"fit_min_points": 50})
    network = builders.load_starter(fusion=fusion)
    head = network.heads["detection"]
    head.layers[-1].bias.data[head.channel_slices["heat"]] = -30  # so that every box is a fitted one
    points = SimulatedStreets("val")[1].points
    expected = Predictor(network, "cpu")(Scan(points, network.spec.sensor))
    assert len(expected.boxes)
    assert_predictions_match(load_eager_model(network)(points), expected)


def test_invalid_input_raises_input_error(load_eager_model, tmp_path):
    model = load_eager_model(builders.build_network("model.tasks=[semantic]"))
    (tmp_path / "other.onnx").write_text("other")
    for call, message in [
        (lambda: model(np.zeros((4, 6))), r"\(N, 3 or 4 or 5\)"),
        (lambda: model(np.zeros((4, 3)), min_score=2), "min_score"),
        (lambda: model(np.zeros((4, 3)), ego_size=(0, 0)), "always masks"),
        (lambda: runtime_model.ExportedModel(tmp_path / "absent.onnx"), "cannot be read"),
        (lambda: runtime_model.ExportedModel(tmp_path / "other.onnx"), "not an ONNX file"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
