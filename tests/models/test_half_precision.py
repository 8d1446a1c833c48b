"""Compares each layer in half precision with float32 on the same input. On the CPU, only value rounding is tested."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.models.backbones.sphere_block import WindowAttention
from lidarpan.models.layers import ConvNormAct, fuse_batch_norms
from lidarpan.structures.batch import Batch
from lidarpan_ops.conv import MAX_RAW_CHANNELS
from lidarpan_ops.sparse import SparseTensor
from tests.models.test_family import build_small_network
from tests.support import builders
from tests.support.cuda_emulation import DEVICE

pytestmark = pytest.mark.gpu

LAYER_TYPES = ConvNormAct, nn.Linear, nn.Conv2d, nn.MultiheadAttention, WindowAttention
parametrize_precisions = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 1e-2)]
)


@torch.no_grad()
def measure_layer_errors(network, batch, dtype):
    """Return each layer's relative error in `dtype`, by name, when `network` runs on `batch`."""
    names = {module: name for name, module in network.named_modules()}
    errors = {}

    def cast_sparse_input(value):  # autocast does not affect sparse layers on the CPU
        keeps_dtype = not isinstance(value, SparseTensor) or DEVICE.type == "cuda"
        if keeps_dtype or (dtype == torch.bfloat16 and value.features.shape[1] <= MAX_RAW_CHANNELS):
            return value
        return value.replace_features(value.features.to(dtype))

    def get_output_tensor(output):
        return (output.features if isinstance(output, SparseTensor) else tree_leaves(output)[0]).float()

    def record_error(layer, arguments, options, output):
        if not torch.is_autocast_enabled(DEVICE.type):
            with torch.autocast(DEVICE.type, dtype):
                half_output = layer.forward(*tree_map(cast_sparse_input, arguments), **options)
            if (expected_norm := get_output_tensor(output).norm()) > 0:
                errors[names[layer]] = (
                    (get_output_tensor(half_output) - get_output_tensor(output)).norm() / expected_norm
                ).item()

    fuse_batch_norms(network)
    for layer in names:
        if isinstance(layer, LAYER_TYPES):
            layer.register_forward_hook(record_error, with_kwargs=True)
    with torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False):
        network.to(DEVICE).eval()(batch.to(DEVICE))
    assert len(errors) > 5 and max(errors.values()) > 0
    return errors


@parametrize_precisions
def test_starter_layers_in_half_precision_match_float32(dtype, tolerance):
    batch = Batch.from_samples([SimulatedStreets("val", SimulatorSettings(beams=32, columns=512))[0]])
    errors = measure_layer_errors(builders.load_starter(), batch, dtype)
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}


@parametrize_precisions
@pytest.mark.parametrize("name", builders.SMALL_MODELS)
def test_model_layers_in_half_precision_match_float32(name, dtype, tolerance):
    network = build_small_network(name)
    batch = builders.build_batch(2)
    builders.calibrate_batch_norms(network, batch)
    errors = measure_layer_errors(network, batch, dtype)
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}
