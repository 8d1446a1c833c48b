"""M2BEV's view transform, which predicts no depth: every voxel on a pixel's ray gets that pixel's features."""

import torch
from torch import Tensor

from lidarpan.config import Settings
from lidarpan.models.camera_parts import LiftedFeatures, ViewTransform
from lidarpan.models.layers import flatten_bev
from lidarpan.models.parts import BuildContext, FeatureSpecs
from lidarpan.structures.batch import Batch, CameraBatch
from lidarpan_ops.scatter import take_rows


class VoxelSampling(ViewTransform):
    """Each voxel reads the pixel that its center projects to, averaged over the cameras that see it.

    The voxels are the BEV cells, divided along z as the neck's input is. Height becomes channels, lowest layer first.
    """

    padding_safe = True
    cell_centers: Tensor
    layer_heights: Tensor

    def __init__(self, settings: Settings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        grid = build_context.grid
        layer_count = input_specs.stages[-1].shape[2]
        layer_heights = grid.low[2] + (torch.arange(layer_count) + 0.5) * (grid.high[2] - grid.low[2]) / layer_count
        self.register_buffer("cell_centers", self.bev_grid.compute_cell_centers(layer_heights.device), persistent=False)
        self.register_buffer("layer_heights", layer_heights, persistent=False)
        self.declare_outputs(layer_count * input_specs["image"].channels)

    def compute_pixel_indices(self, cameras: CameraBatch) -> Tensor:
        """Return the (B, N, cells × layers) index of each voxel in the flattened image features of `cameras`.

        It is -1 for a voxel that is behind the camera or outside its image, and for a camera that is not valid.
        """
        image_spec = self.input_specs["image"]
        width, height, _ = image_spec.shape
        # A matmul might run in half precision or TF32, which is off by several pixels.
        projections = (cameras.intrinsics[..., None] * cameras.camera_from_lidar[:, :, None, :3]).sum(3)
        x_factor, y_factor, z_factor, offset = projections[..., None, None].unbind(3)
        x, y = self.cell_centers.split(1, 1)
        projected = (x_factor * x + y_factor * y + offset) + z_factor * self.layer_heights
        scaled_u, scaled_v, depth = projected.flatten(3).unbind(2)
        column = (scaled_u / (depth * image_spec.stride)).floor()
        row = (scaled_v / (depth * image_spec.stride)).floor()
        visible_mask = (depth > 0) & (column >= 0) & (column < width) & (row >= 0) & (row < height)
        image_indices = torch.arange(cameras.valid.numel(), dtype=torch.int32, device=depth.device)
        pixel_indices = (image_indices.view_as(cameras.valid)[..., None] * height + row.int()) * width + column.int()
        return pixel_indices.where(visible_mask & cameras.valid[..., None], -1)

    def forward(self, image_features: Tensor, batch: Batch) -> LiftedFeatures:
        assert batch.cameras is not None
        pixel_features = flatten_bev(image_features).flatten(0, 1)
        pixel_indices = self.compute_pixel_indices(batch.cameras).transpose(0, 1).flatten(1)
        sums = take_rows(pixel_features, pixel_indices[0])
        for camera_pixel_indices in pixel_indices[1:]:
            sums += take_rows(pixel_features, camera_pixel_indices)
        means = sums / (pixel_indices >= 0).sum(0).clamp(min=1)[:, None]
        return LiftedFeatures(means.view(batch.batch_size, *self.bev_grid.shape[::-1], -1).permute(0, 3, 1, 2))
