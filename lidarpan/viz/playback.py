"""Playback of a sequence in Rerun, or its recording as an .rrd file."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from lidarpan.errors import InputError, MissingDependencyError
from lidarpan.structures import Prediction, Scan
from lidarpan.structures.colors import assign_class_colors
from lidarpan.viz.scene import Scene, find_drawable_indices, subsample_indices

SENSOR_ENTITY = "/world/sensor"


@dataclass(frozen=True)
class PlaybackFrame:
    scan: Scan
    prediction: Prediction
    title: str
    time: float
    """In seconds. The timeline starts at the first frame's."""
    pose: np.ndarray | None = None
    """The (4, 4) world-from-scan transform, if known."""


def import_rerun() -> Any:
    """Return the `rerun` module, or raise `MissingDependencyError`."""
    try:
        import rerun
    except ImportError as error:
        raise MissingDependencyError("playing a sequence needs Rerun. Run: pip install rerun-sdk") from error
    return rerun


def _to_color_bytes(colors: np.ndarray) -> np.ndarray:
    return (colors.clip(0, 1) * 255).round().astype(np.uint8)


def _compute_world_from_scene(frame: PlaybackFrame) -> np.ndarray:
    """Return the (4, 4) pose of the leveled frame at the scan's origin. Without a pose, the world is level."""
    transform = np.eye(4)
    transform[:3, 3] = frame.scan.origin or 0
    if frame.pose is None:
        return transform
    if frame.prediction.rotation is not None:
        transform[:3, :3] = frame.prediction.rotation.T
    return frame.pose @ transform


def _build_box_entities(rerun: Any, scene: Scene, prediction: Prediction, origin: np.ndarray) -> dict[str, Any]:
    boxes = scene.boxes
    centers = boxes.center - origin
    colors = _to_color_bytes(scene.box_colors)
    class_names = (*prediction.box_names, "ignored")
    labels = [f"{class_names[label]} {boxes.format_caption(index)}".strip() for index, label in enumerate(boxes.label)]
    zeros = np.zeros(len(boxes))
    quaternions = np.column_stack([zeros, zeros, np.sin(boxes.yaw / 2), np.cos(boxes.yaw / 2)])
    headings = np.column_stack([np.cos(boxes.yaw), np.sin(boxes.yaw), zeros]) * (boxes.size[:, :1] / 2 + 0.8)
    return {
        "boxes": rerun.Boxes3D(
            centers=centers, sizes=boxes.size, quaternions=quaternions, colors=colors, labels=labels, show_labels=True
        ),
        "headings": rerun.Arrows3D(origins=centers, vectors=headings, colors=colors),
    }


def _build_map_entities(rerun: Any, scene: Scene, prediction: Prediction, origin: np.ndarray) -> dict[str, Any]:
    """Return, for each map layer, a point at each cell with a probability above 0.5, just below the scan."""
    if prediction.bev is None or scene.bev_extent is None:
        return {}
    low, high = np.reshape(scene.bev_extent, (2, 2)).T - origin[:2]
    cell_size = (high - low) / prediction.bev.shape[:0:-1]
    height = np.quantile(scene.xyz[:, 2], 0.03) - origin[2] - cell_size.min() if len(scene.xyz) else 0
    colors = _to_color_bytes(assign_class_colors(prediction.bev_names) * 0.5)
    entities = {}
    for name, layer, color in zip(prediction.bev_names, prediction.bev, colors, strict=True):
        xy = low + (np.argwhere(layer.T > 0.5) + 0.5) * cell_size
        entities[f"map/{rerun.escape_entity_path_part(name)}"] = rerun.Points3D(
            np.column_stack([xy, np.full(len(xy), height)]), colors=color, radii=cell_size.min() / 2
        )
    return entities


def _build_entities(rerun: Any, frame: PlaybackFrame, max_points: int) -> dict[str, Any]:
    """Return the archetypes of `frame` by their path under `SENSOR_ENTITY`, relative to the scan's origin."""
    prediction = frame.prediction
    indices = subsample_indices(find_drawable_indices(frame.scan.points), prediction.instance, max_points)
    scene = Scene.from_scan(frame.scan, prediction, indices)
    origin = np.array(frame.scan.origin or (0.0, 0.0, 0.0))
    points = rerun.Points3D(scene.xyz - origin, colors=_to_color_bytes(scene.colors), radii=rerun.Radius.ui_points(1.0))
    return {
        "points": points,
        **_build_box_entities(rerun, scene, prediction, origin),
        **_build_map_entities(rerun, scene, prediction, origin),
    }


def _log_frames(rerun: Any, stream: Any, frames: Iterable[PlaybackFrame], max_points: int) -> int:
    stream.log("/", rerun.ViewCoordinates.RIGHT_HAND_Z_UP, static=True)
    frame_count = 0
    previous_names = set[str]()
    for frame in frames:
        world_from_scene = _compute_world_from_scene(frame)
        if not frame_count:
            start_time = frame.time
            start_position = world_from_scene[:3, 3]  # Rerun's float32 transforms cannot hold map coordinates
        stream.set_time("frame", sequence=frame_count)
        stream.set_time("time", duration=timedelta(seconds=frame.time - start_time))
        stream.log("/source", rerun.TextDocument(frame.title.encode(errors="replace").decode()))
        stream.log(
            SENSOR_ENTITY,
            rerun.Transform3D(translation=world_from_scene[:3, 3] - start_position, mat3x3=world_from_scene[:3, :3]),
        )
        entities = _build_entities(rerun, frame, max_points)
        cleared_entities = dict.fromkeys(previous_names - entities.keys(), rerun.Clear(recursive=False))
        for name, archetype in (entities | cleared_entities).items():
            stream.log(f"{SENSOR_ENTITY}/{name}", archetype)
        previous_names = set(entities)
        frame_count += 1
    return frame_count


def play_frames(frames: Iterable[PlaybackFrame], max_points: int, output_path: Path | None = None) -> int:
    """Send `frames`, each subsampled to `max_points`, to a Rerun viewer or `output_path`; return their count."""
    rerun = import_rerun()
    from rerun import blueprint

    view = blueprint.Spatial3DView(origin=SENSOR_ENTITY, name="Sensor")  # the camera follows the sensor
    with rerun.RecordingStream("lidarpan", recording_id=uuid4(), default_enabled=True) as stream:
        if output_path is None:
            stream.spawn(default_blueprint=view)
        else:
            stream.save(output_path, default_blueprint=view)
        frame_count = _log_frames(rerun, stream, frames, max_points)
    if not frame_count:
        raise InputError("no frame could be read, so there is nothing to play. Check the input.")
    return frame_count
