"""LidarMTL's backbone: SECOND's encoder, and a decoder that refines each skip connection before merging it."""

from dataclasses import replace

import torch
from torch import nn

from lidarpan.models.backbones.encoder import SparseEncoder
from lidarpan.models.layers import ResidualBlock, SparseBlock
from lidarpan.models.parts import FeatureSpec
from lidarpan_ops.conv import InverseConv3d, SubmanifoldConv3d
from lidarpan_ops.sparse import SparseTensor


class LateralUNet(SparseEncoder):
    """The `out_width` stage feeds only the neck. Context from the neck is added to the preceding stage."""

    padding_safe = True
    static_training = True

    def build_decoder(self, has_neck_context: bool) -> FeatureSpec:
        widths = self.settings.widths
        for stage, width in reversed(list(enumerate(widths))):
            upsample: nn.Module = SubmanifoldConv3d(width, width)
            if stage:
                upsample = InverseConv3d(width, widths[stage - 1], *self.conv_geometries[stage - 1])
            merge = SparseBlock(SubmanifoldConv3d(2 * width, width))
            self.decoder.append(nn.ModuleList([ResidualBlock(width), merge, SparseBlock(upsample)]))
        self.from_neck = None
        if self.settings.out_width and has_neck_context:
            self.from_neck = SparseBlock(InverseConv3d(self.settings.out_width, widths[-1], *self.conv_geometries[-1]))
        return replace(self.input_specs["voxel"], channels=widths[0])

    def decode(self, stages: list[SparseTensor], context: SparseTensor) -> SparseTensor:
        skips = stages[: len(self.decoder)]
        x = skips[-1] if self.settings.out_width else context
        if self.from_neck:
            x = self.from_neck(context, x.level, residual=x.features)
        for lateral, merge, upsample in self.decoder:
            concatenated = torch.cat([x.features, lateral(skips.pop()).features], 1)
            # The shortcut halves the channel count by summing adjacent channels.
            x = x.replace_features(
                merge(x.replace_features(concatenated)).features + concatenated[:, ::2] + concatenated[:, 1::2]
            )
            x = upsample(x, skips[-1].level) if skips else upsample(x)
        return x
