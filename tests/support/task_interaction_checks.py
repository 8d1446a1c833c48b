"""Helpers and checks shared by the tests of models with a task interaction module."""

from dataclasses import replace

import torch

from lidarpan.config import load_config
from lidarpan.models.network import Network
from lidarpan.structures import Taxonomy
from lidarpan.structures.batch import Batch
from lidarpan.training.settings import RunSettings
from tests.support import builders

GRID_OVERRIDE = "data.grid={low: [-19.2, -12.8, -3], high: [19.2, 12.8, 3.4], voxel: [0.2, 0.2, 0.2]}"


def build_small_network(name, *overrides, **changes):
    """Build the small model `name` with `overrides`, for the simulated dataset with `changes` to its `DatasetInfo`."""
    settings = RunSettings.parse(load_config(builders.SMALL_MODELS[name], [GRID_OVERRIDE, *overrides]), name)
    info = builders.get_dataset().info
    info = replace(info, grid=info.grid.parse(settings.data.grid.model_dump(), name), **changes)
    torch.manual_seed(0)
    return Network(settings.build_model_spec(replace(info, labels=frozenset(info.labels))))


@torch.no_grad()
def calibrate_network(network):
    """Return `network` in eval mode, with the BatchNorm statistics of one batch."""
    for module in network.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
    batch = builders.build_batch()
    network.compute_batch_losses(batch, network.build_voxel_indices(batch))
    return network.eval()


def check_partial_labels(name):
    """Train model `name` on only boxes and on only point labels, each as a dataset and as a batch.

    Returns the names of the exchange's loss terms in each case.
    """
    sample = replace(builders.get_dataset()[0], bev=None)
    full_network = build_small_network(name)
    terms = {}
    for case, labels, partial_sample, tasks in [
        ("boxes", {"boxes"}, replace(sample, semantic=None, instance=None), {"detection"}),
        ("points", {"semantic", "instance"}, replace(sample, boxes=None), {"semantic", "instance"}),
    ]:
        network = build_small_network(name, labels=labels)
        batch = Batch.from_samples([partial_sample])
        losses = network.compute_batch_losses(batch, network.build_voxel_indices(batch))
        sum(term for task_terms in losses.values() for term in task_terms.values()).backward()
        assert set(losses) - {"exchange"} == set(network.heads) == tasks
        assert all(weight.grad.isfinite().all() for weight in network.exchange.parameters())
        terms[case] = set(losses.get("exchange", ()))
        with torch.no_grad():
            full_losses = full_network.compute_batch_losses(batch, full_network.build_voxel_indices(batch))
            assert {task: set(full_losses[task]) for task in full_losses} == {
                task: set(losses[task]) for task in losses
            }
            decoded = network.eval()(batch)
        assert (decoded.boxes is not None) == (case == "boxes")
        assert decoded.semantic is None if case == "boxes" else (decoded.semantic >= 0).all()
    return terms


def check_class_axis_labels(name):
    first_network, second_network = (
        build_small_network(name, taxonomy=Taxonomy(things=things, stuff=("road",)), labels={"boxes", "semantic"})
        for things in [("car", "bus"), ("car", "bus", "van")]
    )
    first_state = first_network.exchange.state_dict()
    second_state = second_network.exchange.state_dict()
    declared = first_network.exchange.get_class_axis_labels()
    assert set(declared) == {key for key in first_state if first_state[key].shape != second_state[key].shape}
    assert all(
        first_state[key].shape[axis_labels.axis] == len(axis_labels.names) for key, axis_labels in declared.items()
    )


def check_autocast(name):
    network = build_small_network(name)
    batch = builders.build_batch()
    expected = network.compute_batch_losses(batch, network.build_voxel_indices(batch))
    with torch.autocast("cpu", torch.bfloat16):
        actual = network.compute_batch_losses(batch, network.build_voxel_indices(batch))
    sum(term for terms in actual.values() for term in terms.values()).backward()
    torch.testing.assert_close(actual, expected, rtol=0.05, atol=0.02)
    assert all(weight.grad.isfinite().all() for weight in network.parameters())
