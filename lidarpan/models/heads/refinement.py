"""LidarMultiNet's second stage, which refines the class of the points inside each box."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.models.layers import build_layer_norm_block, flatten_bev
from lidarpan.models.losses import masked_mean
from lidarpan.models.parts import (
    AxisLabels,
    BuildContext,
    Features,
    FeatureSpecs,
    Refinement,
    Width,
    label_output_channels,
)
from lidarpan.structures.batch import BoxBatch
from lidarpan_ops.boxes import iou_bev, points_in_boxes
from lidarpan_ops.scatter import Groups, place_rows, take_rows

BOX_MARGIN = 0.1
"""Box enlargement in meters, because surface points lie exactly on the box's faces."""
MATCH_IOU = 0.5
TRAINING_POINT_FRACTION = 0.25
MIN_TRAINING_POINTS = 8192
"""Training buffer size: this fraction of a batch's points, or at least this count. Street scenes need less."""


class RefinementSettings(Settings):
    width: Width = 128


@dataclass(frozen=True)
class RefinementOutput:
    boxes: BoxBatch
    class_logits: Tensor
    """(B × K, box classes + 1); the last is "none"."""
    point_indices: Tensor
    """(P,) indices of the points inside a box; -1 for padding."""
    box_indices: Tensor
    """(P,) indices of their boxes, from 0 to B × K."""
    mask_logits: Tensor
    """(P,) logits that the point belongs to its box's object."""


class BoxRefinement(Refinement):
    """Trained jointly with the first stage, on detached features, so that no gradient reaches the first stage."""

    settings_class = RefinementSettings
    padding_safe = True
    static_training = True
    members: Tensor
    probes: Tensor

    def __init__(self, settings: RefinementSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        width = settings.width
        taxonomy = build_context.taxonomy
        half_width = -(-width // 2)
        self.embed_point = nn.Sequential(
            build_layer_norm_block(input_specs["voxel"].channels + 6, half_width),
            build_layer_norm_block(half_width, width),
        )
        self.embed_box = build_layer_norm_block(width + 5 * input_specs["bev"].channels, width)
        self.gate = nn.Linear(width, width)
        self.mask = nn.Sequential(build_layer_norm_block(width, width), nn.Linear(width, 1))
        self.classify = nn.Sequential(
            build_layer_norm_block(width, width), nn.Linear(width, len(taxonomy.box_classes) + 1)
        )
        keypoint_offsets = torch.tensor([[0, 0], [0.5, 0], [-0.5, 0], [0, 0.5], [0, -0.5]])
        self.register_buffer("probes", keypoint_offsets, persistent=False)
        self.register_buffer(
            "members", torch.from_numpy(taxonomy.build_membership_matrix(taxonomy.box_classes)), persistent=False
        )

    def get_class_axis_labels(self) -> dict[str, AxisLabels]:
        return label_output_channels("classify.1", [*self.build_context.taxonomy.box_classes, "(none)"])

    def _sample_box_features(self, bev: Tensor, geometry: Tensor) -> Tensor:
        """Return (B × K, 5 × C) BEV features at each box's center and the midpoints of its sides."""
        local_x, local_y = (self.probes * geometry[:, :, None, 3:5]).unbind(3)
        cos = geometry[..., 6:].cos()
        sin = geometry[..., 6:].sin()
        xy = torch.stack([(local_x * cos).addcmul(local_y, sin, value=-1), (local_x * sin).addcmul(local_y, cos)], 3)
        xy += geometry[:, :, None, :2]
        bev_grid = self.bev_grid
        index = bev_grid.ravel_coordinates(bev_grid.to_cells(xy))
        flat_indices = index + bev_grid.cell_count * torch.arange(len(bev), device=bev.device)[:, None, None]
        sampled_features = take_rows(flatten_bev(bev).flatten(0, 1), flat_indices.masked_fill(index < 0, -1).flatten())
        return sampled_features.view(-1, len(self.probes) * bev.shape[1])

    def _select_points(self, features: Features, box_groups: Groups) -> Tensor:
        """Return point indices, those inside boxes first.

        Training subsamples them uniformly to avoid a synchronization.
        """
        inside_count = box_groups.starts[-1]
        point_count = len(box_groups.order)
        if not self.training:
            return box_groups.order[: features.get_buffer_size(inside_count, expected_count=point_count // 8)]
        buffer_size = min(point_count, max(int(TRAINING_POINT_FRACTION * point_count), MIN_TRAINING_POINTS))
        if (valid_count := features.voxels.valid_point_count) is not None:
            # The same subsample as without padding. The rest of the buffer repeats the last point, which is padding.
            sample_count = (valid_count * TRAINING_POINT_FRACTION).int().clamp(min=MIN_TRAINING_POINTS)
            sample_count = sample_count.minimum(valid_count)
            slots = torch.arange(buffer_size, device=inside_count.device)
            offsets = slots * inside_count.maximum(sample_count) // sample_count.clamp(min=1)
            return box_groups.order[offsets.where(slots < sample_count, point_count - 1)]
        buffer_size = min(buffer_size, int(inside_count)) if inside_count.is_cpu else buffer_size
        return box_groups.order[
            torch.arange(buffer_size, device=inside_count.device)
            * inside_count.clamp(min=buffer_size)
            // max(buffer_size, 1)
        ]

    def forward(self, features: Features, boxes: BoxBatch) -> RefinementOutput:
        batch = features.batch
        geometry = boxes.geometry.flatten(0, 1)
        sample_box_indices = points_in_boxes(batch.points, boxes.geometry, batch.batch_index, boxes.valid, BOX_MARGIN)
        box_groups = Groups.from_indices(
            (batch.batch_index * boxes.valid.shape[1] + sample_box_indices).masked_fill(sample_box_indices < 0, -1),
            len(geometry),
        )
        point_indices = self._select_points(features, box_groups)
        box_indices = box_groups.rows[point_indices]
        is_padding = box_indices < 0
        point_indices = point_indices.masked_fill(is_padding, -1)

        voxel_features = take_rows(
            features.voxel_features.detach(), features.voxels.points.rows[point_indices].masked_fill(is_padding, -1)
        )
        xyz = take_rows(batch.points, point_indices)[:, :3]
        class_logits, mask_logits = self.predict_logits(
            boxes.geometry, features.bev.detach(), xyz, voxel_features, box_indices
        )
        return RefinementOutput(boxes, class_logits, point_indices, box_indices, mask_logits)

    def predict_logits(
        self, geometry: Tensor, bev: Tensor, xyz: Tensor, voxel_features: Tensor, box_indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the `class_logits` and `mask_logits` of `RefinementOutput`, for (B, K, 7) `geometry` on the map `bev`.

        (P, 3) `xyz`, (P, C) `voxel_features` and (P,) `box_indices` describe the points inside the boxes.
        """
        point_boxes = take_rows(geometry.flatten(0, 1), box_indices)
        x, y, z = (xyz - point_boxes[:, :3]).unbind(1)
        cos = point_boxes[:, 6].cos()
        sin = point_boxes[:, 6].sin()
        local_xyz = torch.stack([(x * cos).addcmul(y, sin), (y * cos).addcmul(x, sin, value=-1), z], 1)
        point_features = self.embed_point(
            torch.cat([local_xyz, 2 * local_xyz / point_boxes[:, 3:6].clamp(min=0.01), voxel_features], 1)
        )

        bev_features = self._sample_box_features(bev, geometry)
        box_groups = Groups.from_indices(box_indices, bev_features.shape[0])
        box_features = self.embed_box(torch.cat([box_groups.max(point_features), bev_features], 1))
        mask_logits = self.mask(point_features * take_rows(self.gate(box_features).sigmoid(), box_indices))
        return self.classify(box_features).float(), mask_logits[:, 0].float()

    def loss(self, outputs: RefinementOutput, features: Features) -> dict[str, Tensor]:
        batch = features.batch
        boxes = outputs.boxes
        point_indices = outputs.point_indices
        box_indices = outputs.box_indices
        gt_boxes = batch.boxes
        region = batch.annotated_region
        assert gt_boxes is not None and region is not None and batch.instance is not None and batch.semantic is not None
        iou, matched_gt_indices = (iou_bev(boxes.geometry, gt_boxes.geometry) * gt_boxes.valid[:, None]).max(2)
        is_matched = iou >= MATCH_IOU
        label = gt_boxes.label.gather(1, matched_gt_indices).where(is_matched, len(self.members))
        class_loss_mask = boxes.valid & (label >= 0) & (region.sample_values(boxes.geometry[..., :2])[:, 0] == 1)
        if batch.annotated_classes is not None:  # an unmatched proposal of an unannotated class may be a real object
            class_loss_mask &= is_matched | batch.annotated_classes.gather(1, boxes.label.clamp(min=0))
        cross_entropy = nn.functional.cross_entropy(
            outputs.class_logits, label.flatten().clamp(min=0), reduction="none"
        )

        point_gt_indices = points_in_boxes(
            batch.points[point_indices], gt_boxes.geometry, batch.batch_index[point_indices], gt_boxes.valid, BOX_MARGIN
        )
        mask_targets = (point_gt_indices == matched_gt_indices.flatten()[box_indices]) & (
            batch.instance[point_indices] > 0
        )
        point_loss_mask = (
            (class_loss_mask & is_matched).flatten()[box_indices]
            & (batch.semantic[point_indices] >= 0)
            & (box_indices >= 0)
        )
        mask_loss = nn.functional.binary_cross_entropy_with_logits(
            outputs.mask_logits, mask_targets.float(), reduction="none"
        )
        return {
            "class": masked_mean(cross_entropy, class_loss_mask.flatten()),
            "mask": masked_mean(mask_loss, point_loss_mask),
        }

    def compute_probability_change(
        self, first_stage: Tensor, class_logits: Tensor, mask_logits: Tensor, box_indices: Tensor
    ) -> Tensor:
        """Return what the second stage adds to the (P, classes) `first_stage` probabilities of the points inside boxes.

        `class_logits`, `mask_logits` and `box_indices` are as in `RefinementOutput`. With mask probability m and box
        class probabilities b, class c gets m × b(c), and the first stage keeps the remaining mass.
        """
        box_probabilities = take_rows(class_logits.softmax(1)[:, :-1], box_indices) * mask_logits.sigmoid()[:, None]
        # A box class that covers several point classes is split among them in the first stage's proportions.
        # The weights are scaled by 1e9, as the ONNX optimizer treats an addition of 1e-9 as one of 0.
        class_weights = (1e9 * first_stage + 1)[:, None] * self.members
        second_stage = (box_probabilities[:, :, None] * class_weights / class_weights.sum(2, keepdim=True)).sum(1)
        return second_stage - first_stage * box_probabilities.sum(1, keepdim=True)

    def decode(self, outputs: RefinementOutput, probabilities: Tensor) -> Tensor:
        first_stage = take_rows(probabilities, outputs.point_indices)
        change = self.compute_probability_change(
            first_stage, outputs.class_logits, outputs.mask_logits, outputs.box_indices
        )
        return probabilities + place_rows(change, outputs.point_indices, len(probabilities))
