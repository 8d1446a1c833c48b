"""Triton-only operators that assemble dense channels-last maps in inference. They have no gradients."""

import torch
from torch import Tensor

from lidarpan_ops.registry import register_operator


@register_operator("dense")
def concatenate_subpixel_maps(
    first_map: Tensor, other_maps: list[Tensor], factors: list[int], row_count: int, column_count: int
) -> Tensor:
    """Upsample each (B, H, W, f × f × C) map by its f in `factors`, crop it, and concatenate the channels.

    A cell's channels are ordered by row, column and C. Returns (B, `row_count`, `column_count`, total C).
    """
    maps = [first_map, *other_maps]
    channels = sum(values.shape[3] // factor**2 for values, factor in zip(maps, factors, strict=True))
    return first_map.new_empty(first_map.shape[0], row_count, column_count, channels)


@register_operator("dense")
def place_rows_on_background(values: Tensor, indices: Tensor, background: Tensor, row_count: int) -> Tensor:
    """Return `row_count` rows of the (C,) `background`, with (N, C) `values` at the unique (N,) `indices` except -1."""
    return torch.empty(row_count, values.shape[1], dtype=values.dtype, device=values.device)
