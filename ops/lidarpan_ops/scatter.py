"""Gather, scatter and segment reduction between points, voxels and dense grids. All sums are deterministic."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from lidarpan_ops.registry import register_gradient, register_operator


@register_operator("scatter")
def _group_rows(indices: Tensor, group_count: int) -> tuple[Tensor, Tensor, Tensor]:
    order, rank = (indices.new_empty(indices.shape, dtype=torch.int32) for _ in range(2))
    return order, indices.new_empty(group_count + 1, dtype=torch.int32), rank


@register_operator("scatter")
def _reduce_rows(values: Tensor, indices: Tensor, order: Tensor, starts: Tensor, maximum: bool, mean: bool) -> Tensor:
    return values.new_empty(starts.shape[0] - 1, values.shape[1])


@register_operator("scatter")
def _take_rows(values: Tensor, indices: Tensor, distinct: bool) -> Tensor:
    return values.new_empty(indices.shape[0], values.shape[1])


@register_operator("scatter")
def _place_rows(values: Tensor, indices: Tensor, row_count: int) -> Tensor:
    return values.new_empty(row_count, values.shape[1])


def take_rows(values: Tensor, indices: Tensor, *, distinct: bool = False) -> Tensor:
    """Gather (N, C) `values[indices]`, with zeros where an index is -1.

    Set `distinct` if no index repeats, which makes the backward pass cheaper.
    """
    return _take_rows(values, indices, distinct)


def place_rows(values: Tensor, indices: Tensor, row_count: int) -> Tensor:
    """Scatter (N, C) `values` to the unique (N,) `indices` of a zero (`row_count`, C) tensor. Index -1 is skipped."""
    return _place_rows(values, indices, row_count)


@dataclass(frozen=True)
class Groups:
    """A partition of N members, such as points, into groups, such as voxels, for segment reductions.

    An empty group reduces to zeros.
    """

    rows: Tensor
    """(N,) group index of each member; -1 for none."""
    order: Tensor
    """(N,) int32 member indices, stably sorted by group."""
    starts: Tensor
    """(groups + 1,) int32 offsets into `order`."""
    rank: Tensor
    """(N,) int32 index of each member within its group; -1 if it has no group."""

    @classmethod
    def from_indices(cls, indices: Tensor, group_count: int) -> Self:
        """Build groups from (N,) group `indices` in [-1, `group_count`)."""
        return cls(indices, *_group_rows(indices, group_count))

    def sum(self, values: Tensor) -> Tensor:
        """Sum (N, C) `values` within each group, giving (groups, C)."""
        return _reduce_rows(values, self.rows, self.order, self.starts, False, False)

    def mean(self, values: Tensor) -> Tensor:
        """Average (N, C) `values` within each group, giving (groups, C)."""
        return _reduce_rows(values, self.rows, self.order, self.starts, False, True)

    def max(self, values: Tensor) -> Tensor:
        """Return the (groups, C) maximum of (N, C) `values` within each group. Ties split the gradient equally."""
        return _reduce_rows(values, self.rows, self.order, self.starts, True, False)

    def spread(self, values: Tensor) -> Tensor:
        """Broadcast (groups, C) `values` to the members, giving (N, C). A member without a group gets zeros."""
        return take_rows(values, self.rows)


def _save_reduce_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, indices, order, starts, ctx.maximum, ctx.mean = inputs
    ctx.save_for_backward(indices, order, starts, *((values, output) if ctx.maximum else ()))


def _compute_reduce_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    indices, order, starts, *max_tensors = ctx.saved_tensors
    if ctx.maximum:
        values, maxima = max_tensors
        is_maximum = (values == take_rows(maxima, indices)).to(gradient.dtype)
        tie_counts = _reduce_rows(is_maximum, indices, order, starts, False, False)
        return take_rows(gradient / tie_counts.clamp(min=1), indices) * is_maximum, *[None] * 5
    if ctx.mean:
        gradient = gradient / starts.diff().clamp(min=1)[:, None]
    return take_rows(gradient, indices), *[None] * 5


def _save_copy_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, indices, ctx.option = inputs
    ctx.size = values.shape[0]
    ctx.save_for_backward(indices)


def _compute_take_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (indices,) = ctx.saved_tensors
    distinct = ctx.option
    return (
        place_rows(gradient, indices, ctx.size) if distinct else Groups.from_indices(indices, ctx.size).sum(gradient),
        None,
        None,
    )


def _compute_place_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return take_rows(gradient, ctx.saved_tensors[0], distinct=True), None, None


register_gradient(_reduce_rows, _save_reduce_context, _compute_reduce_gradient)
register_gradient(_take_rows, _save_copy_context, _compute_take_gradient)
register_gradient(_place_rows, _save_copy_context, _compute_place_gradient)
