"""A replayed network has the eager losses and gradients. Without a GPU, operator traces stand for the graphs."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from lidarpan.models.heads import refinement
from lidarpan.models.network import Network
from lidarpan.structures.batch import Batch
from lidarpan.training.muon import Muon
from lidarpan.training.network_graph import NetworkGraph
from lidarpan.training.trainer import FIRST_GRADIENT_LOG_STEP, Trainer
from lidarpan_ops import norm
from tests.models.test_family import build_small_network
from tests.support import builders
from tests.support.cuda_emulation import DEVICE, force_gpu_code_paths, requires_gpu, track_graph_captures

pytestmark = pytest.mark.gpu

REPLAYED_MODELS = [
    "centerpoint-pillar",
    "centerpoint-voxel",
    "lidarmtl",
    "lidarmultinet",
    "minkunet",
    "multitask-pillars",
    "pointpillars",
    "second",
]


@pytest.fixture
def captures(monkeypatch):
    """Also makes the norm's padding rows NaN in outputs and gradients, as the Triton kernels may leave them."""
    normalize_rows = norm._normalize_valid_rows

    def normalize_with_nan_padding(layer, x, residual, relu, valid_count):
        is_valid = torch.arange(len(x), device=x.device)[:, None] < valid_count
        x = x.clone()
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient.where(is_valid, torch.nan))
        return normalize_rows(layer, x, residual, relu, valid_count).where(is_valid, torch.nan)

    monkeypatch.setattr(norm, "_normalize_valid_rows", normalize_with_nan_padding)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with force_gpu_code_paths():
        yield track_graph_captures(monkeypatch)


def build_batch(point_step, skipped_box_count=0, **changes):
    samples = [builders.get_dataset()[index] for index in (0, 2)]
    samples = [replace(sample, **{"boxes": sample.boxes[skipped_box_count:]} | changes) for sample in samples]
    thinned = [sample.select_points(range(0, len(sample.points), point_step)) for sample in samples]
    return Batch.from_samples(thinned).to(DEVICE)


def assert_norm_close(actual_tensors, expected_tensors, tolerance):
    actual, expected = (torch.cat([item.flatten() for item in items]) for items in (actual_tensors, expected_tensors))
    assert (actual - expected).norm() <= tolerance * expected.norm()


def compute_task_gradients(network, total):
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return torch.autograd.grad(total, parameters, retain_graph=True, allow_unused=True)


def assert_equal_to_eager(network, batches, loss_tolerance=1e-3, gradient_tolerance=1e-2):
    """Compare the terms, each task's gradients and the running statistics. Returns the last batch's terms."""
    assert NetworkGraph.supports_network(network)
    reference = deepcopy(network)
    graph = NetworkGraph(network)
    for batch in batches:
        actual = graph(batch, network.build_voxel_indices(batch))
        expected_terms = reference.compute_batch_losses(batch)
        torch.testing.assert_close(actual.terms, expected_terms, rtol=loss_tolerance, atol=loss_tolerance / 10)
        for total, terms in zip(actual.totals, expected_terms.values(), strict=True):
            actual_gradients = compute_task_gradients(network, 2 * total)
            expected_gradients = compute_task_gradients(reference, 2 * sum(terms.values()))
            assert [item is None for item in actual_gradients] == [item is None for item in expected_gradients]
            assert_norm_close(
                *([item for item in items if item is not None] for items in (actual_gradients, expected_gradients)),
                gradient_tolerance,
            )
        for (name, buffer), expected_buffer in zip(network.named_buffers(), reference.buffers(), strict=True):
            if "running" in name:
                assert_norm_close([buffer], [expected_buffer], loss_tolerance)
    return actual.terms


@pytest.mark.parametrize("name", REPLAYED_MODELS)
def test_replay_on_a_smaller_batch_equals_eager(captures, name):
    assert_equal_to_eager(build_small_network(name).to(DEVICE), [build_batch(4), build_batch(7, 2)])
    assert len(captures) == 2


@requires_gpu
@pytest.mark.parametrize("name", REPLAYED_MODELS)
def test_replay_under_autocast_equals_eager(captures, name):
    with torch.autocast("cuda", torch.bfloat16):
        assert_equal_to_eager(build_small_network(name).to(DEVICE), [build_batch(1), build_batch(2, 2)], 0.1, 0.5)
    assert len(captures) == 2


def test_empty_pillar_slots_exclude_the_padding(captures):
    spec = build_small_network("pointpillars").spec
    encoder = {"type": "pillar", "widths": [8, 8], "max_points": 3}
    spec = spec.model_copy(update={"model": spec.model.model_copy(update={"encoder": encoder})})
    assert_equal_to_eager(Network(spec).to(DEVICE), [build_batch(4)])


def test_second_stage_trains_on_the_same_subsample(captures, monkeypatch):
    monkeypatch.setattr(refinement, "MIN_TRAINING_POINTS", 16)
    monkeypatch.setattr(refinement, "TRAINING_POINT_FRACTION", 1 / 64)
    monkeypatch.setattr(refinement, "MATCH_IOU", 0.01)
    network = builders.build_calibrated_network().train().to(DEVICE)
    terms = assert_equal_to_eager(network, [build_batch(2), build_batch(1), build_batch(2)])
    assert terms["refinement"]["mask"] > 0
    assert len(captures) == 4


def test_replay_ends_when_the_optional_fields_change(captures):
    network = build_small_network("second").to(DEVICE)
    graph = NetworkGraph(network)
    batches = [build_batch(16), build_batch(16, reliable_headings=False), build_batch(16)]
    results = [graph(batch, network.build_voxel_indices(batch)) for batch in batches]
    assert [result is None for result in results] == [False, True, True]


def test_subclass_of_a_head_is_not_supported():
    network = builders.build_network()
    network.heads["map"].__class__ = type("CustomMapHead", (type(network.heads["map"]),), {})
    assert not NetworkGraph.supports_network(network)


def test_trainer_steps_equal_eager(captures):
    """The steps have two batches, then task gradients for the log, then a batch without the labels of one task."""
    settings = builders.build_settings("train.optimizer=sgd", "train.learning_rate=1e-4").train
    trainer, reference = (Trainer(builders.build_network().spec, settings, 100, DEVICE) for _ in range(2))
    trainer.objective.network_graph = NetworkGraph(trainer.network)
    reference.objective.network_graph = reference.objective.trunk_graph = reference.objective.loss_graphs = None
    trainer.objective.use_bfloat16 = reference.objective.use_bfloat16 = False
    batches_by_step = {
        0: [build_batch(4), build_batch(7, 2)],
        FIRST_GRADIENT_LOG_STEP: [build_batch(5)],
        10: [build_batch(5, bev=None)],
    }
    for step, batches in batches_by_step.items():
        actual, expected = (dict(item.step(step, *batches)) for item in (trainer, reference))
        assert actual == pytest.approx(expected, rel=2e-2, abs=5e-3)
        assert_norm_close([trainer.gradients.flat], [reference.gradients.flat], 2e-2)
        assert step == 10 or len(captures) == 2
    assert trainer.objective.network_graph is None


def test_muon_replay_equals_eager(captures, monkeypatch):
    """The learning rate changes at each step, one step is skipped, and the last lacks a gradient."""
    torch.manual_seed(0)
    weights = [torch.randn(shape, device=DEVICE) for shape in ((8, 16), (8, 16), (24, 8))]
    expected_weights = deepcopy(weights)
    muon, reference = (Muon(dict.fromkeys(items, 0), 0.1) for items in (weights, expected_weights))
    monkeypatch.setattr(reference, "_recorder", None)
    for weight, expected_weight in zip(weights, expected_weights, strict=True):
        weight.grad = expected_weight.grad = torch.zeros_like(weight)
    for step, is_finite in enumerate([True, False, True, True]):
        for weight in weights:
            weight.grad.normal_().mul_(1 if is_finite else torch.nan)
        if step == 3:
            weights[0].grad = expected_weights[0].grad = None
        for optimizer in (muon, reference):
            optimizer.step(0.1 * (step + 1), torch.tensor(is_finite, device=DEVICE))
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=2e-3)
        torch.testing.assert_close(muon.momentum_buffers, reference.momentum_buffers)
    assert len(captures) == 2
