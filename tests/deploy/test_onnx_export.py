"""Compares exported ONNX files, run with the examples of the manual, against `Predictor`."""

import json
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from lidarpan import InputError, load
from lidarpan.config import load_config
from lidarpan.datasets.simulated import SimulatedStreets
from lidarpan.deploy import onnx_export, onnx_verification
from lidarpan.deploy.exported_predictor import ExportedPredictor
from lidarpan.deploy.onnx_graph import ExportableNetwork, compute_outputs
from lidarpan.deploy.onnx_quantization import quantize_onnx
from lidarpan.deploy.runtime.graph import load_graph, pad_rows
from lidarpan.deploy.runtime.model import ExportedModel
from lidarpan.inference.evaluation import evaluate_predictor
from lidarpan.inference.predictor import Predictor
from lidarpan.io.scans import scan_from_array
from lidarpan.models.backbones.encoder import NoBackbone
from lidarpan.models.network import Network
from lidarpan.models.serialization import save_model
from lidarpan.structures import Sample, Scan, Sensor
from lidarpan.training.settings import RunSettings
from lidarpan_ops.reference.mode import REFERENCE_OPERATORS
from tests.inference.test_openpcdet_parity import assert_boxes_close, write_golden_checkpoint
from tests.support import builders
from tests.support.predictions import assert_predictions_match

onnx = pytest.importorskip("onnx")

LIMIT_OVERRIDES = ["model.encoder={max_points: 3, max_voxels: 400}", "model.heads.detection.max_boxes=5"]
GROUP_OVERRIDES = ["model.heads.detection={groups: [[vehicle, two_wheeler]], max_boxes: 6, max_candidates: 30}"]
Y_FORWARD_SENSOR = Sensor(forward="y", carrier=(4.0, 2.5), sweeps=3)


def build_network(name, *overrides, sensor=None):
    settings = RunSettings.parse(load_config(builders.SMALL_MODELS[name], overrides), name)
    torch.manual_seed(0)
    spec = settings.build_model_spec(builders.get_dataset().info)
    return Network(spec.model_copy(update={"sensor": sensor, "labels": spec.labels | {"velocity"}}) if sensor else spec)


@torch.no_grad()
def build_calibrated_network(name, *overrides, sensor=None):
    """Return an untrained network whose score threshold passes 40 boxes of the first frame."""
    threshold_key = "model.heads.detection." + ("min_heat" if name == "multitask-pillars" else "min_score")
    network = build_network(name, *overrides, f"{threshold_key}=0", sensor=sensor)
    batch = builders.build_batch()
    for module in network.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
            module.bias.normal_(0, 0.3)
    network.compute_batch_losses(batch, network.build_voxel_indices(batch))
    score = float(compute_outputs(network.eval(), builders.build_batch(0).points)["scores"][39:41].mean())
    calibrated = build_network(
        name, *overrides, f"{threshold_key}={score:f}", "model.fusion.min_score=0", sensor=sensor
    )
    calibrated.load_state_dict(network.state_dict())
    return calibrated


def run_released_example():
    """Execute the example of the 0.2.0 manual on model.onnx in the working directory, and return its namespace."""
    namespace = {}
    exec(Path(__file__).with_name("released_example.txt").read_text(), namespace)
    return namespace


def assert_outputs_match_prediction(outputs, expected):
    tolerances = {"rtol": 1e-3, "atol": 2e-3}
    np.testing.assert_allclose(outputs["scores"], expected.boxes.score, **tolerances)
    yaw_error = np.angle(np.exp(1j * (outputs["boxes"][:, 6] - expected.boxes.geometry[:, 6])))
    np.testing.assert_allclose(yaw_error, 0, atol=2e-3)
    np.testing.assert_allclose(outputs["boxes"][:, :6], expected.boxes.geometry[:, :6], **tolerances)
    np.testing.assert_array_equal(outputs["labels"], expected.boxes.label)
    for name, values in (("velocity", expected.boxes.velocity), ("bev", expected.bev)):
        assert (name in outputs) == (values is not None)
        if values is not None:
            np.testing.assert_allclose(outputs[name], values, **tolerances)
    if expected.semantic is not None:
        np.testing.assert_array_equal(outputs["semantic"] < 0, expected.semantic < 0)
        assert (outputs["semantic"] != expected.semantic).sum() <= len(expected.semantic) // 1000


@pytest.mark.parametrize(
    ("name", "overrides", "sensor"),
    [
        ("multitask-pillars", ["model.heads.detection.iou_power=0"], None),
        ("pointpillars", [*LIMIT_OVERRIDES, "model.masks_points=false"], None),
        pytest.param("centerpoint-pillar", GROUP_OVERRIDES, Y_FORWARD_SENSOR, marks=pytest.mark.slow),
    ],
)
def test_onnx_outputs_match_predictor(name, overrides, sensor, lidarpan, tmp_path):
    network = build_calibrated_network(name, *overrides, sensor=sensor)
    scan = builders.get_dataset()[0].points
    save_model(network, tmp_path / "model.safetensors")
    np.save(tmp_path / "scan.npy", scan)
    exit_code, stdout, stderr = lidarpan("export", "model.safetensors", "--scan", "scan.npy")
    assert exit_code == 0 and len(set(re.findall(r"([\d,]+) points", stdout))) == 2, stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.safetensors", "scan.npy"]

    model = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {opset.domain for opset in model.opset_import} == {""}
    assert not model.functions and b".py" not in model.SerializeToString()
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "points"

    example = run_released_example()
    predictor = Predictor(network, "cpu")
    predict = example["predict"]
    meta = example["meta"]
    result = predictor(scan)
    assert len(result.boxes) > 2 and not any("/" in name for name in predict(scan))
    assert (*meta["box_names"], *meta["class_names"]) == result.box_names + result.class_names
    assert meta.get("bev_extent") == (result.bev_extent and list(result.bev_extent))
    assert json.dumps(meta["sensor"]) == json.dumps(network.spec.sensor.model_dump())
    if name == "pointpillars":
        assert predict(scan)["voxels_cut"] and not predict(scan[:300])["voxels_cut"]

    assert_predictions_match(ExportedModel("model.onnx")(scan), predictor(Scan(scan, network.spec.sensor)))

    if name == "multitask-pillars":
        assert_int8_is_close(tmp_path / "model.onnx", network.spec, get_scan(2).points)
        sample = Sample("scan", scan, sensor=Sensor(forward="y", height=1.9, carrier=(3.0, 2.0)))
        assert_predictions_match(ExportedPredictor(tmp_path / "model.onnx", network.spec)(sample), predictor(sample))

    multi_sweep_points = builders.get_dataset()[2].points.copy()
    byte_intensity_points = scan * np.float32([1, 1, 1, 255, 1])
    multi_sweep_points[1::2, 4] = 0.05
    edge_case_points = np.concatenate([onnx_verification.EDGE_CASE_POINTS, scan, onnx_verification.EDGE_CASE_POINTS])
    out_of_range_points = scan[:9] + np.float32([60, 0, 0, 0, 0])
    for points in (scan, multi_sweep_points, byte_intensity_points, edge_case_points):
        assert_outputs_match_prediction(predict(points), predictor(points))
    for points in (
        scan[:0],
        scan[-1:],
        onnx_verification.EDGE_CASE_POINTS[:1],
        onnx_verification.EDGE_CASE_POINTS[:3],
        out_of_range_points,
    ):
        assert_outputs_match_prediction(predict(points), predictor(points))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["pointpillar", "cbgs_dyn_pp_centerpoint"])
def test_exported_converted_model_matches_openpcdet_boxes(preset, shared, lidarpan, tmp_path):
    golden_directory = shared / "golden" / "openpcdet"
    points = np.load(golden_directory / preset / "points.npy")
    expected = np.load(golden_directory / preset / "expected.npz")
    checkpoint = write_golden_checkpoint(golden_directory, preset, tmp_path)
    assert lidarpan("convert", checkpoint, "--preset", preset, "--out", "model.safetensors")[0] == 0
    exit_code, _, stderr = lidarpan("export", "model.safetensors")
    assert exit_code == 0, stderr
    outputs = run_released_example()["predict"](np.pad(points, [(0, 0), (0, 5 - points.shape[1])]))
    box_values = np.column_stack([outputs[name] for name in ("boxes", "velocity") if name in outputs])
    assert_boxes_close(box_values, outputs["scores"], outputs["labels"], expected)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("sphereformer", {}, "the operator '.*' has no form"),
        ("pointpillars", {}, "no candidate box"),
        ("pointpillars", {"static_shapes": True, "capacity_factor": 0.5}, "capacity_factor"),
    ],
)
def test_export_rejects_input_with_reason(name, options, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        onnx_export.export_onnx(build_network(name), tmp_path / "model.onnx", [get_scan()], **options)
    assert not any(tmp_path.iterdir())


def get_scan(index=0):
    return Scan(builders.get_dataset()[index].points, builders.get_dataset().info.sensor)


def assert_openvino_matches_onnxruntime(path, points):
    graphs = [load_graph(path.read_bytes(), backend, 1) for backend in ("openvino", "onnxruntime")]
    assert graphs[0].read_metadata() == graphs[1].read_metadata()
    inputs = {"points": pad_rows(points, graphs[0].read_metadata()["max_points"], np.nan, "points")}
    actual, expected = (
        {name: torch.from_numpy(values) for name, values in graph.run(inputs).items()} for graph in graphs
    )
    onnx_verification.verify_outputs(actual, expected, len(points))


def assert_int8_is_close(path, spec, points):
    """Quantize the export `path` of a model with `spec`, and compare the two on the unseen `points`."""
    int8_path = path.with_name("int8.onnx")
    quantize_onnx(path, int8_path, spec, [get_scan(0), get_scan(1)])
    graph = onnx.load(int8_path).graph
    assert {node.domain for node in graph.node} == {""}
    assert any(tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) == 4 for tensor in graph.initializer)
    actual, expected = (ExportedModel(model_path, thread_count=1)(points) for model_path in (int8_path, path))
    assert 0 < np.abs(actual.probabilities - expected.probabilities).mean() < 0.005
    assert 0 < np.abs(actual.bev - expected.bev).mean() < 0.02
    scores = evaluate_predictor(ExportedPredictor(int8_path, spec), builders.get_dataset(), [2]).compute()
    expected_scores = evaluate_predictor(ExportedPredictor(path, spec), builders.get_dataset(), [2]).compute()
    assert scores["semantic/mIoU"] == pytest.approx(expected_scores["semantic/mIoU"], abs=0.02)
    with pytest.raises(InputError, match="already quantized"):
        quantize_onnx(int8_path, path, spec)


def export_and_compare(network, path, **options):
    """Export `network` to `path`, compare it with `Predictor` on several scans, and return the loaded model."""
    onnx_export.export_onnx(network, path, [get_scan()], **options)
    graph = onnx.load(path).graph
    assert {node.domain for node in graph.node} == {""}
    model = ExportedModel(path, thread_count=1)
    predictor = Predictor(network, "cpu")
    points = get_scan(2).points
    for subset in (points, points[:1], points[:0], onnx_verification.EDGE_CASE_POINTS):
        assert_predictions_match(model(subset), predictor(replace(scan_from_array(subset), sensor=network.spec.sensor)))
    return model


@pytest.mark.parametrize("name", ["lidarmultinet", "minkunet", "second", "centerpoint-voxel", "lidarmtl", "voxelnet"])
@torch.no_grad()
def test_exportable_network_matches_kernels(name):
    network = build_network(name)
    builders.calibrate_batch_norms(network, builders.build_batch(0))
    points = builders.build_batch(2).points
    expected = compute_outputs(network.eval(), points)
    onnx_verification.verify_outputs(ExportableNetwork(network)(points), expected, len(points))


@pytest.mark.slow
@pytest.mark.parametrize("static_shapes", [False, True])
def test_sparse_model_with_second_stage_matches_predictor(static_shapes, tmp_path):
    backbone = "model.backbone={widths: [8, 8], blocks: [0, 0], decoder_widths: [8, 8]}"
    neck = "model.neck={widths: [8], depths: [1], up_width: 8}"
    network = builders.build_calibrated_network(backbone, neck, "model.heads.detection.max_candidates=200")
    model = export_and_compare(network, tmp_path / "model.onnx", static_shapes=static_shapes)
    points = get_scan().points
    assert len(model(points).boxes) > 2
    if static_shapes:
        for path in tmp_path.iterdir():
            graph = onnx.load(path).graph
            assert "NonZero" not in {node.op_type for node in graph.node}
            assert all(axis.dim_value for value in graph.output for axis in value.type.tensor_type.shape.dim)
        with pytest.raises(InputError, match="points, and the graph holds"):
            model(np.tile(points, (2, 1)))
        scattered_points = np.random.default_rng(0).uniform([-20, -12, -3], [20, 12, 1], (len(points), 3))
        with pytest.raises(InputError, match="more voxels"):
            model(scattered_points)
        if find_spec("openvino"):
            assert_openvino_matches_onnxruntime(tmp_path / "model.onnx", points)

    assert_int8_is_close(tmp_path / "model.onnx", network.spec, get_scan(2).points)
    with (tmp_path / "model.refinement.onnx").open("ab") as file:
        file.write(b"0")
    with pytest.raises(InputError, match="not the second stage"):
        ExportedModel(tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minkunet", "second", "centerpoint-voxel", "lidarmtl", "voxelnet"])
def test_sparse_family_matches_predictor(name, tmp_path):
    network = build_network(name) if name == "minkunet" else build_calibrated_network(name)
    export_and_compare(network.eval(), tmp_path / "model.onnx")


@pytest.mark.slow
def test_documented_example_on_starter_matches_predictor(lidarpan):
    exit_code, stdout, stderr = lidarpan("export", "starter")
    assert exit_code == 0 and "Wrote starter.onnx" in stdout, stderr
    points = SimulatedStreets("val")[1].points
    points[:, :4].tofile("scan.bin")
    namespace = {}
    manual = (Path(__file__).parents[2] / "docs/export.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.S)[1], namespace)
    assert len(namespace["result"].boxes) > 2
    assert_predictions_match(namespace["result"], load(device="cpu")(points[:, :4]))


def test_export_invalid_input_prints_one_error_and_writes_nothing(lidarpan, tmp_path, monkeypatch):
    save_model(build_network("pointpillars"), tmp_path / "model.safetensors")
    monkeypatch.setattr(onnx_export, "REQUIRED_PACKAGES", ("onnx", "absent_package"))
    for arguments, message in [
        (["model.safetensors", "--out", "model.safetensors"], r"ends in \.onnx"),
        (["model.safetensors", "--scan", "absent.bin"], "absent.bin"),
        (["absent.safetensors"], "no such file"),
        (["model.safetensors"], "pip install onnx"),
    ]:
        exit_code, _, stderr = lidarpan("export", *arguments)
        assert exit_code == 1 and re.search(message, stderr) and len(stderr.splitlines()) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.mark.slow
def test_export_rejects_untraceable_part(lidarpan, tmp_path, monkeypatch):
    save_model(build_calibrated_network("pointpillars"), tmp_path / "model.safetensors")
    np.save(tmp_path / "scan.npy", builders.get_dataset()[0].points)
    monkeypatch.setattr(NoBackbone, "forward", lambda self, x: [x] if x.features.sum() >= 0 else [])
    exit_code, _, stderr = lidarpan("export", "model.safetensors", "--scan", "scan.npy")
    assert exit_code == 1 and "cannot trace" in stderr and len(stderr.splitlines()) == 1


def test_verification_detects_wrong_graph(tmp_path, monkeypatch):
    network = build_calibrated_network("pointpillars")
    path = tmp_path / "model.onnx"
    take_rows = REFERENCE_OPERATORS["take_rows"]
    monkeypatch.setitem(REFERENCE_OPERATORS, "take_rows", lambda *args: take_rows(*args) + 0.2)
    path.write_text("earlier")
    with pytest.raises(InputError, match=r"nothing was written.*raw/detection"):
        onnx_export.export_onnx(network, path, [Scan(builders.get_dataset()[0].points)])
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


@torch.no_grad()
def test_verification_detects_error_in_each_output():
    network = build_calibrated_network("multitask-pillars", "model.heads.detection.iou_power=0").eval()
    expected = compute_outputs(network, builders.build_batch(0).points)
    assert onnx_verification.verify_outputs(expected, expected, 1) == (1, 40, 0)
    box_output_names = [name for name in onnx_verification.BOX_OUTPUTS if name in expected]
    onnx_verification.verify_outputs(expected | {name: expected[name][:-1] for name in box_output_names}, expected, 1)
    corruptions = [
        {name: values + 0.05 if values.is_floating_point() else values ^ True} for name, values in expected.items()
    ]
    corruptions += [{name: expected[name][:30] for name in box_output_names}, {"bev": expected["bev"] * torch.nan}]
    for corruption in corruptions:
        with pytest.raises(InputError, match="differ in"):
            onnx_verification.verify_outputs(expected | corruption, expected, 1)


def test_verification_accepts_nan_only_in_the_same_rows_of_point_values():
    values = torch.tensor([0.5, torch.nan, 0.25])
    assert onnx_verification.verify_outputs({"foreground": values}, {"foreground": values}, 3).max_error == 0
    for name, actual, expected in [
        ("foreground", values.nan_to_num(), values),
        ("foreground", values, values.nan_to_num()),
        ("foreground", values + 0.05, values),
        ("foreground", values * torch.nan, values * torch.nan),
        ("thing", values, values),
    ]:
        with pytest.raises(InputError, match=f"differ in '{name}'"):
            onnx_verification.verify_outputs({name: actual}, {name: expected}, 3)
