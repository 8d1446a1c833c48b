"""The trie of `KeySet`. `lidarpan_ops.keys` describes the table layout."""

import triton
import triton.language as tl
from torch import Tensor

KEY_BLOCK = 256
KEY_WARPS = KEY_BLOCK // 32
"""With one key per thread, the keys and the table lookups have the same layout."""
WORD_BLOCK = 2048


@triton.jit
def count_bits(bits: tl.tensor) -> tl.tensor:
    """Count the set bits among the low 32 of `bits`. LLVM compiles this to one instruction, and the interpreter can run
    it.
    """
    v = bits.to(tl.uint32)
    v = v - ((v >> 1) & 0x55555555)
    v = (v & 0x33333333) + ((v >> 2) & 0x33333333)
    return ((((v + (v >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _descend_trie(
    table: tl.tensor,
    top_word_count: int,
    capacity: int,
    key: tl.tensor,
    DEPTH: tl.constexpr,
    TIERS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the index of `key` within the tier at depth `TIERS`, and a mask of the keys that exist there.

    Any `key` is safe. Indices are clamped, not masked, since a thread has too few predicate registers for 27 keys.
    """
    index = (key >> (5 * DEPTH)).to(tl.int32)
    presence = tl.full(key.shape, -1, tl.int32)  # negative while every tier has the key
    word_count = top_word_count
    for tier in tl.static_range(TIERS):
        clamped_index = tl.minimum(index.to(tl.uint32), tl.cast(word_count - 1, tl.uint32)).to(tl.int32)
        word = tl.load(table + clamped_index, mask=tl.full(key.shape, word_count, tl.int32) > 0, other=0)
        # Shift the key's bit into the sign, which drops the bits after it.
        children = word.to(tl.int32) << (~(key >> 5 * (DEPTH - 1 - tier)).to(tl.int32) & 31)
        index = (word >> 32).to(tl.int32) + count_bits(children) - 1
        presence &= children & (index - capacity)
        table += word_count
        word_count = capacity
    return index, presence < 0


@triton.jit
def find_row_index(
    table: tl.tensor, top_word_count: int, capacity: int, key: tl.tensor, mask: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """Return the int32 row index of each int64 `key` in the trie `table`; -1 if it is absent or `mask` is false."""
    index, is_present = _descend_trie(table, top_word_count, capacity, key, DEPTH, DEPTH)
    return tl.where(mask & is_present, index, -1)


@triton.jit
def unravel_key(key: tl.tensor, size_x: int, size_y: int, size_z: int) -> tuple[tl.tensor, ...]:
    """Return the int64 batch index and int32 x, y and z of `key` in a grid of (`size_x`, `size_y`, `size_z`)."""
    column = key // size_z
    line = column // size_x
    batch_index = line // size_y
    x = column - line * size_x
    y = line - batch_index * size_y
    z = key - column * size_z
    return batch_index, x.to(tl.int32), y.to(tl.int32), z.to(tl.int32)


@triton.jit(do_not_specialize=["count", "top_word_count", "capacity", "tier_start"])
def _set_bits_kernel(
    keys: tl.tensor,
    count: int,
    table: tl.tensor,
    top_word_count: int,
    capacity: int,
    tier_start: int,
    DEPTH: tl.constexpr,
    TIER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + i, mask=i < count, other=-1)
    # Consecutive keys often set the same bit, and atomics on one address run one at a time.
    previous_key = tl.load(keys + i - 1, mask=(i > 0) & (i < count), other=-1)
    is_new = (key >= 0) & (key >> 5 * (DEPTH - 1 - TIER) != previous_key >> 5 * (DEPTH - 1 - TIER))
    index, is_present = _descend_trie(table, top_word_count, capacity, key, DEPTH, TIER)
    bit = tl.full(key.shape, 1, tl.int64) << ((key >> 5 * (DEPTH - 1 - TIER)) & 31)
    tl.atomic_or(table + tier_start + index, bit, mask=is_new & is_present, sem="relaxed")


@triton.jit(do_not_specialize=["tier_start", "word_count"])
def _count_bits_kernel(
    table: tl.tensor, tier_start: int, word_count: int, block_bit_counts: tl.tensor, BLOCK: tl.constexpr
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(
        block_bit_counts + tl.program_id(0),
        tl.sum(count_bits(tl.load(table + tier_start + i, mask=i < word_count, other=0))),
    )


@triton.jit(do_not_specialize=["tier_start", "word_count"])
def _store_ranks_kernel(
    table: tl.tensor,
    tier_start: int,
    word_count: int,
    block_bit_counts: tl.tensor,
    required_capacity: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    preceding_counts = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, block, BLOCK):
        preceding_counts += tl.load(block_bit_counts + start + lane, mask=start + lane < block, other=0)
    i = block * BLOCK + lane
    word = tl.load(table + tier_start + i, mask=i < word_count, other=0)
    bit_counts = count_bits(word)
    cumulative_counts = tl.sum(preceding_counts) + tl.cumsum(bit_counts, 0)
    tl.store(table + tier_start + i, word | ((cumulative_counts - bit_counts).to(tl.int64) << 32), mask=i < word_count)
    if block == tl.num_programs(0) - 1:
        previous_maximum = tl.load(required_capacity, mask=tier_start > 0, other=0)
        tl.store(required_capacity, tl.maximum(previous_maximum, tl.max(cumulative_counts)))


@triton.jit(do_not_specialize=["count", "top_word_count", "capacity"])
def _store_keys_kernel(
    keys: tl.tensor,
    count: int,
    table: tl.tensor,
    top_word_count: int,
    capacity: int,
    unique_keys: tl.tensor,
    required_capacity: tl.tensor,
    inverse_indices: tl.tensor,
    DEPTH: tl.constexpr,
    RETURN_INVERSE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    key = tl.load(keys + i, mask=i < count, other=-1)
    row = find_row_index(table, top_word_count, capacity, key, key >= 0, DEPTH)
    tl.store(unique_keys + row, key, mask=row >= 0)
    tl.store(unique_keys + i, -1, mask=(i >= tl.load(required_capacity)) & (i < capacity))
    if RETURN_INVERSE:
        tl.store(inverse_indices + i, row, mask=i < count)


def find_unique_keys(
    keys: Tensor, top_word_count: int, depth: int, capacity: int, return_inverse: bool, *outputs: Tensor
) -> None:
    """Build the trie of `keys`. `outputs` are the table, the unique keys, the required capacity and the inverse
    indices.
    """
    table, _, required_capacity, _ = outputs
    table.zero_()
    count = keys.shape[0]
    block_bit_counts = required_capacity.new_empty(-(-max(top_word_count, capacity, 1) // WORD_BLOCK))
    for tier in range(depth):
        tier_start, word_count = (top_word_count + (tier - 1) * capacity, capacity) if tier else (0, top_word_count)
        word_grid = (max(-(-word_count // WORD_BLOCK), 1),)
        _set_bits_kernel[(-(-count // KEY_BLOCK),)](
            keys, count, table, top_word_count, capacity, tier_start, depth, tier, KEY_BLOCK, num_warps=KEY_WARPS
        )
        _count_bits_kernel[word_grid](table, tier_start, word_count, block_bit_counts, WORD_BLOCK)
        _store_ranks_kernel[word_grid](table, tier_start, word_count, block_bit_counts, required_capacity, WORD_BLOCK)
    _store_keys_kernel[(-(-max(count, capacity) // KEY_BLOCK),)](
        keys,
        count,
        table,
        top_word_count,
        capacity,
        *outputs[1:],
        depth,
        return_inverse,
        KEY_BLOCK,
        num_warps=KEY_WARPS,
    )
