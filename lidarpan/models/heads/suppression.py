"""Base class of heads with rotated NMS. NMS is a separate step, because an exported model leaves it to the caller."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lidarpan.models.heads.detection import gather_features, limit_box_count, sort_boxes_by_score
from lidarpan.models.outputs import BOXES, BOXES_TRUNCATED
from lidarpan.models.parts import Features, Head
from lidarpan.structures.batch import BoxBatch
from lidarpan_ops.boxes import iou_bev, nms

MAX_GPU_NMS_SIZE = 32768
"""The GPU kernel stores one bit for each pair of boxes: 128 MiB for a row of this size."""
NMS_BLOCK_SIZE = 4096


def run_blockwise_nms(geometry: Tensor, score: Tensor, valid: Tensor, iou_threshold: float, block_size: int) -> Tensor:
    """Return the (B, K) keep mask of greedy NMS at `iou_threshold`, with memory for only `block_size`² pairs a row.

    `geometry` is (B, K, 7), and `score` and `valid` are (B, K).
    """
    order = score.argsort(dim=1, descending=True, stable=True)
    blocks = gather_features(geometry, order).split(block_size, 1)
    keep_masks: list[Tensor] = []
    for block, indices in zip(blocks, order.split(block_size, 1), strict=True):
        block_valid = valid.gather(1, indices)
        for earlier_block, keep_mask in zip(blocks, keep_masks, strict=False):
            overlaps = iou_bev(earlier_block, block) > iou_threshold
            block_valid = block_valid & ~(overlaps & keep_mask[:, :, None]).any(1)
        keep_masks.append(nms(block, score.gather(1, indices), iou_threshold, valid=block_valid))
    return torch.zeros_like(valid).scatter(1, order, torch.cat(keep_masks, 1))


class NmsConfig(NamedTuple):
    iou_threshold: float
    groups: Sequence[Sequence[str]]
    """Groups of class names. A box suppresses only boxes of its own group."""
    max_boxes: int | None = None
    """Maximum boxes for each group after NMS."""


class SuppressingHead(Head):
    outputs = (BOXES, BOXES_TRUNCATED)
    nms_config: NmsConfig

    @abstractmethod
    def generate_candidates(self, outputs: Any, features: Features) -> tuple[BoxBatch, Tensor]:
        """Decode `outputs` and `features` into boxes before NMS. Also returns whether a limit truncated them.

        Every group has the same number of rows, sorted by descending score.
        """

    def decode_before_nms(self, outputs: Any, features: Features) -> dict[str, Any]:
        candidates, is_truncated = self.generate_candidates(outputs, features)
        return {BOXES.name: candidates, BOXES_TRUNCATED.name: is_truncated}

    def decode(self, outputs: Any, features: Features) -> dict[str, Any]:
        (candidates, is_truncated) = self.generate_candidates(outputs, features)
        (iou_threshold, groups, max_boxes) = self.nms_config
        assert candidates.score is not None
        geometry, score, valid = (
            values.unflatten(1, (len(groups), -1)).flatten(0, 1)
            for values in (candidates.geometry, candidates.score, candidates.valid)
        )
        if geometry.is_cpu or geometry.shape[1] <= MAX_GPU_NMS_SIZE:
            keep_mask = nms(geometry, score, iou_threshold, valid=valid)
        else:  # a diverged model can make every anchor a candidate
            keep_mask = run_blockwise_nms(geometry, score, valid, iou_threshold, NMS_BLOCK_SIZE)
        keep_mask, exceeds_max_boxes = limit_box_count(keep_mask, max_boxes)
        boxes = sort_boxes_by_score(
            candidates.geometry,
            candidates.label,
            candidates.score,
            keep_mask.view_as(candidates.valid),
            candidates.velocity,
        )
        return {BOXES.name: boxes, BOXES_TRUNCATED.name: is_truncated | exceeds_max_boxes}
