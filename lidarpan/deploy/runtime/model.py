"""`ExportedModel`: the counterpart of `Predictor` for an ONNX file."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lidarpan.deploy.runtime.alignment import AlignedScan
from lidarpan.deploy.runtime.boxes import Detections, compute_bev_iou, suppress_candidates
from lidarpan.deploy.runtime.direction import correct_directions
from lidarpan.deploy.runtime.graph import (
    Arrays,
    Backend,
    Graph,
    build_overflow_error,
    get_refinement_path,
    load_graph,
    pad_rows,
)
from lidarpan.deploy.runtime.panoptic import fuse_outputs, renumber_instances
from lidarpan.deploy.runtime.quarter_turns import merge_boxes, merge_output, rotate_xy
from lidarpan.deploy.runtime.refinement import build_refinement_inputs
from lidarpan.errors import FileError, InputError
from lidarpan.inference.ground import SensorPose
from lidarpan.inference.instance_boxes import MIN_WEAK_SCORE, BoxFitter

_BUILT_IN_OUTPUTS = ("all_probabilities", "to_centre", "thing", "bev")
_TRUNCATION_NOTICES = {
    "boxes_cut": "A scan has more boxes than max_candidates or max_boxes; the weakest are left out.",
    "voxels_cut": "A scan has more voxels than the encoder's max_voxels; the last in file order are left out.",
}


@dataclass(frozen=True)
class ExportedPrediction:
    """The results for one scan, as in `Prediction`. What the model does not predict is None."""

    boxes: Detections | None
    semantic: np.ndarray | None
    """(N,) indices into the model's `class_names`, or -1."""
    instance: np.ndarray | None
    """(N,) ids: 0 is none, k is box k - 1, and larger ids have no box."""
    probabilities: np.ndarray | None
    """(N, classes)."""
    bev: np.ndarray | None
    """(layers, y, x) probabilities over `bev_extent`."""
    bev_extent: tuple[float, ...] | None
    """x min, x max, y min and y max in meters: the model's `bev_extent`, around the sensor."""
    point_values: Arrays
    sensor_pose: SensorPose
    """The pose that leveled the scan. Box yaw, velocity and `bev` are in the leveled frame."""
    notices: tuple[str, ...]


class _PassResult(NamedTuple):
    outputs: Arrays
    boxes: Detections | None


def _read_file(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot be read ({error.strerror}).", path=path) from error
    if b"\x12\x08lidarpan" not in content[:1024]:  # ModelProto.producer_name
        raise FileError("is not an ONNX file that lidarpan exported.", path=path)
    return content


class ExportedModel:
    """Runs the file `path` from `lidarpan export` on the CPU, with `backend` on `thread_count` threads or all cores."""

    def __init__(self, path: str | Path, backend: Backend = "onnxruntime", thread_count: int | None = None) -> None:
        path = Path(path).expanduser()
        self._graph = load_graph(_read_file(path), backend, thread_count)
        self.metadata = self._graph.read_metadata()
        """The file's parsed metadata, with `class_names`, `box_names`, `bev_names` and `bev_extent`."""
        if "fusion" not in self.metadata:
            raise FileError(
                "has no postprocessing settings: it is a second stage, or is from lidarpan 0.2.0 or earlier. "
                "Give the main file, or export the model again.",
                path=path,
            )
        self._direction_layers = [
            (np.array(weight, np.float32), np.array(bias, np.float32))
            for weight, bias in self.metadata.get("direction_layers", ())
        ]
        self._refinement_graph: Graph | None = None
        if refinement := self.metadata["refinement"]:
            content = _read_file(get_refinement_path(path))
            if hashlib.sha256(content).hexdigest() != refinement["sha256"]:
                raise FileError(f"is not the second stage of {path.name}.", path=get_refinement_path(path))
            self._refinement_graph = load_graph(content, backend, thread_count)

    def __call__(
        self,
        points: np.ndarray,
        *,
        min_score: float | None = None,
        sensor_pose: SensorPose | None = None,
        ego_size: tuple[float, float] | None = None,
    ) -> ExportedPrediction:
        """Predict (N, 3 to 5) `points`: x, y, z in meters, then optionally intensity and time lag.

        For a model with K point features they are (N, 5 + K). `min_score`, `sensor_pose` and `ego_size` are as in
        `PredictOptions`. Results are in the frame of `points`.
        """
        metadata = self.metadata
        min_score = metadata["min_score"] if min_score is None else min_score
        if not 0 <= min_score <= 1:
            raise InputError(f"min_score must be from 0 to 1, not {min_score}.")
        scan = AlignedScan.from_points(self._complete_columns(points), metadata, sensor_pose, ego_size)
        weak_score = MIN_WEAK_SCORE if metadata["fusion"]["fit_min_points"] else 1
        outputs, boxes = self._run_passes(scan.points, min(min_score, metadata["min_score"], weak_score))
        is_labeled = scan.compute_labeled_mask(metadata)
        semantic, instance = fuse_outputs(scan.points[:, :3], is_labeled, outputs, boxes, metadata)

        keep_mask = np.zeros(0, bool)
        if boxes is not None:
            keep_mask = (boxes.score >= min_score) & ~scan.compute_ego_box_mask(boxes.geometry, metadata)
        instance = None if instance is None else renumber_instances(instance, keep_mask)
        final_boxes = None if boxes is None else boxes[keep_mask]
        if boxes is not None and semantic is not None and instance is not None and metadata["fusion"]["fit_min_points"]:
            fitter = self._build_box_fitter(scan, outputs["all_probabilities"], boxes)
            final_boxes, instance = _add_fitted_boxes(fitter, boxes[keep_mask], semantic, instance, min_score)

        point_values = {}
        for name, kind in metadata["output_kinds"].items():
            if name not in _BUILT_IN_OUTPUTS:
                values = np.where(is_labeled, outputs[name].T, np.nan).T.astype(np.float32)
                if kind == "vector":
                    values = values @ scan.model_from_scan[: values.shape[1], : values.shape[1]].astype(np.float32)
                point_values[name] = values
        return ExportedPrediction(
            boxes=None if final_boxes is None else scan.to_scan_frame(final_boxes),
            semantic=semantic,
            instance=instance,
            probabilities=None if semantic is None else outputs["all_probabilities"] * is_labeled[:, None],
            bev=outputs.get("bev"),
            bev_extent=scan.compute_bev_extent(metadata) if "bev" in outputs else None,
            point_values=point_values,
            sensor_pose=scan.pose,
            notices=(*scan.notices, *(notice for name, notice in _TRUNCATION_NOTICES.items() if outputs[name])),
        )

    def _complete_columns(self, points: np.ndarray) -> np.ndarray:
        feature_count = len(self.metadata["sensor"]["point_features"])
        column_counts = [5 + feature_count] if feature_count else [3, 4, 5]
        points = np.asarray(points)
        if points.ndim != 2 or points.shape[1] not in column_counts or points.dtype.kind not in "fiu":
            raise InputError(
                f"`points` is {points.shape} {points.dtype}; expected numbers of shape "
                f"(N, {' or '.join(map(str, column_counts))})."
            )
        return np.pad(points.astype(np.float32), [(0, 0), (0, 5 + feature_count - points.shape[1])])

    def _run_passes(self, points: np.ndarray, min_score: float) -> _PassResult:
        """Run one pass on `points`, or merge four. Boxes below `min_score` may be left out."""
        settings = self.metadata["quarter_turns"]
        if settings is None:
            return self._run_pass(points, min_score)
        # A weak box of one pass still adds to the score of a merged box.
        results = [self._run_pass(rotate_xy(points, turn, settings["center"]), 0) for turn in range(4)]
        outputs = {
            name: merge_output(kind, [result.outputs[name] for result in results])
            for name, kind in self.metadata["output_kinds"].items()
        }
        outputs |= {name: np.array(any(result.outputs[name] for result in results)) for name in _TRUNCATION_NOTICES}
        boxes_by_turn = [result.boxes for result in results if result.boxes is not None]
        return _PassResult(outputs, merge_boxes(boxes_by_turn, settings) if boxes_by_turn else None)

    def _run_pass(self, points: np.ndarray, min_score: float) -> _PassResult:
        """Run the graph on `points`, NMS on its candidates from `min_score`, and the second stage."""
        metadata = self.metadata
        graph_outputs = self._graph.run({"points": pad_rows(points, metadata["max_points"], np.nan, "points")})
        if graph_outputs.get("overflow"):
            raise build_overflow_error("the scan has more voxels or candidate boxes than the graph holds")
        outputs = {
            name: graph_outputs[name] if kind == "bev" else graph_outputs[name][: len(points)]
            for name, kind in metadata["output_kinds"].items()
        }
        outputs |= {name: graph_outputs.get(name, np.array(False)) for name in _TRUNCATION_NOTICES}
        if "boxes" not in graph_outputs:
            return _PassResult(outputs, None)

        candidates = Detections.from_outputs(graph_outputs)
        boxes, exceeds_max_boxes = suppress_candidates(candidates[candidates.score >= min_score], metadata.get("nms"))
        outputs["boxes_cut"] = outputs["boxes_cut"] | exceeds_max_boxes
        if self._direction_layers:
            boxes = correct_directions(boxes, points[:, :3], self._direction_layers)
        if self._refinement_graph is not None:
            geometry = boxes.geometry[boxes.score >= metadata["min_score"]]
            indices, inputs = build_refinement_inputs(points[:, :3], graph_outputs, geometry, metadata["refinement"])
            if len(indices):
                outputs["all_probabilities"][indices] = self._refinement_graph.run(inputs)["probabilities"][
                    : len(indices)
                ]
        return _PassResult(outputs, boxes)

    def _build_box_fitter(self, scan: AlignedScan, probabilities: np.ndarray, boxes: Detections) -> BoxFitter:
        metadata = self.metadata
        return BoxFitter(
            class_names=metadata["class_names"],
            thing_count=len(metadata["thing_names"]),
            box_names=metadata["box_names"],
            sensor_height=metadata["sensor"]["height"],
            min_points=metadata["fusion"]["fit_min_points"],
            fusion_min_score=metadata["min_score"],
            direction_layers=self._direction_layers,
            read_xyz=lambda indices: scan.points[indices, :3].astype(np.float64),
            read_mean_probability=lambda indices, class_index: float(probabilities[indices, class_index].mean()),
            read_detections=lambda: (boxes.geometry, boxes.label, boxes.score),
            compute_iou=compute_bev_iou,
            compute_ego_mask=lambda geometry: scan.compute_ego_box_mask(geometry, metadata),
        )


def _add_fitted_boxes(
    fitter: BoxFitter, boxes: Detections, semantic: np.ndarray, instance: np.ndarray, min_score: float
) -> tuple[Detections, np.ndarray]:
    for box in fitter.fit_boxes(semantic, instance, len(boxes), min_score):
        keep_mask, instance = fitter.remove_duplicates(box, boxes.geometry, boxes.score, instance)
        boxes = boxes[keep_mask]
        index, instance = box.insert_instance(instance, boxes.score)
        boxes = replace(
            boxes,
            geometry=np.insert(boxes.geometry, index, box.geometry, axis=0),
            label=np.insert(boxes.label, index, box.label),
            score=np.insert(boxes.score, index, box.score),
            velocity=None if boxes.velocity is None else np.insert(boxes.velocity, index, 0, axis=0),
        )
    return boxes, instance
