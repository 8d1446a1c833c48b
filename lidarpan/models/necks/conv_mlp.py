"""AOP-Net's neck: a BEV pyramid of Simplified ConvMLP blocks."""

from pydantic import Field
from torch import Tensor, nn

from lidarpan.models.layers import ConvNormAct, build_conv_block
from lidarpan.models.necks.pyramid import BevPyramid, PyramidSettings
from lidarpan.models.parts import Width


class ConvMlpSettings(PyramidSettings):
    depths: tuple[Width, ...] = (6, 11)
    """Blocks in each level, including its initial standard convolution."""
    mlp_ratio: int = Field(2, ge=1, le=16)
    """Ratio of a block's hidden MLP channels to the level's channels."""


class _ResidualBranch(ConvNormAct):
    """A convolution and BatchNorm, added to a skip connection without activation."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__(convolution, nn.BatchNorm2d, 0)
        # At unit scale, twenty consecutive branches would dominate the skip connection.
        nn.init.constant_(self.norm.weight, 0.2)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:  # type: ignore[override]
        return self.apply_norm(self.layer(x), skip)


class SimplifiedConvMlp(nn.Module):
    """A per-cell MLP followed by a depthwise 3×3 convolution, each with a skip connection."""

    def __init__(self, width: int, ratio: int) -> None:
        super().__init__()
        self.widen = build_conv_block(width, ratio * width, 1)
        self.narrow = _ResidualBranch(nn.Conv2d(ratio * width, width, 1, bias=False))
        self.depthwise = _ResidualBranch(nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        x = self.narrow(self.widen(x), x)
        return self.depthwise(x, x)


class ConvMlpPyramid(BevPyramid):
    settings_class = ConvMlpSettings  # type: ignore[assignment]
    padding_safe = True
    static_training = True

    def build_block(self, level: int, width: int) -> nn.Module:
        return SimplifiedConvMlp(width, self.settings.mlp_ratio)
