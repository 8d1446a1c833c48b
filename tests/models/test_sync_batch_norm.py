"""`SyncBatchNorm` in one process. tests/training/test_distributed.py covers several ranks."""

from copy import deepcopy

import torch

from lidarpan.models.layers import SyncBatchNorm
from lidarpan.training.synced_norm import convert_sync_batch_norms, find_batch_norms
from tests.support import builders


def test_conversion_keeps_parameters_keys_and_frozen_layers():
    network = builders.build_network()
    network.encoder.eval()
    parameter_ids = [id(parameter) for parameter in network.parameters()]
    keys = list(network.state_dict())
    modes = [norm.training for norm in find_batch_norms(network)]
    convert_sync_batch_norms(network)
    assert {type(norm) for norm in find_batch_norms(network)} == {SyncBatchNorm}
    assert [id(parameter) for parameter in network.parameters()] == parameter_ids
    assert list(network.state_dict()) == keys
    assert [norm.training for norm in find_batch_norms(network)] == modes


def test_unsynchronized_pass_matches_batch_norm():
    reference = builders.build_network()
    converted = deepcopy(reference)
    convert_sync_batch_norms(converted)
    converted = deepcopy(converted)  # as for the moving average and for validation
    batch = builders.build_batch(0)
    actual, expected = (
        network.compute_batch_losses(batch, network.build_voxel_indices(batch)) for network in (converted, reference)
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(converted.state_dict(), reference.state_dict())
