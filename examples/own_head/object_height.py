"""A custom head that predicts, for each point, the height of the object that it belongs to."""

from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.models.losses import masked_mean
from lidarpan.models.outputs import OutputSpec
from lidarpan.models.parts import BuildContext, Features, FeatureSpecs, Head
from lidarpan_ops.boxes import points_in_boxes


class HeightSettings(Settings):
    width: int = 64


class ObjectHeight(Head):
    settings_class = HeightSettings
    required_labels = frozenset({"boxes"})
    required_features = frozenset({"voxel"})
    outputs = (OutputSpec("object_height"),)

    def __init__(self, settings: HeightSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        hidden = nn.Linear(input_specs["voxel"].channels, settings.width)
        self.layers = nn.Sequential(hidden, nn.ReLU(), nn.Linear(settings.width, 1))

    def forward(self, features: Features) -> Tensor:
        """Return (N,) heights in meters from `features`. Each point takes its voxel's value."""
        return features.voxels.points.spread(self.layers(features.voxel_features).float())[:, 0]

    def loss(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        batch = features.batch
        boxes = features.batch.boxes
        assert boxes is not None  # guaranteed by `required_labels`
        box_indices = points_in_boxes(batch.points, boxes.geometry, batch.batch_index, boxes.valid)
        heights = boxes.geometry[batch.batch_index, box_indices, 5]
        return {"error": masked_mean((outputs - heights).abs(), box_indices >= 0)}

    def decode(self, outputs: Tensor, features: Features) -> dict[str, Tensor]:
        return {"object_height": outputs}
