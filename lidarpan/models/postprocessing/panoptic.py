"""Panoptic fusion: combines the available head outputs into a class and an instance id for every point."""

from dataclasses import replace
from math import ceil

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.models.parts import BuildContext, Decoded, Features, Fraction
from lidarpan.structures import IGNORE
from lidarpan.structures.batch import Batch, BoxBatch
from lidarpan_ops.boxes import points_in_boxes
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.cluster import connected_components
from lidarpan_ops.registry import uses_triton
from lidarpan_ops.voxelize import pillarize

SURFACE_MARGIN = 0.1
NEARBY_MARGINS = (0.5, 1.0)


class FusionSettings(Settings):
    min_score: Fraction = 0.3
    """Boxes with a lower score neither refine point classes nor produce instances."""
    cluster_cell: PositiveFloat = 0.25
    """Cell size in meters. Thing points outside any box form one instance if their cells are adjacent."""
    min_points: PositiveInt = 1
    """A smaller cluster is noise: its points get their most probable stuff class and no instance."""
    fit_min_points: PositiveInt | None = None
    """A confident cluster of this many points or more gets a weak detection or a fitted box. None adds no box."""


class PanopticFusion(nn.Module):
    box_class: Tensor

    def __init__(self, settings: FusionSettings, build_context: BuildContext) -> None:
        super().__init__()
        self.settings = settings
        self.grid = build_context.grid
        self.taxonomy = build_context.taxonomy
        membership = self.taxonomy.build_membership_matrix(self.taxonomy.box_classes).T.tolist()
        box_class = [row.index(True) if any(row) else -1 for row in membership]
        self.register_buffer("box_class", torch.tensor(box_class, dtype=torch.int32), persistent=False)
        boxed_class_ends = [index + 1 for index, row in enumerate(membership) if any(row)]  # may be stuff
        self._instance_class_count = max([len(self.taxonomy.things), *boxed_class_ends])
        """Classes from this index on never have an instance."""

    def filter_boxes_by_score(self, boxes: BoxBatch) -> BoxBatch:
        """Return `boxes` with those that score below `min_score` marked invalid."""
        assert boxes.score is not None
        return replace(boxes, valid=boxes.valid & (boxes.score >= self.settings.min_score))

    def _assign_points_to_boxes(self, batch: Batch, boxes: BoxBatch, semantic: Tensor, centers: Tensor) -> Tensor:
        """Return each point's (N,) box index, or -1.

        It is the best box of the point's class that contains the point, or else one near its predicted object center.
        """
        class_count = len(self.taxonomy.box_classes)
        # Each (sample, class) pair is searched as a separate batch element.
        geometry = boxes.geometry.repeat_interleave(class_count, 0)
        class_mask = boxes.label[:, None] == torch.arange(class_count, device=semantic.device)[:, None]
        valid = (boxes.valid[:, None] & class_mask).flatten(0, 1)
        box_class = self.box_class[semantic]
        group_indices = (batch.batch_index * class_count + box_class).where((semantic >= 0) & (box_class >= 0), -1)
        box_indices = points_in_boxes(batch.points, geometry, group_indices, valid, SURFACE_MARGIN)
        for margin in NEARBY_MARGINS:
            box_indices = box_indices.maximum(
                points_in_boxes(centers, geometry, group_indices.where(box_indices < 0, -1), valid, margin)
            )
        return box_indices

    def _cluster_points(
        self, batch: Batch, centers: Tensor, thing_labels: Tensor, capacities: Capacities | None
    ) -> Tensor:
        """Cluster `centers` within each class.

        Returns (N,) cluster ids, with -1 for noise and where `thing_labels` is -1.
        """
        thing_class_count = max(len(self.taxonomy.things), 1)
        cell_size = self.settings.cluster_cell
        # The range exceeds the grid, so that objects outside it are not clamped into the same border cells.
        spans = [self.grid.high[axis] - self.grid.low[axis] for axis in range(2)]
        pillars = pillarize(
            centers,
            [self.grid.low[axis] - spans[axis] for axis in range(2)],
            (cell_size, cell_size),
            (ceil(3 * spans[0] / cell_size), ceil(3 * spans[1] / cell_size)),
            batch_index=(batch.batch_index * thing_class_count + thing_labels).where(thing_labels >= 0, -1),
            batch_size=batch.batch_size * thing_class_count,
            clamp=True,
            capacities=capacities,
        )
        root_indices = connected_components(pillars.level)
        cluster_sizes = torch.zeros_like(root_indices).index_add_(0, root_indices, pillars.points.starts.diff())
        return (
            pillars.points.spread(
                (root_indices + 1).where(cluster_sizes[root_indices] >= self.settings.min_points, 0)[:, None]
            )[:, 0]
            - 1
        )

    def _assign_instances(
        self, batch: Batch, decoded: Decoded, capacities: Capacities | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the (N,) labels and instances of `batch`. `decoded.semantic` has each point's most probable class."""
        boxes = decoded.boxes and self.filter_boxes_by_score(decoded.boxes)
        centers = batch.points[:, :3]
        thing_class_count = len(self.taxonomy.things)
        if decoded.center_offsets is not None:
            centers = centers + nn.functional.pad(decoded.center_offsets, (0, 1))

        semantic = decoded.semantic
        box_indices = thing_labels = None
        if semantic is not None:
            if boxes is not None:
                box_indices = self._assign_points_to_boxes(batch, boxes, semantic, centers)
            if boxes is not None or decoded.center_offsets is not None:
                thing_labels = semantic.where(semantic < thing_class_count, -1)
        else:
            if boxes is not None:
                box_indices = points_in_boxes(batch.points, boxes.geometry, batch.batch_index, boxes.valid)
            if decoded.thing_logits is not None:
                thing_labels = (decoded.thing_logits > 0).int() - 1

        instance = None if box_indices is None else box_indices + 1
        if thing_labels is not None:
            thing_labels = thing_labels if box_indices is None else thing_labels.where(box_indices < 0, -1)
            cluster_ids = self._cluster_points(batch, centers, thing_labels, capacities)
            first_cluster_id = 1 + (boxes.valid.shape[1] if boxes else 0)
            instance = (cluster_ids + first_cluster_id).where(cluster_ids >= 0, 0 if instance is None else instance)
            has_noise = self.settings.min_points > 1 and self.taxonomy.stuff
            if has_noise and decoded.probabilities is not None and semantic is not None:
                stuff_labels = decoded.probabilities[:, thing_class_count:].argmax(1).int() + thing_class_count
                semantic = stuff_labels.where((thing_labels >= 0) & (cluster_ids < 0), semantic)
        return semantic, instance

    def _assign_instances_to_things(self, batch: Batch, decoded: Decoded) -> tuple[Tensor | None, Tensor | None]:
        """Return the result of `_assign_instances`, computed only on the points that can have an instance."""
        semantic = decoded.semantic
        assert semantic is not None and decoded.probabilities is not None
        indices = (semantic < self._instance_class_count).nonzero()[:, 0]
        offsets = decoded.center_offsets
        labels, instance = self._assign_instances(
            Batch(batch.points[indices], batch.batch_index[indices], batch.batch_size),
            Decoded(
                boxes=decoded.boxes,
                semantic=semantic[indices],
                probabilities=decoded.probabilities[indices],
                center_offsets=None if offsets is None else offsets[indices],
            ),
            None,
        )
        if labels is None or instance is None:
            return semantic, None
        return semantic.index_copy(0, indices, labels), instance.new_zeros(len(semantic)).index_copy_(
            0, indices, instance
        )

    def forward(self, features: Features, decoded: Decoded) -> Decoded:
        """Return `decoded` with (N,) `semantic` and `instance` for the points in `features`.

        Instance k is box k - 1. Cluster ids follow the last box row and are not consecutive.
        """
        batch = features.batch
        capacities = features.voxels.level.capacities
        semantic = None
        if decoded.probabilities is not None:  # on the CPU, `max` is faster than `argmax`
            semantic = decoded.probabilities.max(1).indices.int().where(batch.batch_index >= 0, IGNORE)
        decoded = replace(decoded, semantic=semantic)
        if semantic is None or capacities is not None or uses_triton(semantic):  # a subset would synchronize
            semantic, instance = self._assign_instances(batch, decoded, capacities)
        else:
            semantic, instance = self._assign_instances_to_things(batch, decoded)
        return replace(decoded, semantic=semantic, instance=instance)
