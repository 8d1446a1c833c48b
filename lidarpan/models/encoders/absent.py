"""The encoder of a camera-only model."""

from torch import Tensor

from lidarpan.config import Settings
from lidarpan.models.parts import BuildContext, Encoder, FeatureSpec, FeatureSpecs
from lidarpan_ops.sparse import SparseTensor
from lidarpan_ops.voxelize import Voxels


class NoEncoder(Encoder):
    """Gives each voxel zero channels, so that no point affects the network's features."""

    padding_safe = True

    def __init__(self, settings: Settings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.output_specs["voxel"] = FeatureSpec(0, shape=build_context.grid.shape)

    def forward(self, points: Tensor, voxels: Voxels) -> SparseTensor:
        return SparseTensor(points.new_empty(voxels.level.voxel_count, 0), voxels.level)
