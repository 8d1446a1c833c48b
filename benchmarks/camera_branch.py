"""Time BEVFusion's camera branch and fusion beside OpenPCDet's own modules, on six simulated cameras.

    python -m benchmarks.camera_branch OPENPCDET_CHECKOUT

Times are CPU times of float32 inference on one thread, with random weights. OpenPCDet's pooling kernel needs CUDA, so
one `index_add_` computes the sums over its sorted points.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch
import typer
from torch import Tensor, nn

from benchmarks.checkouts import import_from_checkout
from benchmarks.run import print_rows
from benchmarks.timing import Row
from lidarpan.datasets.simulated import SimulatedStreets, SimulatorSettings
from lidarpan.inference.openpcdet.config import parse_config
from lidarpan.inference.openpcdet.presets import PRESETS
from lidarpan.inference.openpcdet.spec import build_model_spec
from lidarpan.models.layers import fuse_batch_norms
from lidarpan.models.network import Network
from lidarpan.structures.batch import Batch

PEER_MODULES = {  # by stage: the config section, and the module under pcdet.models that defines its class
    "image backbone": ("IMAGE_BACKBONE", "backbones_image.swin"),
    "image neck": ("NECK", "backbones_image.img_neck.generalized_lss"),
    "view transform": ("VTRANSFORM", "view_transforms.depth_lss"),
    "fuser": ("FUSER", "backbones_2d.fuser.convfuser"),
}
TOTAL = "camera branch and fusion"


class ConfigSection(dict[str, Any]):
    """A dict with attribute access, as OpenPCDet's modules expect."""

    def __getattr__(self, name: str) -> Any:
        return self[name]


def _sum_sorted_points(x: Tensor, coordinates: Tensor, _lengths: Tensor, _starts: Tensor, *shape: int) -> Tensor:
    """Stand in for OpenPCDet's `bev_pool_forward`: sum (N, C) `x` at (x, y, z, sample) `coordinates` into `shape`."""
    batch_size, z_size, x_size, y_size = map(int, shape)
    column, row, layer, batch_index = coordinates.long().unbind(1)
    indices = ((batch_index * z_size + layer) * x_size + column) * y_size + row
    sums = x.new_zeros(batch_size * z_size * x_size * y_size, x.shape[1]).index_add_(0, indices, x)
    return sums.view(batch_size, z_size, x_size, y_size, -1)


def _build_peer_modules(checkout: Path) -> dict[str, nn.Module]:
    extension: Any = SimpleNamespace(bev_pool_forward=_sum_sorted_points)
    sys.modules["pcdet.ops.bev_pool.bev_pool_ext"] = extension
    pooling = import_from_checkout("pcdet.ops.bev_pool.bev_pool", checkout)
    # The view transform imports the function from the package, whose __init__.py is skipped.
    vars(sys.modules["pcdet.ops.bev_pool"])["bev_pool"] = pooling.bev_pool
    import_from_checkout("pcdet.models.model_utils.swin_utils", checkout)
    modules = {}
    for stage, (section, module_name) in PEER_MODULES.items():
        config = ConfigSection(PRESETS["bevfusion"]["MODEL"][section])
        modules[stage] = getattr(import_from_checkout(f"pcdet.models.{module_name}", checkout), config.NAME)(config)
        modules[stage].eval()
    return modules


def _build_peer_inputs(batch: Batch, lidar_bev: Tensor) -> dict[str, Tensor]:
    """Return OpenPCDet's `batch_dict` for `batch`, whose images its loader would have normalized."""
    cameras = batch.cameras
    assert cameras is not None
    identities = torch.eye(4).repeat(1, cameras.valid.shape[1], 1, 1)
    intrinsics = identities.clone()
    intrinsics[..., :3, :3] = cameras.intrinsics
    return {
        "camera_imgs": (cameras.images / 64 - 2).contiguous(),
        "camera_intrinsics": intrinsics,
        "camera2lidar": cameras.camera_from_lidar.inverse(),
        "lidar2image": intrinsics @ cameras.camera_from_lidar,
        "img_aug_matrix": identities,
        "lidar_aug_matrix": identities[:, 0],
        "points": nn.functional.pad(batch.points, (1, 0)),
        "spatial_features": lidar_bev,
    }


def _record_times(modules: dict[str, nn.Module]) -> dict[str, list[float]]:
    """Return lists that receive the CPU time in milliseconds of each call of `modules`, by name."""
    times_ms = defaultdict[str, list[float]](list)
    for name, module in modules.items():
        module.forward = _wrap_with_timer(module.forward, times_ms[name])
    return times_ms


def _wrap_with_timer(function: Callable[..., Any], times_ms: list[float]) -> Callable[..., Any]:
    def call_with_timer(*arguments: Any) -> Any:
        start = time.process_time()
        result = function(*arguments)
        times_ms.append(1e3 * (time.process_time() - start))
        return result

    return call_with_timer


def main(openpcdet: Path, repeats: int = 3) -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    spec = build_model_spec(parse_config(PRESETS["bevfusion"], "bevfusion"), "bevfusion", {})
    network: Any = Network(spec).eval()
    fuse_batch_norms(network)
    batch = Batch.from_samples([SimulatedStreets("val", SimulatorSettings(beams=32), spec.cameras)[0]])
    voxels = network.backbone(network.encoder(batch.points, network.build_voxel_indices(batch)))[-1]
    peer_modules = _build_peer_modules(openpcdet)
    peer_inputs = _build_peer_inputs(batch, voxels.dense().permute(0, 4, 3, 1, 2).flatten(1, 2).contiguous())
    camera = network.camera
    fuser = network.neck.fuser
    times_ms = _record_times(
        dict(zip(PEER_MODULES, (camera.backbone, camera.neck, camera.view_transform, fuser), strict=True))
    )
    peer_times_ms = _record_times(peer_modules)
    for _ in range(repeats + 1):
        _wrap_with_timer(lambda: fuser(voxels, camera(batch).bev), times_ms[TOTAL])()
        _wrap_with_timer(nn.Sequential(*peer_modules.values()), peer_times_ms[TOTAL])(dict(peer_inputs))
    print_rows(
        [
            Row(
                case=stage,
                device="cpu",
                ours_ms=median(times_ms[stage][1:]),
                peer="OpenPCDet",
                peer_ms=median(peer_times_ms[stage][1:]),
            )
            for stage in times_ms
        ]
    )


if __name__ == "__main__":
    typer.run(main)
