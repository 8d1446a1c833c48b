"""Loads the camera branch and the fuser of OpenPCDet's BEVFusion into lidarpan's modules."""

from typing import TYPE_CHECKING, Any

import torch

from lidarpan.errors import FileError

if TYPE_CHECKING:
    from lidarpan.inference.openpcdet.weights import WeightLoader

FUSER_NORM_EPS = 1e-5
_SWIN_LAYER_NAMES = {
    "norm1": "norm1",
    "qkv": "attn.w_msa.qkv",
    "proj": "attn.w_msa.proj",
    "norm2": "norm2",
    "fc1": "ffn.layers.0.0",
    "fc2": "ffn.layers.1",
}


def _load_swin(loader: "WeightLoader", swin: Any) -> None:
    loader.load_layer(swin.patch_embedding, "image_backbone.patch_embed.projection")
    loader.load_layer(swin.patch_norm, "image_backbone.patch_embed.norm")
    for stage_index, stage in enumerate(swin.stages):
        if stage_index:
            for key, parameter in stage.merging.named_parameters():
                name = f"image_backbone.stages.{stage_index - 1}.downsample.{key}"
                # OpenPCDet orders a patch's values by channel, row and column; lidarpan by column, row and channel.
                values = loader.pop_tensor(name, parameter.shape).unflatten(-1, (-1, 2, 2))
                parameter.copy_(values.transpose(-1, -3).flatten(-3))
        for block_index, block in enumerate(stage.blocks):
            name = f"image_backbone.stages.{stage_index}.blocks.{block_index}"
            for attribute, layer_name in _SWIN_LAYER_NAMES.items():
                loader.load_layer(getattr(block, attribute), f"{name}.{layer_name}")
            table = block.relative_position_bias_table
            table.copy_(loader.pop_tensor(f"{name}.attn.w_msa.relative_position_bias_table", table.shape))
            loader.pop_tensor(f"{name}.attn.w_msa.relative_position_index", stage.layouts[0].bias_indices.shape)
    for stage_index, norm in enumerate(swin.output_norms, swin.settings.first_output):
        loader.load_layer(norm, f"image_backbone.norm{stage_index}")


def _check_frustum(loader: "WeightLoader", transform: Any) -> None:
    """Raise `FileError` unless the geometry that the checkpoint stores is that of `transform`."""
    grid = transform.pooling_grid
    z_low, z_high = transform.settings.z_range
    cell_size = torch.tensor([*grid.cell_size, z_high - z_low])
    pixels = transform.pixels.expand(len(transform.depths), -1, -1, -1)
    expected_tensors = {
        "dx": cell_size,
        "bx": torch.tensor([*grid.origin, z_low]) + cell_size / 2,
        "nx": torch.tensor([*grid.shape, 1.0]),
        "frustum": torch.cat([pixels, transform.depths.view(-1, 1, 1, 1).expand_as(pixels[..., :1])], 3),
    }
    for key, expected in expected_tensors.items():
        if not torch.allclose(loader.pop_tensor(f"vtransform.{key}", expected.shape), expected, atol=1e-4):
            raise FileError(
                f"'vtransform.{key}' differs from the bounds in VTRANSFORM. Give the config that it was trained with.",
                path=loader.checkpoint.path,
            )


def _load_view_transform(loader: "WeightLoader", transform: Any) -> None:
    _check_frustum(loader, transform)
    sequences = {
        "dtransform": transform.lidar_encoder,
        "depthnet": transform.hidden,
        "downsample": transform.downsample,
    }
    for name, blocks in sequences.items():
        for index, block in enumerate(blocks):
            loader.load_conv_norm(block, f"vtransform.{name}.{3 * index}", f"vtransform.{name}.{3 * index + 1}")
    loader.load_layer(transform.predict, "vtransform.depthnet.6")
    for block in transform.downsample:  # OpenPCDet runs these on a map indexed (x, y)
        block.layer.weight.copy_(block.layer.weight.mT.clone())


def _load_fuser(loader: "WeightLoader", fuser: Any) -> None:
    """Split the convolution into its camera and LiDAR halves, and fold the norm into both."""
    _, _, height_count, lidar_channels, out_channels = fuser.layer.weight.shape
    channel_counts = [fuser.camera_projection.in_channels, lidar_channels * height_count]
    weight = loader.pop_tensor("fuser.conv.0.weight", (out_channels, sum(channel_counts), 3, 3))
    gain, bias, mean, variance = (
        loader.pop_tensor(f"fuser.conv.1.{key}", (out_channels,))
        for key in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gain * (variance + FUSER_NORM_EPS).rsqrt()
    camera_weight, lidar_weight = (weight * scale.view(-1, 1, 1, 1)).split(channel_counts, 1)
    fuser.camera_projection.weight.copy_(camera_weight)
    fuser.layer.weight.copy_(loader.to_height_compression_kernel(lidar_weight, height_count))
    fuser.layer.bias.copy_(bias - mean * scale)


def load_camera_weights(loader: "WeightLoader", camera: Any, fuser: Any) -> None:
    """Load IMAGE_BACKBONE, NECK and VTRANSFORM from `loader` into the branch `camera`, and FUSER into `fuser`."""
    _load_swin(loader, camera.backbone)
    for index, blocks in enumerate(camera.neck.levels):
        for block, name in zip(blocks, (f"neck.lateral_convs.{index}", f"neck.fpn_convs.{index}"), strict=True):
            loader.load_conv_norm(block, f"{name}.conv", f"{name}.bn")
    _load_view_transform(loader, camera.view_transform)
    _load_fuser(loader, fuser)
