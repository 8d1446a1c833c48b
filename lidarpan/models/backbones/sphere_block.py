"""SphereFormer's transformer block, and the cell positions that it uses on downsampled levels."""

import torch
from torch import Tensor, nn

from lidarpan.models.layers import build_feed_forward
from lidarpan.models.precision import disable_autocast
from lidarpan_ops.attention import HEAD_DIM, TABLE_SHAPE, Windows, window_attention
from lidarpan_ops.conv import SparseConv3d
from lidarpan_ops.maps import ConvGeometry, Triple
from lidarpan_ops.sparse import SparseTensor


class ChildrenMean(SparseConv3d):
    """Computes each output cell's position as the mean of its input cells' positions, by a fixed-weight convolution.

    Positions are offsets in finest-level cells from the cell's index times its level's stride, which keeps them small
    enough for TF32. `stride` is the input level's.
    """

    def __init__(self, conv_geometry: ConvGeometry, stride: Triple) -> None:
        super().__init__(4, 4, *conv_geometry)
        kernel_offsets = torch.stack(torch.meshgrid(*map(torch.arange, conv_geometry.kernel), indexing="ij"), -1)
        weight = torch.eye(4).repeat(*conv_geometry.kernel, 1, 1)
        weight[..., 3, :3] = (kernel_offsets - torch.tensor(conv_geometry.padding)) * torch.tensor(stride)
        del self.weight
        self.register_buffer("weight", weight, persistent=False)

    @torch.no_grad()
    def downsample_offsets(self, offsets: SparseTensor) -> SparseTensor:
        """Return the (cells, 3) position offsets of the output level, given the input level's `offsets`."""
        with disable_autocast():
            sums = self(offsets.replace_features(nn.functional.pad(offsets.features, (0, 1), value=1)))
        return sums.replace_features(sums.features[:, :3] / sums.features[:, 3:])


class WindowAttention(nn.Module):
    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, head_count * 3 * HEAD_DIM)
        self.tables = nn.Parameter(torch.randn(head_count, *TABLE_SHAPE) * 0.02)

    def forward(self, x: Tensor, windows: Windows) -> Tensor:
        return window_attention(self.qkv(x).unflatten(1, (-1, 3, HEAD_DIM)), self.tables, windows).flatten(1)


class SphereBlock(nn.Module):
    """Half of the heads attend within cubic windows and half within radial windows. A linear projection mixes them."""

    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        head_count = width // HEAD_DIM
        self.drop_path = drop_path
        self.norm = nn.LayerNorm(width)
        self.cubic = WindowAttention(width, head_count // 2)
        self.radial = WindowAttention(width, head_count - head_count // 2)
        self.project = nn.Linear(width, width)
        self.mlp = build_feed_forward(width, 4 * width, nn.GELU)

    def _add_residual(self, x: Tensor, branch: Tensor) -> Tensor:
        if self.training and self.drop_path:
            return x.addcmul(branch, nn.functional.dropout(branch.new_ones(len(x), 1), self.drop_path))
        return x + branch

    def forward(self, x: Tensor, cubic_windows: Windows, radial_windows: Windows) -> Tensor:
        normalized = self.norm(x)
        x = self._add_residual(
            x,
            self.project(
                torch.cat([self.cubic(normalized, cubic_windows), self.radial(normalized, radial_windows)], 1)
            ),
        )
        return self._add_residual(x, self.mlp(x))
