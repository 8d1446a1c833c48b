"""Multi-head attention between a short and a very long sequence, such as class queries and voxels.

The long sequence's projections are applied to the short one instead, using q · (W k) = (Wᵀ q) · k, so voxel features
are never projected to more channels.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from lidarpan_ops.scatter import take_rows
from lidarpan_ops.sparse import Level


class Attention(nn.Module):
    def __init__(self, query_width: int, source_width: int, head_count: int, head_width: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.scale = head_width**-0.5
        width = head_count * head_width
        self.query = nn.Linear(query_width, width, bias=False)
        self.key, self.value = (nn.Linear(source_width, width, bias=False) for _ in range(2))
        self.output = nn.Linear(width, query_width, bias=False)

    def _split_heads(self, tensor: Tensor, axis: int) -> Tensor:
        return tensor.unflatten(axis, (self.head_count, -1))

    def forward(self, queries: Tensor, sources: Tensor, source_mask: Tensor) -> Tensor:
        """Attend from a few (B, Q, C) `queries` to the finite (B, N, C) `sources` within (B, N) `source_mask`."""
        scaled_queries = self._split_heads(self.query(queries), 2) * self.scale
        logits = (
            torch.einsum("bqhd,hdc->bqhc", scaled_queries, self._split_heads(self.key.weight, 0)).flatten(1, 2)
            @ sources.mT
        )
        weights = logits.masked_fill_(~source_mask[:, None], torch.finfo(logits.dtype).min).softmax(2)
        attended = (weights @ sources).unflatten(1, (-1, self.head_count))
        return self.output(torch.einsum("bqhc,hdc->bqhd", attended, self._split_heads(self.value.weight, 0)).flatten(2))

    def attend_to_short_sequence(self, queries: Tensor, sources: Tensor) -> Tensor:
        """Attend from many (B, N, C) `queries` to all of a few (B, S, C) `sources`."""
        keys = self._split_heads(self.key(sources), 2) * self.scale
        values = self._split_heads(self.value(sources), 2)
        keys = torch.einsum("bshd,hdc->bhsc", keys, self._split_heads(self.query.weight, 0)).flatten(1, 2)
        values = torch.einsum("bshd,chd->bhsc", values, self._split_heads(self.output.weight, 1)).flatten(1, 2)
        return self._split_heads(keys @ queries.mT, 1).softmax(2).flatten(1, 2).mT @ values


@dataclass(frozen=True)
class PaddedVoxelLayout:
    """The voxels of a batch in a padded (B, max_length) layout, so that attention stays within each sample."""

    voxel_indices: Tensor
    """(B, max_length) voxel indices; -1 past a sample's end."""
    padded_indices: Tensor
    """(voxels,) flat indices into `voxel_indices`; -1 for padding."""

    @classmethod
    def from_level(cls, level: Level) -> Self:
        """Build the layout for the voxels of `level`."""
        batch_index = level.coordinates()[:, 0]
        device = level.keys.device
        counts = level.count_voxels_per_sample()
        max_length = level.get_max_sample_size()
        starts = counts.cumsum(0) - counts
        offsets = torch.arange(max_length, device=device)
        rank = torch.arange(level.voxel_count, device=device) - starts[batch_index]
        padded_indices = (batch_index * max_length + rank).where((batch_index >= 0) & (rank < max_length), -1)
        return cls((starts[:, None] + offsets).where(offsets < counts[:, None], -1), padded_indices)

    def pad_values(self, values: Tensor) -> Tensor:
        """Convert (voxels, C) `values` to (B, max_length, C), with zeros past each sample's end."""
        return take_rows(values, self.voxel_indices.flatten(), distinct=True).unflatten(0, self.voxel_indices.shape)

    def unpad_values(self, values: Tensor) -> Tensor:
        """Convert (B, max_length, C) `values` back to (voxels, C)."""
        return take_rows(values.flatten(0, 1), self.padded_indices, distinct=True)
