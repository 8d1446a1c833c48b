from itertools import permutations

import pytest
import torch
from scipy.optimize import linear_sum_assignment

from lidarpan_ops.assignment import assign


def compute_validated_cost(cost, valid, assigned_rows):
    assigned_columns = (assigned_rows >= 0).nonzero()[:, 0]
    assert valid[assigned_rows[assigned_columns]].all() and len(assigned_rows[assigned_columns].unique()) == len(
        assigned_columns
    ) == min(valid.sum(), len(assigned_rows))
    return cost[assigned_rows[assigned_columns], assigned_columns].double().sum().item()


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (5, 5), (6, 3), (0, 4), (4, 0)])
def test_assign_matches_brute_force_minimum(device, shape):
    torch.manual_seed(0)
    cost = torch.cat([torch.randn(3, *shape), torch.randint(3, (3, *shape))])  # the last ones have many ties
    valid = torch.rand(6, shape[0]) < torch.tensor([[1], [0.7], [0], [1], [1], [0.7]])
    for sample_cost, sample_valid, assigned_rows in zip(
        cost, valid, assign(cost.to(device), valid.to(device)).cpu(), strict=True
    ):
        wide_cost = sample_cost[sample_valid] if sample_valid.sum() <= shape[1] else sample_cost[sample_valid].T
        orders = permutations(range(wide_cost.shape[1]), len(wide_cost))
        expected = min(sum(wide_cost[row, column].item() for row, column in enumerate(order)) for order in orders)
        assert compute_validated_cost(sample_cost, sample_valid, assigned_rows) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("shape", [(24, 300), (30, 20)])
def test_assign_matches_scipy_with_contested_columns(device, shape):
    torch.manual_seed(0)
    cost = torch.rand(shape) + 3 * torch.rand(shape[1])
    valid = torch.ones(shape[0], dtype=torch.bool)
    assigned_rows = assign(cost[None].to(device), valid[None].to(device))[0].cpu()
    assert compute_validated_cost(cost, valid, assigned_rows) == pytest.approx(
        cost[linear_sum_assignment(cost)].sum().item()
    )


def test_assign_treats_non_finite_costs_as_zero(device):
    cost = torch.tensor([[[3e38, torch.nan, 3e38], [-3e38, torch.inf, 3e38], [3e38, 3e38, -torch.inf]]], device=device)
    assert assign(cost, torch.ones(1, 3, device=device)).tolist() == [[1, 0, 2]]
