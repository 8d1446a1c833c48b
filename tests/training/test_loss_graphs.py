"""Replayed losses equal eager ones. Without a GPU, operator traces stand for the graphs."""

from dataclasses import replace

import pytest
import torch

from lidarpan.models.heads.bev_map import MapHead
from lidarpan.structures.batch import Batch
from lidarpan.training import loss_graphs
from lidarpan.training.loss_graphs import LossGraphs
from tests.models.test_family import build_small_network
from tests.support import builders
from tests.support.cuda_emulation import DEVICE, force_gpu_code_paths, track_graph_captures

pytestmark = pytest.mark.gpu


@pytest.fixture
def captures(monkeypatch):
    with force_gpu_code_paths():
        yield track_graph_captures(monkeypatch)


def compute_terms_and_gradients(network, batches, graphs):
    """Run all forward passes before the backward pass, so that a replay that overwrites a result is detected."""
    losses = [network.compute_losses(network.extract_features(batch.to(DEVICE)), graphs) for batch in batches]
    total = sum(
        weight * sum(terms.values()) for batch_losses in losses for weight, terms in enumerate(batch_losses.values(), 1)
    )
    gradients = torch.autograd.grad(total, list(network.parameters()), materialize_grads=True)
    return losses, torch.cat([gradient.flatten() for gradient in gradients])


def assert_equal_to_eager(network, batches):
    actual_losses, actual_gradient = compute_terms_and_gradients(network, batches, LossGraphs(network, DEVICE))
    expected_losses, expected_gradient = compute_terms_and_gradients(network, batches, None)
    torch.testing.assert_close(actual_losses, expected_losses, rtol=1e-4, atol=1e-5)
    assert (actual_gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()
    return actual_losses


def test_replay_on_a_smaller_batch_equals_eager(captures):
    network = builders.build_calibrated_network().train().to(DEVICE)
    sample = builders.get_dataset()[0]
    smaller_sample = replace(sample.select_points(range(40, len(sample.points))), boxes=sample.boxes[1:])
    losses = assert_equal_to_eager(network, [Batch.from_samples([sample]), Batch.from_samples([smaller_sample])])
    assert len(captures) == 1
    assert losses[1]["refinement"]["class"] > 0


def test_anchor_losses_equal_eager(captures):
    sample = builders.get_dataset()[0]
    batches = [Batch.from_samples([item]) for item in (sample, replace(sample, boxes=sample.boxes[1:]))]
    assert_equal_to_eager(build_small_network("second").to(DEVICE), batches)
    assert len(captures) == 1


def test_label_types_have_separate_graphs_up_to_the_limit(captures, monkeypatch):
    monkeypatch.setattr(loss_graphs, "MAX_GRAPHS", 2)
    sample = builders.get_dataset()[0]
    samples = [replace(sample, boxes=None), replace(sample, reliable_headings=False), replace(sample, bev=None)]
    assert_equal_to_eager(builders.build_network().to(DEVICE), [Batch.from_samples([sample]) for sample in samples])
    assert len(captures) == 2


def test_subclass_of_a_head_runs_eagerly(captures):
    network = builders.build_network().to(DEVICE)
    network.heads["map"].__class__ = type("CustomMapHead", (MapHead,), {})
    assert_equal_to_eager(network, [builders.build_batch(0)])
    assert not captures
