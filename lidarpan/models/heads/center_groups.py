"""CenterPoint's head as published: each group of classes has its own heatmaps, box branches and NMS."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.models.heads import detection
from lidarpan.models.heads.center_targets import (
    assign_heatmap_targets,
    assign_regression_cells,
    compute_gaussian_focal_loss,
)
from lidarpan.models.heads.detection import (
    CODE_WEIGHTS,
    CenterRange,
    CodeWeights,
    label_block_channels,
    set_head_norm_eps,
)
from lidarpan.models.heads.suppression import NmsConfig, SuppressingHead
from lidarpan.models.layers import BranchConv2d, build_conv_block, flatten_bev
from lidarpan.models.parts import (
    AxisLabels,
    BuildContext,
    Features,
    FeatureSpecs,
    Fraction,
    Width,
    label_output_channels,
)
from lidarpan.structures.batch import BoxBatch
from lidarpan.structures.taxonomy import normalize_class_name
from lidarpan_ops.registry import uses_triton
from lidarpan_ops.scatter import take_rows

MAX_BRANCH_CHANNELS = max(detection.BRANCH_CHANNELS.values())
PATCH_COST = 25
"""Approximate cost of the box branches on one candidate's patch, in cells of the dense map."""


class CenterGroupsSettings(Settings):
    groups: tuple[tuple[str, ...], ...] = (
        ("truck", "construction_vehicle"),
        ("bus", "trailer"),
        ("motorcycle", "bicycle"),
        ("pedestrian", "traffic_cone"),
    )
    """Classes that share branches and NMS, if present in the data. Every other class forms its own group."""
    width: Width = 64
    regression_radius: int = Field(0, ge=0, le=3)
    """Radius in cells around a center that also regresses the box. 1 converges faster on little data."""
    heat_weight: NonNegativeFloat = 1.0
    box_weight: NonNegativeFloat = 0.25
    code_weights: CodeWeights = CODE_WEIGHTS
    """Loss weights of x, y, z, the three sizes, the yaw's cosine and sine, and the velocity along x and y."""
    min_score: Fraction = 0.1
    max_candidates: PositiveInt | None = None
    """An optional limit on the candidates for each group's NMS. Inference warns when a scan exceeds it."""
    nms_iou: Fraction = 0.2
    max_boxes: PositiveInt | None = None
    """Maximum boxes for each group after NMS."""
    centre_range: CenterRange | None = None
    """Boxes whose centers are outside this range are discarded."""

    @field_validator("groups")
    @classmethod
    def _check_groups(cls, groups: tuple[tuple[str, ...], ...]) -> tuple[tuple[str, ...], ...]:
        names = [normalize_class_name(name) for group in groups for name in group]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"'{repeated[0]}' is listed twice. Put each class in one group.")
        return groups


def _group_classes(classes: Sequence[str], groups: Sequence[Sequence[str]]) -> list[list[str]]:
    """Partition `classes` by `groups`, in that order, so that channel labels are the same for any dataset."""
    group_index_by_name = {
        normalize_class_name(name): group_index for group_index, group in enumerate(groups) for name in group
    }
    members: dict[int | str, list[str]] = {}
    for name in classes:
        members.setdefault(group_index_by_name.get(normalize_class_name(name), name), []).append(name)
    order_by_name = {name: index for index, name in enumerate(group_index_by_name)}
    return [
        sorted(group, key=lambda name: order_by_name.get(normalize_class_name(name), 0)) for group in members.values()
    ]


def _build_branches(width: int, branch_count: int, out_channels: int) -> nn.Sequential:
    """Build `branch_count` two-layer branches as one wide convolution followed by one grouped convolution."""
    output_conv = BranchConv2d(branch_count * width, branch_count * out_channels, 3, padding=1, groups=branch_count)
    return nn.Sequential(set_head_norm_eps(build_conv_block(width, branch_count * width)), output_conv)


class GroupOutputs(NamedTuple):
    shared_features: Tensor
    """(B, C, H, W) input of the box branches, which are evaluated only at the required cells."""
    heatmap_logits: Tensor
    """(B, cells, groups × largest group size) logits."""
    box_maps: Tensor | None
    """Dense output of the box branches. Set only in training, when BatchNorm needs the whole map's statistics."""


class CenterGroupsHead(SuppressingHead):
    settings_class = CenterGroupsSettings
    required_labels = frozenset({"boxes"})
    required_features = frozenset({"bev"})
    padding_safe = True
    static_training = True
    uses_side_stream = True
    heat: Any
    box: Any
    labels: Tensor
    slots: Tensor
    channels: Tensor
    code_weights: Tensor

    def __init__(self, settings: CenterGroupsSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        classes = build_context.taxonomy.box_classes
        width = settings.width
        self.groups = _group_classes(classes, settings.groups)
        self.nms_config = NmsConfig(settings.nms_iou, self.groups, settings.max_boxes)
        self.branch_channels, self.max_group_size = (
            detection.get_branch_channels(build_context.label_types),
            max(map(len, self.groups)),
        )
        self.shared = set_head_norm_eps(build_conv_block(input_specs["bev"].channels, width))
        self.heat = _build_branches(width, len(self.groups), self.max_group_size)
        self.box = _build_branches(width, len(self.groups) * len(self.branch_channels), MAX_BRANCH_CHANNELS)
        self.heat[1].bias.data.fill_(detection.compute_logit(0.02))

        labels = [[*map(classes.index, group), *[-1] * (self.max_group_size - len(group))] for group in self.groups]
        flat_labels = [label for group in labels for label in group]
        channels = [
            MAX_BRANCH_CHANNELS * branch + channel
            for branch, channel_count in enumerate(self.branch_channels.values())
            for channel in range(channel_count)
        ]
        slots = [flat_labels.index(label) for label in range(len(classes))]
        constants = {"labels": labels, "slots": slots, "channels": channels, "code_weights": settings.code_weights}
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def get_class_axis_labels(self) -> dict[str, AxisLabels]:
        """Return the axis labels, in which each group is named after its first class."""
        hidden_channels = range(self.settings.width)
        group_names = [group[0] for group in self.groups]
        heatmap_names = [
            group[channel] if channel < len(group) else f"(unused)/{group[0]}/{channel}"
            for group in self.groups
            for channel in range(self.max_group_size)
        ]
        branch_names = [f"{branch}/{group_name}" for group_name in group_names for branch in self.branch_channels]
        return {
            **label_block_channels(
                "heat.0", [f"{group_name}/{channel}" for group_name in group_names for channel in hidden_channels]
            ),
            **label_output_channels("heat.1", heatmap_names),
            **label_block_channels(
                "box.0", [f"{branch}/{channel}" for branch in branch_names for channel in hidden_channels]
            ),
            **label_output_channels(
                "box.1", [f"{branch}/{channel}" for branch in branch_names for channel in range(MAX_BRANCH_CHANNELS)]
            ),
        }

    def forward(self, features: Features) -> GroupOutputs:
        shared = self.shared(features.bev)
        norm = self.box[0].norm
        box = self.box(shared) if norm is not None and norm.training else None
        return GroupOutputs(shared, flatten_bev(self.heat(shared)).float(), box)

    def predict_box_codes(self, outputs: GroupOutputs, cell_indices: Tensor) -> Tensor:
        """Return each group's (B, groups, K, 8 or 10) box codes from `outputs`, at (B, groups, K) `cell_indices`."""
        candidate_count = cell_indices.shape[2]
        is_dynamic = isinstance(candidate_count, torch.SymInt)  # in an exported graph, which cannot branch on it
        if outputs.box_maps is None and (is_dynamic or candidate_count * PATCH_COST <= self.bev_grid.cell_count):
            gathered = self._run_branches_on_patches(outputs.shared_features, cell_indices.mT)
        else:
            dense = self.box(outputs.shared_features) if outputs.box_maps is None else outputs.box_maps
            dense = flatten_bev(dense).unflatten(2, (len(self.groups), -1))
            gathered = dense.gather(1, cell_indices.mT[..., None].expand(-1, -1, -1, dense.shape[3]))
        return gathered.transpose(1, 2)[..., self.channels].float()

    def _run_branches_on_patches(self, shared_features: Tensor, cell_indices: Tensor) -> Tensor:
        """Evaluate the box branches only on the 5×5 receptive field of each of (B, K, groups) `cell_indices`."""
        (hidden_block, output_conv) = self.box
        (batch_size, candidate_count, group_count) = cell_indices.shape
        bev_grid = self.bev_grid
        offsets = torch.arange(-2, 3, device=cell_indices.device)
        offsets = torch.stack(torch.meshgrid(offsets, offsets, indexing="xy"), 2)[:, :, None]
        patch_indices = bev_grid.ravel_coordinates(
            bev_grid.unravel_indices(cell_indices)[:, :, None, None] + offsets + 0.5
        )
        batch_offsets = bev_grid.cell_count * torch.arange(batch_size, device=cell_indices.device).view(-1, 1, 1, 1, 1)
        cell_features = flatten_bev(shared_features).flatten(0, 1)
        flat_indices = (patch_indices + batch_offsets).where(patch_indices >= 0, -1)
        if hidden_block.norm is None and uses_triton(cell_features):
            return self._multiply_patches(cell_features, flat_indices.flatten(0, 1)).unflatten(0, (batch_size, -1))
        patches = take_rows(cell_features, flat_indices.flatten())
        x = patches.view(batch_size * candidate_count, 5, 5, -1).permute(0, 3, 1, 2)
        x = hidden_block.apply_norm(
            nn.functional.conv2d(x, hidden_block.layer.weight, hidden_block.layer.bias, groups=group_count), relu=True
        )
        # Reproduce the output layer's zero padding at the border of the map.
        x = x.permute(0, 2, 3, 1).unflatten(3, (group_count, -1)) * (
            patch_indices.flatten(0, 1)[:, 1:4, 1:4, :, None] >= 0
        )
        x = nn.functional.conv2d(
            x.flatten(3).permute(0, 3, 1, 2), output_conv.weight, output_conv.bias, groups=output_conv.groups
        )
        return x.reshape(batch_size, candidate_count, group_count, -1)

    def _multiply_patches(self, cell_features: Tensor, patch_indices: Tensor) -> Tensor:
        """Return the (K, groups, channels) box branches at (K, 5, 5, groups) `patch_indices` of `cell_features`.

        They run as batched matrix products, as cuDNN launches several kernels for each group. The norm must be fused.
        """
        (hidden_block, output_conv) = self.box
        group_count = patch_indices.shape[3]
        width = cell_features.shape[1]
        window_indices = patch_indices.permute(3, 0, 1, 2).unfold(2, 3, 1).unfold(3, 3, 1)
        windows = take_rows(cell_features, window_indices.flatten()).view(group_count, -1, 9 * width)
        hidden_weight = hidden_block.layer.weight.permute(0, 2, 3, 1).reshape(group_count, -1, 9 * width)
        x = torch.baddbmm(hidden_block.layer.bias.view(group_count, 1, -1), windows, hidden_weight.mT).relu_()
        is_inside = window_indices[..., 1, 1].flatten(2) >= 0  # reproduces the output layer's zero padding
        x = x.view(*is_inside.shape, -1, width) * is_inside[..., None, None]
        output_weight = output_conv.weight.permute(0, 2, 3, 1).reshape(group_count, -1, MAX_BRANCH_CHANNELS, 9, width)
        return torch.einsum("gkpbw,gbopw->kgbo", x, output_weight).flatten(2) + output_conv.bias.view(group_count, -1)

    def loss(self, outputs: GroupOutputs, features: Features) -> dict[str, Tensor]:
        settings = self.settings
        boxes = features.batch.boxes
        group_count = len(self.groups)
        assert boxes is not None
        target, negative_mask = assign_heatmap_targets(features.batch, self.bev_grid, len(self.slots))
        class_losses = compute_gaussian_focal_loss(
            detection.clamp_heatmap_logits(outputs.heatmap_logits[..., self.slots]), target, negative_mask
        ).sum((0, 1))
        heatmap_losses, peak_counts = (
            torch.stack([class_losses, (target == 1).sum((0, 1))])[:, self.labels] * (self.labels >= 0)
        ).sum(2)

        # Each (sample, group) pair is treated as a separate batch element.
        group_indices = (self.slots[boxes.label] // self.max_group_size).where(boxes.valid, -1)
        group_mask = (
            group_indices[:, None] == torch.arange(group_count, device=group_indices.device)[:, None]
        ).flatten(0, 1)
        group_boxes = BoxBatch(
            boxes.geometry.repeat_interleave(group_count, 0), boxes.label.repeat_interleave(group_count, 0), group_mask
        )
        cell_indices = assign_regression_cells(group_boxes, self.bev_grid, settings.regression_radius).unflatten(
            0, (-1, group_count)
        )
        box_indices = (
            torch.arange(cell_indices.shape[2], device=cell_indices.device)[:, None].expand_as(cell_indices).flatten(1)
        )
        loss_mask = cell_indices.flatten(2) >= 0
        cell_indices = cell_indices.flatten(2).clamp(min=0)
        code = self.predict_box_codes(outputs, cell_indices).flatten(1, 2)
        error = detection.compute_box_code_loss(
            code, boxes, box_indices, cell_indices.flatten(1), self.bev_grid, self.code_weights
        )
        box_losses = error.view_as(loss_mask).where(loss_mask, 0).sum((0, 2)) / loss_mask.sum((0, 2)).clamp(min=1)
        return {
            "heat": settings.heat_weight * (heatmap_losses / peak_counts.clamp(min=1)).sum(),
            "box": settings.box_weight * box_losses.sum(),
        }

    def generate_candidates(self, outputs: GroupOutputs, features: Features) -> tuple[BoxBatch, Tensor]:
        settings = self.settings
        (batch_size, cell_count, _) = outputs.heatmap_logits.shape
        heatmaps = (outputs.heatmap_logits.sigmoid().mT * (self.labels.view(-1, 1) >= 0)).reshape(
            batch_size, len(self.groups), -1
        )
        score, index, is_truncated = detection.select_topk_candidates(
            heatmaps, settings.min_score, settings.max_candidates, features, self.training
        )
        cell_indices = index % cell_count
        label = self.labels.expand(batch_size, -1, -1).gather(2, index // cell_count).clamp(min=0)
        code = self.predict_box_codes(outputs, cell_indices)
        geometry = detection.decode_boxes(code, cell_indices, self.bev_grid)
        valid = (score > settings.min_score) & detection.is_center_in_range(geometry, settings.centre_range)
        return BoxBatch(
            *(values.flatten(1, 2) for values in (geometry, label, valid, code[..., 8:], score))
        ), is_truncated
