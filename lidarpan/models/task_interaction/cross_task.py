"""LiDARFormer's cross-task decoder, in which class queries and object center queries attend to each other.

The refined center queries are added to the BEV map at their cells, so that any detection head can follow.
"""

from dataclasses import dataclass, replace

import torch
from pydantic import Field
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.errors import InputError
from lidarpan.models.heads.center_targets import compute_heatmap_loss
from lidarpan.models.layers import build_conv_block, build_feed_forward, flatten_bev
from lidarpan.models.parts import (
    AxisLabels,
    BuildContext,
    Depth,
    Exchange,
    Features,
    FeatureSpec,
    FeatureSpecs,
    Fraction,
    HeadRequirements,
    Width,
    label_output_channels,
)
from lidarpan.models.task_interaction.attention import Attention, PaddedVoxelLayout
from lidarpan.models.task_interaction.queries import CenterQueries, ClassQueries, TaskQueries
from lidarpan_ops.sparse import Level


class CrossTaskSettings(Settings):
    layers: Depth = Field(3, ge=1)
    heads: int = Field(4, ge=1, le=64)
    head_width: Width = 32
    feed_forward: Width = 256
    centres: int = Field(500, ge=1, le=4096)
    """Number of heatmap peaks that become queries. A detection head can still find objects elsewhere."""
    scales: int = Field(3, ge=1, le=6)
    """Number of scales, each at half the previous resolution, at which a center attends to a 3×3 BEV window."""
    class_balance: Fraction = 0.0
    """Class balancing of the BEV segmentation that initializes the class queries, as in `point_semantic`."""

    @property
    def width(self) -> int:
        return self.heads * self.head_width


@dataclass(frozen=True)
class CrossTaskOutput:
    queries: dict[str, TaskQueries]
    """The refined queries under the keys "classes" and "centres", where the model has them."""
    voxel_layout: PaddedVoxelLayout | None
    classifiers: Tensor | None
    """(B, classes, C) the class queries, scaled and projected to the width of the voxel features."""


class DecoderLayer(nn.Module):
    """A pre-norm layer: self-attention over all queries, per-task cross-attention, then a feed-forward layer."""

    def __init__(self, settings: CrossTaskSettings, source_widths: dict[str, int]) -> None:
        super().__init__()
        width = settings.width
        head_shape = (settings.heads, settings.head_width)
        self.before_shared = nn.LayerNorm(width)
        self.before_own = nn.LayerNorm(width)
        self.shared = Attention(width, width, *head_shape)
        self.own = nn.ModuleDict(
            {task: Attention(width, source_width, *head_shape) for task, source_width in source_widths.items()}
        )
        self.feed_forward = build_feed_forward(width, settings.feed_forward)

    def forward(self, x: Tensor, task_queries: dict[str, TaskQueries]) -> Tensor:
        """Update (B, K, C) `x`, the concatenated query features of all `task_queries`."""
        normalized = self.before_shared(x)
        x = x + self.shared(normalized, normalized, torch.cat([queries.valid for queries in task_queries.values()], 1))
        chunks = self.before_own(x).split([queries.valid.shape[1] for queries in task_queries.values()], 1)
        attended = []
        for chunk, (task, queries) in zip(chunks, task_queries.items(), strict=True):
            grouped_queries = chunk.reshape(len(queries.sources), -1, chunk.shape[2])
            attended.append(self.own[task](grouped_queries, queries.sources, queries.source_mask).view_as(chunk))
        x = x + torch.cat(attended, 1)
        return x + self.feed_forward(x)


class CrossTaskDecoder(Exchange):
    """Has class queries if heads require voxel features and semantic labels, and center queries for box heads."""

    settings_class = CrossTaskSettings
    required_features = frozenset({"bev"})
    provided_features = frozenset({"class_queries"})
    padding_safe = True

    def __init__(
        self,
        settings: CrossTaskSettings,
        build_context: BuildContext,
        input_specs: FeatureSpecs,
        head_requirements: HeadRequirements,
    ) -> None:
        super().__init__(settings, build_context, input_specs, head_requirements)
        width = settings.width
        source_widths = {}
        self.classes = self.centres = None
        if "voxel" in head_requirements.features and "semantic" in head_requirements.labels:
            voxel_channels = input_specs["voxel"].channels
            self.classes = ClassQueries(build_context.taxonomy, self.bev_grid, width, settings.class_balance)
            source_widths["classes"] = voxel_channels
            self.to_voxels = Attention(voxel_channels, width, settings.heads, settings.head_width)
            self.to_classifiers = nn.Linear(width, 2 * voxel_channels)
            self.output_specs["voxel"] = replace(input_specs["voxel"], channels=2 * voxel_channels)
            self.output_specs["class_queries"] = FeatureSpec(2 * voxel_channels)
        if "boxes" in head_requirements.labels:
            self.centres = CenterQueries(
                build_context.taxonomy, self.bev_grid, width, settings.centres, settings.scales
            )
            source_widths["centres"] = width
            self.to_map = nn.Linear(width, input_specs["bev"].channels)
        if not source_widths:
            raise InputError(
                "model.exchange: cross_task needs a head that learns boxes or labels voxels. Set it to null."
            )
        self.embed = build_conv_block(input_specs["bev"].channels, width, 1)
        self.layers = nn.ModuleList(DecoderLayer(settings, source_widths) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(width)

    def get_class_axis_labels(self) -> dict[str, AxisLabels]:
        taxonomy = self.build_context.taxonomy
        axis_labels = dict[str, AxisLabels]()
        if self.classes:
            axis_labels |= label_output_channels("classes.classify.1", taxonomy.classes) | {
                "classes.embedding": AxisLabels(taxonomy.classes)
            }
        if self.centres:
            axis_labels |= label_output_channels("centres.classify.1", taxonomy.box_classes)
        return axis_labels

    def prepare_levels(self, level: Level) -> None:
        if self.classes:
            level.get_max_sample_size()

    def _refine_queries(self, task_queries: dict[str, TaskQueries]) -> dict[str, TaskQueries]:
        x = torch.cat([queries.values for queries in task_queries.values()], 1)
        for layer in self.layers:
            x = layer(x, task_queries)
        chunks = self.norm(x).split([queries.valid.shape[1] for queries in task_queries.values()], 1)
        return {
            task: replace(task_queries[task], values=chunk) for task, chunk in zip(task_queries, chunks, strict=True)
        }

    def forward(self, features: Features) -> Features:
        voxel_features = features.voxel_features
        bev = features.bev
        embedded = self.embed(features.bev)
        task_queries = {}
        voxel_layout = None
        classifiers = None
        if self.classes:
            voxel_layout = PaddedVoxelLayout.from_level(features.voxels.level)
            task_queries["classes"] = self.classes(embedded, features, voxel_layout)
        if self.centres:
            task_queries["centres"] = self.centres(embedded)
        task_queries = self._refine_queries(task_queries)

        if voxel_layout:
            attended = self.to_voxels.attend_to_short_sequence(
                task_queries["classes"].sources, task_queries["classes"].values
            )
            voxel_features = torch.cat([voxel_features, voxel_layout.unpad_values(attended)], 1)
            classifiers = self.to_classifiers(task_queries["classes"].values) * voxel_features.shape[1] ** -0.5
        if center_queries := task_queries.get("centres"):
            center_features = (self.to_map(center_queries.values) * center_queries.valid[:, :, None]).to(bev.dtype)
            flat_bev = flatten_bev(bev).scatter_add(
                1, center_queries.cell_indices[:, :, None].expand_as(center_features), center_features
            )
            bev = flat_bev.unflatten(1, bev.shape[2:]).permute(0, 3, 1, 2)
        return replace(
            features,
            voxel_features=voxel_features,
            bev=bev,
            exchange_output=CrossTaskOutput(task_queries, voxel_layout, classifiers),
        )

    def loss(self, features: Features) -> dict[str, Tensor]:
        batch = features.batch
        task_queries = features.exchange_output.queries
        terms = dict[str, Tensor]()
        if self.classes and batch.semantic is not None:
            terms |= self.classes.criterion(
                task_queries["classes"].logits.flatten(0, 1), task_queries["classes"].cell_indices, batch.semantic
            )
        if self.centres and batch.boxes is not None:
            terms["heat"] = compute_heatmap_loss(task_queries["centres"].logits, batch, self.bev_grid)
        return terms
