"""Linear assignment by shortest augmenting paths. Each program solves one sample, with per-column state in
registers.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _select_element(values: tl.tensor, column: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(column == index, values, 0))


@triton.jit(do_not_specialize=["row_count", "column_count"])
def _solve_assignment_kernel(
    cost: tl.tensor, valid: tl.tensor, assigned_rows: tl.tensor, row_count: int, column_count: int, WIDTH: tl.constexpr
) -> None:
    batch_index = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, WIDTH)
    cost_pointers = cost + batch_index * row_count * column_count + column
    valid_pointer = valid + batch_index * row_count
    # If there are more rows than columns, zero-cost dummy columns take the excess rows.
    padded_column_count = tl.maximum(
        tl.sum((tl.load(valid_pointer + column, column < row_count, 0) != 0).to(tl.int32)), column_count
    )
    potential = tl.zeros((WIDTH,), tl.float32)
    assigned_row = tl.full((WIDTH,), -1, tl.int32)
    for new_row in range(row_count):
        if tl.load(valid_pointer + new_row) != 0:
            distance = tl.load(cost_pointers + new_row * column_count, column < column_count, 0.0) - potential
            predecessor = tl.full((WIDTH,), -1, tl.int32)
            unvisited = column < padded_column_count
            current_column = -1
            min_distance = 0.0
            row = 0
            while row >= 0:
                min_distance = tl.min(tl.where(unvisited, distance, float("inf")))
                current_column = tl.min(tl.where(unvisited & (distance <= min_distance), column, WIDTH))
                unvisited = unvisited & (column != current_column)
                row = _select_element(assigned_row + 1, column, current_column) - 1
                if row >= 0:
                    reduced_cost = tl.load(cost_pointers + row * column_count, column < column_count, 0.0) - potential
                    candidate_distance = min_distance + (
                        reduced_cost - _select_element(reduced_cost, column, current_column)
                    )
                    is_shorter = unvisited & (candidate_distance < distance)
                    distance = tl.where(is_shorter, candidate_distance, distance)
                    predecessor = tl.where(is_shorter, current_column, predecessor)
            potential += tl.where(unvisited | (column >= padded_column_count), 0.0, distance - min_distance)
            while current_column >= 0:  # augment: shift each row on the path to the next column
                previous_column = _select_element(predecessor + 1, column, current_column) - 1
                assigned_row = tl.where(
                    column == current_column,
                    tl.where(previous_column >= 0, _select_element(assigned_row, column, previous_column), new_row),
                    assigned_row,
                )
                current_column = previous_column
    tl.store(assigned_rows + batch_index * column_count + column, assigned_row, column < column_count)


def solve_assignment(cost: Tensor, valid: Tensor, assigned_rows: Tensor) -> None:
    """Fill (B, columns) `assigned_rows` from (B, rows, columns) `cost` and the (B, rows) mask `valid`."""
    batch_size, row_count, column_count = cost.shape
    if assigned_rows.numel():
        width = max(triton.next_power_of_2(max(row_count, column_count)), 256)
        _solve_assignment_kernel[(batch_size,)](
            cost, valid, assigned_rows, row_count, column_count, width, num_warps=min(width // 256, 16)
        )
