"""Run the unedited backbones of OpenPCDet and Pointcept on spconv and on `lidarpan_ops.spconv`, and compare them.

    python -m benchmarks.spconv_backbones OPENPCDET_CHECKOUT POINTCEPT_CHECKOUT --data DIRECTORY

Times on the CPU are CPU times on one thread. `--device cuda` adds float16 inference and training, and there
`--peer spconv_triton` replaces spconv. The exit status is 1 if a difference exceeds the tolerance of its mode.

`--extra-models` instead compares the models of `benchmarks.spconv_models`, on the CPU and without timing. The checkouts
`--mmdetection3d`, `--centerpoint` and `--sphereformer` imply it, and add their models.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import typer
from torch import Tensor, nn

from benchmarks.checkouts import import_from_checkout, load_on_both_libraries
from benchmarks.inputs import load_scans, transform_scan
from benchmarks.spconv_adapter import compute_voxel_means
from benchmarks.spconv_models import (
    MODEL_BUILDERS,
    SUBSTITUTES,
    compare_project,
    compute_gradient_difference,
    compute_max_difference,
    list_outputs,
)
from benchmarks.timing import Workload, measure_median_ms


class Mode(NamedTuple):
    dtype: torch.dtype
    """Of the weights in inference, and of autocast in training."""
    is_training: bool
    tolerance: float
    """Inference: the maximum difference of outputs whose standard deviation is near 1. Training: the norm of the
    difference of all parameter gradients, relative to spconv's."""


MODES = {
    "float32 inference": Mode(torch.float32, False, 1e-4),
    "float16 inference": Mode(torch.float16, False, 0.5),
    "float32 training": Mode(torch.float32, True, 0.02),
    "float16 training": Mode(torch.float16, True, 0.3),
}
"""On the CPU, only the first runs. Gradients differ by more than rounding wherever a ReLU changes its sign."""
RELATIVE_TOLERANCE = 1e-5
"""Of an extra model's largest output. In some, spconv's own float32 rounding error exceeds the absolute tolerance."""
TRAINING_BATCH_SIZE = 4
VARIANT_COUNT = 3
"""Timed passes cycle through this many rotations of a scan, so that consecutive ones have different voxel counts."""
KITTI_GRID = (0.05, 0.05, 0.1), (0, -40, -3, 70.4, 40, 1)
NUSCENES_GRID = (0.075, 0.075, 0.2), (-54, -54, -5, 54, 54, 3)
SEMANTICKITTI_GRID = (0.05, 0.05, 0.05), (-35.2, -35.2, -4, 35.2, 35.2, 2)
BACKBONES = {
    "SECOND": ("pcdet.models.backbones_3d.spconv_backbone", "VoxelBackBone8x", KITTI_GRID),
    "CenterPoint": ("pcdet.models.backbones_3d.spconv_backbone", "VoxelResBackBone8x", NUSCENES_GRID),
    "Part-A2": ("pcdet.models.backbones_3d.spconv_unet", "UNetV2", KITTI_GRID),
    "VoxelNeXt": ("pcdet.models.backbones_3d.spconv_backbone_voxelnext", "VoxelResBackBone8xVoxelNeXt", NUSCENES_GRID),
    "SpUNet": ("pointcept.models.sparse_unet.spconv_unet_v1m1_base", "SpUNetBase", SEMANTICKITTI_GRID),
}


def _import_backbones(checkouts: dict[str, Path]) -> dict[str, Any]:
    """Import each backbone class from `checkouts`, by package name, with the current `spconv` module."""
    sys.modules.update(SUBSTITUTES)
    classes = {}
    for name, (module_name, class_name, _) in BACKBONES.items():
        module = import_from_checkout(module_name, checkouts[module_name.partition(".")[0]])
        classes[name] = getattr(module, class_name)
    return classes


def _build_network(name: str, backbone_class: Any, channels: int) -> nn.Module:
    if name == "SpUNet":
        return backbone_class(channels, 19)
    voxel_size, point_range = BACKBONES[name][2]
    grid_size = (np.subtract(point_range[3:], point_range[:3]) / voxel_size).round().astype(np.int64)
    return backbone_class({}, channels, grid_size, voxel_size=voxel_size, point_cloud_range=point_range)


def load_backbone_classes(openpcdet: Path, pointcept: Path, peer: str = "spconv") -> dict[str, list[Any]]:
    """Return each backbone's class on the adapter and on the package `peer`, from the checkouts `openpcdet` and
    `pointcept`.
    """
    checkouts = {"pcdet": openpcdet, "pointcept": pointcept}
    adapter_classes, peer_classes = load_on_both_libraries(partial(_import_backbones, checkouts), checkouts, peer)
    return {name: [adapter_classes[name], peer_classes[name]] for name in BACKBONES}


def _build_inputs(name: str, scan: np.ndarray, mode: Mode, device: str) -> dict[str, Any]:
    """Return the input of the backbone `name` on `device`. Training takes a batch of rotated copies of `scan`."""
    batch_size = TRAINING_BATCH_SIZE if mode.is_training else 1
    voxels = [compute_voxel_means(transform_scan(scan, 0.7 * i), *BACKBONES[name][2]) for i in range(batch_size)]
    features, indices = (torch.cat(tensors).to(device) for tensors in zip(*voxels, strict=True))
    features = features if mode.is_training else features.to(mode.dtype)
    counts = torch.tensor([len(means) for means, _ in voxels], device=device)
    indices[:, 0] = torch.repeat_interleave(counts)
    if name == "SpUNet":
        return {"feat": features, "grid_coord": indices[:, 1:].flip(1), "offset": counts.cumsum(0)}
    return {"voxel_features": features, "voxel_coords": indices, "batch_size": batch_size}


def _run_network(network: nn.Module, inputs: dict[str, Any], mode: Mode) -> Any:
    """Return the result of `network` on `inputs`. In training, also backpropagate a loss that ignores row order."""
    use_autocast = mode.is_training and mode.dtype != torch.float32
    with (
        torch.set_grad_enabled(mode.is_training),
        torch.autocast("cuda", mode.dtype) if use_autocast else nullcontext(),
    ):
        result = network(dict(inputs))
    if mode.is_training:
        network.zero_grad()
        outputs = [result] if isinstance(result, Tensor) else [result["encoded_spconv_tensor"].features]
        outputs += [result["point_features"]] if isinstance(result, dict) and "point_features" in result else []
        torch.autograd.backward(outputs, [(1e-3 * output.detach().cos()) for output in outputs])
    return result


def _run_next_input(network: nn.Module, inputs: Iterator[dict[str, Any]], mode: Mode) -> Any:
    return _run_network(network, next(inputs), mode)


def _list_final_outputs(result: Any) -> list[Tensor]:
    """Return `list_outputs` of a backbone's `result`, without its intermediate levels."""
    keys = "encoded_spconv_tensor", "point_features", "point_coords"
    return list_outputs(result if isinstance(result, Tensor) else [result.get(key) for key in keys])


def compare_backbone(
    name: str, classes: list[Any], scans: dict[str, np.ndarray], mode: Mode, device: str
) -> tuple[float, list[Workload]]:
    """Run the adapter's and spconv's `classes` of the backbone `name` on its scan in `scans`, in `mode` on `device`.

    Returns their difference, as `Mode.tolerance` defines it, and a pass of each.
    """
    single_scan, sweeps = scans.values()
    scan = sweeps if BACKBONES[name][2] is NUSCENES_GRID else single_scan
    variants = [_build_inputs(name, transform_scan(scan, 0.1 * i), mode, device) for i in range(VARIANT_COUNT)]
    torch.manual_seed(0)
    dtype = torch.float32 if mode.is_training else mode.dtype
    networks = [_build_network(name, backbone_class, scan.shape[1]).to(device, dtype) for backbone_class in classes]
    modules = [module for network in networks for module in network.modules()]
    norms = [module for module in modules if isinstance(module, nn.BatchNorm1d)]
    for norm in norms:
        norm.momentum = 1.0
    _run_network(networks[0], variants[0], mode)  # sets the running statistics, so that outputs have a unit scale
    networks[1].load_state_dict(networks[0].state_dict())
    for module in norms if device == "cpu" else modules:  # spconv's CPU build adds a bias only in training mode
        module.train(mode.is_training)
    workloads: list[Workload] = [partial(_run_next_input, network, cycle(variants), mode) for network in networks]
    actual, expected = (workload() for workload in workloads)
    if mode.is_training:
        return compute_gradient_difference(*networks), workloads
    return compute_max_difference(_list_final_outputs(actual), _list_final_outputs(expected)), workloads


def format_timings(workloads: list[Workload], device: str, repeats: int) -> str:
    """Time the adapter's and spconv's `workloads` on `device` `repeats` times, and return the medians as text."""
    options: dict[str, Any] = (
        {"clock": time.process_time} if device == "cpu" else {"synchronize": torch.cuda.synchronize}
    )
    if device != "cpu":
        measure_median_ms(*workloads, repeats=VARIANT_COUNT)  # tuning and graph capture
    adapter_ms, spconv_ms = measure_median_ms(*workloads, repeats=repeats, **options)
    return f"{adapter_ms:,.1f} ms against {spconv_ms:,.1f} ms ({spconv_ms / adapter_ms:.2f}×)"


def _check_extra_models(checkouts: dict[str, Path | None], scan: np.ndarray) -> bool:
    """Print the differences of each project's models in `checkouts` on `scan`, and return whether all are tolerated."""
    has_passed = True
    for project, checkout in checkouts.items():
        if checkout is None:
            continue
        for name, comparison in compare_project(MODEL_BUILDERS[project], checkout, scan):
            difference, max_output, gradient_difference = comparison
            print(
                f"{project} {name}: difference {difference:.1e} in outputs up to {max_output:.0f}, "
                f"gradient difference {gradient_difference:.1e}",
                flush=True,
            )
            has_passed &= difference <= max(MODES["float32 inference"].tolerance, RELATIVE_TOLERANCE * max_output)
            has_passed &= gradient_difference <= MODES["float32 training"].tolerance
    return has_passed


def main(
    openpcdet: Path,
    pointcept: Path,
    data: Path | None = None,
    repeats: int = 3,
    device: str = "cpu",
    peer: Literal["spconv", "spconv_triton"] = "spconv",
    extra_models: bool = False,
    mmdetection3d: Path | None = None,
    centerpoint: Path | None = None,
    sphereformer: Path | None = None,
) -> None:
    torch.set_num_threads(1)
    scans = load_scans(data)
    extra_checkouts = {"mmdetection3d": mmdetection3d, "CenterPoint": centerpoint, "SphereFormer": sphereformer}
    if extra_models or any(extra_checkouts.values()):
        if (device, peer) != ("cpu", "spconv"):
            raise typer.BadParameter(f"the extra models need --device cpu and --peer spconv, not {device} and {peer}")
        checkouts = {"OpenPCDet": openpcdet, "Pointcept": pointcept, **extra_checkouts}
        raise typer.Exit(int(not _check_extra_models(checkouts, next(iter(scans.values())))))
    has_failed = False
    for name, classes in load_backbone_classes(openpcdet, pointcept, peer).items():
        for mode_name, mode in list(MODES.items())[: 1 if device == "cpu" else None]:
            difference, workloads = compare_backbone(name, classes, scans, mode, device)
            timings = format_timings(workloads, device, repeats)
            print(f"{name}, {mode_name}: {timings}, difference {difference:.1e}", flush=True)
            has_failed |= not difference <= mode.tolerance
    raise typer.Exit(int(has_failed))


if __name__ == "__main__":
    typer.run(main)
