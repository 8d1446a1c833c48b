"""Self-attention within variable-length windows, with SphereFormer's learned relative position tables.

Rows are sorted by window, so windows need no padding. Attention weights are recomputed in the backward pass, not
stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from lidarpan_ops.registry import register_gradient, register_operator

HEAD_DIM = 16
WINDOW_STEPS = 24
"""Channels per head, and quantization steps per window side. The kernels are specialized for these values."""
TABLE_SHAPE = (3, 3, 2 * WINDOW_STEPS, HEAD_DIM)
"""Shape of one head's position tables: (query/key/value, axis, bin, channel)."""
_INDEX_BITS = 16


@register_operator("attention")
def _compute_attention(
    qkv: Tensor, tables: Tensor, order: Tensor, spans: Tensor, positions: Tensor, exponential: bool
) -> tuple[Tensor, Tensor]:
    """Allocate the output and the log-sum-exp of each softmax."""
    return qkv.new_empty(*qkv.shape[:2], HEAD_DIM), qkv.new_empty(qkv.shape[:2], dtype=torch.float32)


@register_operator("attention")
def _compute_attention_gradients(
    qkv: Tensor,
    tables: Tensor,
    order: Tensor,
    spans: Tensor,
    positions: Tensor,
    exponential: bool,
    output: Tensor,
    log_sum_exp: Tensor,
    gradient: Tensor,
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(qkv), torch.empty_like(tables, dtype=torch.float32)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.exponential = inputs[5]
    ctx.save_for_backward(*inputs[:5], *output)


def _run_backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    qkv, tables, order, spans, positions, output, log_sum_exp = ctx.saved_tensors
    input_gradients = _compute_attention_gradients(
        qkv, tables, order, spans, positions, ctx.exponential, output, log_sum_exp, gradient
    )
    return *input_gradients, *[None] * 4


register_gradient(_compute_attention, _save_context, _run_backward)


@dataclass(frozen=True)
class Windows:
    """A partition of N rows into attention windows, built without a host synchronization.

    Each window side is quantized into 24 steps. Along an axis, the bin of a pair is query step - key step + 23.
    """

    order: Tensor
    """(N,) int32 row index at each sorted slot. The slots of a window are consecutive, and padding is last."""
    spans: Tensor
    """(2, N) int32 start and exclusive end slot of each slot's window. Both are 0 for padding."""
    positions: Tensor
    """(3, N) float32 quantized position of each slot. If `exponential`, row 2 is range / `min_bin_width`."""
    exponential: bool = False

    @classmethod
    def cubic(cls, xyz: Tensor, batch_index: Tensor, size: Sequence[float]) -> Self:
        """Partition (N, 3) `xyz` into axis-aligned windows of `size` meters, tiled from the origin.

        `batch_index` is (N,), with -1 for padding rows.
        """
        if xyz.shape != (*batch_index.shape, 3) or batch_index.ndim != 1 or len(size) != 3 or min(size) <= 0:
            raise ValueError(
                f"expected (N, 3) xyz, (N,) batch_index and three positive sizes, not {tuple(xyz.shape)}, "
                f"{tuple(batch_index.shape)} and {tuple(size)}"
            )
        step_offset = WINDOW_STEPS << _INDEX_BITS - 1
        steps = torch.stack([xyz[:, axis].detach().float() * (WINDOW_STEPS / size[axis]) for axis in range(3)])
        steps = steps.nan_to_num().floor().clamp(-step_offset, step_offset - 1).int() + step_offset
        keys = batch_index.long()
        for window_index in steps // WINDOW_STEPS:
            keys = keys << _INDEX_BITS | window_index
        padding_key = torch.iinfo(torch.int64).max
        keys, order = keys.where(batch_index >= 0, padding_key).sort(stable=True)
        spans = torch.stack([torch.searchsorted(keys, keys, right=right, out_int32=True) for right in (False, True)])
        return cls(order.int(), spans * (keys != padding_key), (steps % WINDOW_STEPS).index_select(1, order).float())

    @classmethod
    def radial(cls, xyz: Tensor, batch_index: Tensor, size: Sequence[float], min_bin_width: float = 0.0125) -> Self:
        """Partition (N, 3) `xyz` into radial windows whose `size` is (azimuth in degrees, polar angle in degrees, range
        in meters).

        `batch_index` is (N,), with -1 for padding rows. Range differences are binned exponentially: from 0, bin widths
        are 1, 1, 2, 2, 4, 4 … times `min_bin_width` meters. A key that is no farther than the query uses bins 24 to 47;
        other keys use 23 down to 0.
        """
        x, y, z = xyz.detach().float().unbind(1)
        xy_distance = x.hypot(y)
        distance = xy_distance.hypot(z)
        spherical = torch.stack([y.atan2(x).rad2deg() + 180, xy_distance.atan2(z).rad2deg(), distance], 1)
        windows = cls.cubic(spherical, batch_index, size)
        windows.positions[2] = distance.nan_to_num().index_select(0, windows.order) / min_bin_width
        return cls(windows.order, windows.spans, windows.positions, exponential=True)


def window_attention(qkv: Tensor, tables: Tensor, windows: Windows) -> Tensor:
    """Compute (N, heads, 16) attention within `windows` from (N, heads, 3, 16) `qkv` and (heads, *TABLE_SHAPE)
    `tables`.

    Let Tq, Tk and Tv be the table rows at a pair's bins, summed over the axes. With q divided by 4, the pair's logit is
    q·k + q·Tq + k·Tk, and its value is v + Tv. The output is zero for padding rows.
    """
    if qkv.shape[::2] != (len(windows.order), 3) or qkv.shape[3:] != (HEAD_DIM,):
        raise ValueError(f"expected qkv of ({len(windows.order)}, heads, 3, {HEAD_DIM}), not {tuple(qkv.shape)}")
    if tables.shape != (qkv.shape[1], *TABLE_SHAPE):
        raise ValueError(f"expected tables of {(qkv.shape[1], *TABLE_SHAPE)}, not {tuple(tables.shape)}")
    if qkv.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"qkv must be float32, float16 or bfloat16, not {qkv.dtype}")
    return _compute_attention(
        qkv, tables.to(qkv.dtype), windows.order, windows.spans, windows.positions, windows.exponential
    )[0]
