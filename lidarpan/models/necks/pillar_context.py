"""A BEV pyramid of only dense layers, whose output is also projected back to the pillars."""

from torch import Tensor, nn

from lidarpan.models.layers import ConvNormAct, build_linear_block, flatten_bev
from lidarpan.models.necks.pyramid import BevPyramid, NeckInputConv, PyramidSettings
from lidarpan.models.parts import BuildContext, FeatureSpecs
from lidarpan_ops.scatter import take_rows
from lidarpan_ops.sparse import SparseTensor


class DenseHeightCompressionConv(NeckInputConv):
    """The dense equivalent of `HeightCompressionConv`. Outputs (B, C, H, W)."""

    def __init__(self, in_channels: int, out_channels: int, z_size: int, stride: int) -> None:
        super().__init__(nn.Conv2d(z_size * in_channels, out_channels, 3, stride, 1, bias=False), nn.BatchNorm2d, 0)

    def forward(self, x: SparseTensor, camera_bev: Tensor | None = None) -> Tensor:  # type: ignore[override]
        lidar_bev = x.dense().flatten(3).permute(0, 3, 1, 2)
        if camera_bev is None:
            return super().forward(lidar_bev)
        return self.apply_norm(self.layer(lidar_bev) + self.project_cameras(camera_bev), relu=True)


class PillarContext(BevPyramid):
    """Computes each pillar's context with a linear layer on the BEV cell that contains it."""

    padding_safe = True
    static_training = True
    returns_context = True

    def __init__(self, settings: PyramidSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.context: ConvNormAct | None = None

    def build_input_block(self, in_channels: int, out_channels: int, z_size: int, stride: int) -> NeckInputConv:
        return DenseHeightCompressionConv(in_channels, out_channels, z_size, stride)

    def build_context_layers(self) -> None:
        self.context = build_linear_block(self.output_specs["bev"].channels, self.input_specs.stages[-1].channels)

    def forward(self, x: SparseTensor, camera_bev: Tensor | None = None) -> tuple[Tensor, SparseTensor]:
        bev, _ = super().forward(x, camera_bev)
        if self.context is None:
            return bev, x
        (column_count, row_count, _) = self.output_specs["bev"].shape
        factor = self.output_specs["bev"].stride // self.input_specs.stages[-1].stride
        batch_index, column, row, _ = x.level.coordinates().unbind(1)
        cell_indices = ((batch_index * row_count + row // factor) * column_count + column // factor).where(
            batch_index >= 0, -1
        )
        cell_features = take_rows(flatten_bev(bev).flatten(0, 1), cell_indices)
        return bev, x.replace_features(self.context.apply_to_valid_rows(cell_features, x.level.valid_count))
