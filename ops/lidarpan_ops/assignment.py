"""Minimum-cost linear assignment, solved on the device of the cost matrix to avoid a host synchronization."""

import torch
from torch import Tensor

from lidarpan_ops.registry import register_operator

COST_LIMIT = 1e30


@register_operator("assignment")
def _solve_assignment(cost: Tensor, valid: Tensor) -> Tensor:
    return cost.new_empty(cost.shape[0], cost.shape[2], dtype=torch.int64)


def assign(cost: Tensor, valid: Tensor) -> Tensor:
    """Solve the linear assignment problem for (B, rows, columns) `cost`, over the rows that (B, rows) `valid` selects.

    Returns the (B, columns) index of the row assigned to each column, or -1. Each sample has min(valid rows, columns)
    matches, with the minimum total cost. Non-finite costs are treated as 0.
    """
    if cost.ndim != 3 or valid.shape != cost.shape[:2]:
        raise ValueError(
            f"cost has shape {tuple(cost.shape)} and valid {tuple(valid.shape)}; "
            "expected (B, rows, columns) and (B, rows)"
        )
    # The solver terminates only if sums of costs are finite.
    return _solve_assignment(cost.detach().float().nan_to_num(0, 0, 0).clamp(-COST_LIMIT, COST_LIMIT), valid.bool())
