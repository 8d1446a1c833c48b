"""Unique keys without sorting, as some ONNX runtimes limit the size of TopK or take quadratic time for it."""

from typing import Any

import torch
from torch import Tensor

EXACT_CAPACITY = -1
"""The capacity that requests exactly one row for each unique key."""
RADIX = 32
"""The number of children of a trie node, as in `lidarpan_ops.keys`."""
_FLOAT32_INTEGER_LIMIT = 1 << 24
_MAX_QUOTIENT_ERROR = 512


def divide_indices(indices: Tensor, divisor: int, limit: int) -> tuple[Tensor, Tensor]:
    """Return the quotient and the remainder of `indices`, which are in [0, `limit`), by `divisor`.

    OpenVINO divides integers in float32. Where that can round, a second division of the small remainder corrects it.
    """
    quotient = indices // divisor
    if limit > _FLOAT32_INTEGER_LIMIT:
        quotient = quotient - _MAX_QUOTIENT_ERROR
        quotient = quotient + (indices - quotient * divisor) // divisor
    return quotient, indices - quotient * divisor


def split_digits(indices: Tensor, digit_count: int, limit: int) -> tuple[Tensor, list[Tensor]]:
    """Split `indices` in [0, `limit`) into a prefix and `digit_count` digits of base `RADIX`, the highest first."""
    digits: list[Tensor] = []
    for position in range(digit_count):
        indices, digit = divide_indices(indices, RADIX, limit // RADIX**position)
        digits.insert(0, digit)
    return indices, digits


def _rank_slots(slots: Tensor, valid_mask: Tensor, slot_count: int) -> tuple[Tensor, Tensor]:
    """Return the rank from 1 of each of (N,) `slots` among those in `valid_mask`, and the number of distinct ones.

    An invalid entry must have a lower slot than every valid one, and gets rank 0.
    """
    is_occupied = slots.new_zeros(slot_count, dtype=torch.int32).scatter(0, slots, valid_mask.int())
    ranks = is_occupied.cumsum(0, dtype=torch.int32)
    return ranks.index_select(0, slots).long(), ranks[-1]


def find_unique_keys(
    keys: Tensor, top_word_count: int, depth: int, capacity: int, return_inverse: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the table, the `capacity` ascending unique `keys`, the required capacity, and the inverse indices.

    The table is the unique keys themselves. Prefixes are ranked one digit at a time: first among `top_word_count`
    values, then `depth` times among `RADIX` children of each occupied prefix. `return_inverse` has no effect.
    """
    prefixes, digits = split_digits(keys.clamp(min=0), depth, top_word_count * RADIX**depth)
    valid_mask = keys >= 0
    slots = (prefixes + 1).where(valid_mask, 0)
    slot_count = top_word_count + 1
    counts = []
    for digit in (*digits, None):
        ranks, count = _rank_slots(slots, valid_mask, slot_count)
        counts.append(count)
        row_count: Any = capacity
        if capacity == EXACT_CAPACITY:
            row_count = count.item()
            torch._check(row_count >= 0)
        else:
            ranks = ranks.where(ranks <= capacity, 0)
            valid_mask = ranks > 0
        if digit is not None:
            slots = ranks * RADIX + digit
            slot_count = (row_count + 1) * RADIX
    unique_keys = keys.new_full((row_count + 1,), -1).scatter(0, ranks, keys)[1:]
    return unique_keys, unique_keys, torch.stack(counts).amax(0), (ranks - 1).int()
