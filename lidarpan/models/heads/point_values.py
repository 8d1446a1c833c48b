"""LidarMTL's five per-point tasks. Each is a linear layer on a voxel, supervised by the mean target of its points."""

from typing import ClassVar

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.errors import InputError
from lidarpan.models.heads.detection import compute_focal_loss, compute_logit
from lidarpan.models.losses import masked_mean
from lidarpan.models.outputs import OutputSpec
from lidarpan.models.parts import BuildContext, Features, FeatureSpecs, Head
from lidarpan.structures.batch import Batch
from lidarpan.structures.ground_classes import GROUND_TYPE_BY_CLASS
from lidarpan.structures.point_targets import DRIVABLE_LAYER, PointTargetGenerator

SMOOTH_L1_BETA = 1 / 9
"""In meters."""


class PointValueSettings(Settings):
    weight: PositiveFloat = 1.0
    """Loss weight, applied before task balancing."""


class PointValueHead(Head):
    """Uses sigmoids and cross-entropy by default. A point without a voxel, such as an invalid point, gets NaN.

    The name of its one output selects the target in `PointTargetGenerator`.
    """

    settings_class = PointValueSettings
    required_features = frozenset({"voxel"})
    channels: ClassVar[int] = 1

    def __init__(self, settings: PointValueSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.predict = nn.Linear(input_specs["voxel"].channels, self.channels)
        self.truth = PointTargetGenerator(build_context.taxonomy)

    def forward(self, features: Features) -> Tensor:
        return self.predict(features.voxel_features).float()

    def compute_targets(self, batch: Batch) -> Tensor:
        """Return the (N, C) targets of the points in `batch`, NaN where unknown."""
        return getattr(self.truth, f"compute_{self.outputs[0].name}")(batch)

    def compute_loss_terms(self, outputs: Tensor, target: Tensor, valid_mask: Tensor) -> dict[str, Tensor]:
        """Return the loss terms of (voxels, C) `outputs` against `target`, over the (voxels,) `valid_mask`."""
        cross_entropy = nn.functional.binary_cross_entropy_with_logits(outputs, target, reduction="none")
        return {"cross_entropy": masked_mean(cross_entropy.mean(1), valid_mask)}

    def loss(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        point_targets = self.compute_targets(features.batch)
        sums = features.voxels.points.sum(torch.cat([point_targets.nan_to_num(), ~point_targets[:, :1].isnan()], 1))
        terms = self.compute_loss_terms(outputs, sums[:, :-1] / sums[:, -1:].clamp(min=1), sums[:, -1] > 0)
        return {name: self.settings.weight * term for name, term in terms.items()}

    def compute_point_values(self, outputs: Tensor, features: Features) -> Tensor:
        """Convert (voxels, C) `outputs` to (N, C) predictions for the points in `features`."""
        return features.voxels.points.spread(outputs.sigmoid())

    def decode(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        values = self.compute_point_values(outputs, features).where(
            features.voxels.points.rows[:, None] >= 0, torch.nan
        )
        # ONNX's Squeeze rejects an axis whose size is not 1.
        return {self.outputs[0].name: values[:, 0] if values.shape[1] == 1 else values}


class ForegroundHead(PointValueHead):
    required_labels = frozenset({"boxes"})
    outputs = (OutputSpec("foreground"),)
    padding_safe = True
    static_training = True

    def __init__(self, settings: PointValueSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        nn.init.constant_(self.predict.bias, compute_logit(0.05))

    def compute_loss_terms(self, outputs: Tensor, target: Tensor, valid_mask: Tensor) -> dict[str, Tensor]:
        foreground_mask = target >= 0.5
        return {
            "focal": compute_focal_loss(outputs, foreground_mask).where(valid_mask[:, None], 0).sum()
            / foreground_mask.sum().clamp(min=1)
        }


class PartLocationHead(PointValueHead):
    """Supervised only inside boxes, so its values are undefined elsewhere."""

    required_labels = frozenset({"boxes"})
    outputs = (OutputSpec("part_location", "view_dependent"),)  # a flip mirrors the box axes
    channels = 3
    padding_safe = True
    static_training = True


class DrivableHead(PointValueHead):
    required_labels = frozenset({"map"})
    outputs = (OutputSpec("drivable"),)
    padding_safe = True
    static_training = True

    def __init__(self, settings: PointValueSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        if self.truth.drivable_layer is None:
            raise InputError(
                f"model.heads: a head of type drivable needs the map layer '{DRIVABLE_LAYER}', and the data has only "
                f"{', '.join(build_context.taxonomy.map_layers)}. Set that head to null."
            )


class GroundHead(PointValueHead):
    required_labels = frozenset({"semantic"})
    outputs = (OutputSpec("ground"),)
    padding_safe = True
    static_training = True

    def __init__(self, settings: PointValueSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        if not self.truth.has_ground:
            raise InputError(
                "model.heads: heads of type ground and ground_height need a class of ground, and the data has none. "
                f"Set them to null, or rename a class to one of: {', '.join(GROUND_TYPE_BY_CLASS)}."
            )


class GroundHeightHead(GroundHead):
    """Regresses the ground z under a voxel, which varies little, and outputs each point's height above it."""

    outputs = (OutputSpec("height_above_ground"),)
    padding_safe = True
    static_training = True

    def __init__(self, settings: PointValueSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        nn.init.zeros_(self.predict.weight)
        nn.init.zeros_(self.predict.bias)

    def forward(self, features: Features) -> Tensor:
        return super().forward(features) - self.build_context.sensor.height

    def compute_targets(self, batch: Batch) -> Tensor:
        return batch.points[:, 2:3] - super().compute_targets(batch)

    def compute_loss_terms(self, outputs: Tensor, target: Tensor, valid_mask: Tensor) -> dict[str, Tensor]:
        error = nn.functional.smooth_l1_loss(outputs, target, reduction="none", beta=SMOOTH_L1_BETA)
        return {"height": masked_mean(error[:, 0], valid_mask)}

    def compute_point_values(self, outputs: Tensor, features: Features) -> Tensor:
        return features.batch.points[:, 2:3] - features.voxels.points.spread(outputs)
