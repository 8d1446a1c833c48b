"""The anchor head of SECOND and PointPillars."""

import math

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.models.heads import detection
from lidarpan.models.heads.anchor_shapes import FALLBACK_ANCHOR, Anchor, get_default_anchor
from lidarpan.models.heads.anchor_targets import HEADING_COUNT, HEADING_STEP, AnchorGenerator
from lidarpan.models.heads.center_targets import assign_heatmap_targets
from lidarpan.models.heads.detection import compute_focal_loss, gather_features
from lidarpan.models.heads.suppression import NmsConfig, SuppressingHead
from lidarpan.models.layers import flatten_bev
from lidarpan.models.parts import (
    AxisLabels,
    BuildContext,
    Features,
    FeatureSpecs,
    Fraction,
    label_output_channels,
)
from lidarpan.structures.batch import BoxBatch
from lidarpan.structures.taxonomy import normalize_class_name
from lidarpan.utils.logging import log_once
from lidarpan_ops.decoding import can_fuse, decode_anchor_boxes

RESIDUALS = ("x", "y", "z", "length", "width", "height", "yaw")
DIRECTIONS = ("front", "back")
DIRECTION_OFFSET = 0.78539
"""The yaw in radians of the boundary between the two direction bins. Few objects have this heading."""
SMOOTH_L1_BETA = 1 / 9
VELOCITY_WEIGHT = 0.2


class AnchorSettings(Settings):
    anchors: dict[str, Anchor] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Anchors by class name. Other classes get a default size for their name, with the bottom on the ground."""
    class_weight: NonNegativeFloat = 1.0
    box_weight: NonNegativeFloat = 2.0
    direction_weight: NonNegativeFloat = 0.2
    min_score: Fraction = 0.1
    max_candidates: PositiveInt | None = None
    """An optional limit on the anchors that enter NMS. Inference warns when a scan exceeds it."""
    nms_iou: Fraction = 0.01
    max_boxes: PositiveInt | None = None


def _compute_center_scales(anchors: Tensor) -> Tensor:
    diagonal = anchors[..., 3:5].norm(dim=-1, keepdim=True)
    return torch.cat([diagonal, diagonal, anchors[..., 5:6]], -1)


class AnchorHead(SuppressingHead):
    settings_class = AnchorSettings
    required_labels = frozenset({"boxes"})
    required_features = frozenset({"bev"})
    padding_safe = True
    static_training = True
    uses_side_stream = True
    static_loss = True

    def __init__(self, settings: AnchorSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.classes = build_context.taxonomy.box_classes
        self.nms_config = NmsConfig(settings.nms_iou, [self.classes], settings.max_boxes)
        configured_anchors = {normalize_class_name(name): anchor for name, anchor in settings.anchors.items()}
        anchors = [
            configured_anchors.get(normalize_class_name(name)) or get_default_anchor(name) for name in self.classes
        ]
        self.fallback_classes = [
            name for name, anchor in zip(self.classes, anchors, strict=True) if anchor is FALLBACK_ANCHOR
        ]
        self.anchors = AnchorGenerator(
            anchors,
            [normalize_class_name(name) in configured_anchors for name in self.classes],
            self.bev_grid,
            -build_context.sensor.height,
        )

        velocity_names = detection.BOX_CODE_NAMES[8:] if "velocity" in build_context.label_types else ()
        self.split_sizes = [len(self.classes), len(RESIDUALS), len(DIRECTIONS), len(velocity_names)]
        self.output_names = [*(f"is/{name}" for name in self.classes), *RESIDUALS, *DIRECTIONS, *velocity_names]
        self.predict = nn.Conv2d(input_specs["bev"].channels, self.anchors.anchors_per_cell * len(self.output_names), 1)
        assert self.predict.bias is not None
        self.predict.weight.data.view(-1, len(self.output_names), input_specs["bev"].channels)[
            :, len(self.classes) :
        ].normal_(0, 1e-3)
        self.predict.bias.data.zero_().view(-1, len(self.output_names))[:, : len(self.classes)] = (
            detection.compute_logit(0.01)
        )

    def _log_anchor_notices(self) -> None:
        for name in self.settings.anchors:
            if normalize_class_name(name) not in map(normalize_class_name, self.classes):
                log_once(f"The anchor '{name}' is not used, as the box classes are: {', '.join(self.classes)}.")
        for name in self.fallback_classes:
            log_once(
                f"No typical size is known for '{name}', so its anchors are {list(FALLBACK_ANCHOR.size)} m. "
                f"For another size, give the head 'anchors: {{{name}: {{size: [LENGTH, WIDTH, HEIGHT]}}}}'."
            )

    def get_class_axis_labels(self) -> dict[str, AxisLabels]:
        channel_names = [
            f"{name}/{heading}/{output_name}"
            for name in self.classes
            for heading in range(HEADING_COUNT)
            for output_name in self.output_names
        ]
        return {**label_output_channels("predict", channel_names), "anchors.shapes": AxisLabels(self.classes)}

    def forward(self, features: Features) -> Tensor:
        """Return the (B, anchors, outputs) predictions for the BEV map in `features`."""
        return flatten_bev(self.predict(features.bev)).reshape(len(features.bev), -1, len(self.output_names))

    def loss(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        settings = self.settings
        boxes = features.batch.boxes
        assert boxes is not None and boxes.velocity is not None
        self._log_anchor_notices()
        anchor_indices, box_indices, positive_mask, background_mask = self.anchors.assign_targets(boxes)
        if positive_mask.is_cpu:  # reading a count needs no synchronization here, and few pairs are positive
            order = positive_mask.byte().topk(max(int(positive_mask.sum(1).max()), 1)).indices
            anchor_indices, box_indices, positive_mask = (
                values.gather(1, order) for values in (anchor_indices, box_indices, positive_mask)
            )
        negative_mask = assign_heatmap_targets(features.batch, self.bev_grid, 0)[1]
        background_mask = (background_mask.view(*negative_mask.shape[:2], -1) & negative_mask).flatten(1)
        class_losses = compute_focal_loss(outputs[..., : self.split_sizes[0]].float(), False)
        if features.batch.annotated_classes is not None:
            class_losses = class_losses * features.batch.annotated_classes[:, None]
        background_loss = (class_losses.sum(2) * background_mask).sum()

        logits, residuals, direction, velocity = (
            gather_features(outputs, anchor_indices).float().split(self.split_sizes, 2)
        )
        gt_boxes = gather_features(boxes.geometry, box_indices)
        anchors = self.anchors.generate_boxes(anchor_indices)
        class_targets = boxes.label.gather(1, box_indices)[..., None] == torch.arange(
            self.split_sizes[0], device=box_indices.device
        )
        regression_errors = [
            residuals[..., :3] - (gt_boxes[..., :3] - anchors[..., :3]) / _compute_center_scales(anchors),
            residuals[..., 3:6] - (gt_boxes[..., 3:6].clamp(min=0.01) / anchors[..., 3:6]).log(),
            (residuals[..., 6:] + anchors[..., 6:] - gt_boxes[..., 6:]).sin(),
        ]
        if self.split_sizes[3]:
            gt_velocity = gather_features(boxes.velocity, box_indices)
            regression_errors.append(VELOCITY_WEIGHT * (velocity - gt_velocity.nan_to_num()) * gt_velocity.isfinite())
        regression_error = torch.cat(regression_errors, 2)
        regression_loss = nn.functional.smooth_l1_loss(
            regression_error, torch.zeros_like(regression_error), reduction="none", beta=SMOOTH_L1_BETA
        )
        direction_margin = direction[..., 1] - direction[..., 0]
        is_backward = (gt_boxes[..., 6] - DIRECTION_OFFSET) % math.tau >= math.pi
        terms = [
            compute_focal_loss(logits, class_targets).sum(2),
            regression_loss.sum(2),
            nn.functional.softplus((-direction_margin).where(is_backward, direction_margin)),
        ]
        if boxes.has_direction is not None:
            terms[2] = terms[2] * boxes.has_direction.gather(1, box_indices)
        class_loss, box_loss, direction_loss = (term.where(positive_mask, 0).sum() for term in terms)
        positive_count = positive_mask.sum().clamp(min=1)
        return {
            "class": settings.class_weight * (class_loss + background_loss) / positive_count,
            "box": settings.box_weight * box_loss / positive_count,
            "direction": settings.direction_weight * direction_loss / positive_count,
        }

    def generate_candidates(self, outputs: Tensor, features: Features) -> tuple[BoxBatch, Tensor]:
        settings = self.settings
        scores = outputs[..., : self.split_sizes[0]].amax(2).float().sigmoid()
        score, index, is_truncated = detection.select_topk_candidates(
            scores, settings.min_score, settings.max_candidates, features, self.training
        )
        if can_fuse(outputs):
            generator = self.anchors
            constants = [generator.ground_z, HEADING_STEP, DIRECTION_OFFSET]
            geometry, label, velocity = decode_anchor_boxes(
                outputs, index, generator.x, generator.y, generator.select_shapes(), constants
            )
            return BoxBatch(geometry, label, score > settings.min_score, velocity, score), is_truncated
        logits, residuals, direction, velocity = gather_features(outputs, index).float().split(self.split_sizes, 2)
        anchors = self.anchors.generate_boxes(index)
        axis_yaw = (anchors[..., 6:] + residuals[..., 6:] - DIRECTION_OFFSET) % math.pi + DIRECTION_OFFSET
        center = anchors[..., :3] + residuals[..., :3] * _compute_center_scales(anchors)
        size = anchors[..., 3:6] * residuals[..., 3:6].clamp(-4, 4).exp()
        geometry = torch.cat([center, size, axis_yaw + math.pi * direction.argmax(2, keepdim=True)], 2)
        return BoxBatch(geometry, logits.argmax(2), score > settings.min_score, velocity, score), is_truncated
