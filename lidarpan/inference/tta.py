"""Test-time augmentation (TTA): flips and 90° rotations of a scan are predicted separately, then averaged."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import Any

import torch
from torch import Tensor

from lidarpan.models.heads.detection import sort_boxes_by_score
from lidarpan.models.network import Network
from lidarpan.models.outputs import BOXES, OutputKind
from lidarpan.models.parts import Decoded
from lidarpan.structures.batch import Batch, BoxBatch
from lidarpan_ops.boxes import iou_bev, nms
from lidarpan_ops.capacity import Capacities, get_buffer_size

MERGE_IOU_THRESHOLD = 0.1
EXPECTED_BOX_COUNT = 256


class TtaTransform:
    """Flips `flip_axes` (0 is x, 1 is y), then rotates by `quarter_turns` × 90°, about the center of the BEV `extent`.

    BEV cells map exactly onto cells.
    """

    def __init__(self, flip_axes: Sequence[int], quarter_turns: int, extent: Sequence[float]) -> None:
        self.flip_axes = flip_axes
        self.quarter_turns = quarter_turns
        self.center = (extent[0] + extent[1]) / 2, (extent[2] + extent[3]) / 2

    def _transform_xy(self, values: Tensor, center: tuple[float, float], inverse: bool) -> Tensor:
        x, y = (values[..., axis] - center[axis] for axis in range(2))
        for _ in range(-self.quarter_turns % 4 if inverse else 0):
            x, y = -y, x
        x = -x if 0 in self.flip_axes else x
        y = -y if 1 in self.flip_axes else y
        for _ in range(0 if inverse else self.quarter_turns):
            x, y = -y, x
        return torch.cat([torch.stack([x + center[0], y + center[1]], -1), values[..., 2:]], -1)

    def transform_points(self, points: Tensor) -> Tensor:
        """Return (N, 2 or more) `points` transformed from the model's frame to the augmented frame."""
        return self._transform_xy(points, self.center, inverse=False)

    def transform_batch(self, batch: Batch) -> Batch:
        """Return `batch` in the augmented frame. The camera matrices follow the points; the images are unchanged."""
        cameras = batch.cameras
        if cameras is not None:
            axes = torch.eye(3, device=batch.points.device)
            linear = self._transform_xy(axes, (0, 0), inverse=False).T
            translation = self.transform_points(axes.new_zeros(1, 3)).T
            cameras = cameras.apply_transform(torch.cat([linear, translation], 1))
        return replace(batch, points=self.transform_points(batch.points), cameras=cameras)

    def invert_vectors(self, xy: Tensor) -> Tensor:
        """Return the (..., 2) vectors `xy` transformed from the augmented frame back to the model's frame."""
        return self._transform_xy(xy, (0, 0), inverse=True)

    def invert_boxes(self, boxes: BoxBatch) -> BoxBatch:
        """Return `boxes` transformed from the augmented frame back to the model's frame."""
        geometry = self._transform_xy(boxes.geometry, self.center, inverse=True)
        yaw = boxes.geometry[..., 6]
        cos, sin = self.invert_vectors(torch.stack([yaw.cos(), yaw.sin()], -1)).unbind(-1)
        geometry[..., 6] = sin.atan2(cos)
        velocity = None if boxes.velocity is None else self.invert_vectors(boxes.velocity)
        return replace(boxes, geometry=geometry, velocity=velocity)

    def invert_output(self, kind: OutputKind, value: Any) -> Any:
        """Return the `value` of an output of `kind`, transformed from the augmented frame back to the model's frame."""
        match kind:
            case "boxes":
                return self.invert_boxes(value)
            case "vector":
                return self.invert_vectors(value)
            case "bev":
                return value.rot90(self.quarter_turns, (-2, -1)).flip([-1 - axis for axis in self.flip_axes])
        return value


def _pack_boxes(boxes: BoxBatch) -> Tensor:
    """Return (K, 9 or 11) geometry, score, label and optional velocity of `boxes`. Invalid rows are all zeros."""
    assert boxes.score is not None
    velocity = [] if boxes.velocity is None else [boxes.velocity]
    columns = [boxes.geometry, boxes.score[..., None], boxes.label[..., None], *velocity]
    return torch.cat(columns, 2).where(boxes.valid[..., None], 0)[0]


def merge_boxes(
    box_batches: Sequence[BoxBatch], capacities: Capacities | None = None, *, vote_direction: bool = False
) -> BoxBatch:
    """Merge `box_batches`, one sample's boxes from each TTA transform, into one batch. `capacities` fixes buffer sizes.

    An object's highest-scoring box gives its class and heading direction. Its geometry is the score-weighted mean of
    the best match from each transform, and its score is their mean score, with 0 for a transform with no match.
    With `vote_direction`, the direction is that of the score-weighted majority of those matches.
    """
    max_count = torch.stack([boxes.valid.sum() for boxes in box_batches]).max()
    buffer_size = get_buffer_size(max_count.clamp(min=1), EXPECTED_BOX_COUNT, capacities)  # valid boxes come first
    packed_batches = [_pack_boxes(boxes)[:buffer_size] for boxes in box_batches]
    all_boxes = torch.cat(packed_batches)
    valid_mask = torch.cat([boxes.valid[0, :buffer_size] for boxes in box_batches])
    keep_mask = nms(all_boxes[:, :7], all_boxes[:, 7], MERGE_IOU_THRESHOLD, valid=valid_mask)
    keep_indices = (
        (~keep_mask)
        .byte()
        .argsort(stable=True)[: get_buffer_size(keep_mask.sum().clamp(min=1), EXPECTED_BOX_COUNT, capacities)]
    )
    reference_boxes = all_boxes[keep_indices]
    score_sum = torch.zeros_like(reference_boxes[:, 7])
    direction_votes = torch.zeros_like(score_sum)
    weighted_difference = torch.zeros_like(reference_boxes)
    for packed in packed_batches:
        iou, match_indices = (
            iou_bev(reference_boxes[:, :7], packed[:, :7]) * (reference_boxes[:, 8:9] == packed[:, 8])
        ).max(1)
        weight = packed[match_indices, 7] * (iou > MERGE_IOU_THRESHOLD)
        difference = packed[match_indices] - reference_boxes
        if vote_direction:
            direction_votes = direction_votes + weight * difference[:, 6].cos().sign()
        difference[:, 6] = (difference[:, 6] + math.pi / 2) % math.pi - math.pi / 2
        score_sum = score_sum + weight
        weighted_difference = weighted_difference + weight[:, None] * difference
    merged = (reference_boxes + weighted_difference / score_sum.clamp(min=1e-9)[:, None])[None]
    if vote_direction:
        yaw = merged[0, :, 6]
        merged[0, :, 6] = yaw.where(direction_votes >= 0, yaw % math.tau - math.pi)
    return sort_boxes_by_score(
        merged[..., :7],
        reference_boxes[None, :, 8].long(),
        score_sum[None] / len(box_batches),
        keep_mask[None, keep_indices],
        merged[..., 9:],
    )


def _build_tta_transforms(network: Network, use_flips: bool) -> list[TtaTransform]:
    grid = network.spec.grid
    use_rotations = network.spec.model.quarter_turns
    # Combined with 90° rotations, one flip generates all the others.
    axes = [axis for axis in range(use_flips * (2 - use_rotations)) if math.isclose(grid.low[axis], -grid.high[axis])]
    flip_sets = [subset for size in range(len(axes) + 1) for subset in combinations(axes, size)]
    return [
        TtaTransform(*choice, network.bev_grid.extent)
        for choice in product(flip_sets, range(4 if use_rotations else 1))
    ]


class _OutputAccumulator:
    """Merges one output of `kind` over the TTA transforms, starting from its `value` for the untransformed scan.

    Dense outputs are kept as a running sum, as a cloud may have millions of points.
    """

    def __init__(self, kind: OutputKind, value: Any) -> None:
        self._kind = kind
        self._total: Any = [value] if kind == "boxes" else value
        self._count = 1

    def update(self, transform: TtaTransform, value: Any) -> None:
        """Add `value`, the output in the augmented frame of `transform`."""
        value = transform.invert_output(self._kind, value)
        self._count += 1
        if self._kind == "boxes":
            self._total.append(value)
        elif self._kind == "flag":
            self._total = self._total | value
        elif self._kind != "view_dependent":
            self._total = self._total.float() + value

    def compute(self, capacities: Capacities | None, vote_direction: bool) -> Any:
        """Return the merged output. `capacities` and `vote_direction` are as in `merge_boxes`."""
        if self._kind == "boxes":
            return merge_boxes(self._total, capacities, vote_direction=vote_direction)
        return self._total if self._kind in ("flag", "view_dependent") else self._total / self._count


def predict_with_tta(
    network: Network, batch: Batch, capacities: Capacities | None = None, *, use_flips: bool
) -> Decoded:
    """Run `network` on a `batch` of one scan under each TTA transform, and return the merged outputs.

    90° rotations are used if the model sets `quarter_turns`. `use_flips` adds flips along the axes on which the grid is
    centered. `capacities` fixes buffer sizes.
    """
    transforms = _build_tta_transforms(network, use_flips)
    if len(transforms) == 1:
        return network(batch, capacities)
    features, decoded = network.decode_heads(batch, capacities)
    features = replace(features, stages=[])
    producers = network.producers
    accumulators = {
        name: _OutputAccumulator(producers[name].output.kind, decoded.get_output(name))
        for name in producers
        if decoded.get_output(name) is not None
    }
    box_tasks = producers[BOXES.name].tasks if BOXES.name in producers else ()
    merged = Decoded(voxels_truncated=decoded.voxels_truncated, bev_grid=decoded.bev_grid)
    for transform in transforms[1:]:
        del decoded  # frees the previous transform's outputs before the next pass
        decoded = network.decode_heads(transform.transform_batch(batch), capacities)[1]
        for name, accumulator in accumulators.items():
            accumulator.update(transform, decoded.get_output(name))
    vote_direction = any(network.heads[task].votes_direction for task in box_tasks)
    values = {name: accumulator.compute(capacities, vote_direction) for name, accumulator in accumulators.items()}
    return network.fusion(features, merged.replace_outputs(values))
