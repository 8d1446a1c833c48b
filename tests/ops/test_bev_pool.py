"""Compares BEV pooling with the dense outer product."""

import pytest
import torch

from lidarpan_ops.bev_pool import pool_bev
from lidarpan_ops.reference.mode import ReferenceMode


def pool_outer_product(depth, features, cell_indices, cell_count):
    is_in_cell = (cell_indices[..., None] == torch.arange(cell_count)).double()
    return torch.einsum("pdk,pdc->kc", is_in_cell, depth.double()[:, :, None] * features.double()[:, None])


def make_inputs(pixel_count, bin_count, channels, cell_count):
    """Return inputs with indices beyond both ends of the range, and an empty cell 1."""
    generator = torch.Generator().manual_seed(0)
    depth = torch.rand(pixel_count, bin_count, generator=generator)
    features = torch.randn(pixel_count, channels, generator=generator)
    cell_indices = torch.randint(-2, cell_count + 2, depth.shape, generator=generator, dtype=torch.int32)
    return depth, features, cell_indices.where(cell_indices != 1, -1)


def compute_output_and_gradients(pool, depth, features, cell_indices, cell_count):
    inputs = depth.clone().requires_grad_(), features.clone().requires_grad_()
    output = pool(*inputs, cell_indices, cell_count)
    output_gradient = torch.randint(-4, 5, output.shape, generator=torch.Generator().manual_seed(1)) / 4
    return [value.cpu() for value in (output, *torch.autograd.grad(output, inputs, output_gradient.to(output)))]


@pytest.mark.parametrize("shape", [(9, 118, 80, 7), (5, 3, 1, 40), (3, 20, 133, 3), (0, 4, 3, 5)])
def test_output_and_gradients_match_outer_product(device, shape):
    inputs = make_inputs(*shape)
    expected = compute_output_and_gradients(pool_outer_product, *inputs, shape[-1])
    actual = compute_output_and_gradients(pool_bev, *(value.to(device) for value in inputs), shape[-1])
    torch.testing.assert_close(actual, expected, check_dtype=False, atol=2e-5, rtol=1e-5)


def test_reference_form_matches_outer_product():
    inputs = make_inputs(9, 20, 5, 7)
    with ReferenceMode():
        actual = compute_output_and_gradients(pool_bev, *inputs, 7)
    expected = compute_output_and_gradients(pool_outer_product, *inputs, 7)
    torch.testing.assert_close(actual, expected, check_dtype=False, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_features_accumulate_in_float32(device, dtype):
    depth = torch.ones(64, 64, device=device)
    features = torch.ones(64, 2, dtype=dtype, device=device)
    output = pool_bev(depth, features, torch.zeros_like(depth, dtype=torch.int32), 1)
    assert output.dtype == dtype
    assert output.tolist() == [[4096, 4096]]  # a float16 accumulator stops at 2048


def test_dropped_pixels_do_not_propagate_nan(device):
    depth, features, cell_indices = (value.to(device) for value in make_inputs(4, 6, 3, 5))
    cell_indices[2] = -1
    expected = compute_output_and_gradients(pool_bev, depth, features, cell_indices, 5)
    depth[2] = features[2] = torch.nan
    actual = compute_output_and_gradients(pool_bev, depth, features, cell_indices, 5)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_results_are_bitwise_equal_across_thread_counts():
    inputs = make_inputs(300, 40, 20, 51)
    thread_count = torch.get_num_threads()
    results = []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append(compute_output_and_gradients(pool_bev, *inputs, 51))
    finally:
        torch.set_num_threads(thread_count)
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_output_shape_does_not_depend_on_values():
    assert pool_bev(*(value.to("meta") for value in make_inputs(4, 6, 3, 5)), 5).shape == (5, 3)


def test_invalid_inputs_are_rejected():
    depth, features, cell_indices = make_inputs(4, 6, 3, 5)
    with pytest.raises(ValueError, match=r"\(4, 6\), \(3, 3\) and \(4, 6\)"):
        pool_bev(depth, features[:3], cell_indices, 5)
    with pytest.raises(ValueError, match="integer dtype"):
        pool_bev(depth, features, cell_indices.float(), 5)
