"""Semantic segmentation with the cross-task decoder's class queries."""

from torch import Tensor, nn

from lidarpan.models.heads.semantic import PointSemanticHead, SemanticSettings
from lidarpan.models.parts import AxisLabels, BuildContext, Features, FeatureSpecs


class ClassQueryHead(PointSemanticHead):
    """A voxel's logits are the scaled dot products of its projected features with its own sample's class queries."""

    required_features = frozenset({"voxel", "class_queries"})
    padding_safe = True

    def __init__(self, settings: SemanticSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.classify = nn.Identity()  # type: ignore[assignment]

    def get_class_axis_labels(self) -> dict[str, AxisLabels]:
        return {}

    def forward(self, features: Features) -> Tensor:
        voxel_layout = features.exchange_output.voxel_layout
        classifiers = features.exchange_output.classifiers
        return voxel_layout.unpad_values(voxel_layout.pad_values(features.voxel_features) @ classifiers.mT)
