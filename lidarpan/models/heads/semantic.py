"""Semantic segmentation heads on voxels and on BEV cells."""

from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.models.layers import build_conv_block, flatten_bev
from lidarpan.models.losses import SegmentationLoss
from lidarpan.models.outputs import PROBABILITIES
from lidarpan.models.parts import (
    AxisLabels,
    BuildContext,
    Features,
    FeatureSpecs,
    Fraction,
    Head,
    Width,
    label_output_channels,
)
from lidarpan.structures.batch import Batch
from lidarpan_ops.scatter import take_rows


class SemanticSettings(Settings):
    class_balance: Fraction = 0.0
    """Cross-entropy weights a label by (its count in the batch)^-class_balance. 0.5 helps short runs."""


class PointSemanticHead(Head):
    """Classifies voxels; a point takes its voxel's probabilities."""

    settings_class = SemanticSettings
    required_labels = frozenset({"semantic"})
    required_features = frozenset({"voxel"})
    outputs = (PROBABILITIES,)
    padding_safe = True
    static_training = True
    static_loss = True

    def __init__(self, settings: SemanticSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.classify = nn.Linear(input_specs["voxel"].channels, len(build_context.taxonomy.classes))
        self.criterion = SegmentationLoss(build_context.taxonomy, settings.class_balance)

    def get_class_axis_labels(self) -> dict[str, AxisLabels]:
        return label_output_channels("classify", self.build_context.taxonomy.classes)

    def forward(self, features: Features) -> Tensor:
        return self.classify(features.voxel_features)

    def loss(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        return self.criterion(outputs, features.voxels.points.rows, features.batch.semantic)

    def decode(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        return {PROBABILITIES.name: features.voxels.points.spread(outputs.float().softmax(1))}


class BevSemanticSettings(SemanticSettings):
    width: Width = 64


class BevSemanticHead(Head):
    """Classifies BEV cells, as auxiliary supervision of the neck. Labels points only if no other head does."""

    settings_class = BevSemanticSettings
    required_labels = frozenset({"semantic"})
    required_features = frozenset({"bev"})
    outputs = (PROBABILITIES.to_fallback(),)
    padding_safe = True
    static_training = True
    static_loss = True

    def __init__(self, settings: BevSemanticSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        classify = nn.Conv2d(settings.width, len(build_context.taxonomy.classes), 1)
        self.layers = nn.Sequential(build_conv_block(input_specs["bev"].channels, settings.width), classify)
        self.criterion = SegmentationLoss(build_context.taxonomy, settings.class_balance)

    def get_class_axis_labels(self) -> dict[str, AxisLabels]:
        return label_output_channels("layers.1", self.build_context.taxonomy.classes)

    def forward(self, features: Features) -> Tensor:
        """Return the (B × cells, classes) logits of the BEV map in `features`."""
        return flatten_bev(self.layers(features.bev)).flatten(0, 1)

    def _compute_cell_indices(self, batch: Batch) -> Tensor:
        return self.bev_grid.compute_batch_cell_indices(batch.points, batch.batch_index, clamp=True)

    def loss(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        return self.criterion(outputs, self._compute_cell_indices(features.batch), features.batch.semantic)

    def decode(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        return {PROBABILITIES.name: take_rows(outputs.float().softmax(1), self._compute_cell_indices(features.batch))}
