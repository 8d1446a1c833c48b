"""The BEV map segmentation head. Layers may overlap, so each has its own sigmoid."""

from pydantic import Field
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.models.layers import build_conv_block
from lidarpan.models.losses import masked_mean
from lidarpan.models.outputs import BEV_MAP
from lidarpan.models.parts import (
    AxisLabels,
    BuildContext,
    Depth,
    Features,
    FeatureSpecs,
    Head,
    Width,
    label_output_channels,
)


class MapSettings(Settings):
    width: Width = 128
    depth: Depth = 2
    upsample: int = Field(2, ge=1, le=8)
    """Map cells along each side of a BEV feature cell."""


class MapHead(Head):
    settings_class = MapSettings
    required_labels = frozenset({"map"})
    required_features = frozenset({"bev"})
    outputs = (BEV_MAP,)
    padding_safe = True
    static_training = True
    static_loss = True

    def __init__(self, settings: MapSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.bev_grid = self.bev_grid.subdivide_cells(settings.upsample)
        widths = [input_specs["bev"].channels] + [settings.width] * settings.depth
        classifier = nn.Conv2d(widths[-1], len(build_context.taxonomy.map_layers) * settings.upsample**2, 1)
        hidden_blocks = (build_conv_block(in_channels, settings.width) for in_channels in widths[:-1])
        self.layers = nn.Sequential(*hidden_blocks, classifier, nn.PixelShuffle(settings.upsample))

    def get_class_axis_labels(self) -> dict[str, AxisLabels]:
        layers = self.build_context.taxonomy.map_layers
        cells = range(self.settings.upsample**2)
        return label_output_channels(
            f"layers.{self.settings.depth}", [f"{name}/{cell}" for name in layers for cell in cells]
        )

    def forward(self, features: Features) -> Tensor:
        return self.layers(features.bev).float()

    def loss(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        """Return cross-entropy and Dice terms. Dice keeps empty cells from dominating thin layers such as dividers."""
        assert features.batch.bev is not None
        labels = features.batch.bev.sample_values(self.bev_grid.compute_cell_centers(outputs.device))
        logits = outputs.flatten(2)
        valid_mask = labels >= 0
        target = (labels > 0).float()
        cross_entropy = nn.functional.binary_cross_entropy_with_logits(logits, target, reduction="none")
        probabilities = logits.sigmoid() * valid_mask
        positive_counts = target.sum((0, 2))
        dice = 2 * (probabilities * target).sum((0, 2)) / (probabilities.sum((0, 2)) + positive_counts).clamp(min=1)
        return {
            "cross_entropy": masked_mean(cross_entropy, valid_mask),
            "dice": masked_mean(1 - dice, positive_counts > 0),
        }

    def decode(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        return {BEV_MAP.name: outputs.sigmoid()}
