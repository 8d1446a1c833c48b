"""Indexes the LiDAR-related columns of nuScenes' tables as arrays that processes share by memory mapping."""

import json
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from lidarpan.datasets.caching import compute_digest, get_file_signature, load_or_build_arrays
from lidarpan.datasets.velocities import compute_track_velocities
from lidarpan.errors import FileError
from lidarpan.geometry.transforms import convert_quaternions_to_matrices
from lidarpan.utils.logging import log_once

_CACHE_VERSION = 1
_REQUIRED_TABLES = (
    *("sensor", "calibrated_sensor", "log", "scene", "sample", "sample_data", "ego_pose"),
    *("category", "attribute", "instance", "sample_annotation"),
)
_OPTIONAL_TABLES = ("lidarseg", "panoptic")


@dataclass(frozen=True)
class NuScenesIndex:
    """Table columns, each prefixed with the entity that indexes it.

    Strings are UTF-8 bytes, and -1 is a null reference.
    """

    scene_name: np.ndarray
    scene_location: np.ndarray
    category_name: np.ndarray
    category_index: np.ndarray
    """The id in point labels, or -1 where the table gives none."""
    attribute_name: np.ndarray

    scan_token: np.ndarray
    """Scans are the top LiDAR's sample_data rows: keyframes and sweeps."""
    scan_file: np.ndarray
    scan_time: np.ndarray
    """int64 microseconds."""
    scan_previous: np.ndarray
    scan_global_from_sensor: np.ndarray
    scan_ego_position: np.ndarray

    frame_token: np.ndarray
    """Frames are the samples, by scene and then by time."""
    frame_scene: np.ndarray
    frame_scan: np.ndarray
    frame_lidarseg: np.ndarray
    """A file name, or empty."""
    frame_panoptic: np.ndarray
    frame_first_box: np.ndarray
    """(frames + 1,) offsets: frame i has the boxes from entry i up to entry i + 1."""

    box_category: np.ndarray
    box_attribute: np.ndarray
    box_instance: np.ndarray
    box_center: np.ndarray
    box_size: np.ndarray
    box_rotation: np.ndarray
    box_velocity: np.ndarray
    box_lidar_points: np.ndarray
    box_radar_points: np.ndarray


def read_json(path: Path, **options: Any) -> Any:
    """Parse the JSON file `path`, passing `options` to `json.loads`. Raises `InputError` if it is invalid."""
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"), **options)
    except ValueError as error:
        raise FileError(f"not valid JSON ({error}). Unpack it again.", path=path) from error


class Table:
    """The named `columns` of the rows that `row_filter` accepts. Other data is discarded during parsing."""

    def __init__(self, path: Path, columns: str, row_filter: Callable[[dict[str, Any]], bool] | None = None) -> None:
        self.path = path
        names = ["token", *columns.split()]
        select_columns = itemgetter(*names)
        rows = []

        def collect_row(row: dict[str, Any]) -> None:
            if row_filter is None or row_filter(row):
                rows.append(select_columns(row))

        try:
            if path.is_file():  # `load_index` has checked the required tables
                read_json(path, object_hook=collect_row)
        except KeyError as error:
            raise FileError(f"a row lacks the field {error}. Unpack the table again.", path=path) from error
        self.columns = {name: [row[column_index] for row in rows] for column_index, name in enumerate(names)}
        self.index_by_token = {token: row_index for row_index, token in enumerate(self.columns["token"])}

    def get_strings(self, column: str) -> np.ndarray:
        return np.array([str(value).encode() for value in self.columns[column]], bytes)

    def get_array(self, column: str, *shape: int, dtype: type = np.float64) -> np.ndarray:
        try:
            return np.array(self.columns[column], dtype).reshape(len(self.columns[column]), *shape)
        except (TypeError, ValueError) as error:
            raise FileError(f"a row's '{column}' is malformed. Unpack the table again.", path=self.path) from error

    def compute_poses(self) -> np.ndarray:
        poses = np.tile(np.eye(4), (len(self.columns["token"]), 1, 1))
        poses[:, :3, :3] = convert_quaternions_to_matrices(self.get_array("rotation", 4))
        poses[:, :3, 3] = self.get_array("translation", 3)
        return poses

    def resolve_links(self, column: str) -> np.ndarray:
        """Return the row indices that `column`, `prev` or `next`, refers to; -1 for missing tokens."""
        return np.array([self.index_by_token.get(token, -1) for token in self.columns[column]], np.int32)

    def resolve_foreign_keys(self, other: "Table", column: str) -> np.ndarray:
        try:
            return np.array([other.index_by_token[token] if token else -1 for token in self.columns[column]], np.int32)
        except KeyError as error:
            raise FileError(
                f"{self.path} refers to {error}, which {other.path.name} lacks. Unpack all tables from one release.",
                path=self.path,
                prefix=False,
            ) from error


def _build_index(directory: Path, load_table: Callable[..., Table]) -> NuScenesIndex:
    lidars = load_table("sensor", "channel", lambda row: row["channel"] == "LIDAR_TOP")
    calibrations = load_table(
        "calibrated_sensor", "translation rotation", lambda row: row["sensor_token"] in lidars.index_by_token
    )
    logs = load_table("log", "location")
    scenes = load_table("scene", "name log_token")
    samples = load_table("sample", "timestamp scene_token")
    scans = load_table(
        "sample_data",
        "sample_token ego_pose_token calibrated_sensor_token timestamp is_key_frame filename prev",
        lambda row: row["calibrated_sensor_token"] in calibrations.index_by_token,
    )
    ego_pose_tokens = set(scans.columns["ego_pose_token"])
    ego_poses = load_table("ego_pose", "translation rotation", lambda row: row["token"] in ego_pose_tokens)
    global_from_ego = ego_poses.compute_poses()[scans.resolve_foreign_keys(ego_poses, "ego_pose_token")]

    sample_time = samples.get_array("timestamp", dtype=np.int64)
    sample_scene = samples.resolve_foreign_keys(scenes, "scene_token")
    order = np.lexsort((sample_time, scenes.get_strings("name")[sample_scene]))
    keyframes = np.flatnonzero(scans.get_array("is_key_frame", dtype=bool))
    sample_scan = np.full(len(order), -1, np.int32)
    sample_scan[scans.resolve_foreign_keys(samples, "sample_token")[keyframes]] = keyframes
    if (sample_scan < 0).any():
        token = samples.columns["token"][sample_scan.argmin()]
        raise FileError(
            f"sample {token} has no LIDAR_TOP keyframe. Unpack all tables from one release.", path=scans.path
        )

    def get_label_file_names(name: str) -> np.ndarray:
        files = {}
        if (directory / f"{name}.json").exists():
            columns = load_table(name, "sample_data_token filename").columns
            files = dict(zip(columns["sample_data_token"], columns["filename"], strict=True))
        return np.array(
            [files.get(scans.columns["token"][scan_index], "").encode() for scan_index in sample_scan[order]], bytes
        )

    def set_default_index(row: dict[str, Any]) -> bool:
        row.setdefault("index", -1)
        return True

    def set_first_attribute(row: dict[str, Any]) -> bool:
        row["attribute"] = next(iter(row["attribute_tokens"]), "")
        return True

    categories = load_table("category", "name index", set_default_index)
    attributes = load_table("attribute", "name")
    instances = load_table("instance", "category_token")
    boxes = load_table(
        "sample_annotation",
        "sample_token instance_token attribute translation size rotation prev next num_lidar_pts num_radar_pts",
        set_first_attribute,
    )
    box_sample = boxes.resolve_foreign_keys(samples, "sample_token")
    box_instance = boxes.resolve_foreign_keys(instances, "instance_token")
    box_frame = np.argsort(order)[box_sample]
    center = boxes.get_array("translation", 3)
    velocity = compute_track_velocities(
        center, 1e-6 * sample_time[box_sample], boxes.resolve_links("prev"), boxes.resolve_links("next")
    )
    box_order = np.argsort(box_frame, kind="stable")
    return NuScenesIndex(
        scene_name=scenes.get_strings("name"),
        scene_location=logs.get_strings("location")[scenes.resolve_foreign_keys(logs, "log_token")],
        category_name=categories.get_strings("name"),
        category_index=categories.get_array("index", dtype=np.int32),
        attribute_name=attributes.get_strings("name"),
        scan_token=scans.get_strings("token"),
        scan_file=scans.get_strings("filename"),
        scan_time=scans.get_array("timestamp", dtype=np.int64),
        scan_previous=scans.resolve_links("prev"),
        scan_global_from_sensor=global_from_ego
        @ calibrations.compute_poses()[scans.resolve_foreign_keys(calibrations, "calibrated_sensor_token")],
        scan_ego_position=global_from_ego[:, :3, 3],
        frame_token=samples.get_strings("token")[order],
        frame_scene=sample_scene[order],
        frame_scan=sample_scan[order],
        frame_lidarseg=get_label_file_names("lidarseg"),
        frame_panoptic=get_label_file_names("panoptic"),
        frame_first_box=np.searchsorted(box_frame[box_order], np.arange(len(order) + 1)),
        box_category=instances.resolve_foreign_keys(categories, "category_token")[box_instance[box_order]],
        box_attribute=boxes.resolve_foreign_keys(attributes, "attribute")[box_order],
        box_instance=box_instance[box_order],
        box_center=center[box_order],
        box_size=boxes.get_array("size", 3)[box_order],
        box_rotation=boxes.get_array("rotation", 4)[box_order],
        box_velocity=velocity[box_order],
        box_lidar_points=boxes.get_array("num_lidar_pts", dtype=np.int32)[box_order],
        box_radar_points=boxes.get_array("num_radar_pts", dtype=np.int32)[box_order],
    )


def load_index(directory: Path, optional_tables: Collection[str] = ()) -> NuScenesIndex:
    """Return the index of the tables in `directory`. It is cached, and rebuilt when a table changes.

    A missing table is an error unless it is named in `optional_tables`, in which case it counts as empty.
    """
    paths = {name: directory / f"{name}.json" for name in (*_REQUIRED_TABLES, *_OPTIONAL_TABLES)}
    for name in _REQUIRED_TABLES:
        if name not in optional_tables and not paths[name].is_file():
            raise FileError("no such table. Unpack the metadata archive again.", path=paths[name])
    signatures = {name: get_file_signature(path) for name, path in paths.items() if path.is_file()}

    def build_arrays() -> dict[str, np.ndarray]:
        from rich.console import Console
        from rich.progress import Progress

        console = Console(stderr=True)
        log_once(f"Indexing {directory}. Later runs reuse the index.", logging.INFO)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("Indexing", total=sum(signature.size for signature in signatures.values()))

            def load_table(name: str, *selection: Any) -> Table:
                progress.update(task, description=f"Indexing {name}.json", refresh=True)
                loaded_table = Table(paths[name], *selection)
                progress.advance(task, signatures[name].size if name in signatures else 0)
                return loaded_table

            index = _build_index(directory, load_table)
        return {field.name: getattr(index, field.name) for field in fields(index)}

    return NuScenesIndex(
        **load_or_build_arrays(
            f"nuscenes-{compute_digest(_CACHE_VERSION, str(directory.resolve()), signatures)}", build_arrays
        )
    )
