from copy import deepcopy

import pytest
import torch
from torch import nn

from lidarpan.models.layers import SparseBlock
from lidarpan_ops import norm as fused
from lidarpan_ops.conv import SubmanifoldConv3d
from lidarpan_ops.norm import batch_norm
from lidarpan_ops.sparse import SparseTensor
from tests.support import reference_ops

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


@pytest.fixture(autouse=True)
def zero_fusion_threshold(monkeypatch):
    monkeypatch.setattr(fused, "MIN_CPU_FUSION_ELEMENTS", 0)


def make_norm(channels, norm_class=nn.BatchNorm1d, momentum=0.3):
    torch.manual_seed(0)
    norm = norm_class(channels, eps=1e-3, momentum=momentum)
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        nn.init.normal_(tensor)
    nn.init.uniform_(norm.running_var, 0.5, 2)
    return norm


def assert_matches_torch(norm, x, device, residual=None, relu=True, tolerance=None):
    """Compare the output, gradients and buffers with unfused float64 torch operators, in relative norm."""
    output_gradient = torch.randn(x.shape).to(x.dtype)
    results = []
    for is_reference in (False, True):
        module = deepcopy(norm).to(torch.float64 if is_reference else device)
        inputs = [
            tensor.to(torch.float64 if is_reference else device) for tensor in (x, residual) if tensor is not None
        ]
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        if is_reference:
            y = sum(inputs[1:], module(inputs[0]))
            y = y.relu() if relu else y
        else:
            y = batch_norm(module, *inputs, relu=relu)
        gradients = torch.autograd.grad(y, [*inputs, *module.parameters()], output_gradient.to(y))
        results.append([y, *gradients, *module.buffers()])
    assert results[0][0].dtype == x.dtype
    for actual, expected in zip(*results, strict=True):
        error = (actual.cpu().double() - expected).norm()
        assert error <= (tolerance or TOLERANCES[x.dtype]) * expected.double().norm()
    return results[0][0]


def is_fused(y):
    return y.grad_fn.name() == "_FusedBatchNormFunctionBackward"


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("with_residual", [False, True])
def test_output_gradients_and_running_statistics_match_torch(device, with_residual, relu):
    norm = make_norm(48)
    x = torch.randn(701, 48) * 3 + 1
    assert is_fused(assert_matches_torch(norm, x, device, torch.randn_like(x) if with_residual else None, relu))


@pytest.mark.parametrize("shape", [(3, 16), (70, 1), (333, 5), (130, 144), (4500, 16)])
def test_arbitrary_shapes_match_torch(device, shape):
    assert_matches_torch(make_norm(shape[1]), torch.randn(shape), device, torch.randn(shape))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("residual", [None, "half", "float32"])
def test_half_precision_squares_do_not_overflow(device, dtype, residual):
    norm = make_norm(32)
    x = (torch.randn(600, 32) * 500).to(dtype)
    residual = residual and torch.randn_like(x, dtype=dtype if residual == "half" else torch.float32)
    assert is_fused(assert_matches_torch(norm, x, device, residual))


def test_variance_is_accurate_with_large_mean(device):
    norm = make_norm(16, momentum=1.0)
    x = torch.randn(3000, 16) + 1e4
    x[0] += 30
    assert_matches_torch(norm, x, device, relu=False, tolerance=1e-3)  # the mean itself rounds by up to 5e-4
    batch_norm(norm.to(device), x.to(device))
    torch.testing.assert_close(norm.running_var.cpu(), x.double().var(0).float(), rtol=1e-5, atol=0)


def test_constant_channel_outputs_bias(device):
    norm = make_norm(16).to(device)
    y = batch_norm(norm, torch.full((300, 16), 1234.567, device=device))
    torch.testing.assert_close(y, norm.bias.expand_as(y))


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_output_preserves_memory_format(device, layout):
    norm = make_norm(16, nn.BatchNorm2d)
    x = torch.randn(2, 16, 5, 7).contiguous(memory_format=layout)
    y = assert_matches_torch(norm, x, device, torch.randn(x.shape))
    assert y.is_contiguous(memory_format=layout) and is_fused(y) == (layout == torch.channels_last)


def test_output_supports_in_place_modification(device):
    norm = make_norm(16, nn.BatchNorm2d).to(device)
    x = torch.randn(2, 5, 7, 16, device=device).movedim(3, 1).requires_grad_()
    outputs = batch_norm(norm, x).relu_(), batch_norm(norm, x, relu=True)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in outputs))


@pytest.mark.parametrize(("training", "momentum"), [(False, 0.3), (True, None)])
def test_eval_mode_and_cumulative_average_match_torch(device, training, momentum):
    norm = make_norm(16, momentum=momentum).train(training)
    assert_matches_torch(norm, torch.randn(40, 16), device, torch.randn(40, 16))


@pytest.mark.parametrize("row_count", [0, 1])
def test_fewer_than_two_rows_use_running_statistics(device, row_count):
    norm = make_norm(16).to(device)
    x = torch.randn(row_count, 16, device=device)
    frozen = deepcopy(norm).eval()
    y = batch_norm(norm, x, x, relu=True)
    y.sum().backward()
    torch.testing.assert_close(y, (frozen(x) + x).relu())
    torch.testing.assert_close(norm.state_dict(), frozen.state_dict())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from Triton's interpreter
@pytest.mark.parametrize("non_finite_value", [float("nan"), float("inf")])
def test_non_finite_value_affects_only_its_channel(device, non_finite_value):
    norm = make_norm(16).to(device)
    x = torch.randn(400, 16, device=device)
    x[7, 3] = non_finite_value
    y = batch_norm(norm, x, relu=True)
    for is_finite in (y.isfinite().all(0), norm.running_var.isfinite()):
        assert (~is_finite).nonzero().tolist() == [[3]]


def test_passes_are_deterministic_and_do_not_modify_inputs(device):
    norm = make_norm(16).to(device)
    (x, residual, output_gradient) = torch.randn(3, 1100, 16, device=device)
    inputs = [x.requires_grad_(), residual.requires_grad_(), *norm.parameters()]
    original_gradient = output_gradient.clone()
    y = batch_norm(norm, x, residual, relu=True)
    first_gradients, second_gradients = (
        torch.autograd.grad(y, inputs, output_gradient, retain_graph=True) for _ in range(2)
    )
    repeated_output = batch_norm(norm, x, residual, relu=True)
    torch.testing.assert_close(
        [*first_gradients, y, output_gradient], [*second_gradients, repeated_output, original_gradient], rtol=0, atol=0
    )


def test_output_is_not_saved_without_residual(device):
    x = torch.randn(50, 16, device=device, requires_grad=True)
    y = batch_norm(make_norm(16).to(device), x, relu=True)
    assert [tensor.numel() for tensor in y.grad_fn.saved_tensors if tensor is not None] == [x.numel(), 4 * 16]


def test_fused_sparse_block_matches_unfused(device):
    torch.manual_seed(0)
    coordinates = reference_ops.make_random_coordinates(40, (4, 4, 4)).to(device)
    x = SparseTensor.from_coordinates(torch.randn(len(coordinates), 16, device=device), coordinates, (4, 4, 4))
    fused_block = SparseBlock(SubmanifoldConv3d(16, 16, (1, 1, 3))).to(device)
    reference_block = deepcopy(fused_block)
    actual = fused_block(x, residual=x.features).features
    expected = (reference_block.norm(reference_block.layer(x).features) + x.features).relu()
    (actual.sum() + expected.sum()).backward()
    assert is_fused(actual)
    torch.testing.assert_close(
        [actual, fused_block.layer.weight.grad], [expected, reference_block.layer.weight.grad], atol=1e-4, rtol=0
    )
    torch.testing.assert_close(fused_block.state_dict(), reference_block.state_dict())


def test_torch_compile_updates_the_running_statistics():
    norms = [make_norm(16), make_norm(16)]
    x = torch.randn(50, 16)
    compiled = torch.compile(batch_norm, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(norms[0], x, relu=True), batch_norm(norms[1], x, relu=True))
    torch.testing.assert_close(*(norm.state_dict() for norm in norms))


def test_mismatched_inputs_raise_value_error():
    with pytest.raises(ValueError, match="expected 16 channels"):
        batch_norm(make_norm(16), torch.ones(5, 32))
    with pytest.raises(ValueError, match="expected a residual"):
        batch_norm(make_norm(16), torch.ones(5, 16), torch.ones(4, 16))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("has_residual", [True, False])
def test_padding_rows_affect_no_valid_row_or_parameter(device, training, has_residual):
    valid_count = 700
    norm = make_norm(16).train(training).to(device)
    x, residual, output_gradient = torch.randn(3, 1500, 16, device=device).index_fill(
        1, torch.arange(valid_count, 1500, device=device), torch.nan
    )
    results = []
    for row_count in (1500, valid_count):
        module = deepcopy(norm)
        inputs = [tensor[:row_count].detach().requires_grad_() for tensor in (x, residual)[: 1 + has_residual]]
        if row_count == valid_count:
            y = sum(inputs[1:], module(inputs[0])).relu()
        else:
            count = torch.tensor(valid_count, dtype=torch.int32, device=device)
            y = batch_norm(module, *inputs, relu=True, valid_count=count)
        gradients = torch.autograd.grad(y, [*inputs, *module.parameters()], output_gradient[:row_count])
        results.append([*(tensor[:valid_count] for tensor in (y, *gradients)), *module.buffers()])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
