"""Box-free instance segmentation: each thing voxel regresses the offset to its object's center."""

from typing import Any

import torch
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.models.layers import build_linear_block
from lidarpan.models.losses import masked_mean
from lidarpan.models.outputs import CENTER_OFFSETS, THING_LOGITS
from lidarpan.models.parts import BuildContext, Features, FeatureSpecs, Head, Width
from lidarpan_ops.scatter import Groups


class InstanceSettings(Settings):
    width: Width = 32


class CenterOffsetHead(Head):
    """Predicts for each voxel the x and y offset to its object's center, and a class-agnostic thing logit."""

    settings_class = InstanceSettings
    required_labels = frozenset({"semantic", "instance"})
    required_features = frozenset({"voxel"})
    outputs = (CENTER_OFFSETS, THING_LOGITS)
    padding_safe = True
    static_training = True
    static_loss = True
    only_stuff: Tensor

    def __init__(self, settings: InstanceSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.layers: Any = nn.Sequential(
            build_linear_block(input_specs["voxel"].channels, settings.width), nn.Linear(settings.width, 3)
        )
        taxonomy = build_context.taxonomy
        may_be_thing = taxonomy.build_membership_matrix(taxonomy.labels)[:, : len(taxonomy.things)].any(1)
        self.register_buffer("only_stuff", torch.from_numpy(~may_be_thing), persistent=False)

    def forward(self, features: Features) -> Tensor:
        hidden_block, output_layer = self.layers
        valid_count = features.voxels.level.valid_count
        return output_layer(hidden_block.apply_to_valid_rows(features.voxel_features, valid_count)).float()

    def loss(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        batch = features.batch
        assert batch.instance is not None and batch.semantic is not None
        xy = batch.points[:, :2]
        instance_groups = Groups.from_indices(batch.instance - 1, batch.instance_count)
        center_offsets = instance_groups.spread((instance_groups.max(xy) - instance_groups.max(-xy)) / 2) - xy
        thing_mask = (batch.instance > 0)[:, None]
        stuff_mask = ((batch.semantic >= 0) & self.only_stuff[batch.semantic])[:, None]
        sums = features.voxels.points.sum(torch.cat([center_offsets.where(thing_mask, 0), thing_mask, stuff_mask], 1))
        thing_counts = sums[:, 2]
        labeled_counts = sums[:, 2] + sums[:, 3]
        distance = (outputs[:, :2] - sums[:, :2] / thing_counts.clamp(min=1)[:, None]).abs().sum(1)
        thing_fraction = thing_counts / labeled_counts.clamp(min=1)
        cross_entropy = nn.functional.binary_cross_entropy_with_logits(outputs[:, 2], thing_fraction, reduction="none")
        return {
            "offset": masked_mean(distance, thing_counts > 0),
            "thing": masked_mean(cross_entropy, labeled_counts > 0),
        }

    def decode(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        point_outputs = features.voxels.points.spread(outputs)
        return {CENTER_OFFSETS.name: point_outputs[:, :2], THING_LOGITS.name: point_outputs[:, 2]}
