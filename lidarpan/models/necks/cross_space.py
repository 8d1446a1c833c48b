"""LiDARFormer's cross-space transformer: Global Context Pooling with deformable attention before and after it.

Each occupied voxel predicts sampling locations in every height slice and takes a weighted sum of the samples. In the
sparse-to-dense direction the slices hold voxel features. In the dense-to-sparse direction they come from the BEV map.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import Field
from torch import Tensor, nn

from lidarpan.errors import InputError
from lidarpan.models.layers import build_conv_block, build_feed_forward, flatten_bev
from lidarpan.models.necks.context import GlobalContextPooling, GlobalContextSettings
from lidarpan.models.parts import BuildContext, Depth, FeatureSpecs, Width
from lidarpan_ops.scatter import place_rows
from lidarpan_ops.sparse import Level, SparseTensor


class CrossSpaceSettings(GlobalContextSettings):
    blocks: Depth = Field(2, ge=1)
    """Deformable attention blocks in each direction."""
    heads: int = Field(4, ge=1, le=64)
    head_width: Width = 32
    samples: int = Field(4, ge=1, le=64)
    """Sampling locations per head in each height slice."""
    feed_forward: Width = 256


@dataclass(frozen=True)
class HeightSlices:
    """A feature grid that is accessed through an index table, so that a sparse grid is never densified."""

    values: Tensor
    """(rows, C) float32."""
    index_table: Tensor
    """(B, 1 + y + 2, 1 + x + 2, z) int32 one-based rows of `values`, 0 if empty. Padding avoids bounds checks."""

    @classmethod
    def from_values(cls, values: Tensor, level: Level, *, dense: bool) -> Self:
        """Index `values`, which has a row per occupied cell of `level` or, if `dense`, per cell in key order."""
        x, y, z = level.shape
        index_table = torch.arange(1, len(values) + 1, dtype=torch.int32, device=values.device)
        if not dense:
            index_table = place_rows(index_table[:, None], level.keys, level.batch_size * y * x * z)
        index_table = nn.functional.pad(index_table.view(level.batch_size, y, x, z), (0, 0, 1, 2, 1, 2))
        return cls(values.float(), index_table)

    def sample_bilinear(self, batch_index: Tensor, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """Return (N, C) weighted sums of bilinear samples. Each head samples its own group of channels.

        `batch_index` is (N,). `x`, `y` and `weights` are (N, heads, samples, z). Cell centers are at integer `x` and
        `y`.
        """
        (_, row_count, column_count, z_size) = self.index_table.shape
        head_count = weights.shape[1]
        x = (x + 1).nan_to_num().clamp(0, column_count - 2)
        y = (y + 1).nan_to_num().clamp(0, row_count - 2)
        base_indices = (batch_index.int()[:, None, None, None] * row_count + y.int()) * column_count + x.int()
        base_indices = base_indices * z_size + torch.arange(z_size, dtype=torch.int32, device=x.device)
        corner_indices = torch.stack(
            [base_indices + offset * z_size for offset in (0, 1, column_count, column_count + 1)], 2
        )
        value_indices = (
            self.index_table.flatten().index_select(0, corner_indices.flatten()).view_as(corner_indices).flatten(2)
        )
        index = (value_indices - 1).clamp_(min=0) * head_count + torch.arange(
            head_count, dtype=torch.int32, device=x.device
        )[:, None]

        x_fraction = x.frac()
        y1_weights = weights * y.frac()
        y0_weights = weights - y1_weights
        y0_x1_weights = y0_weights * x_fraction
        y1_x1_weights = y1_weights * x_fraction
        corner_weights = torch.stack(
            [y0_weights - y0_x1_weights, y0_x1_weights, y1_weights - y1_x1_weights, y1_x1_weights], 2
        ).flatten(2) * (value_indices > 0)
        # One fused gather and sum. Sampling first would hold every sample of every voxel in memory.
        width = self.values.shape[1]
        weighted_sums = nn.functional.embedding_bag(
            index.flatten(0, 1),
            self.values.view(-1, width // head_count),
            mode="sum",
            per_sample_weights=corner_weights.flatten(0, 1),
        )
        return weighted_sums.view(-1, width)


class DeformableBlock(nn.Module):
    """Pre-norm deformable attention from voxels into slices, then a feed-forward layer."""

    def __init__(self, settings: CrossSpaceSettings, width: int, z_size: int) -> None:
        super().__init__()
        self.layout = settings.heads, settings.samples, z_size
        self.norm = nn.LayerNorm(width)
        self.height = nn.Embedding(z_size, width)
        self.aim = nn.Linear(width, 3 * math.prod(self.layout))
        self.output = nn.Linear(settings.heads * settings.head_width, width)
        self.feed_forward = build_feed_forward(width, settings.feed_forward)
        # Each head initially samples along its own direction, one cell farther with each sample.
        angle = torch.arange(settings.heads)[:, None, None] * (math.tau / settings.heads)
        radius = (torch.arange(settings.samples)[:, None] + 0.5).expand(-1, z_size)
        x = angle.cos() * radius
        y = angle.sin() * radius
        self.aim.bias.data = torch.stack([x, y, torch.zeros_like(x)]).flatten()
        nn.init.zeros_(self.aim.weight)
        nn.init.zeros_(self.height.weight)

    def forward(self, x: SparseTensor, slices: HeightSlices) -> SparseTensor:
        batch_index, column, row, z_index = x.level.coordinates().unbind(1)
        sampling_parameters = self.aim(self.norm(x.features) + self.height(z_index)).float()
        offset_x, offset_y, logits = sampling_parameters.unflatten(1, (3, *self.layout)).unbind(1)
        weights = logits.flatten(2).softmax(2).view_as(logits)
        sampling_xy = column[:, None, None, None] + offset_x, row[:, None, None, None] + offset_y
        features = x.features + self.output(slices.sample_bilinear(batch_index.clamp(min=0), *sampling_xy, weights))
        return x.replace_features(features + self.feed_forward(features))


class CrossSpaceTransformer(GlobalContextPooling):
    settings_class = CrossSpaceSettings  # type: ignore[assignment]
    padding_safe = True

    def __init__(self, settings: CrossSpaceSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        width = input_specs.stages[-1].channels
        if not width:
            raise InputError("model.neck: 'cross_space' attends to voxels, but model.encoder is null. Use bev_pyramid.")
        z_size = input_specs.stages[-1].shape[2]
        blocks = range(settings.blocks)
        self.slice_width = settings.heads * settings.head_width
        self.to_dense = nn.ModuleList(DeformableBlock(settings, width, z_size) for _ in blocks)
        self.voxel_values = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, self.slice_width)) for _ in blocks
        )

    def build_context_layers(self) -> None:
        super().build_context_layers()
        input_spec = self.input_specs.stages[-1]
        z_size = input_spec.shape[2]
        self.to_sparse = nn.ModuleList(
            DeformableBlock(self.settings, input_spec.channels, z_size) for _ in range(self.settings.blocks)
        )
        # Reducing the channels first more than halves the cost of projecting the map to slices.
        reduction_block = build_conv_block(self.output_specs["bev"].channels, self.slice_width, 1)
        self.map_values = nn.Sequential(
            reduction_block, build_conv_block(self.slice_width, z_size * self.slice_width, 1)
        )

    def forward(self, x: SparseTensor, camera_bev: Tensor | None = None) -> tuple[Tensor, SparseTensor]:
        for block, value_projection in zip(self.to_dense, self.voxel_values, strict=True):
            x = block(x, HeightSlices.from_values(value_projection(x.features), x.level, dense=False))
        bev, x = super().forward(x, camera_bev)
        if self.unfold is not None:
            slices = HeightSlices.from_values(
                flatten_bev(self.map_values(bev)).reshape(-1, self.slice_width), x.level, dense=True
            )
            for block in self.to_sparse:
                x = block(x, slices)
        return bev, x
