"""Window attention compared with a dense per-window PyTorch reference."""

import itertools

import pytest
import torch

from lidarpan_ops.attention import TABLE_SHAPE, Windows, window_attention
from lidarpan_ops.registry import uses_triton

CUBIC_SIZE = (3.0, 3.0, 1.5)
RADIAL_SIZE = (30.0, 45.0, 200.0)
MIN_BIN_WIDTH = 0.0125
RANGE_EDGES = MIN_BIN_WIDTH * torch.tensor(list(itertools.accumulate(2 ** (step // 2) for step in range(23)))).double()


def compute_dense_attention(qkv, tables, xyz, batch_index, size, radial):
    xyz = xyz.double()
    size = torch.tensor(size).double()
    if radial:
        distance = xyz.norm(dim=1)
        azimuth = xyz[:, 1].atan2(xyz[:, 0]).rad2deg() + 180
        polar = (xyz[:, 2] / distance).acos().rad2deg()
        xyz = torch.stack([azimuth, polar, distance], 1)
    window = torch.cat([batch_index[:, None], (xyz / size).floor()], 1)
    step = (xyz % size / size * 24).long()
    output = qkv.new_zeros(*qkv.shape[:2], 16)
    for window_id in window[batch_index >= 0].unique(dim=0):
        indices = (window == window_id).all(1).nonzero()[:, 0]
        bins = step[indices, None] - step[indices] + 23
        if radial:
            difference = xyz[indices, None, 2] - xyz[indices, 2]
            edge_count = (difference.abs()[..., None] >= RANGE_EDGES).sum(2)
            bins[..., 2] = torch.where(difference >= 0, 24 + edge_count, 23 - edge_count)
        query_table, key_table, value_table = sum(tables[:, :, axis, bins[..., axis]] for axis in range(3)).unbind(1)
        q, k, v = qkv[indices].permute(2, 1, 0, 3)
        q = q[:, :, None] / 4
        k = k[:, None]
        v = v[:, None]
        weights = (q * k + q * query_table + k * key_table).sum(3).softmax(2)
        output[indices] = (weights[..., None] * (v + value_table)).sum(2).transpose(0, 1)
    return output


def make_inputs(radial, head_count=2):
    """Build inputs with single-row windows, short windows, a multi-block window, two samples and NaN padding."""
    torch.manual_seed(1)
    scattered = torch.randn(50, 3) * torch.tensor([2.0, 2.0, 0.5])
    dense_cluster = 0.2 + torch.rand(75, 3)
    if radial:  # range differences from millimeters to beyond the last bin
        dense_cluster = (torch.tensor([1.0, 0.1, 0.1]) + 0.2 * torch.rand(75, 3)) * (2 + torch.logspace(-2, 2.15, 75))[
            :, None
        ]
    xyz = torch.cat([scattered, dense_cluster, dense_cluster[:9], torch.full((6, 3), torch.nan)])
    batch_index = torch.tensor([0] * 125 + [1] * 9 + [-1] * 6)
    qkv = torch.randn(140, head_count, 3, 16).where(batch_index[:, None, None, None] >= 0, torch.nan)
    permutation = torch.randperm(140)
    return qkv[permutation], 0.3 * torch.randn(head_count, *TABLE_SHAPE), xyz[permutation], batch_index[permutation]


def make_windows(xyz, batch_index, radial):
    return Windows.radial(xyz, batch_index, RADIAL_SIZE) if radial else Windows.cubic(xyz, batch_index, CUBIC_SIZE)


@pytest.mark.parametrize(
    ("radial", "dtype", "tolerance"),
    [(False, torch.float32, 3e-5), (True, torch.float32, 3e-5), (True, torch.float16, 3e-2)],
)
def test_values_and_gradients_match_dense_windows(device, radial, dtype, tolerance, monkeypatch):
    if uses_triton(torch.empty(0, device=device)):  # make each program process several blocks
        monkeypatch.setattr("lidarpan_ops.gpu.attention.MAX_GRADIENT_PROGRAMS", 4)
    qkv, tables, xyz, batch_index = make_inputs(radial, head_count=1 if radial else 2)
    gradient = torch.randn(*qkv.shape[:2], 16).where(batch_index[:, None, None] >= 0, torch.nan).to(dtype)
    reference_inputs = [tensor.to(dtype).double().requires_grad_() for tensor in (qkv, tables)]
    expected = compute_dense_attention(
        *reference_inputs, xyz, batch_index, RADIAL_SIZE if radial else CUBIC_SIZE, radial
    )
    expected.backward(gradient.double())

    inputs = [qkv.to(device, dtype).requires_grad_(), tables.to(device).requires_grad_()]
    windows = make_windows(xyz.to(device), batch_index.to(device), radial)
    lengths = windows.spans.diff(dim=0)
    assert lengths.max() > 64 and (lengths == 1).any()
    output = window_attention(*inputs, windows)
    output.backward(gradient.to(device))
    assert output.dtype == dtype
    for actual_tensor, expected_tensor in [
        (output, expected),
        (inputs[0].grad, reference_inputs[0].grad),
        (inputs[1].grad, reference_inputs[1].grad),
    ]:
        torch.testing.assert_close(actual_tensor.cpu().double(), expected_tensor, atol=tolerance, rtol=tolerance)
    if radial:
        assert (reference_inputs[1].grad[0, 2, 2] != 0).any(1).all(), "the inputs must use every range bin"


@pytest.mark.parametrize(
    ("range_offset", "expected"),
    [(0.5, 24), (1.5, 25), (3.9, 26), (4.1, 27), (9.9, 28), (10.1, 29), (14.1, 30), (-0.5, 23), (-2.1, 21), (9e3, 47)],
)
def test_range_bins_double_in_width_every_second_bin(range_offset, expected):
    xyz = torch.tensor([[10 + range_offset * MIN_BIN_WIDTH, 0.1, 0.1], [10, 0.1, 0.1]])
    tables = torch.zeros(1, *TABLE_SHAPE)
    tables[0, 2, 2] = torch.arange(48.0)[:, None]
    mean_bin = window_attention(torch.zeros(2, 1, 3, 16), tables, Windows.radial(xyz, torch.zeros(2), RADIAL_SIZE))[
        0, 0, 0
    ]
    assert mean_bin.item() == pytest.approx((24 + expected) / 2, abs=1e-4)


def test_large_logits_do_not_overflow(device):
    qkv, tables, xyz, batch_index = make_inputs(radial=False, head_count=1)
    qkv[:, :, :2] *= 12
    expected = compute_dense_attention(qkv.double(), tables.double(), xyz, batch_index, CUBIC_SIZE, radial=False)
    actual = window_attention(
        qkv.to(device), tables.to(device), Windows.cubic(xyz.to(device), batch_index.to(device), CUBIC_SIZE)
    )
    torch.testing.assert_close(actual.cpu().double(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("row_count", [0, 3])
def test_padding_only_input_gives_zero_output_and_gradients(device, row_count):
    qkv = torch.full((row_count, 1, 3, 16), torch.nan, device=device, requires_grad=True)
    tables = torch.ones(1, *TABLE_SHAPE, device=device, requires_grad=True)
    windows = Windows.radial(
        torch.zeros(row_count, 3, device=device), torch.full((row_count,), -1, device=device), RADIAL_SIZE
    )
    actual = window_attention(qkv, tables, windows)
    actual.sum().backward()
    assert actual.shape == (row_count, 1, 16) and not (actual.any() or qkv.grad.any() or tables.grad.any())


def test_saved_tensor_size_is_linear_in_window_length():
    row_count = 3000
    qkv = torch.zeros(row_count, 1, 3, 16)
    qkv[:, 0, 2] = torch.arange(row_count)[:, None] / row_count
    windows = Windows.cubic(torch.rand(row_count, 3), torch.zeros(row_count), CUBIC_SIZE)
    saved_sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved_sizes.append(tensor.numel()) or tensor, lambda t: t
    ):
        actual = window_attention(qkv.requires_grad_(), torch.zeros(1, *TABLE_SHAPE), windows)
    torch.testing.assert_close(actual, qkv[:, :, 2].mean(0).expand(row_count, 1, 16))
    assert 0 < sum(saved_sizes) < 80 * row_count


def test_results_do_not_depend_on_thread_count():
    qkv, tables, xyz, batch_index = make_inputs(radial=True)
    results = []
    original_thread_count = torch.get_num_threads()
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        inputs = qkv.clone().requires_grad_(), tables.clone().requires_grad_()
        output = window_attention(*inputs, make_windows(xyz, batch_index, radial=True))
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    torch.set_num_threads(original_thread_count)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-5)


def test_invalid_shapes_raise_value_error():
    qkv, tables, xyz, batch_index = make_inputs(radial=False)
    windows = Windows.cubic(xyz, batch_index, CUBIC_SIZE)
    for invalid_inputs in [(qkv[1:], tables), (qkv[..., :8], tables), (qkv, tables[:1]), (qkv.double(), tables)]:
        with pytest.raises(ValueError, match=r"qkv|tables"):
            window_attention(*invalid_inputs, windows)
    with pytest.raises(ValueError, match="positive sizes"):
        Windows.cubic(xyz, batch_index, (1, 0, 1))
