"""Measures a predictor's latency per stage, FLOPs, peak memory and energy."""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from lidarpan.inference.predictor import Predictor
from lidarpan.structures import Scan
from lidarpan.utils.logging import log_once
from lidarpan_ops.maps import KernelMap

END_TO_END_STAGE = "whole call"
ENERGY_DURATION_S = 4
"""The driver averages power over about a second, so only the second half of this time counts."""


@register_flop_formula(torch.ops.lidarpan.convolve_features, get_raw=True)
def _count_sparse_conv_flops(features: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> int:
    return 2 * KernelMap(*args[:3]).count_pairs() * weight.shape[1] * weight.shape[2]


@register_flop_formula(torch.ops.lidarpan.convolve_planes, get_raw=True)
def _count_winograd_flops(x: Tensor, weight_planes: Tensor, *args: Any, **kwargs: Any) -> int:
    """Return the FLOPs of the direct 3 × 3 convolution, so that counts are comparable between devices."""
    return 2 * 9 * x.numel() * weight_planes.shape[2]


@dataclass(frozen=True)
class ProfileResult:
    flops: int
    """FLOPs of convolutions and matrix products. Sparse convolutions count only occupied voxels."""
    latencies_ms: dict[str, np.ndarray]
    """Each stage's latency in each call. `END_TO_END_STAGE` is from separate calls, with no stage synchronization."""
    peak_bytes: int
    """Peak tensor memory on a GPU; peak resident memory of the process on the CPU."""
    joules: float | None
    """Energy per scan, of the whole GPU."""


def _list_stages(predictor: Predictor) -> list[tuple[str, Any, str]]:
    """Return (stage name, owner, method name) for each method to time."""
    network = predictor.network
    parts = {
        "camera branch": network.camera,
        "neck": network.neck,
        "exchange": network.exchange,
        **{f"{task} head": head for task, head in network.heads.items()},
    }
    parts |= {"second stage": network.refinement, "fusion": network.fusion}
    return [
        ("voxels and levels", network, "build_voxel_indices"),
        ("point encoder", network.encoder, "forward"),
        ("backbone", network.backbone, "forward"),
        ("decoder", network.backbone, "decode"),
        *(
            (name, part, method)
            for name, part in parts.items()
            for method in ("forward", "decode")
            if hasattr(part, method)
        ),
    ]


def _measure_energy(predictor: Predictor, scan: Scan) -> float | None:
    if not find_spec("pynvml"):
        log_once("To measure energy per scan, run: pip install nvidia-ml-py")
        return None
    watts = list[float]()
    start_time = time.perf_counter()
    while (elapsed_s := time.perf_counter() - start_time) < ENERGY_DURATION_S or not watts:
        predictor(scan)
        watts.append(torch.cuda.power_draw(predictor.device) / 1e3)
    return float(np.mean(watts[len(watts) // 2 :])) * elapsed_s / len(watts)


def profile_predictor(predictor: Predictor, scan: Scan, repeat_count: int) -> ProfileResult:
    """Profile `predictor` on `scan` over `repeat_count` timed calls, after two warm-up calls."""
    on_gpu = predictor.device.type == "cuda"
    latencies_ms = defaultdict[str, np.ndarray](lambda: np.zeros(repeat_count))

    def read_synchronized_clock() -> float:
        if on_gpu:
            torch.cuda.synchronize(predictor.device)
        return time.perf_counter()

    def wrap_with_timer(name: str, function: Callable[..., Any], repeat: int) -> Callable[..., Any]:
        def call_with_timer(*args: Any) -> Any:
            start_time = read_synchronized_clock()
            result = function(*args)
            latencies_ms[name][repeat] += 1e3 * (read_synchronized_clock() - start_time)
            return result

        return call_with_timer

    for _ in range(2):  # warm-up: compile kernels, then capture the CUDA graph
        predictor(scan)
    for repeat_index in range(repeat_count):
        wrap_with_timer(END_TO_END_STAGE, predictor, repeat_index)(scan)
    end_to_end_ms = latencies_ms.pop(END_TO_END_STAGE)
    resident_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak_bytes = torch.cuda.max_memory_allocated(predictor.device) if on_gpu else resident_bytes
    joules = _measure_energy(predictor, scan) if on_gpu else None

    eager_predictor = copy(predictor)
    eager_predictor.replays = None  # stages cannot be timed inside a CUDA graph
    with FlopCounterMode(display=False) as counter:
        eager_predictor(scan)
    for repeat_index in range(repeat_count):
        for name, owner, method in _list_stages(eager_predictor):
            setattr(owner, method, wrap_with_timer(name, getattr(owner, method), repeat_index))
        eager_predictor(scan)
        for _, owner, method in _list_stages(eager_predictor):
            delattr(owner, method)
    return ProfileResult(
        counter.get_total_flops(), {**latencies_ms, END_TO_END_STAGE: end_to_end_ms}, peak_bytes, joules
    )
