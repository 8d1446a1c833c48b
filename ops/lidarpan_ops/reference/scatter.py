"""Grouping, reducing and copying rows.

Reductions use `scatter`, which exports to ScatterElements. `index_add` would export to ScatterND, which has a data race
in ONNX Runtime when indices repeat.
"""

import torch
from torch import Tensor, nn

CHUNK_SIZE = 4
"""The number of a group's members that `reduce_rows_in_chunks` gathers at once."""


def _redirect_invalid_indices(indices: Tensor, row_count: int) -> Tensor:
    """Replace `indices` outside [0, `row_count`) with `row_count`, the index of a padding row."""
    return indices.long().where((indices >= 0) & (indices < row_count), row_count)


def _append_zero_row(values: Tensor) -> Tensor:
    return torch.cat([values, values.new_zeros(1, values.shape[1])])


def group_rows(indices: Tensor, group_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the `order`, `starts` and `rank` of `Groups`, for (N,) `indices` into `group_count` groups."""
    safe_indices = _redirect_invalid_indices(indices, group_count)
    member_indices = torch.arange(indices.shape[0], device=indices.device)
    counts = safe_indices.new_zeros(group_count + 1).scatter_add(0, safe_indices, torch.ones_like(safe_indices))
    starts = counts.cumsum(0) - counts
    # The exporter lacks the stable sort, but ONNX's TopK is stable.
    order = (safe_indices.sort() if torch.compiler.is_exporting() else safe_indices.sort(stable=True)).indices
    rank = torch.zeros_like(safe_indices).scatter(0, order, member_indices) - starts.index_select(0, safe_indices)
    return order.int(), starts.int(), rank.where(safe_indices < group_count, -1).int()


def reduce_rows(values: Tensor, indices: Tensor, order: Tensor, starts: Tensor, maximum: bool, mean: bool) -> Tensor:
    """Return the sum, `mean` or `maximum` of (N, C) `values` over the groups that `indices` and `starts` define.

    `order` is not read, so an exported graph sorts the points only if a part reads `Groups.order` or `Groups.rank`.
    """
    group_count = starts.shape[0] - 1
    targets = _redirect_invalid_indices(indices, group_count)[:, None].expand_as(values)
    counts = (starts[1:] - starts[:-1])[:, None]
    if maximum:
        lowest = values.new_full((group_count + 1, values.shape[1]), torch.finfo(values.dtype).min)
        return lowest.scatter_reduce(0, targets, values, "amax")[:-1] * (counts > 0)
    sums = values.new_zeros(group_count + 1, values.shape[1]).scatter_add(0, targets, values)[:-1]
    return sums / counts.clamp(min=1) if mean else sums


def reduce_rows_in_chunks(
    values: Tensor, indices: Tensor, order: Tensor, starts: Tensor, maximum: bool, mean: bool
) -> Tensor:
    """Return the result of `reduce_rows`, with a faster `maximum` that has data-dependent shapes and reads `order`.

    Scatter is slow, so a group's members are gathered in chunks, and only chunks after the first are scattered.
    """
    if not maximum:
        return reduce_rows(values, indices, order, starts, maximum, mean)
    order = order.long()
    starts = starts.long()
    member_count = order.shape[0]
    group_count = starts.shape[0] - 1
    safe_indices = _redirect_invalid_indices(indices, group_count).index_select(0, order)
    padded_values = _append_zero_row(values)
    member_indices = torch.cat([order, order.new_full((1,), member_count)])

    def compute_chunk_max(first: Tensor, last: Tensor) -> Tensor:
        chunk_indices = (first[:, None] + torch.arange(CHUNK_SIZE)).minimum(last[:, None])
        return nn.functional.embedding(member_indices[chunk_indices], padded_values).amax(1)

    nonempty_mask = starts[1:] > starts[:-1]
    first = starts[:-1].where(nonempty_mask, member_count)
    last = (starts[1:] - 1).where(nonempty_mask, member_count)
    rank = torch.arange(member_count) - starts.index_select(0, safe_indices)
    chunk_starts = ((rank > 0) & (rank % CHUNK_SIZE == 0) & (safe_indices < group_count)).nonzero()[:, 0]
    chunk_groups = safe_indices.index_select(0, chunk_starts)
    chunk_maxima = compute_chunk_max(chunk_starts, last.index_select(0, chunk_groups))
    return compute_chunk_max(first, last).scatter_reduce(
        0, chunk_groups[:, None].expand_as(chunk_maxima), chunk_maxima, "amax"
    )


def take_rows(values: Tensor, indices: Tensor, distinct: bool) -> Tensor:
    """Return (N, C) `values` at `indices`, with zeros for an out-of-range index. `distinct` has no effect."""
    return _append_zero_row(values).index_select(0, _redirect_invalid_indices(indices, values.shape[0]))


def place_rows(values: Tensor, indices: Tensor, row_count: int) -> Tensor:
    """Return `row_count` rows of zeros, with (N, C) `values` at the in-range `indices`.

    It scatters row indices and then gathers, which is faster than scattering every channel.
    """
    safe_indices = _redirect_invalid_indices(indices, row_count)
    source_indices = safe_indices.new_full((row_count + 1,), -1).scatter(
        0, safe_indices, torch.arange(indices.shape[0], device=indices.device)
    )
    return take_rows(values, source_indices[:-1], True)
