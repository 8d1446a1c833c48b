"""Tests that every shipped model must pass."""

import json
from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import lidarpan as library
from lidarpan.config import load_config
from lidarpan.datasets.opening import open_dataset
from lidarpan.inference.predictor import Predictor
from lidarpan.models.heads.center import CenterHead
from lidarpan.models.layers import fuse_batch_norms
from lidarpan.models.network import Network
from lidarpan.structures.batch import Batch
from lidarpan.training.settings import RunSettings
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.sparse import SparseTensor
from tests.support import builders
from tests.support.cuda_emulation import force_gpu_code_paths
from tests.support.overfitting import evaluate_network, overfit_model

NAN = float("nan")
NON_SQUARE_OVERRIDES = (
    "data.grid={low: [-19.2, -12.8, -3], high: [19.2, 12.8, 3.4]}",
    "data.simulator={beams: 16, columns: 256, train_frames: 4, val_frames: 2}",
    "train={batch_size: 2, validations: 1}",
    "augment.paste.database_frames=4",
)
DETECTORS = {"centerpoint-pillar", "centerpoint-voxel", "pointpillars", "second", "transfusion", "voxelnet"}
DETECTORS |= {"sphereformer-detection"}
EXPECTED_RESULTS = {
    **dict.fromkeys(DETECTORS, frozenset({"boxes", "instance"})),
    **dict.fromkeys(["minkunet", "sphereformer"], frozenset({"semantic"})),
    **dict.fromkeys(["lidarmultinet", "multitask-pillars"], frozenset({"boxes", "semantic", "instance", "bev"})),
    "aopnet": {"boxes", "semantic", "instance"},
    "lidarformer": {"boxes", "semantic", "instance", "bev"},
    "lidarmtl": {"boxes", "instance", "foreground", "part_location", "drivable", "ground", "height_above_ground"},
}
parametrize_models = pytest.mark.parametrize("name", builders.SMALL_MODELS)


def get_model_overrides(name):
    grid = load_config(builders.get_small_config_path(name)).get("data", {}).get("grid", {})
    return [*NON_SQUARE_OVERRIDES, f"data.grid.voxel={grid.get('voxel', [0.2, 0.2, 0.2])}"]


def build_small_network(name):
    settings = RunSettings.parse(load_config(builders.SMALL_MODELS[name], get_model_overrides(name)), name)
    torch.manual_seed(0)
    return Network(settings.build_model_spec(open_dataset(settings.data, "train").info))


def sum_losses(losses):
    return sum(term for terms in losses.values() for term in terms.values())


def run_backward(network, batch):
    losses = network.compute_batch_losses(batch, network.build_voxel_indices(batch))
    total = sum_losses(losses)
    total.backward()
    assert total.isfinite() and set(network.heads) <= set(losses)
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters() if parameter.grad is not None)
    assert all(buffer.isfinite().all() for buffer in network.buffers())


def assert_prediction_is_complete(prediction, name, point_count):
    """Assert that `prediction` has exactly the results of the model `name`, each with `point_count` valid entries."""
    point_results = {"semantic": prediction.semantic, "instance": prediction.instance, **prediction.point_values}
    results = {"boxes": prediction.boxes, "bev": prediction.bev, **point_results}
    assert {key for key, values in results.items() if values is not None} == EXPECTED_RESULTS[name]
    for key in EXPECTED_RESULTS[name] & point_results.keys():
        assert len(point_results[key]) == point_count
    if "semantic" in EXPECTED_RESULTS[name]:
        assert np.isin(prediction.semantic, range(-1, len(prediction.class_names))).all()
        assert point_count <= 1 or (prediction.semantic >= 0).mean() > 0.3
    if "boxes" in EXPECTED_RESULTS[name]:
        assert np.isfinite(prediction.boxes.geometry).all()


@parametrize_models
def test_model_trains_evaluates_saves_loads_and_predicts(name, lidarpan, tmp_path):
    status, _, errors = lidarpan(
        "train", builders.SMALL_MODELS[name], "--steps", 2, "--out", "run", *get_model_overrides(name)
    )
    assert status == 0, errors
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    predictor = library.load(tmp_path / "run/last.safetensors", device="cpu")
    points = builders.get_dataset()[0].points
    result = predictor(points, min_score=0)
    validation_record = [line for line in lines if line["split"] == "val"][-1]
    assert ("detection/mAP" in validation_record) == (result.boxes is not None)
    assert ("semantic/mIoU" in validation_record) == (result.semantic is not None)
    for point_count, prediction in [(len(points), result), (0, predictor(points[:0])), (1, predictor(points[-1:]))]:
        assert_prediction_is_complete(prediction, name, point_count)


@parametrize_models
def test_backward_sets_nonzero_gradient_on_every_parameter(name, monkeypatch):
    network = build_small_network(name)
    batch = builders.build_batch()
    for parameter in network.parameters():  # a zero-initialized layer would block the gradient of those before it
        if not parameter.any():
            parameter.data.normal_(0, 0.01)
    if network.refinement is not None:  # its mask branch trains only on proposals that match a true box
        proposals = replace(batch.boxes, label=batch.boxes.label.clamp(min=0), score=batch.boxes.valid.float())
        outputs = {"boxes": proposals, "boxes_truncated": torch.tensor(False)}
        monkeypatch.setattr(network.heads["detection"], "decode", lambda *_: outputs)
    run_backward(network, batch)
    assert [key for key, value in network.named_parameters() if value.grad is None or not value.grad.any()] == []


@parametrize_models
def test_backward_is_finite_on_frames_without_boxes_or_points(name):
    network = build_small_network(name)
    sample = builders.get_dataset()[0]
    for point_count in (0, 1, len(sample.points)):
        run_backward(
            network, Batch.from_samples([replace(sample.select_points(np.arange(point_count)), boxes=sample.boxes[:0])])
        )


class NoHostTensors(TorchFunctionMode):
    """Rejects host-to-device copies, which a CUDA graph cannot capture. Lists of values or indices also cause one."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor), function
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
            assert not any(isinstance(axis, list | tuple) for axis in index)
        result = function(*arguments, **options or {})
        tensors = [value for value in (*arguments, result) if isinstance(value, torch.Tensor) and value.ndim]
        assert len({tensor.device for tensor in tensors}) < 2, function
        return result


def run_backward_on_meta_device(network, batch):
    """Move `network` to the meta device and backpropagate its losses on `batch`. Reading a tensor's value raises."""
    network.to("meta")
    batch = batch.to(torch.device("meta"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "__int__", lambda count: 320)
        voxels = network.build_voxel_indices(batch)
    with NoHostTensors():
        total = sum_losses(network.compute_batch_losses(batch, voxels))
    total.backward()


@parametrize_models
def test_training_pass_does_not_synchronize(name):
    network = build_small_network(name)
    run_backward_on_meta_device(network, builders.build_batch())
    assert all(parameter.grad is not None for parameter in network.parameters())


@parametrize_models
def test_gpu_padding_rows_change_no_loss_or_gradient(name):
    def compute_losses_and_gradient():
        network = build_small_network(name)
        for head in network.heads.values():  # so that there are proposals
            if isinstance(head, CenterHead):
                head.layers[-1].bias.data[head.channel_slices["heat"]] = -2.2
        losses = network.compute_batch_losses(batch, network.build_voxel_indices(batch))
        sum_losses(losses).backward()
        return losses, torch.cat([parameter.grad.flatten() for parameter in network.parameters()])

    batch = builders.build_batch()
    expected, expected_gradient = compute_losses_and_gradient()
    with force_gpu_code_paths():
        losses, actual_gradient = compute_losses_and_gradient()
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-5)
    assert (actual_gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


def assert_predictions_close(actual, expected, point_selection, batch_index=0):
    tolerances = {"rtol": 2e-3, "atol": 2e-3}
    for field in fields(expected):
        if (
            field.name in ("probabilities", "center_offsets", "thing_logits")
            and getattr(expected, field.name) is not None
        ):
            torch.testing.assert_close(
                getattr(actual, field.name)[point_selection], getattr(expected, field.name), **tolerances
            )
    torch.testing.assert_close(
        {name: values[point_selection] for name, values in actual.point_values.items()},
        expected.point_values,
        **tolerances,
    )
    if expected.probabilities is not None:
        top_two = expected.probabilities.topk(2).values
        is_unambiguous = top_two[:, 0] - top_two[:, 1] > 2 * tolerances["atol"]
        assert is_unambiguous.any()
        assert torch.equal(actual.semantic[point_selection][is_unambiguous], expected.semantic[is_unambiguous])
    if expected.bev is not None:
        torch.testing.assert_close(actual.bev[batch_index], expected.bev[0], **tolerances)
    if expected.boxes is not None:  # an untrained head has many near ties, so only the best score is compared
        top_scores = [
            boxes.score[row].where(boxes.valid[row], 0).max()
            for boxes, row in [(actual.boxes, batch_index), (expected.boxes, 0)]
        ]
        torch.testing.assert_close(*top_scores, **tolerances)


@parametrize_models
@torch.no_grad()
def test_norm_fusion_batching_and_padding_preserve_predictions(name, monkeypatch):
    network = build_small_network(name)
    single_batch = builders.build_batch(2)
    pair_batch = builders.build_batch(0, 2)
    builders.calibrate_batch_norms(network, pair_batch)
    single_batch, pair_batch = (
        Batch(batch.points, batch.batch_index, batch.batch_size) for batch in (single_batch, pair_batch)
    )
    expected = network.eval()(single_batch)
    fuse_batch_norms(network)
    assert_predictions_close(network(pair_batch), expected, pair_batch.batch_index == 1, batch_index=1)
    assert network.padding_safe
    points = torch.cat([single_batch.points, torch.full((37, 5), NAN)])
    padded = Batch(points, torch.cat([single_batch.batch_index, single_batch.batch_index.new_full((37,), -1)]), 1)
    capacities = Capacities()
    with monkeypatch.context() as patch:
        patch.setattr(SparseTensor, "__post_init__", lambda x: x.features.masked_fill_(x.level.keys[:, None] < 0, NAN))
        assert_predictions_close(capacities.run(lambda: network(padded, capacities)), expected, slice(-37))
    meta = torch.device("meta")  # its tensors have no values, so a step that read one back would raise
    network = network.to(meta)
    padded = padded.to(meta)
    with NoHostTensors():
        network(padded, Capacities())


@pytest.mark.slow
@parametrize_models
def test_model_overfits_all_tasks(name):
    network, scans, _ = overfit_model(name)
    scores = evaluate_network(network, scans)
    primary_metrics = {
        key: scores[key] for key in ("detection/mAP", "semantic/mIoU", "panoptic/PQ", "bev/mIoU") if key in scores
    }
    print(name, primary_metrics)
    assert primary_metrics and min(primary_metrics.values()) > 0.8


@pytest.mark.slow
@parametrize_models
def test_full_size_model_runs_forward_and_backward(name):
    settings = RunSettings.parse(load_config(name), name)
    dataset = open_dataset(settings.data, "train")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = Network(settings.build_model_spec(dataset.info)).to(device)
    run_backward(network, Batch.from_samples([dataset[0]]).to(device))
    points = dataset[0].points
    assert_prediction_is_complete(Predictor(network, device)(points), name, len(points))
