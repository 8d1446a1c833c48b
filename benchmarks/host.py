"""The host's work in one GPU training step and in one replayed inference pass, measured without a GPU.

Inference is a call of the starter's `Predictor`, from an array to results, on the code path of a GPU. What the GPU
computes is stored beforehand: the scan's summary and the CUDA graph's results. Launches and transfers are left out.

The step runs on meta tensors, and gives the operators that it dispatches and its Python time. Views and allocations
launch nothing, so they are not counted. A CUDA graph counts as one operator. The optimizer, which is one fused
operator, has no meta kernel and is left out. Meta tensors have no values, so every level has one size.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path
from threading import Lock
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import lidarpan
from benchmarks.timing import Row, measure_median_ms
from lidarpan.config import load_config
from lidarpan.datasets.opening import open_dataset
from lidarpan.datasets.simulated import SimulatedStreets
from lidarpan.inference import device_scan
from lidarpan.inference.device_scan import DeviceScan
from lidarpan.inference.ground import VOXEL_GRID_HALF_SHAPE, SensorPose
from lidarpan.inference.ground_kernels import compute_voxel_centroids
from lidarpan.inference.near_points import select_near_points
from lidarpan.inference.pipeline import PipelineOutput
from lidarpan.inference.predictor import Predictor
from lidarpan.io.scans import read_scan
from lidarpan.models.spec import ModelSpec
from lidarpan.structures.batch import Batch
from lidarpan.training import trainer
from lidarpan.training.settings import RunSettings
from lidarpan_ops import registry
from lidarpan_ops.replay import GraphRecorder
from lidarpan_ops.scans import PointSummary

VOXEL_COUNT = 320
REPEATS = 5
GRAPH_ATTRIBUTES = ("network_graph", "trunk_graph", "loss_graphs")
INFERENCE_REPEATS = 200


class _OperatorCounter(TorchDispatchMode):
    operator_count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = operator.name()
        self.operator_count += not (operator.is_view or "empty" in name or "_unsafe_view" in name)
        result = operator(*arguments, **options or {})
        if name == "aten::convolution":  # unlike cuDNN, the meta kernel does not keep the channels-last layout
            return torch.empty_like(result, memory_format=torch.channels_last)
        return result


def _capture_placeholder(recorder: GraphRecorder, compute: Callable[[], Any], **options: Any) -> Callable[[], Any]:
    result = compute()
    return lambda: (torch.zeros((), device="meta"), result)[1]


def _measure_step(use_graphs: bool) -> Row:
    settings = RunSettings.parse(load_config("lidarmultinet", ["data.simulator={beams: 16, columns: 256}"]), "host")
    dataset = open_dataset(settings.data, "train")
    step_runner = trainer.Trainer(settings.build_model_spec(dataset.info), settings.train, 1000, torch.device("meta"))
    batch = Batch.from_samples([dataset[0], dataset[1]]).to("meta")
    replacements = [
        (registry, "triton_on_cpu", True),
        (trainer, "StepMetrics", lambda metrics: torch.stack([value.detach().float() for _, value in metrics])),
        (step_runner.optimizer, "step", lambda *arguments: None),
        (Tensor, "__int__", lambda count: VOXEL_COUNT),
        (torch, "autocast", lambda *arguments, **options: nullcontext()),
        (GraphRecorder, "__call__", _capture_placeholder),
        *([] if use_graphs else [(step_runner.objective, name, None) for name in GRAPH_ATTRIBUTES]),
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(patch.object(*replacement))
        times = []
        for step in range(10, 10 + REPEATS):
            start = time.process_time()
            step_runner.step(step, batch)
            times.append(time.process_time() - start)
        with _OperatorCounter() as counter:
            step_runner.step(10 + REPEATS, batch)
    case = f"lidarmultinet step {'with' if use_graphs else 'without'} CUDA graphs: {counter.operator_count} operators"
    return Row(case=case, device="meta", ours_ms=1000 * min(times), peer=None, peer_ms=None)


class _StoredReplay:
    """Stands for the `Replays` of `predictor`: computes the first call, and returns that result for every other."""

    def __init__(self, predictor: Predictor) -> None:
        self.lock = Lock()
        self._pipeline = predictor._pipeline
        self._result: PipelineOutput | None = None

    def launch(self, *inputs: Tensor) -> None:
        self._result = self._result or self._pipeline(*inputs, capacities=None)

    def cancel(self) -> None:
        """Nothing runs between calls."""

    def wait(self) -> PipelineOutput | None:
        return self._result


def _summarize_on_host(points: np.ndarray, spec: ModelSpec) -> tuple[Tensor, PointSummary]:
    """Return what the GPU's `summarize_points` does for (N, 4) `points` with unit intensities and the model `spec`."""
    scan = DeviceScan.from_input(points, spec)
    near_xyz = select_near_points(scan.points, np.zeros(3), spec.sensor.ego_half_size)
    half_shape = np.array(VOXEL_GRID_HALF_SHAPE)[[0, 0, 1]]
    centroids = compute_voxel_centroids(scan.points, -half_shape, tuple((2 * half_shape).tolist()))
    arrays = np.zeros(1), near_xyz, centroids
    summary = PointSummary(scan.subsample.points.copy(), False, *(array.astype(np.float32) for array in arrays))
    return torch.as_tensor(scan.points), summary


def measure_inference(points: np.ndarray) -> Iterator[Row]:
    """Yield the host's CPU time for (N, 4) `points`: with every estimate, and with the mounting given."""
    predictor: Any = lidarpan.load(device="cpu")
    predictor.replays = _StoredReplay(predictor)
    device_points, summary = _summarize_on_host(points, predictor.spec)
    cases = {
        "by default": lambda: predictor(points),
        "with sensor_pose and ego_size": lambda: predictor(points, sensor_pose=SensorPose(1.73), ego_size=(2, 2)),
    }
    for case, predict in cases.items():
        with (
            patch.object(device_scan, "uses_triton", lambda tensor: True),
            patch.object(device_scan, "summarize_points", lambda *arguments: (device_points, lambda: summary)),
        ):
            (ours_ms,) = measure_median_ms(predict, repeats=INFERENCE_REPEATS, clock=time.process_time)
        case = f"starter around its graph, {len(points) / 1e3:,.0f}k points, {case}"
        yield Row(case=case, device="cpu", ours_ms=ours_ms, peer=None, peer_ms=None)


def run(data: Path | None) -> Iterator[Row]:
    """Yield the rows of inference, on a SemanticKITTI scan in `data` or a simulated one, and of the training step."""
    scan = read_scan(min(data.glob("semantickitti/**/*.bin"))) if data else SimulatedStreets("val")[0]
    yield from measure_inference(scan.points[:, :4].copy())
    yield from map(_measure_step, (True, False))
