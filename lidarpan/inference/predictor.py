"""`Predictor`: computes a `Prediction` for a scan, in that scan's frame."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor

from lidarpan.errors import InputError
from lidarpan.inference.alignment import FrameAlignment, needs_ground_estimate
from lidarpan.inference.box_fitting import add_fitted_boxes
from lidarpan.inference.camera_inputs import prepare_cameras
from lidarpan.inference.device_scan import MAX_UPLOADED_POINTS, DeviceScan, ScanLike
from lidarpan.inference.ego import EgoRegion, compute_ego_half_size
from lidarpan.inference.ground import SensorPose
from lidarpan.inference.pipeline import DevicePipeline, PipelineOutput
from lidarpan.inference.preprocessing import is_at_ego_height
from lidarpan.inference.tile_merging import TileMerger
from lidarpan.inference.tiling import Tiling
from lidarpan.models.gpu_inference import prepare_gpu_inference
from lidarpan.models.heads.direction import copy_direction_layers
from lidarpan.models.layers import fuse_batch_norms
from lidarpan.models.network import Network
from lidarpan.models.parts import Decoded
from lidarpan.structures import Boxes, CameraImage, Prediction, Sensor
from lidarpan.structures.batch import CameraBatch
from lidarpan.structures.depth import DepthMaps
from lidarpan.utils.devices import choose_device

STARTER_MODEL_PATH = Path(__file__).with_name("starter.safetensors")
_TRUNCATION_NOTICES = {
    "boxes_truncated": "A scan has more boxes than max_candidates or max_boxes; the lowest scores are dropped.",
    "voxels_truncated": "A scan has more voxels than the encoder's max_voxels; the last in file order are dropped.",
}


def resolve_model_path(name: str | Path | None) -> Path:
    """Return the starter model's path if `name` is None or the string "starter", and otherwise `name` as a path."""
    return STARTER_MODEL_PATH if name is None or name == "starter" else Path(name).expanduser()


class PredictOptions(TypedDict, total=False):
    """The keyword arguments of a predictor. None selects the default."""

    min_score: float | None
    """Boxes with a lower score are dropped. The default is the model's `fusion.min_score`."""
    sensor_pose: SensorPose | None
    """The pose of the scan's origin above the ground. By default it is estimated or assumed."""
    ego_size: tuple[float, float] | None
    """The ego mask's size along the sensor's x and y in meters, centered on it; (0, 0) for none. By default it is
    that of the scan's sensor, or is estimated."""
    tile: bool | None
    """Whether to cover the whole cloud with overlapping tiles. By default, only large clouds are tiled."""
    probabilities: bool
    """Whether to return `Prediction.probabilities`."""
    use_images: bool
    """False predicts from LiDAR alone, with no notice about missing images."""


def format_single_scan_warning(model_sensor: Sensor) -> str:
    """Return the warning for a single scan given to a model whose `model_sensor` has several sweeps."""
    return f"The model expects {model_sensor.sweeps} sweeps, and is less accurate on a single scan."


def _extract_valid_boxes(arrays: dict[str, np.ndarray]) -> Boxes:
    indices = arrays["valid"].nonzero()[0]
    names = "geometry", "label", "score", "velocity"
    return Boxes(**{name: arrays[name].take(indices, axis=0) for name in names if name in arrays})


def _has_same_ego_boxes(arrays: dict[str, np.ndarray], first: FrameAlignment, second: FrameAlignment) -> bool:
    """Return whether the ego vehicles of both alignments, which differ only in z, hide the same boxes of `arrays`."""
    if first.ego_region == second.ego_region or "ego_overlap" not in arrays or not arrays["ego_overlap"].any():
        return True
    geometry = arrays["geometry"][arrays["ego_overlap"]]
    return np.array_equal(*(is_at_ego_height(geometry, item.to_tensors().ego_z.numpy()) for item in (first, second)))


@dataclass(frozen=True)
class _Request:
    """The validated options of one call."""

    min_score: float
    has_probabilities: bool
    pose: SensorPose | None
    ego_half_size: tuple[float, float] | None
    tile: bool | None
    cameras: Sequence[CameraImage]


class Predictor:
    """Runs a copy of `network` on `device` with batch norms fused; on a GPU, in half precision and as CUDA graphs.

    `tta` enables test-time augmentation over flips of each scan, which takes up to four times as long.
    """

    def __init__(self, network: Network, device: str | torch.device | None = None, *, tta: bool = False) -> None:
        self.spec = network.spec
        self.device = choose_device(device)
        self.network = deepcopy(network).to(self.device).eval()
        fuse_batch_norms(self.network)
        if self.device.type == "cuda":
            prepare_gpu_inference(self.network)
        self._direction_layers = copy_direction_layers(network)
        self._max_camera_count = 0
        self._last_ego_region: EgoRegion | None = None
        """That of the last scan, if its mounting was the usual one."""
        self._was_input_converted = False
        """Whether the checks of the last input changed its points."""
        self._pipeline = DevicePipeline(self.network, tta)
        self.replays = (
            self._pipeline.build_replays(self.device) if self.device.type == "cuda" and network.padding_safe else None
        )

    def __call__(
        self, scan: ScanLike, *, cameras: Sequence[CameraImage] | None = None, **options: Unpack[PredictOptions]
    ) -> Prediction:
        """Return the `Prediction` for `scan`, in its frame. `options` are those of `PredictOptions`.

        `scan` is a file path, a `Scan`, a dataset's `Sample`, or an (N, 3 to 5) array or tensor: x, y, z in meters,
        then optionally intensity and time lag. For a model with K point features, an array is (N, 5 + K). A
        camera-only model also takes None. `cameras` are images of any size, calibrated against the frame of `scan`; by
        default, those of a `Scan` or `Sample`.
        """
        device_scan = DeviceScan.queue_input(scan, self.spec, self.device)
        if cameras is not None:
            device_scan = device_scan.attach_cameras(cameras)
        prediction = self._predict_device_scan(device_scan, options)
        if self.spec.sensor.sweeps > 1 and not self.spec.is_camera_only and not device_scan.resolve().has_sweeps:
            return prediction.add_notices(format_single_scan_warning(self.spec.sensor))
        return prediction

    def predict(self, scan: ScanLike, **options: Unpack[PredictOptions]) -> Prediction:
        """Predict `scan` with `options` as `__call__` does, for callers that accumulate and check sweeps themselves."""
        return self._predict_device_scan(DeviceScan.queue_input(scan, self.spec, self.device), options)

    def predict_batch(self, scans: Iterable[ScanLike], **options: Unpack[PredictOptions]) -> list[Prediction]:
        """Return one `Prediction` for each of `scans`, with `options` as in `__call__`.

        A (B, N, C) array or tensor is B scans. Each scan has its own forward pass, so no result depends on the others.
        """
        if isinstance(scans, str) or not isinstance(scans, Iterable) or getattr(scans, "ndim", 3) != 3:
            raise InputError("predict_batch takes a list of scans or a (B, N, C) array. For one, call the predictor.")
        return [self(scan, **options) for scan in scans]

    @torch.inference_mode()
    def _predict_device_scan(self, device_scan: DeviceScan, options: PredictOptions) -> Prediction:
        if unknown_names := options.keys() - PredictOptions.__optional_keys__:
            raise TypeError(f"unexpected keyword argument '{min(unknown_names)}'")
        min_score = options.get("min_score")
        min_score = self.spec.model.fusion.min_score if min_score is None else float(min_score)
        if not 0 <= min_score <= 1:
            raise InputError(f"min_score must be from 0 to 1, not {min_score}.")
        ego_size = options.get("ego_size")
        ego_half_size = None if ego_size is None else compute_ego_half_size(ego_size)
        cameras, camera_notices = self._prepare_cameras(device_scan.subsample.cameras, options.get("use_images", True))
        request = _Request(
            min_score,
            options.get("probabilities", False),
            options.get("sensor_pose"),
            ego_half_size,
            options.get("tile"),
            cameras,
        )
        if self.replays is None:
            alignment = self._align_scan(device_scan.resolve(), request)
            prediction = None
        else:
            with self.replays.lock:
                try:
                    alignment, prediction = self._align_during_replay(device_scan, request)
                finally:
                    self.replays.cancel()
        device_scan = device_scan.resolve()
        prediction = prediction or self._predict_aligned_points(device_scan.points, alignment, request)
        notices = *device_scan.subsample.notices, *alignment.notices, *camera_notices
        return alignment.to_scan_frame(prediction).add_notices(*notices)

    def _align_scan(self, device_scan: DeviceScan, request: _Request) -> FrameAlignment:
        return FrameAlignment.from_scan(device_scan, self.spec, request.pose, request.ego_half_size, request.tile)

    def _align_during_replay(
        self, device_scan: DeviceScan, request: _Request
    ) -> tuple[FrameAlignment, Prediction | None]:
        """Return the alignment of `device_scan`, and its prediction in the model's frame if a speculative pass gave it.

        The checks of an alignment take as long as a pass on a GPU. If the last scan had the usual mounting, they run
        while the GPU predicts this scan with that mounting. So do the checks of a provisional `device_scan`, if the
        last input needed no conversion. The result of that pass is used only if all checks confirm its inputs.
        """
        assert self.replays is not None
        must_wait = self._was_input_converted or needs_ground_estimate(self.spec, request.pose)
        assumed_scan = device_scan.resolve() if must_wait else device_scan
        assumed_alignment = None
        if self._last_ego_region and not request.tile and len(assumed_scan.points) <= MAX_UPLOADED_POINTS:
            ego_region = self._last_ego_region if request.ego_half_size is None else EgoRegion(request.ego_half_size)
            assumed_alignment = FrameAlignment.from_usual_mounting(assumed_scan, self.spec, request.pose, ego_region)
            self._launch_graph(self._build_inputs(assumed_scan.points, assumed_alignment, request))
        scan = device_scan.resolve()
        self._was_input_converted = scan.points is not device_scan.points
        alignment = self._align_scan(scan, request)
        if (
            assumed_alignment
            and scan.points is assumed_scan.points
            and assumed_alignment.has_same_transforms(alignment)
        ):
            self._last_ego_region = alignment.ego_region
            output = self.replays.wait()
            arrays = output.to_arrays(len(scan.points))
            if _has_same_ego_boxes(arrays, assumed_alignment, alignment):
                return alignment, self._build_prediction(output.decoded, arrays, scan.points, alignment, request)
            return alignment, None
        is_usual = not (alignment.needs_tiles or alignment.center.any()) and alignment.has_same_transforms(
            FrameAlignment.from_usual_mounting(scan, self.spec, request.pose, alignment.ego_region)
        )
        self._last_ego_region = alignment.ego_region if is_usual else None
        return alignment, None

    def _predict_aligned_points(
        self, points: np.ndarray | Tensor, alignment: FrameAlignment, request: _Request
    ) -> Prediction:
        """Return the prediction for (N, 5 + K) `points` in the model's frame, from one pass or one for each tile."""
        tiling = None
        if alignment.needs_tiles:
            host_points = points.numpy(force=True) if isinstance(points, Tensor) else points
            tiling = Tiling(host_points, alignment, tuple(request.cameras))
        if not tiling:
            return self._run_network(points, alignment, request)
        merger = TileMerger(self.spec.taxonomy, len(points), tiling.extent)
        for tile in tiling:
            prediction = self._run_network(tile.points, tile.alignment, replace(request, cameras=tile.cameras))
            merger.add_tile(tile, tile.alignment.to_scan_frame(prediction))
        return merger.build_prediction()

    def _prepare_cameras(
        self, cameras: Sequence[CameraImage], use_images: bool
    ) -> tuple[tuple[CameraImage, ...], list[str]]:
        if use_images:
            return prepare_cameras(cameras, self.spec)
        if self.spec.is_camera_only:
            raise InputError("`use_images=False` leaves a camera-only model without input. Leave it out.")
        return (), []

    def _build_camera_tensors(self, cameras: Sequence[CameraImage]) -> Iterable[Tensor]:
        """Return the fields of the `CameraBatch` of `cameras`. With graphs, a lost camera is padding and needs none."""
        if self.replays is not None:
            self._max_camera_count = max(self._max_camera_count, len(cameras))
        return vars(CameraBatch.from_cameras([cameras], self._max_camera_count)).values()

    def _build_inputs(self, points: np.ndarray | Tensor, alignment: FrameAlignment, request: _Request) -> list[Tensor]:
        """Return the inputs of `DevicePipeline`, each on the host or on the device."""
        parameters = np.concatenate([alignment.to_array(), [request.min_score]], dtype=np.float32)
        camera_tensors = self._build_camera_tensors(request.cameras) if request.cameras else ()
        return [torch.as_tensor(points), torch.from_numpy(parameters), *camera_tensors]

    def _launch_graph(self, inputs: Sequence[Tensor]) -> None:
        assert self.replays is not None
        if output := self.replays.launch(*inputs):
            output.host_outputs.queue_copy()

    def _run_network(self, points: np.ndarray | Tensor, alignment: FrameAlignment, request: _Request) -> Prediction:
        """Run one forward pass on (N, 5 + K) `points`, and return its prediction in the model's frame."""

        def build_prediction(output: PipelineOutput) -> Prediction:
            return self._build_prediction(output.decoded, output.to_arrays(len(points)), points, alignment, request)

        inputs = self._build_inputs(points, alignment, request)
        if self.replays is None:
            return build_prediction(self._pipeline(*(tensor.to(self.device) for tensor in inputs), capacities=None))
        with self.replays.lock:
            self._launch_graph(inputs)
            return build_prediction(self.replays.wait())

    def _build_prediction(
        self,
        decoded: Decoded,
        arrays: dict[str, np.ndarray],
        points: np.ndarray | Tensor,
        alignment: FrameAlignment,
        request: _Request,
    ) -> Prediction:
        """Return the prediction for `points` from `decoded`, on the device, and `arrays`, its outputs on the host."""
        probabilities = None
        if request.has_probabilities and decoded.probabilities is not None and decoded.semantic is not None:
            masked_probabilities = decoded.probabilities.float().where(decoded.semantic[:, None] >= 0, 0)
            probabilities = masked_probabilities[: len(points)].numpy(force=True)
        depth = None
        if "depth_maps" in arrays:
            depth_maps = arrays["depth_maps"][0, : len(request.cameras)]
            depth = DepthMaps.from_cameras(depth_maps, request.cameras, uses_scored_points=not self.spec.is_camera_only)
        prediction = Prediction(
            self.spec.taxonomy,
            None if decoded.boxes is None else _extract_valid_boxes(arrays),
            arrays.get("semantic"),
            arrays.get("instance"),
            None if decoded.bev is None else arrays["bev"][0],
            None if decoded.bev_grid is None else decoded.bev_grid.extent,
            {name: arrays[f"/{name}"] for name in decoded.point_values},
            probabilities=probabilities,
            confidence=arrays.get("confidence"),
            depth=depth,
        ).add_notices(*(notice for name, notice in _TRUNCATION_NOTICES.items() if arrays.get(name, False)))
        if not self.spec.model.fusion.fit_min_points:
            return prediction
        return add_fitted_boxes(
            prediction,
            decoded,
            torch.as_tensor(points),
            alignment,
            self.spec,
            request.min_score,
            self._direction_layers,
        )
