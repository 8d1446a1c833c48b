"""MatrixVT's view transform, which reduces each image to one row and lifts it with matrix products alone."""

import torch
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.models.camera_parts import LiftedFeatures, ViewTransform, build_camera_block
from lidarpan.models.image_backbones.residual import BasicBlock
from lidarpan.models.layers import ConvNormAct
from lidarpan.models.parts import BuildContext, Depth, FeatureSpecs, Width
from lidarpan.models.view_transforms.geometry import DepthBins, compute_frustum_cell_indices, compute_pixel_centers
from lidarpan.structures.batch import Batch, CameraBatch

CALIBRATION_CHANNELS = 18
"""Two rows of the intrinsics and three of `camera_from_lidar`."""
UNLIMITED_Z_RANGE = (-1e4, 1e4)


class MatrixSettings(Settings):
    width: Width = 80
    """Channels of the BEV map."""
    hidden_width: Width = 512
    depth_bins: DepthBins = DepthBins(low=2, high=58, step=0.5)
    depth_blocks: Depth = 3
    """Residual blocks that precede the prediction of depth."""
    column_blocks: Depth = 2
    """Residual blocks on the features of the columns."""


def lift_columns(depth: Tensor, features: Tensor, cell_indices: Tensor, cell_count: int) -> Tensor:
    """Return the (B, `cell_count`, C) map ((`depth` · ring) ⊙ ray)ᵀ · `features`, for the W image columns of a sample.

    `depth` is (B, W, D) probabilities, `features` is (B, W, C), and `cell_indices` is the (B, W, D) cell of each column
    and bin, or -1. The binary ring matrix marks the cells that a bin reaches from any column, and the binary ray matrix
    those that a column reaches at any bin.
    """
    batch_size, column_count, bin_count = depth.shape
    targets = cell_indices.long().where(cell_indices >= 0, cell_count)
    ring = features.new_zeros(batch_size, bin_count, cell_count + 1).scatter_(2, targets.mT, 1)[..., :-1]
    ray = features.new_zeros(batch_size, column_count, cell_count + 1).scatter_(2, targets, 1)[..., :-1]
    return ((depth.to(features.dtype) @ ring) * ray).mT @ features


def _build_row_block(in_channels: int, out_channels: int) -> ConvNormAct:
    return ConvNormAct(nn.Conv2d(in_channels, out_channels, (1, 3), padding=(0, 1), bias=False), nn.BatchNorm2d, 0)


class ColumnEncoder(nn.Module):
    """MatrixVT's prime extraction: (M, C, h, w) features and depth to one vector and one distribution per column."""

    def __init__(self, settings: MatrixSettings) -> None:
        super().__init__()
        width = settings.width
        hidden_width = settings.hidden_width
        self.pixel_layers = nn.Sequential(
            nn.Conv2d(width, hidden_width, 1), nn.Sigmoid(), nn.Conv2d(hidden_width, width, 1)
        )
        self.expand = _build_row_block(width, hidden_width)
        self.blocks = nn.ModuleList(
            nn.Sequential(_build_row_block(hidden_width, hidden_width), _build_row_block(hidden_width, hidden_width))
            for _ in range(settings.column_blocks)
        )
        self.reduce = _build_row_block(hidden_width, width)
        self.row_logits = nn.Sequential(build_camera_block(width, width), nn.Conv2d(width, 1, 3, padding=1, bias=False))

    def forward(self, features: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
        """Reduce (M, C, h, w) `features` and (M, D, h, w) `depth` probabilities to (M, w, C) and (M, w, D)."""
        x = self.expand(self.pixel_layers(features).amax(2, keepdim=True))
        for block in self.blocks:
            x = x + block(x)
        row_weights = self.row_logits(features).softmax(2, dtype=torch.float32)
        return self.reduce(x)[:, :, 0].mT, (depth * row_weights).sum(2).mT


class MatrixTransform(ViewTransform):
    """BEVDepth's depth network, whose channels the calibration gates, then `ColumnEncoder` and `lift_columns`."""

    settings_class = MatrixSettings
    padding_safe = True
    pixels: Tensor
    depth_edges: Tensor

    def __init__(self, settings: MatrixSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        hidden_width = settings.hidden_width
        self.stem = build_camera_block(input_specs["image"].channels, hidden_width)
        self.gates = nn.Sequential(
            nn.Linear(CALIBRATION_CHANNELS, hidden_width),
            nn.ReLU(),
            nn.Linear(hidden_width, 2 * hidden_width),
            nn.Sigmoid(),
        )
        self.predict_features = nn.Conv2d(hidden_width, settings.width, 1)
        self.predict_depth = nn.Sequential(
            *(BasicBlock(hidden_width) for _ in range(settings.depth_blocks)),
            nn.Conv2d(hidden_width, settings.depth_bins.count, 1),
        )
        self.column_encoder = ColumnEncoder(settings)
        # Projection is linear in the pixel, so the mean of a column's frustum points is that of its mean pixel.
        pixels = compute_pixel_centers(input_specs["image"]).mean(0, keepdim=True)
        self.register_buffer("pixels", pixels, persistent=False)
        self.register_buffer("depth_edges", settings.depth_bins.compute_edges(), persistent=False)
        self.declare_outputs(settings.width, settings.depth_bins.count)

    def _compute_gates(self, cameras: CameraBatch) -> tuple[Tensor, ...]:
        """Return the (B × N, C, 1, 1) factors of the feature branch and of the depth branch for `cameras`."""
        intrinsics = cameras.intrinsics[:, :, :2] / cameras.images.shape[-1]
        calibration = torch.cat([intrinsics.flatten(2), cameras.camera_from_lidar[:, :, :3].flatten(2)], 2)
        return self.gates(calibration.flatten(0, 1))[..., None, None].chunk(2, 1)

    def compute_cell_indices(self, cameras: CameraBatch) -> Tensor:
        """Return the (B, N × w, D) cell of each column and depth bin of `cameras` in its own sample's map, or -1."""
        bin_centers = (self.depth_edges[:-1] + self.depth_edges[1:]) / 2
        indices = compute_frustum_cell_indices(cameras, self.pixels, bin_centers, self.bev_grid, UNLIMITED_Z_RANGE)
        return (indices % self.bev_grid.cell_count).where(indices >= 0, -1).flatten(1, 3)

    def forward(self, image_features: Tensor, batch: Batch) -> LiftedFeatures:
        cameras = batch.cameras
        assert cameras is not None
        x = self.stem(image_features)
        feature_gate, depth_gate = self._compute_gates(cameras)
        depth_logits = self.predict_depth(x * depth_gate)
        features, depth = self.column_encoder(
            self.predict_features(x * feature_gate), depth_logits.softmax(1, dtype=torch.float32)
        )
        cell_indices = self.compute_cell_indices(cameras)
        features = features.reshape(*cell_indices.shape[:2], -1)
        bev = lift_columns(depth.reshape(cell_indices.shape), features, cell_indices, self.bev_grid.cell_count)
        bev = bev.unflatten(1, self.bev_grid.shape[::-1]).permute(0, 3, 1, 2)
        return LiftedFeatures(bev, depth_logits.unflatten(0, cameras.valid.shape), self.depth_edges)
