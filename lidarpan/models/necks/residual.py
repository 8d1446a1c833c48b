"""The BEV network of the camera-only models."""

from torch import nn

from lidarpan.models.image_backbones.residual import BasicBlock
from lidarpan.models.necks.pyramid import BevPyramid


class ResidualPyramid(BevPyramid):
    """A BEV pyramid in which each level's first convolution is followed by residual blocks."""

    padding_safe = True
    static_training = True

    def build_block(self, level: int, width: int) -> nn.Module:
        return BasicBlock(width)
