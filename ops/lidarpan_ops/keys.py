"""A set of 64-bit keys with rank lookup in a few loads, built without hashing or sorting.

The table is a 32-way trie, whose levels are called tiers. The low half of a word has one bit for each existing child,
and the high half is the number of bits set in earlier words of its tier. The rank of a bit therefore takes one
popcount, and is the index of its word in the next tier; in the last tier it is the rank of the key. Only the first tier
is dense, at 2 MB or less, so memory scales with the number of keys and not with their range.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from lidarpan_ops.capacity import Capacities
from lidarpan_ops.registry import register_operator

MAX_TOP_WORDS = 1 << 18
MAX_KEY_LIMIT = 1 << 62


@register_operator("keys")
def _find_unique_keys(
    keys: Tensor, top_word_count: int, depth: int, capacity: int, return_inverse: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    table = keys.new_empty(top_word_count + (depth - 1) * capacity)
    inverse_indices = keys.new_empty(keys.shape[0] if return_inverse else 0, dtype=torch.int32)
    return table, keys.new_empty(capacity), keys.new_empty((), dtype=torch.int32), inverse_indices


@dataclass(frozen=True)
class KeySet:
    """Sorted unique keys, and the trie that maps a key to its row index."""

    keys: Tensor
    """(rows,) int64, ascending, then -1 in any padding rows."""
    table: Tensor
    tiers: list[int]
    """Word count of the first tier, number of tiers, and word count of each later tier."""

    @classmethod
    def from_keys(
        cls, keys: Tensor, key_limit: int, capacities: Capacities | None, *, estimated_count: int, return_inverse: bool
    ) -> tuple[Self, Tensor]:
        """Build the set of (N,) `keys`, which are in [0, `key_limit`) or -1 for none.

        Also returns each key's int32 row index if `return_inverse`. Without `capacities` there is exactly one row per
        unique key, which costs one host synchronization on a GPU. With them, the buffer size starts at
        `estimated_count`, or within `Capacities.run` at the exact count.
        """
        if key_limit > MAX_KEY_LIMIT:
            raise ValueError(f"a grid of {key_limit:.3g} cells exceeds the limit of 2^62; use larger voxels")
        top_word_count = (key_limit + 31) // 32
        depth = 1
        while top_word_count > MAX_TOP_WORDS:
            top_word_count = (top_word_count + 31) // 32
            depth = depth + 1
        capacity = min(keys.shape[0], key_limit)
        if capacities is not None:
            if capacities.is_next_buffer_measured():  # an overestimate would inflate every feature matrix and map
                estimated_count = int(_find_unique_keys(keys, top_word_count, depth, capacity, False)[2])
            capacity = capacities.reserve_buffer(estimated_count)
        table, unique_keys, count, inverse_indices = _find_unique_keys(
            keys, top_word_count, depth, capacity, return_inverse
        )
        if capacities is None:
            unique_keys = unique_keys[: int(count)].clone()
        else:
            capacities.required_counts.append(count)
        return cls(unique_keys, table, [top_word_count, depth, capacity]), inverse_indices
