"""Linear assignment with SciPy's solver."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def solve_assignment(cost: np.ndarray, valid: np.ndarray, assigned_rows: np.ndarray) -> None:
    """Fill (B, columns) `assigned_rows` from (B, rows, columns) `cost` and the (B, rows) mask `valid`."""
    assigned_rows.fill(-1)
    for sample_cost, sample_valid, sample_rows in zip(cost, valid, assigned_rows, strict=True):
        row_indices, column_indices = linear_sum_assignment(sample_cost[sample_valid])
        sample_rows[column_indices] = np.flatnonzero(sample_valid)[row_indices]
