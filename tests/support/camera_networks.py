"""Small networks with a camera branch, and batches with random images, for tests."""

from dataclasses import replace

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from lidarpan.models.network import Network
from lidarpan.structures.batch import Batch
from lidarpan.structures.camera import CameraImage
from tests.support import builders

IMAGE_SIZE = (32, 48)
CAMERA_OVERRIDES = (
    f"data.cameras={{image_size: {list(IMAGE_SIZE)}}}",
    "model.camera.backbone={type: small_resnet, widths: [4, 4, 8, 8], blocks: [0, 0, 1, 0]}",
    "model.camera.neck={type: image_pyramid, width: 8}",
    "model.camera.view_transform={type: depth_lss, width: 8, lidar_widths: [2, 4, 4], depth_bins: {high: 25, step: 2}}",
)
CAMERA_ONLY_OVERRIDES = (
    "model={encoder: null, backbone: null, refinement: null, heads: {semantic: null, instance: null}}",
    "model.camera.view_transform.lidar_widths=null",
    "data.grid.voxel=[1.6, 1.6, 4.8]",
)


def build_random_camera(seed, image_size=IMAGE_SIZE):
    """Return a camera near the sensor with a random image and heading, and a small random tilt."""
    rng = np.random.default_rng(seed)
    height, width = image_size
    intrinsics = np.array([[0.6 * width, 0, 0.51 * width], [0, 0.62 * width, 0.47 * height], [0, 0, 1]])
    optical_from_forward = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]])
    camera_from_lidar = np.eye(4)
    rotation = Rotation.from_euler("zyx", [rng.uniform(-np.pi, np.pi), *rng.normal(0, 0.05, 2)])
    camera_from_lidar[:3, :3] = optical_from_forward @ rotation.as_matrix()
    camera_from_lidar[:3, 3] = rng.normal(0, 0.3, 3)
    image = rng.integers(0, 256, (height, width, 3), np.uint8)
    return CameraImage(f"camera_{seed}", image, intrinsics, camera_from_lidar)


def build_camera_batch(*camera_counts):
    """Return a batch of simulated scans, each with as many random cameras as its entry in `camera_counts`."""
    dataset = builders.get_dataset()
    return Batch.from_samples(
        [
            replace(dataset[index], cameras=tuple(build_random_camera(10 * index + seed) for seed in range(count)))
            for index, count in enumerate(camera_counts)
        ]
    )


def build_network_from_overrides(*overrides):
    """Return the untrained tiny network with `overrides`, which may set the grid's voxel size."""
    torch.manual_seed(0)
    settings = builders.build_settings(*overrides)
    info = builders.get_dataset().info
    grid = info.grid.model_copy(update={"high": (21.6, 12.8, 1.8), "voxel": settings.data.grid.voxel})
    return Network(settings.build_model_spec(replace(info, grid=grid)))


def build_camera_network(*overrides):
    """Return an untrained fused network with `overrides` and calibrated BatchNorm statistics, in eval mode."""
    network = build_network_from_overrides(*CAMERA_OVERRIDES, *overrides)
    builders.calibrate_batch_norms(network, build_camera_batch(2, 2))
    return network.eval()
