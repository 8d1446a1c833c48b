"""The CenterPoint detection head, with a branch that predicts each box's IoU."""

from operator import not_
from typing import Any, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.errors import InputError
from lidarpan.models.heads.center_targets import assign_regression_cells, compute_heatmap_loss
from lidarpan.models.heads.detection import (
    align_yaw_targets,
    decode_boxes,
    encode_boxes,
    gather_features,
    label_block_channels,
    select_topk_candidates,
)
from lidarpan.models.heads.direction import DirectionClassifier
from lidarpan.models.heads.suppression import NmsConfig, SuppressingHead
from lidarpan.models.layers import BranchConv2d, build_conv_block, flatten_bev
from lidarpan.models.losses import masked_mean
from lidarpan.models.outputs import BOXES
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
from lidarpan_ops.boxes import iou_3d

BranchOutputs = dict[str, Tensor]
"""Each output's (B, cells, channels) map."""
AMBIGUOUS_TARGET_WEIGHT = 0.2
"""Loss weight of velocity, and of yaw when it only selects the axis direction. Both are often ambiguous."""


class CenterSettings(Settings):
    width: Width = 64
    separate_branches: bool = True
    """Whether each output has its own hidden layer, as in the paper. Sharing one is much cheaper."""
    yaw_axis: bool = False
    """Also regress twice the yaw, so that the box axis is correct even when front and back are ambiguous."""
    direction_weight: NonNegativeFloat = 0.0
    """Weight of a logistic loss on which end of the axis is the front. It needs `yaw_axis`.

    It replaces the L1 loss on the yaw vector, whose optimum for an ambiguous box is the more frequent direction. Above
    0, test-time augmentation also votes on the direction.
    """
    direction_classifier: bool = Field(False, exclude_if=not_)
    """Whether a PointNet on the points inside each box corrects its direction after NMS."""
    regression_radius: int = Field(0, ge=0, le=3)
    """Radius in cells around a center that also regresses the box. 1 converges faster on little data."""
    box_weight: NonNegativeFloat = 2.0
    iou_weight: NonNegativeFloat = 1.0
    iou_power: Fraction = 0.5
    """A box's score is heatmap^(1 - iou_power) × IoU^iou_power."""
    score_powers: dict[str, PositiveFloat] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Score exponent by class name, which calibrates the classes to a single threshold."""
    min_heat: Fraction = 0.1
    max_candidates: PositiveInt | None = None
    """An optional limit on the cells that enter NMS. Inference warns when a scan exceeds it."""
    nms_iou: Fraction = 0.1

    @model_validator(mode="after")
    def _check_direction_weight(self) -> Self:
        if self.direction_weight and not self.yaw_axis:
            raise ValueError(f"'direction_weight' is {self.direction_weight:g}, which needs 'yaw_axis: true'.")
        return self


class CenterHead(SuppressingHead):
    settings_class = CenterSettings
    required_labels = frozenset({"boxes"})
    required_features = frozenset({"bev"})
    padding_safe = True
    static_training = True
    uses_side_stream = True
    static_loss = True
    powers: Tensor

    def __init__(self, settings: CenterSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.votes_direction = settings.direction_weight > 0 or settings.direction_classifier
        self.direction_classifier = DirectionClassifier() if settings.direction_classifier else None
        self.static_loss = not settings.direction_classifier
        self.static_training = self.static_loss
        self.nms_config = NmsConfig(settings.nms_iou, [build_context.taxonomy.box_classes])
        self.class_count = len(build_context.taxonomy.box_classes)
        class_names = build_context.taxonomy.box_classes
        if unknown_names := settings.score_powers.keys() - class_names:
            raise InputError(
                f"score_powers: '{min(unknown_names)}' is not a box class. Choose from: {', '.join(class_names)}."
            )
        powers = torch.tensor([settings.score_powers.get(name, 1.0) for name in class_names])
        self.register_buffer("powers", powers, persistent=False)
        branch_channels = {"heat": self.class_count, "offset": 2, "z": 1, "size": 3, "yaw": 2, "iou": 1}
        branch_channels |= {"axis": 2} if settings.yaw_axis else {}
        branch_channels |= {"velocity": 2} if "velocity" in build_context.label_types else {}

        # Separate branches run as one grouped convolution, whose groups must all be as wide as the widest.
        group_count = len(branch_channels) if settings.separate_branches else 1
        self.channel_slices = {}
        total_channels = 0
        for name, size in branch_channels.items():
            self.channel_slices[name] = slice(total_channels, total_channels + size)
            total_channels += max(branch_channels.values()) if settings.separate_branches else size
        hidden_channels = settings.width * group_count
        output_conv = BranchConv2d(hidden_channels, total_channels, 3, padding=1, groups=group_count)
        assert output_conv.bias is not None
        output_conv.bias.data[self.channel_slices["heat"]] = -4.0
        self.layers = nn.Sequential(
            build_conv_block(input_specs["bev"].channels, settings.width),
            build_conv_block(settings.width, hidden_channels),
            output_conv,
        )

    def get_class_axis_labels(self) -> dict[str, AxisLabels]:
        layer: Any = self.layers[2]
        names = [f"(unused)/{channel}" for channel in range(layer.out_channels)]
        for name, channel_slice in self.channel_slices.items():
            suffixes = (
                self.build_context.taxonomy.box_classes
                if name == "heat"
                else range(channel_slice.stop - channel_slice.start)
            )
            names[channel_slice] = [f"{name}/{suffix}" for suffix in suffixes]
        axis_labels = label_output_channels("layers.2", names)
        if layer.groups > 1:  # the velocity branch exists only if the data has velocity labels
            axis_labels |= label_block_channels(
                "layers.1",
                [
                    f"{name}/{channel_index}"
                    for name in self.channel_slices
                    for channel_index in range(self.settings.width)
                ],
            )
        return axis_labels

    def forward(self, features: Features) -> Tensor:
        return flatten_bev(self.layers(features.bev)).float()

    def _gather_branches(self, outputs: Tensor, cell_indices: Tensor) -> BranchOutputs:
        gathered = gather_features(outputs, cell_indices)
        return {name: gathered[..., channel_slice] for name, channel_slice in self.channel_slices.items()}

    def _encode_targets(self, geometry: Tensor, cell_indices: Tensor) -> BranchOutputs:
        offset, z, size, yaw = encode_boxes(geometry, cell_indices, self.bev_grid).split([2, 1, 3, 2], -1)
        double_yaw = 2 * geometry[..., 6:]
        return {
            "offset": offset,
            "z": z,
            "size": size,
            "yaw": yaw,
            "axis": torch.cat([double_yaw.cos(), double_yaw.sin()], -1),
        }

    def _decode_geometry(self, branches: BranchOutputs, cell_indices: Tensor) -> Tensor:
        cos, sin = branches["yaw"].split(1, -1)
        if "axis" in branches:
            axis = branches["axis"][..., 1:].atan2(branches["axis"][..., :1]) / 2
            sign = torch.where(axis.cos() * cos + axis.sin() * sin < 0, -1, 1)
            cos = axis.cos() * sign
            sin = axis.sin() * sign
        return decode_boxes(
            torch.cat([branches["offset"], branches["z"], branches["size"], cos, sin], -1), cell_indices, self.bev_grid
        )

    def loss(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        boxes = features.batch.boxes
        assert boxes is not None and boxes.velocity is not None
        cell_indices = assign_regression_cells(boxes, self.bev_grid, self.settings.regression_radius)
        has_direction = boxes.valid if boxes.has_direction is None else boxes.has_direction
        geometry, velocity, has_direction = (
            values.repeat_interleave(cell_indices.shape[2], 1)
            for values in (boxes.geometry, boxes.velocity, has_direction)
        )
        loss_mask = cell_indices.flatten(1) >= 0
        cell_indices = cell_indices.flatten(1).clamp(min=0)
        branches = self._gather_branches(outputs, cell_indices)
        targets = self._encode_targets(geometry, cell_indices)
        residuals = {name: branches[name] - targets[name] for name in targets if name in branches}
        direction_terms = {}
        if self.settings.direction_weight:
            del residuals["yaw"]
            logits = (branches["yaw"] * targets["yaw"]).sum(2)
            direction_loss = masked_mean(nn.functional.softplus(-logits), loss_mask & has_direction)
            direction_terms["direction"] = self.settings.direction_weight * direction_loss
        elif "axis" in branches:
            residuals["yaw"] = AMBIGUOUS_TARGET_WEIGHT * residuals["yaw"] * has_direction[..., None]
        else:
            residuals["yaw"] = branches["yaw"] - align_yaw_targets(targets["yaw"], branches["yaw"], has_direction)
        if self.direction_classifier is not None:
            direction_terms["point_direction"] = self.direction_classifier.loss(features.batch)
        error = torch.cat(list(residuals.values()), 2).abs().sum(2)
        if "velocity" in branches:
            velocity_error = (branches["velocity"] - velocity.nan_to_num()).abs() * velocity.isfinite()
            error = error + AMBIGUOUS_TARGET_WEIGHT * velocity_error.sum(2)
        iou = iou_3d(self._decode_geometry(branches, cell_indices), geometry, aligned=True)
        return {
            "heat": compute_heatmap_loss(outputs[..., self.channel_slices["heat"]], features.batch, self.bev_grid),
            "box": self.settings.box_weight * masked_mean(error, loss_mask),
            "iou": self.settings.iou_weight * masked_mean((branches["iou"][..., 0] - (2 * iou - 1)).abs(), loss_mask),
            **direction_terms,
        }

    def decode(self, outputs: Tensor, features: Features) -> dict[str, Any]:
        decoded = super().decode(outputs, features)
        if self.direction_classifier is not None and not self.training:
            decoded[BOXES.name] = self.direction_classifier(decoded[BOXES.name], features)
        return decoded

    def generate_candidates(self, outputs: Tensor, features: Features) -> tuple[BoxBatch, Tensor]:
        settings = self.settings
        logits, labels = outputs[..., self.channel_slices["heat"]].max(2)
        heatmap_scores, cell_indices, is_truncated = select_topk_candidates(
            logits.sigmoid(), settings.min_heat, settings.max_candidates, features, self.training
        )
        branches = self._gather_branches(outputs, cell_indices)
        geometry = self._decode_geometry(branches, cell_indices)
        iou = (branches["iou"][..., 0].clamp(-1, 1) + 1) / 2
        label = labels.gather(1, cell_indices)
        valid = heatmap_scores > settings.min_heat
        score = (heatmap_scores ** (1 - settings.iou_power) * iou**settings.iou_power) ** self.powers[label]
        return BoxBatch(geometry, label, valid, branches.get("velocity"), score), is_truncated
