"""Initial class and center queries of the cross-task decoder, and their cross-attention sources."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from lidarpan.models.bev_grid import BevGrid
from lidarpan.models.layers import build_conv_block, flatten_bev
from lidarpan.models.losses import SegmentationLoss
from lidarpan.models.parts import Features
from lidarpan.models.task_interaction.attention import PaddedVoxelLayout
from lidarpan.structures import Taxonomy
from lidarpan_ops.scatter import take_rows

MIN_LOGIT = -4.6
"""A heatmap score of 0.01. Empty regions have many tied peaks, and the choice among them must not matter."""


@dataclass(frozen=True)
class TaskQueries:
    """One task's queries and their cross-attention sources."""

    values: Tensor
    """(B, K, C)."""
    valid: Tensor
    """(B, K)."""
    sources: Tensor
    """(B, N, C) for all of a sample's queries, or (B × K, N, C) for each."""
    source_mask: Tensor
    """Mask of the valid sources."""
    logits: Tensor
    """(B, cells, classes) logits that initialized the queries."""
    cell_indices: Tensor
    """(B, K) cell index of each center query or, for class queries, each point's (N,) row of `logits`."""


def _build_classifier(width: int, class_count: int, bias: float = 0.0) -> nn.Module:
    hidden_channels = -(-width // 2)
    output_conv = nn.Conv2d(hidden_channels, class_count, 1)
    assert output_conv.bias is not None
    nn.init.constant_(output_conv.bias, bias)
    return nn.Sequential(build_conv_block(width, hidden_channels), output_conv)


class ClassQueries(nn.Module):
    """One query per class, which attends to the voxels.

    It starts as the probability-weighted mean of occupied cells.
    """

    def __init__(self, taxonomy: Taxonomy, bev_grid: BevGrid, width: int, class_balance: float) -> None:
        super().__init__()
        self.bev_grid = bev_grid
        class_count = len(taxonomy.classes)
        self.classify = _build_classifier(width, class_count)
        self.embedding = nn.Parameter(torch.randn(class_count, width) / 2)
        self.criterion = SegmentationLoss(taxonomy, class_balance)

    def forward(self, bev: Tensor, features: Features, voxel_layout: PaddedVoxelLayout) -> TaskQueries:
        logits = flatten_bev(self.classify(bev)).float()
        cell_indices = self.bev_grid.compute_batch_cell_indices(
            features.batch.points, features.batch.batch_index, clamp=True
        )
        # Empty cells are unsupervised, so their logits are excluded.
        occupied = logits.new_zeros(len(bev) * self.bev_grid.cell_count + 1).index_fill_(0, cell_indices + 1, 1)[1:]
        weights = logits.mT.softmax(1) * occupied.view(len(bev), 1, -1)
        values = (weights / weights.sum(2, keepdim=True).clamp(min=1e-6)) @ flatten_bev(bev) + self.embedding
        valid = values.new_ones(values.shape[:2], dtype=torch.bool)
        return TaskQueries(
            values,
            valid,
            voxel_layout.pad_values(features.voxel_features),
            voxel_layout.voxel_indices >= 0,
            logits,
            cell_indices,
        )


class CenterQueries(nn.Module):
    """One query per heatmap peak, which attends to windows around it. It starts as the BEV features at that peak."""

    steps: Tensor

    def __init__(self, taxonomy: Taxonomy, bev_grid: BevGrid, width: int, query_count: int, scale_count: int) -> None:
        super().__init__()
        self.bev_grid = bev_grid
        self.scale_count = scale_count
        self.query_count = min(query_count, bev_grid.cell_count)
        self.classify = _build_classifier(width, len(taxonomy.box_classes), bias=-4.0)
        self.position = nn.Linear(2, width)
        self.slots = nn.Parameter(torch.randn(9 * scale_count, width) / 2)
        self.register_buffer("steps", torch.cartesian_prod(*[torch.arange(-1, 2)] * 2), persistent=False)

    def gather_windows(self, bev: Tensor, cell_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B × K, 9 × scales, C) features of `bev` around (B, K) `cell_indices`, and their in-bounds mask."""
        window_features = []
        window_masks = []
        batch_index = torch.arange(len(bev), device=bev.device)[:, None, None]
        for scale in range(self.scale_count):
            bev = nn.functional.avg_pool2d(bev, 2, ceil_mode=True) if scale else bev
            bev_grid = replace(self.bev_grid, shape=(bev.shape[3], bev.shape[2]))
            index = bev_grid.ravel_coordinates(
                self.bev_grid.unravel_indices(cell_indices)[:, :, None] // 2**scale + self.steps
            )
            flat_indices = (batch_index * bev_grid.cell_count + index).where(index >= 0, -1).flatten()
            window_features.append(take_rows(flatten_bev(bev).flatten(0, 1), flat_indices).unflatten(0, (-1, 9)))
            window_masks.append(index.flatten(0, 1) >= 0)
        return torch.cat(window_features, 1), torch.cat(window_masks, 1)

    def forward(self, bev: Tensor) -> TaskQueries:
        logits = self.classify(bev).float()
        heatmap_logits = logits.detach()
        peaks = heatmap_logits.where(heatmap_logits == nn.functional.max_pool2d(heatmap_logits, 3, 1, 1), -torch.inf)
        peak_logits, cell_indices = peaks.amax(1).flatten(1).topk(self.query_count)
        windows, source_mask = self.gather_windows(bev, cell_indices)
        position_embedding = self.position(
            self.bev_grid.unravel_indices(cell_indices) * (4 / max(self.bev_grid.shape)) - 2
        )
        values = windows[:, 4].unflatten(0, cell_indices.shape) + position_embedding
        return TaskQueries(
            values, peak_logits > MIN_LOGIT, windows + self.slots, source_mask, flatten_bev(logits), cell_indices
        )
