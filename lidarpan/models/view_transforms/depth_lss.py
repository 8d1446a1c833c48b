"""BEVFusion's view transform: Lift-Splat-Shoot whose depth distribution also depends on the projected LiDAR points."""

from typing import Literal, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.errors import InputError
from lidarpan.models.camera_parts import LiftedFeatures, ViewTransform, build_camera_block
from lidarpan.models.layers import flatten_bev
from lidarpan.models.parts import BuildContext, Depth, FeatureSpecs, Fraction, Part, Width
from lidarpan.models.view_transforms.geometry import (
    DepthBins,
    compute_frustum_cell_indices,
    compute_pixel_centers,
    render_depth_images,
)
from lidarpan.structures.batch import Batch
from lidarpan_ops.bev_pool import pool_bev


class DepthLssSettings(Settings):
    width: Width = 80
    """Channels of the BEV map."""
    depth_bins: DepthBins = DepthBins()
    z_range: tuple[float, float] = (-10, 10)
    """The heights that are pooled, in meters in the LiDAR frame."""
    lidar_widths: tuple[Width, Width, Width] | None = (8, 32, 64)
    """Channels of the three convolutions that encode the LiDAR depth image. Null predicts depth from images alone."""
    lidar_dropout: Fraction = 0
    """The fraction of feature pixels whose LiDAR depth input is erased in training. At 0, a depth head learns to copy
    that input."""
    hidden_layers: Depth = 2
    """3×3 convolutions that precede the prediction of depth and features."""
    oversample: Literal[1, 2] = 2
    """Pooling cells along each side of a BEV cell. With 2, three convolutions reduce the pooled map."""
    openpcdet_geometry: bool = False
    """Whether frustum points are computed as in OpenPCDet, whose checkpoints need it: at corner-aligned pixels, at
    the near edge of each bin, and with cell coordinates truncated toward zero."""

    @model_validator(mode="after")
    def _check_z_range(self) -> Self:
        if self.z_range[0] >= self.z_range[1]:
            raise ValueError(f"'z_range' is {list(self.z_range)}; expected the lower height first.")
        return self


class DepthLss(ViewTransform):
    """Adds each pixel's features to the cells along its ray, weighted by its predicted distribution over depth."""

    settings_class = DepthLssSettings
    padding_safe = True
    pixels: Tensor
    depths: Tensor
    depth_edges: Tensor

    def __init__(self, settings: DepthLssSettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        image_spec = input_specs["image"]
        width = settings.width
        self.pooling_grid = self.bev_grid.subdivide_cells(settings.oversample)
        self.lidar_encoder = None if settings.lidar_widths is None else self._build_lidar_encoder()
        lidar_channels = settings.lidar_widths[-1] if settings.lidar_widths else 0
        widths = [lidar_channels + image_spec.channels] + [image_spec.channels] * settings.hidden_layers
        self.hidden = nn.Sequential(*map(build_camera_block, widths, widths[1:]))
        self.predict = nn.Conv2d(widths[-1], settings.depth_bins.count + width, 1)
        strides = (1, 2, 1) if settings.oversample == 2 else ()
        self.downsample = nn.Sequential(*(build_camera_block(width, width, stride=stride) for stride in strides))
        edges = settings.depth_bins.compute_edges()
        depths = edges[:-1] + (0 if settings.openpcdet_geometry else settings.depth_bins.step / 2)
        pixels = compute_pixel_centers(image_spec, align_corners=settings.openpcdet_geometry)
        self.register_buffer("pixels", pixels, persistent=False)
        self.register_buffer("depths", depths, persistent=False)
        self.register_buffer("depth_edges", edges, persistent=False)
        self.declare_outputs(width, settings.depth_bins.count)

    def _build_lidar_encoder(self) -> nn.Sequential:
        stride = self.input_specs["image"].stride
        if not self.input_specs.stages[-1].channels:
            raise InputError(
                "model.camera.view_transform.lidar_widths makes LiDAR depth an input, but model.encoder is null. "
                "Set it to null."
            )
        if stride not in (4, 8, 16):
            raise InputError(f"model.camera.neck.stride is {stride}; 'depth_lss' with lidar_widths expects 4, 8 or 16.")
        first_width, second_width, third_width = self.settings.lidar_widths
        return nn.Sequential(
            build_camera_block(1, first_width, 1),
            build_camera_block(first_width, second_width, 5, 4),
            build_camera_block(second_width, third_width, 5, stride // 4),
        )

    def adapt_pretrained_state(self, pretrained: Part) -> dict[str, Tensor]:
        """If `pretrained` has no LiDAR depth input, start with weights of zero for the channels that encode it."""
        if self.lidar_encoder is None or not isinstance(pretrained, DepthLss) or pretrained.lidar_encoder is not None:
            return {}
        name = "hidden.0.layer.weight" if len(pretrained.hidden) else "predict.weight"
        padding = (0, 0, 0, 0, self.settings.lidar_widths[-1], 0)
        return {name: nn.functional.pad(pretrained.state_dict()[name], padding)}

    def render_lidar_depth(self, batch: Batch) -> Tensor:
        """Return (B × N, 1, H, W) depth images in meters of the points of `batch` that are in the grid's xy range."""
        grid = self.build_context.grid
        x, y = batch.points[:, :2].unbind(1)
        in_range_mask = (x >= grid.low[0]) & (x <= grid.high[0]) & (y >= grid.low[1]) & (y <= grid.high[1])
        depth = render_depth_images(batch, in_range_mask).flatten(0, 1)
        if self.training and self.settings.lidar_dropout:
            stride = self.input_specs["image"].stride
            patches = depth.unflatten(2, (-1, stride)).unflatten(1, (-1, stride))
            patches.mul_(torch.rand_like(patches[:, :, :1, :, :1]) >= self.settings.lidar_dropout)
        return depth[..., None].permute(0, 3, 1, 2)

    def forward(self, image_features: Tensor, batch: Batch) -> LiftedFeatures:
        cameras = batch.cameras
        assert cameras is not None
        settings = self.settings
        x = image_features
        if self.lidar_encoder is not None:
            x = torch.cat([self.lidar_encoder(self.render_lidar_depth(batch)), x], 1)
        predictions = flatten_bev(self.predict(self.hidden(x))).flatten(0, 1)
        depth_logits, features = predictions.split([len(self.depths), settings.width], 1)
        cell_indices = compute_frustum_cell_indices(
            cameras, self.pixels, self.depths, self.pooling_grid, settings.z_range, truncate=settings.openpcdet_geometry
        )
        pooled = pool_bev(
            depth_logits.softmax(1, dtype=torch.float32),
            features.float().contiguous(),
            cell_indices.flatten(0, 3),
            batch.batch_size * self.pooling_grid.cell_count,
        )
        column_count, row_count = self.pooling_grid.shape
        bev = self.downsample(pooled.view(batch.batch_size, row_count, column_count, -1).permute(0, 3, 1, 2))
        return LiftedFeatures(bev, depth_logits.view(cell_indices.shape).movedim(4, 2), self.depth_edges)
