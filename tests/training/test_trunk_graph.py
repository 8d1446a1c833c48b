"""The replayed trunk equals the eager one, with its gradients. Without a GPU, operator traces stand for the graphs."""

from copy import deepcopy

import pytest
import torch

from lidarpan.structures.batch import Batch
from lidarpan.training.synced_norm import find_batch_norms
from lidarpan.training.trunk_graph import TrunkGraph
from lidarpan_ops import training_graph
from tests.models.test_family import build_small_network
from tests.support import builders
from tests.support.cuda_emulation import DEVICE, requires_gpu, track_graph_captures

pytestmark = pytest.mark.gpu


@pytest.fixture
def captures(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return track_graph_captures(monkeypatch)


def build_batch(point_step):
    samples = [builders.get_dataset()[index] for index in (0, 2)]
    thinned = [sample.select_points(range(0, len(sample.points), point_step)) for sample in samples]
    return Batch.from_samples(thinned).to(DEVICE)


def compute_outputs_and_gradients(network, batch, graph):
    """Return the trunk's outputs, the gradients of a separate loss on each, and the buffers, as a list of dicts."""
    features = network.extract_features(batch, None, graph)
    outputs = {"voxel": features.voxel_features, "bev": features.bev, "stage": features.stages[0].features}
    results = [{name: output.detach().clone() for name, output in outputs.items()}]
    parameters = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    for output in outputs.values():
        if output.requires_grad:
            loss = (output.float() - 0.5).square().sum()
            gradients = torch.autograd.grad(loss, list(parameters.values()), retain_graph=True, allow_unused=True)
            pairs = zip(parameters, gradients, strict=True)
            results.append({name: gradient.clone() for name, gradient in pairs if gradient is not None})
    return [*results, {name: buffer.clone() for name, buffer in network.named_buffers() if "running" in name}]


def assert_equal_to_eager(network, point_steps, tolerance=5e-3):
    """Compare a pass on each of `point_steps`, with a weight update after each."""
    reference = deepcopy(network)
    graph = TrunkGraph(network)
    for point_step in point_steps:
        batch = build_batch(point_step)
        actual_results = compute_outputs_and_gradients(network, batch, graph)
        expected_results = compute_outputs_and_gradients(reference, batch, None)
        for actual, expected in zip(actual_results, expected_results, strict=True):
            assert list(actual) == list(expected)
            actual_values, expected_values = (
                torch.cat([tensor.float().flatten() for tensor in result.values()]) for result in (actual, expected)
            )
            assert (actual_values - expected_values).norm() <= tolerance * expected_values.norm()
        with torch.no_grad():
            for parameter in (*network.parameters(), *reference.parameters()):
                parameter.add_(0.01)
        torch.clear_autocast_cache()


@pytest.mark.parametrize("name", ["lidarmultinet", "second", "pointpillars"])
def test_smaller_batches_replay_and_a_larger_one_captures_again(captures, name):
    network = build_small_network(name).to(DEVICE)
    assert TrunkGraph.supports_network(network)
    assert_equal_to_eager(network, [4, 8, 1, 4])
    assert len(captures) == 4


@requires_gpu
def test_replay_under_autocast_equals_eager(captures):
    with torch.autocast("cuda", torch.bfloat16):
        assert_equal_to_eager(builders.build_network().to(DEVICE), [1, 2], tolerance=0.15)
    assert len(captures) == 2


def test_frozen_norms_and_parameters(captures):
    network = builders.build_network().to(DEVICE)
    network.backbone.stages[0].requires_grad_(False)
    for norm in find_batch_norms(network.backbone):
        norm.eval()
    assert_equal_to_eager(network, [4, 8])
    assert len(captures) == 2


def test_runs_eagerly_after_the_capture_limit(captures, monkeypatch):
    monkeypatch.setattr(training_graph, "MAX_CAPTURES", 1)
    assert_equal_to_eager(builders.build_network().to(DEVICE), [16, 4])
    assert len(captures) == 2


def test_hooks_run_in_every_pass(captures):
    network = builders.build_network().to(DEVICE)
    calls = []
    network.backbone.stages[1].register_forward_hook(lambda *arguments: calls.append(1))
    graph = TrunkGraph(network)
    for _ in range(3):
        network.extract_features(build_batch(16), None, graph)
    assert len(calls) == 3 and not captures


def test_backward_after_a_later_forward_is_an_error(captures):
    network = builders.build_network().to(DEVICE)
    graph = TrunkGraph(network)
    first_features, _ = (network.extract_features(build_batch(16), None, graph) for _ in range(2))
    with pytest.raises(RuntimeError, match="overwritten the activations"):
        first_features.bev.sum().backward()


def test_subclass_of_a_backbone_is_not_supported():
    network = builders.build_network()
    network.backbone.__class__ = type("CustomBackbone", (type(network.backbone),), {})
    assert not TrunkGraph.supports_network(network)
