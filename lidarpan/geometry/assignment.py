"""Greedy and optimal assignment between two sets, and the search for their candidate pairs."""

import numpy as np

from lidarpan_ops.jit import jit


@jit()
def match_greedy_pairs(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return a mask of the pairs (`rows`, `columns`) accepted in order, each only if its row and column are
    unmatched.
    """
    keep_mask = np.zeros(len(rows), np.bool_)
    size = 0
    for pair_index in range(len(rows)):
        size = max(size, rows[pair_index] + 1, columns[pair_index] + 1)
    is_matched = np.zeros((2, size), np.bool_)
    for pair_index in range(len(rows)):
        if not (is_matched[0, rows[pair_index]] or is_matched[1, columns[pair_index]]):
            keep_mask[pair_index] = is_matched[0, rows[pair_index]] = is_matched[1, columns[pair_index]] = True
    return keep_mask


def match_pairs(rows: np.ndarray, columns: np.ndarray, cost: np.ndarray, row_count: int) -> np.ndarray:
    """Match each of `row_count` rows in order to its unmatched column of lowest `cost`, among pairs (`rows`,
    `columns`).

    Returns (row_count,) column indices, -1 where unmatched. Ties go to the lowest column.
    """
    order = np.lexsort((columns, cost, rows))
    pairs = order[match_greedy_pairs(rows[order], columns[order])]
    matched_columns = np.full(row_count, -1)
    matched_columns[rows[pairs]] = columns[pairs]
    return matched_columns


def match_cost_matrix(cost: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Apply `match_pairs` to the entries of the `cost` matrix where the mask `allowed` is true."""
    flat_indices = np.flatnonzero(allowed)
    rows, columns = np.divmod(flat_indices, max(cost.shape[1], 1))
    return match_pairs(rows, columns, cost.take(flat_indices), len(cost))


@jit()
def _fill_near_pairs(a: np.ndarray, b: np.ndarray, starts: np.ndarray, ends: np.ndarray, pairs: np.ndarray) -> int:
    """Return the number of near pairs, and write as many as fit to `pairs`. Rows are x, y and a squared radius."""
    count = 0
    for row in range(len(a)):
        for column in range(starts[row], ends[row]):
            if (a[row, 0] - b[column, 0]) ** 2 + (a[row, 1] - b[column, 1]) ** 2 <= a[row, 2] + b[column, 2]:
                if count < pairs.shape[1]:
                    pairs[0, count] = row
                    pairs[1, count] = column
                count += 1
    return count


def find_near_pairs(
    a: np.ndarray, b: np.ndarray, radii_a: np.ndarray, radii_b: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return index pairs into `a` (ascending) and `b` whose xy distance is at most hypot(`radii_a`, `radii_b`)."""
    order = np.argsort(b[:, 0])
    a, b = (np.column_stack([xy[:, :2], radii**2]).astype(np.float64) for xy, radii in ((a, radii_a), (b, radii_b)))
    b, max_distance = b[order], np.sqrt(a[:, 2] + np.fmax.reduce(b[:, 2], initial=0))
    x_ranges = b[:, 0].searchsorted(a[:, 0] - max_distance), b[:, 0].searchsorted(a[:, 0] + max_distance, "right")
    pairs = np.empty((2, _fill_near_pairs(a, b, *x_ranges, np.empty((2, 0), np.int64))), np.int64)
    _fill_near_pairs(a, b, *x_ranges, pairs)
    return pairs[0], order[pairs[1]]


@jit()
def _solve_hungarian(
    row_offsets: np.ndarray, columns: np.ndarray, weight: np.ndarray, column_count: int, prefix_solutions: np.ndarray
) -> np.ndarray:
    """Return each column's row in a maximum-weight matching, or -1. The pairs of row r start at `row_offsets[r]`.

    Rows are added one at a time along the shortest augmenting path, which visits only nearby pairs. Unless it is empty,
    `prefix_solutions[r]` receives the matching after row r.
    """
    row_count = len(row_offsets) - 1
    row_of_column = np.full(column_count, -1, np.int64)
    column_of_row = np.full(row_count, -1, np.int64)
    predecessor = np.zeros(column_count, np.int64)
    row_potential = np.zeros(row_count)
    column_potential = np.zeros(column_count)
    distance = np.full(column_count, np.inf)
    visited_columns = np.zeros(column_count, np.int64)
    is_settled = np.zeros(column_count, np.bool_)
    for new_row in range(row_count):
        # An augmenting path ends at an unmatched column, or by leaving `unmatched_row` without a column.
        row = new_row
        path_cost = 0.0
        visited_count = 0
        unmatched_row = new_row
        unmatched_cost = 0.0
        end_column = -1
        while row >= 0:
            if path_cost + row_potential[row] < unmatched_cost:
                unmatched_row = row
                unmatched_cost = path_cost + row_potential[row]
            for pair in range(row_offsets[row], row_offsets[row + 1]):
                column = columns[pair]
                candidate_cost = path_cost + row_potential[row] + column_potential[column] - weight[pair]
                if not is_settled[column] and candidate_cost < distance[column]:
                    if distance[column] == np.inf:
                        visited_columns[visited_count] = column
                        visited_count += 1
                    distance[column] = candidate_cost
                    predecessor[column] = row
            end_column = -1
            path_cost = unmatched_cost
            for index in range(visited_count):
                column = visited_columns[index]
                is_unmatched_tie = end_column >= 0 and distance[column] == path_cost and row_of_column[column] < 0
                if not is_settled[column] and (distance[column] < path_cost or is_unmatched_tie):
                    end_column = column
                    path_cost = distance[column]
            if end_column < 0:
                end_column = column_of_row[unmatched_row]
                column_of_row[unmatched_row] = -1
                break
            is_settled[end_column] = True
            row = row_of_column[end_column]
        row_potential[new_row] = -path_cost
        for index in range(visited_count):
            column = visited_columns[index]
            if is_settled[column] and row_of_column[column] >= 0:
                column_potential[column] += path_cost - distance[column]
                row_potential[row_of_column[column]] -= path_cost - distance[column]
            distance[column] = np.inf
            is_settled[column] = False
        while end_column >= 0:
            row = row_of_column[end_column] = predecessor[end_column]
            end_column, column_of_row[row] = column_of_row[row], end_column
        for column in range(column_count if len(prefix_solutions) else 0):
            prefix_solutions[new_row, column] = row_of_column[column]
    return row_of_column


def solve_linear_assignment(rows: np.ndarray, columns: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of a maximum-`weight` matching among pairs (`rows`, `columns`).

    `rows` must be ascending. Only pairs with a positive weight are matched.
    """
    row_offsets = rows.searchsorted(np.arange(rows.max(initial=-1) + 2))
    column_count = columns.max(initial=-1) + 1
    row_of_column = _solve_hungarian(row_offsets, columns, weight, column_count, np.empty((0, 0), np.int64))
    return row_of_column[row_of_column >= 0], np.flatnonzero(row_of_column >= 0)


def solve_prefix_assignments(weight: np.ndarray) -> np.ndarray:
    """Return a maximum-weight matching for each prefix of the rows of the (R, C) `weight` matrix.

    Row k of the (R + 1, C) result holds each column's row among the first k, or -1.
    """
    (row_count, column_count) = weight.shape
    flat_indices = np.flatnonzero(weight > 0)
    solutions = np.full((row_count + 1, column_count), -1, np.int64)
    _solve_hungarian(
        flat_indices.searchsorted(column_count * np.arange(row_count + 1)),
        flat_indices % column_count,
        weight.take(flat_indices),
        column_count,
        solutions[1:],
    )
    return solutions
