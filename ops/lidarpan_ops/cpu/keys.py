"""The trie of `KeySet`. `lidarpan_ops.keys` describes the table layout."""

import numpy as np
from numba import prange

from lidarpan_ops.cpu.scalar import count_bits, set_bits_atomically
from lidarpan_ops.jit import inline_jit, jit

Tiers = tuple[int, int, int]


@inline_jit
def get_bit_rank(word: int, bit: int) -> int:
    """Return the rank of `bit` of `word` within its tier, or -1 if it is not set."""
    rank = (word >> 32) + count_bits(word & ((1 << bit) - 1))
    return rank | ((word >> bit & 1) - 1)


@inline_jit
def _find_word_index(table: np.ndarray, tiers: Tiers, key: int, tier: int) -> int:
    """Return the index of the word of `key` in `tier`, or -1. No branch depends on `key`, as none is predictable."""
    top_word_count, depth, capacity = tiers
    index = key >> 5 * depth
    is_present = True
    for parent_tier in range(tier):
        rank = get_bit_rank(table[np.uint64(index)], key >> 5 * (depth - 1 - parent_tier) & 31)
        is_present &= np.uint64(rank) < np.uint64(capacity)  # type: ignore[assignment]
        index = (top_word_count + parent_tier * capacity + rank) * is_present
    return index - (not is_present)


@inline_jit
def find_leaf_word(table: np.ndarray, tiers: Tiers, key: int) -> int:
    """Return the last-tier word of the trie (`table`, `tiers`) for the block of 32 keys that includes `key`; 0 if it is
    empty.
    """
    index = _find_word_index(table, tiers, key, tiers[1] - 1)
    return table[np.uint64(max(index, 0))] & ~(index >> 63)


@inline_jit
def find_row_index(table: np.ndarray, tiers: Tiers, key: int) -> int:
    """Return the row index of `key` in the trie (`table`, `tiers`), or -1 if it is absent."""
    row = get_bit_rank(find_leaf_word(table, tiers, key), key & 31)
    return row if row < tiers[2] else -1


@inline_jit
def unravel_key(key: int, shape: tuple[int, int, int]) -> tuple[int, int, int, int]:
    """Return the batch index, x, y and z of the non-negative `key` in a grid of `shape`."""
    column = np.int64(np.uint64(key) // np.uint64(shape[2]))
    line = np.int64(np.uint64(column) // np.uint64(shape[0]))
    batch_index = np.int64(np.uint64(line) // np.uint64(shape[1]))
    return batch_index, column - line * shape[0], line - batch_index * shape[1], key - column * shape[2]  # type: ignore[return-value]


@jit(parallel=True)
def _set_tier_bits(keys: np.ndarray, tiers: Tiers, tier: int, table: np.ndarray) -> None:
    shift = 5 * (tiers[1] - 1 - tier)
    for i in prange(len(keys)):
        if keys[i] >= 0:
            index = _find_word_index(table, tiers, keys[i], tier)
            bit = 1 << (keys[i] >> shift & 31)
            if index >= 0 and not table[index] & bit:
                set_bits_atomically(table, index, bit)


@jit()
def _rank_tier_bits(words: np.ndarray, prefixes: np.ndarray, child_prefixes: np.ndarray) -> int:
    """Store the running bit count in `words`, and the key prefix of each bit in `child_prefixes`. Returns the count.

    `prefixes` has the key prefix of each word; it is empty for the first tier, where that is the word's index.
    """
    bit_count = 0
    for offset in range(len(words)):
        bits = words[offset]
        words[offset] = bits | bit_count << 32
        prefix = prefixes[offset] if len(prefixes) else offset
        while bits:
            if bit_count < len(child_prefixes):
                child_prefixes[bit_count] = prefix << 5 | count_bits((bits & -bits) - 1)
            bits &= bits - 1
            bit_count += 1
    return bit_count


def _build_trie(keys: np.ndarray, tiers: Tiers, table: np.ndarray, unique_keys: np.ndarray) -> int:
    """Fill `table` and `unique_keys`, and return the required capacity."""
    top_word_count, depth, capacity = tiers
    words = table[:top_word_count]
    prefixes = np.empty(0, np.int64)
    required_capacity = 0
    for tier in range(depth):
        words.fill(0)
        _set_tier_bits(keys, tiers, tier, table)
        child_prefixes = unique_keys if tier == depth - 1 else np.empty(capacity, np.int64)
        bit_count = _rank_tier_bits(words, prefixes, child_prefixes)
        required_capacity = max(required_capacity, bit_count)
        words = table[top_word_count + tier * capacity :][: min(bit_count, capacity)]
        prefixes = child_prefixes
    unique_keys[bit_count:] = -1
    return required_capacity


@jit(parallel=True)
def _find_row_indices(keys: np.ndarray, tiers: Tiers, table: np.ndarray, inverse_indices: np.ndarray) -> None:
    for i in prange(len(inverse_indices)):
        inverse_indices[i] = find_row_index(table, tiers, keys[i]) if keys[i] >= 0 else -1


def find_unique_keys(
    keys: np.ndarray, top_word_count: int, depth: int, capacity: int, return_inverse: bool, *outputs: np.ndarray
) -> None:
    """Build the trie of `keys`. `outputs` are the table, the unique keys, the required capacity and the inverse
    indices.
    """
    table, unique_keys, count, inverse_indices = outputs
    count[...] = _build_trie(keys, (top_word_count, depth, capacity), table, unique_keys)
    if return_inverse:
        _find_row_indices(keys, (top_word_count, depth, capacity), table, inverse_indices)
