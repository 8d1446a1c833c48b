"""A custom backbone: one strided and one submanifold sparse convolution for each stage."""

from torch import nn

from lidarpan.config import Settings
from lidarpan.models.layers import SparseBlock
from lidarpan.models.parts import Backbone, BuildContext, FeatureSpec, FeatureSpecs
from lidarpan_ops.conv import SparseConv3d, SubmanifoldConv3d
from lidarpan_ops.sparse import SparseTensor


class PlainSettings(Settings):
    widths: tuple[int, ...] = (16, 32)


class PlainBackbone(Backbone):
    settings_class = PlainSettings

    def __init__(self, settings: PlainSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.stages = nn.ModuleList()
        stage_specs = []
        spec = input_specs["voxel"]
        for width in settings.widths:
            strided = SparseConv3d(spec.channels, width, kernel=3, stride=2, padding=1)
            self.stages.append(nn.Sequential(SparseBlock(strided), SparseBlock(SubmanifoldConv3d(width, width))))
            spec = FeatureSpec(width, spec.stride * 2, strided.window.compute_output_shape(spec.shape))
            stage_specs.append(spec)
        self.output_specs = FeatureSpecs.from_stages(stage_specs)

    def forward(self, x: SparseTensor) -> list[SparseTensor]:
        """Return each stage's output for the voxel features `x`, finest first."""
        return [x := stage(x) for stage in self.stages]
