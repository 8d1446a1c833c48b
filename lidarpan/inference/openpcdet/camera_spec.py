"""Translates the camera sections of an OpenPCDet config: BEVFusion's image backbone, neck, view transform and fuser."""

import math
from collections.abc import Callable
from typing import Any

from lidarpan.inference.openpcdet import schema
from lidarpan.models.camera_parts import ImageBackbone
from lidarpan.models.image_backbones.swin import PATCH_SIZE

NUSCENES_IMAGE_WIDTH = 1600
LIDAR_STRIDE = 8
IMAGE_STRIDE = 8
CAMERA_STEPS = ("image_calibrate", "image_normalize")
"""DATA_PROCESSOR steps whose work `fit_camera` and the camera branch do."""

type SupportCheck = Callable[[bool, str], None]
"""Records its description as unsupported unless its condition holds."""


def _check_pooling_grid(config: schema.Config, transform: schema.ViewTransform, check_supported: SupportCheck) -> None:
    point_cloud_range = config.data_config.point_cloud_range
    voxel_size = next((step.voxel_size for step in config.data_config.data_processor if step.voxel_size), (0, 0, 0))
    for axis, (key, bounds) in enumerate({"XBOUND": transform.xbound, "YBOUND": transform.ybound}.items()):
        cell_size = voxel_size[axis] * LIDAR_STRIDE / transform.downsample
        expected = point_cloud_range[axis], point_cloud_range[3 + axis], cell_size
        check_supported(all(map(math.isclose, bounds, expected)), f"{key}: {list(bounds)}, off the LiDAR map's cells")
    z_low, z_high, z_step = transform.zbound
    check_supported(math.isclose(z_high - z_low, z_step), f"ZBOUND: {list(transform.zbound)}, of several layers")


def _check_normalization(config: schema.Config, check_supported: SupportCheck) -> None:
    step_options = {step.name: step.model_extra or {} for step in config.data_config.data_processor}
    expected = {"mean": list(ImageBackbone.pixel_mean), "std": list(ImageBackbone.pixel_std)}
    check_supported(step_options.get("image_normalize") == expected, "an image_normalize step other than ImageNet's")
    check_supported("image_calibrate" in step_options, "cameras without the image_calibrate step")


def translate_cameras(
    config: schema.Config, check_supported: SupportCheck
) -> tuple[dict[str, Any], dict[str, Any]] | tuple[None, None]:
    """Return the values of `model.camera` and of `ModelSpec.cameras` for `config`, or Nones if it has no cameras.

    Options that lidarpan lacks are passed to `check_supported`.
    """
    model = config.model
    swin = model.image_backbone
    neck = model.neck
    transform = model.vtransform
    camera_config = config.data_config.camera_config
    if not (swin and neck and transform and model.fuser and camera_config and model.backbone_3d):
        check_supported(
            not (swin or neck or transform or model.fuser),
            "a camera model without all of IMAGE_BACKBONE, NECK, VTRANSFORM, FUSER, BACKBONE_3D and CAMERA_CONFIG",
        )
        return None, None
    dataset = config.data_config.dataset
    image = camera_config.image
    first_output = swin.out_indices[0]
    check_supported(dataset == "NuScenesDataset", f"cameras of {dataset}")
    check_supported(
        swin.out_indices == list(range(first_output, len(swin.depths)))
        and len(swin.out_indices) > 1
        and PATCH_SIZE << first_output == IMAGE_STRIDE,
        f"OUT_INDICES: {swin.out_indices}",
    )
    check_supported(
        transform.image_size == image.final_dim == tuple(IMAGE_STRIDE * size for size in transform.feature_size),
        f"an IMAGE_SIZE that differs from FINAL_DIM or from {IMAGE_STRIDE} times FEATURE_SIZE",
    )
    _check_pooling_grid(config, transform, check_supported)
    _check_normalization(config, check_supported)
    camera = {
        "backbone": {
            "type": "swin",
            "width": swin.embed_dims,
            "depths": swin.depths,
            "heads": swin.num_heads,
            "window": swin.window_size,
            "drop_path": swin.drop_path_rate,
            "first_output": first_output,
        },
        "neck": {"type": "image_pyramid", "width": neck.out_channels, "stride": IMAGE_STRIDE},
        "view_transform": {
            "type": "depth_lss",
            "width": transform.out_channel,
            "depth_bins": dict(zip(("low", "high", "step"), transform.dbound, strict=True)),
            "z_range": transform.zbound[:2],
            "oversample": transform.downsample,
            "openpcdet_geometry": True,
        },
    }
    resize_width = int(NUSCENES_IMAGE_WIDTH * (sum(image.resize_lim_test) / 2))
    return camera, {"image_size": image.final_dim, "resize_width": resize_width, "crop": "bottom"}
