"""Grouping, reducing and copying rows, with no float atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_ELEMENTS = 2048
"""Values that one program holds."""
MAX_SMALL_GROUP_MEAN = 8
"""Groups with at most this many members on average (voxels, but not boxes) count as small."""
MEMBER_BLOCK = 128


@triton.jit(do_not_specialize=["count", "group_count"])
def _store_order_kernel(
    sorted_indices: tl.tensor,
    members: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    rank: tl.tensor,
    count: int,
    group_count: int,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = slot < count
    index = tl.load(sorted_indices + slot, mask=mask, other=0).to(tl.int32)
    member = tl.load(members + slot, mask=mask, other=0)
    tl.store(order + slot, member.to(tl.int32), mask=mask)
    tl.store(rank + member, tl.where(index < group_count, slot - tl.load(starts + index), -1), mask=mask)


def sort_by_group(indices: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Stably sort (N,) group `indices`, with out-of-range ones last, and fill the (groups + 1,) offsets `starts`.

    Returns the sorted indices and the int64 permutation.
    """
    group_count = len(starts) - 1
    # torch's radix sort makes one pass for each byte of the dtype.
    dtype = torch.uint8 if group_count < 255 else torch.int16 if group_count < 32767 else torch.int32
    sorted_indices, members = indices.clamp(-1, group_count).remainder_(group_count + 1).to(dtype).sort(stable=True)
    groups = torch.arange(group_count + 1, dtype=dtype, device=indices.device)
    torch.searchsorted(sorted_indices, groups, out_int32=True, out=starts)
    return sorted_indices, members


@triton.jit(do_not_specialize=["count", "group_count"])
def _count_members_kernel(
    indices: tl.tensor, counts: tl.tensor, arrival_ranks: tl.tensor, count: int, group_count: int, BLOCK: tl.constexpr
) -> None:
    """`counts` has a leading zero, an entry for each group, and one for each member, used if it has no group."""
    member = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + member, mask=member < count, other=-1)
    entry = tl.where((index >= 0) & (index < group_count), index, group_count + member)
    arrival_rank = tl.atomic_add(counts + 1 + entry, 1, mask=member < count, sem="relaxed")
    tl.store(arrival_ranks + member, arrival_rank, mask=member < count)


@triton.jit(do_not_specialize=["count", "group_count"])
def _scatter_members_kernel(
    indices: tl.tensor,
    offsets: tl.tensor,
    arrival_ranks: tl.tensor,
    unordered_members: tl.tensor,
    starts: tl.tensor,
    count: int,
    group_count: int,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + i, mask=i < count, other=-1)
    has_group = (index >= 0) & (index < group_count)
    slot = tl.load(offsets + index, mask=has_group, other=0) + tl.load(arrival_ranks + i, mask=i < count, other=0)
    tl.store(unordered_members + slot, i, mask=has_group)
    tl.store(starts + i, tl.load(offsets + i, mask=i <= group_count), mask=i <= group_count)


@triton.jit(do_not_specialize=["count", "group_count"])
def _rank_members_kernel(
    indices: tl.tensor,
    offsets: tl.tensor,
    unordered_members: tl.tensor,
    order: tl.tensor,
    ranks: tl.tensor,
    count: int,
    group_count: int,
    UNROLL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Rank each member by counting the smaller ones of its group, so that the order of the atomics has no effect."""
    member = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices + member, mask=member < count, other=-1)
    has_group = (index >= 0) & (index < group_count)
    start = tl.load(offsets + tl.where(has_group, index, group_count + member), mask=member < count, other=0)
    member_count = tl.load(offsets + index + 1, mask=has_group, other=0) - start
    rank = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, tl.max(member_count), UNROLL):
        for step in tl.static_range(UNROLL):
            other = tl.load(unordered_members + start + first + step, mask=first + step < member_count, other=count)
            rank += (other < member).to(tl.int32)
    tl.store(order + start + rank, member, mask=member < count)
    tl.store(ranks + member, tl.where(has_group, rank, -1), mask=member < count)


def group_rows(indices: Tensor, group_count: int, order: Tensor, starts: Tensor, rank: Tensor) -> None:
    """Stably sort `indices` into `group_count` groups, filling the `order`, `starts` and `rank` of `Groups`."""
    count = indices.shape[0]
    sizes = count, group_count
    grid = (-(-count // MEMBER_BLOCK),)
    if count > MAX_SMALL_GROUP_MEAN * group_count:  # the counting sort below is quadratic in the size of a group
        _store_order_kernel[grid](*sort_by_group(indices, starts), starts, order, rank, *sizes, MEMBER_BLOCK)
        return
    offsets = starts.new_zeros(1 + group_count + count)
    unordered_members = torch.empty_like(order)
    _count_members_kernel[grid](indices, offsets, rank, *sizes, MEMBER_BLOCK)
    _scatter_members_kernel[(max(count, group_count) // MEMBER_BLOCK + 1,)](
        indices, offsets.cumsum_(0), rank, unordered_members, starts, *sizes, MEMBER_BLOCK
    )
    _rank_members_kernel[grid](indices, offsets, unordered_members, order, rank, *sizes, 8, MEMBER_BLOCK)


@triton.jit(do_not_specialize=["group_count"])
def _reduce_rows_kernel(
    values: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    output: tl.tensor,
    group_count: int,
    CHANNELS: tl.constexpr,
    MAXIMUM: tl.constexpr,
    MEAN: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    group = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    start = tl.load(starts + group, mask=group < group_count, other=0)
    member_count = tl.load(starts + group + 1, mask=group < group_count, other=0) - start
    identity: tl.constexpr = float("-inf") if MAXIMUM else 0.0
    accumulator = tl.full((GROUPS, MEMBERS, WIDTH), identity, tl.float32)
    for step in range(0, tl.max(member_count), MEMBERS):
        rank = step + tl.arange(0, MEMBERS)[None, :]
        mask = rank < member_count[:, None]
        member = tl.load(order + start[:, None] + rank, mask=mask, other=0).to(tl.int64)
        address = values + member[:, :, None] * CHANNELS + channel[None, None, :]
        value = tl.load(address, mask=mask[:, :, None] & (channel < CHANNELS)[None, None, :], other=identity)
        value = value.to(tl.float32)
        accumulator = (
            tl.maximum(accumulator, value, propagate_nan=tl.PropagateNan.ALL) if MAXIMUM else accumulator + value
        )
    # `tl.max` ignores NaN, so NaN values are added back to propagate them.
    result = (
        tl.max(accumulator, 1) + tl.sum(tl.where(accumulator == accumulator, 0.0, accumulator), 1)
        if MAXIMUM
        else tl.sum(accumulator, 1)
    )
    if MEAN:
        result = result / tl.maximum(member_count, 1)[:, None]
    result = tl.where(member_count[:, None] > 0, result, 0.0).to(output.dtype.element_ty)
    pointers = output + group.to(tl.int64)[:, None] * CHANNELS + channel[None, :]
    tl.store(pointers, result, mask=(group < group_count)[:, None] & (channel < CHANNELS)[None, :])


def _compute_block_width(channels: int) -> int:
    return min(triton.next_power_of_2(max(channels, 1)), 64)


def reduce_rows(
    values: Tensor, indices: Tensor, order: Tensor, starts: Tensor, maximum: bool, mean: bool, output: Tensor
) -> None:
    """Fill `output` with the sum, `mean` or `maximum` of `values` over each group that `order` and `starts` define."""
    group_count, channels = output.shape
    width = _compute_block_width(channels)
    # A program takes as long as its largest group. Narrow rows are cheap enough to load four at a time.
    member_block = 32 if len(values) > MAX_SMALL_GROUP_MEAN * group_count else 4 if width <= 8 else 1
    group_block = min(TILE_ELEMENTS // (member_block * width), 256)
    _reduce_rows_kernel[(triton.cdiv(group_count, group_block), triton.cdiv(channels, width))](
        values, order, starts, output, group_count, channels, maximum, mean, group_block, member_block, width
    )


@triton.jit(do_not_specialize=["count", "row_count"])
def _copy_rows_kernel(
    values: tl.tensor,
    indices: tl.tensor,
    output: tl.tensor,
    count: int,
    row_count: int,
    CHANNELS: tl.constexpr,
    TAKE: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    index = tl.load(indices + i, mask=i < count, other=-1)
    sequential_offset = i.to(tl.int64) * CHANNELS + channel
    indexed_offset = index.to(tl.int64) * CHANNELS + channel
    in_range = (index >= 0) & (index < row_count) & (channel < CHANNELS)
    if TAKE:
        tl.store(
            output + sequential_offset,
            tl.load(values + indexed_offset, mask=in_range, other=0),
            mask=(i < count) & (channel < CHANNELS),
        )
    else:
        tl.store(output + indexed_offset, tl.load(values + sequential_offset, mask=in_range), mask=in_range)


def _launch_copy(values: Tensor, indices: Tensor, row_count: int, take: bool, output: Tensor) -> None:
    channels = values.shape[1]
    width = _compute_block_width(channels)
    _copy_rows_kernel[(triton.cdiv(len(indices), TILE_ELEMENTS // width), triton.cdiv(channels, width))](
        values, indices, output, len(indices), row_count, channels, take, TILE_ELEMENTS // width, width
    )


def take_rows(values: Tensor, indices: Tensor, distinct: bool, output: Tensor) -> None:
    """Fill `output` with `values[indices]`, or zeros for an out-of-range index. Only the backward pass uses
    `distinct`.
    """
    _launch_copy(values, indices, len(values), True, output)


def place_rows(values: Tensor, indices: Tensor, row_count: int, output: Tensor) -> None:
    """Zero the `row_count` rows of `output`, then copy `values` to the in-range `indices`."""
    _launch_copy(values, indices, row_count, False, output.zero_())
