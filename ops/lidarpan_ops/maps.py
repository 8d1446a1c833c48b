"""Kernel maps (spconv's indice pairs): the input row for each output row and kernel offset."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from operator import index
from typing import NamedTuple, SupportsIndex

import torch
from torch import Tensor

from lidarpan_ops.registry import register_operator, uses_triton
from lidarpan_ops.tiles import CPU_TILE_ROWS, GPU_MASK_ROWS, GPU_MAX_TILE_ROWS

Triple = tuple[int, int, int]
PairLists = tuple[Tensor, Tensor, Tensor]


def to_triple(value: SupportsIndex | Iterable[SupportsIndex]) -> Triple:
    """Convert `value`, one integer or one for each axis, to Python integers. Products of NumPy's would overflow."""
    x, y, z = map(index, value if isinstance(value, Iterable) else (value,) * 3)
    return x, y, z


class ConvGeometry(NamedTuple):
    """Kernel size, stride and padding along x, y and z, defined as in `torch.nn.Conv3d`."""

    kernel: Triple
    stride: Triple
    padding: Triple

    def compute_output_shape(self, shape: Triple) -> Triple:
        """Return the (x, y, z) size of the output grid for an input grid of `shape`."""
        x, y, z = (
            (shape[axis] + 2 * self.padding[axis] - self.kernel[axis]) // self.stride[axis] + 1 for axis in range(3)
        )
        if min(x, y, z) < 1:
            raise ValueError(f"a kernel of {self.kernel} with padding {self.padding} does not fit a grid of {shape}")
        return x, y, z

    def to_list(self) -> list[int]:
        """Return kernel, stride and padding as nine integers, the form that the operators take."""
        return [*self.kernel, *self.stride, *self.padding]


@dataclass(frozen=True, eq=False)
class KernelMap:
    """Input-output row pairs, with output rows split into tiles. The layout depends on the device.

    On a GPU, `sources` is (offsets, slots): the input row, or -1. `targets` is (slots,): the output row of each slot.
    `tiles` is (slots / GPU_MASK_ROWS, words): a bit mask of the offsets that those slots use, 32 to a word.

    On the CPU, `sources` and `targets` are (tiles, pairs): input rows, and output rows relative to the tile's first.
    Pairs are packed by offset, and `tiles` is (tiles, offsets + 1): the start index of each offset's pairs.
    """

    sources: Tensor
    targets: Tensor
    tiles: Tensor
    _cached_pair_lists: list[PairLists] = field(default_factory=list, repr=False)

    def count_pairs(self) -> int:
        """Return the number of (input row, output row) pairs."""
        return int((self.sources >= 0).sum() if uses_triton(self.tiles) else self.tiles[:, -1].sum())

    def list_pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (pairs,) int64 kernel offset, input row and output row of every pair, on any device.

        Synchronizes with the host.
        """
        if uses_triton(self.tiles):
            offsets, slots = (self.sources >= 0).nonzero(as_tuple=True)
            return offsets, self.sources[offsets, slots].long(), self.targets[slots].long()
        tiles, slots = (torch.arange(self.sources.shape[1]) < self.tiles[:, -1:]).nonzero(as_tuple=True)
        pair_counts = self.tiles.diff().long()
        offsets = torch.repeat_interleave(pair_counts.flatten()) % pair_counts.shape[1]
        return offsets, self.sources[tiles, slots].long(), tiles * CPU_TILE_ROWS + self.targets[tiles, slots]

    def get_pair_lists(self, *, cache: bool) -> PairLists:
        """Return the pair lists that the weight gradient iterates over. On the CPU, the map already has this layout.

        On a GPU they are (offsets, slots) input rows and output rows, with each offset's pairs first, and (offsets,)
        counts. They take twice the memory of the map, so set `cache` only if another layer will use them.
        """
        if not uses_triton(self.tiles):
            return self.sources, self.targets, self.tiles
        pair_lists = (
            self._cached_pair_lists[0] if self._cached_pair_lists else _build_pair_lists(self.sources, self.targets)
        )
        if cache and not torch.compiler.is_compiling():  # a traced backward pass must have no side effects
            self._cached_pair_lists[:] = [pair_lists]
        return pair_lists


@register_operator("maps")
def _build_pair_lists(sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return torch.empty_like(sources), torch.empty_like(sources), sources.new_empty(sources.shape[0])


@register_operator("maps")
def _compute_output_keys(
    keys: Tensor, shape: list[int], output_shape: list[int], window: list[int], limits: Tensor | None
) -> Tensor:
    """Allocate the keys of every output voxel whose window contains one of `keys`, with duplicates and -1 entries.

    Only the Triton kernel takes `limits`: (3,) exclusive bounds of the output coordinates, at most `output_shape`.
    """
    return keys.new_empty(keys.shape[0] * prod([-(-window[axis] // window[3 + axis]) for axis in range(3)]))


@register_operator("maps")
def _build_kernel_map(
    keys: Tensor,
    shape: list[int],
    source_table: Tensor,
    source_tiers: list[int],
    source_shape: list[int],
    window: list[int],
    transposed: bool,
    grouped: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """`window` is `ConvGeometry.to_list()`, optionally followed by the dilation along x, y and z."""
    offset_count = prod(window[:3])
    if uses_triton(keys):
        slot_count = (keys.shape[0] + GPU_MAX_TILE_ROWS - 1) // GPU_MAX_TILE_ROWS * GPU_MAX_TILE_ROWS
        sources = keys.new_empty(offset_count, slot_count, dtype=torch.int32)
        offset_masks = keys.new_empty(slot_count // GPU_MASK_ROWS, (offset_count + 31) // 32)
        return sources, sources.new_empty(slot_count), offset_masks
    tiles = keys.new_empty((keys.shape[0] + CPU_TILE_ROWS - 1) // CPU_TILE_ROWS, offset_count + 1, dtype=torch.int32)
    pairs_shape = (tiles.shape[0], offset_count * CPU_TILE_ROWS)
    return tiles.new_empty(pairs_shape), tiles.new_empty(pairs_shape, dtype=torch.int16), tiles
