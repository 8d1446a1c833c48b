"""A backbone without sparse convolutions: it pools voxels into pillars and leaves spatial mixing to the neck."""

from dataclasses import replace
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.errors import InputError
from lidarpan.models.layers import build_linear_block
from lidarpan.models.parts import Backbone, BuildContext, FeatureSpec, FeatureSpecs, Width
from lidarpan_ops.maps import ConvGeometry
from lidarpan_ops.scatter import Groups, take_rows
from lidarpan_ops.sparse import Level, SparseTensor


class PillarPoolingSettings(Settings):
    width: Width = 64
    decoder_widths: tuple[Width, ...] = Field((64, 64), min_length=1)
    """Channels of the per-voxel layers that follow concatenation with the pillar's features and BEV context."""


def _compute_pillar_indices(voxels: Level, pillars: Level) -> Tensor:
    """Return each voxel's int32 pillar index, or -1 for padding. z is a key's last axis, so a pillar is contiguous."""
    pillar_keys = voxels.keys // voxels.shape[2]
    pillar_indices = (pillar_keys != nn.functional.pad(pillar_keys, (1, 0), value=-1)[:-1]).cumsum(0) - 1
    return pillar_indices.where((pillar_keys >= 0) & (pillar_indices < pillars.voxel_count), -1).int()


class PillarPooling(Backbone):
    """Keeps per-voxel features beside the pillar's, so that a tree and the road under it can have different classes."""

    settings_class = PillarPoolingSettings
    padding_safe = True
    static_training = True

    def __init__(self, settings: PillarPoolingSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        (column_count, row_count, z_size) = input_specs["voxel"].shape
        width = settings.width
        self.pillar_geometry = ConvGeometry((1, 1, z_size), (1, 1, z_size), (0, 0, 0))
        self.lift = build_linear_block(input_specs["voxel"].channels, width)
        self.output_specs = FeatureSpecs.from_stages(
            [replace(input_specs["voxel"], channels=width), FeatureSpec(width, shape=(column_count, row_count, 1))]
        )

    def build_decoder(self, has_neck_context: bool) -> FeatureSpec:
        if self.input_specs["voxel"].shape[2] == 1:
            raise InputError(
                "model.backbone: 'pillar_pooling' labels voxels, and with one voxel in each pillar a tree would share "
                "the class of the road under it. Use the 'point_mlp' encoder, and a smaller z size in data.grid.voxel."
            )
        width = self.settings.width
        self.merge = build_linear_block(2 * width, width)
        widths = (2 * width, *self.settings.decoder_widths)
        self.decoder: Any = nn.Sequential(*map(build_linear_block, widths, widths[1:]))
        return replace(self.input_specs["voxel"], channels=widths[-1])

    def prepare_levels(self, level: Level) -> Level:
        return level.get_downsampled_level(self.pillar_geometry)

    def forward(self, x: SparseTensor) -> list[SparseTensor]:
        voxels = x.replace_features(self.lift.apply_to_valid_rows(x.features, x.level.valid_count))
        pillars = self.prepare_levels(x.level)
        pillar_groups = Groups.from_indices(_compute_pillar_indices(x.level, pillars), pillars.voxel_count)
        return [voxels, SparseTensor(pillar_groups.max(voxels.features), pillars)]

    def decode(self, stages: list[SparseTensor], context: SparseTensor) -> SparseTensor:
        voxels, pillars = stages
        pillar_context = self.merge.apply_to_valid_rows(
            torch.cat([pillars.features, context.features], 1), pillars.level.valid_count
        )
        pillar_context = take_rows(pillar_context, _compute_pillar_indices(voxels.level, pillars.level))
        features = torch.cat([voxels.features, pillar_context], 1)
        for block in self.decoder:
            features = block.apply_to_valid_rows(features, voxels.level.valid_count)
        return voxels.replace_features(features)
