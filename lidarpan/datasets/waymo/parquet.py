"""Reads Waymo v2 segments: one Parquet file per component, in a directory named after the component."""

import math
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow.parquet

from lidarpan.datasets.waymo.cameras import EncodedImage
from lidarpan.datasets.waymo.parquet_cameras import ParquetCameras
from lidarpan.datasets.waymo.parquet_pages import list_pages, read_columns, read_values
from lidarpan.datasets.waymo.segment import (
    TOP_LASER,
    Annotations,
    RangeImage,
    RawFrame,
    Segment,
    hash_object_id,
    translate_decode_errors,
)
from lidarpan.errors import InputError

_REQUIRED_COMPONENTS = ("lidar", "lidar_calibration", "lidar_pose", "vehicle_pose")
_LABEL_COMPONENTS = ("lidar_box", "lidar_segmentation")
_TIMESTAMP_COLUMN = "key.frame_timestamp_micros"
_LASER_COLUMN = "key.laser_name"
_LASER_SLOT_COUNT = 6
_IMAGE_COMPONENTS = {
    "lidar": ("[LiDARComponent]", 2, np.float32),
    "lidar_pose": ("[LiDARPoseComponent]", 1, np.float32),
    "lidar_segmentation": ("[LiDARSegmentationLabelComponent]", 2, np.int32),
}
"""Each range image component's column prefix, return count and dtype."""
_CALIBRATION_COLUMNS = (
    "extrinsic.transform",
    "beam_inclination.min",
    "beam_inclination.max",
    "beam_inclination.values",
)
_BOX_GEOMETRY_COLUMNS = (*(f"box.{part}.{axis}" for part in ("center", "size") for axis in "xyz"), "box.heading")
_BOX_INTEGER_COLUMNS = ("type", "difficulty_level.detection", "num_lidar_points_in_box")


class ParquetSegment(Segment):
    def _get_component_path(self, component: str) -> Path:
        return self.path.parent.parent / component / self.path.name

    def _list_components(self) -> list[str]:
        return [
            *_REQUIRED_COMPONENTS,
            *(component for component in _LABEL_COMPONENTS if self._get_component_path(component).parent.is_dir()),
        ]

    def list_files(self) -> list[Path]:
        files = list(map(self._get_component_path, self._list_components()))
        if missing := [path for path in files if not path.is_file()]:
            raise InputError(f"{missing[0]} is missing. Download this segment's {missing[0].parent.name} component.")
        return files

    def get_label_path(self) -> Path:
        return self._get_component_path("lidar_segmentation")

    def _build_index(self) -> dict[str, np.ndarray]:
        with translate_decode_errors(self.path, pyarrow.ArrowException):
            contexts, timestamps = read_columns(self.path, "key.segment_context_name", _TIMESTAMP_COLUMN)
            if not timestamps:
                raise ValueError("it has no frames")
            index = {"context": np.array(contexts[:1], str), "timestamp": np.unique(np.array(timestamps, np.int64))}
        frame_by_timestamp = {
            timestamp: frame_index for frame_index, timestamp in enumerate(index["timestamp"].tolist())
        }
        for component in self._list_components():
            path = self._get_component_path(component)
            with translate_decode_errors(path, pyarrow.ArrowException):
                if component in _IMAGE_COMPONENTS:
                    index |= _build_image_index(path, component, frame_by_timestamp)
                elif component == "lidar_calibration":
                    index |= _build_calibration_index(path, index["lidar_0"])
                else:
                    index |= (_build_pose_index if component == "vehicle_pose" else _build_box_index)(
                        path, frame_by_timestamp
                    )
        labels = index.get("lidar_segmentation_0", np.zeros_like(index["lidar_0"]))
        return index | {"segmented": labels[:, TOP_LASER, 1] > 0, "vehicle_from_top": index["mount"][TOP_LASER]}

    def _read_image(self, component: str, return_index: int, frame_index: int, laser: int) -> np.ndarray | None:
        name = f"{component}_{return_index}"
        path = self._get_component_path(component)
        first_index, *shape = self.index[name][frame_index, laser].tolist() if name in self.index else (0, 0)
        if not math.prod(shape):
            return None
        with translate_decode_errors(path, pyarrow.ArrowException), path.open("rb") as file:
            values = read_values(file, self.index[f"{name}_pages"], first_index, math.prod(shape))
            return values.view(_IMAGE_COMPONENTS[component][2]).reshape(shape)

    def read_raw_frame(self, frame_index: int) -> RawFrame:
        index = self.index
        images = []
        with translate_decode_errors(self.path):
            for laser in range(_LASER_SLOT_COUNT):
                extrinsic = index["mount"][laser]
                inclination_range = tuple(index["span"][laser])
                inclinations = index["beams"][index["beam_laser"] == laser]
                poses = self._read_image("lidar_pose", 0, frame_index, laser)
                for return_index in range(2):
                    if (values := self._read_image("lidar", return_index, frame_index, laser)) is not None:
                        labels = self._read_image("lidar_segmentation", return_index, frame_index, laser)
                        images.append(
                            RangeImage(
                                laser, return_index, values, extrinsic, inclinations, inclination_range, poses, labels
                            )
                        )
            return RawFrame(self.read_vehicle_pose(frame_index), images)

    def read_vehicle_pose(self, frame_index: int) -> np.ndarray:
        return np.array(self.index["pose"][frame_index])

    @cached_property
    def _cameras(self) -> ParquetCameras:
        return ParquetCameras(*map(self._get_component_path, ("camera_image", "camera_calibration")))

    def has_camera_images(self) -> bool:
        return self._get_component_path("camera_image").is_file()

    def read_camera_images(self, frame_index: int, camera_ids: Collection[int]) -> list[EncodedImage]:
        if not self.has_camera_images():
            return []
        timestamp = int(self.index["timestamp"][frame_index])
        return self._cameras.read_images(timestamp, self.read_vehicle_pose(frame_index), camera_ids)

    def read_annotations(self, frame_index: int) -> Annotations:
        with translate_decode_errors(self._get_component_path("lidar_box")):
            frame_mask = self.index["box_frame"] == frame_index
            return Annotations.from_rows(self.index["box_measures"][frame_mask], self.index["box_numbers"][frame_mask])


def _build_image_index(path: Path, component: str, frame_by_timestamp: dict[int, int]) -> dict[str, np.ndarray]:
    """Return each laser return's pages, and its images' (frames, lasers, 4) value offsets and shapes."""
    index = {}
    (prefix, return_count, dtype) = _IMAGE_COMPONENTS[component]
    metadata = pyarrow.parquet.read_metadata(path)
    physical_type = "FLOAT" if dtype is np.float32 else "INT32"
    for return_index in range(return_count):
        column = f"{prefix}.range_image_return{return_index + 1}"
        timestamps, lasers, stored_shapes = read_columns(path, _TIMESTAMP_COLUMN, _LASER_COLUMN, f"{column}.shape")
        shapes = np.array([shape or (0, 0, 0) for shape in stored_shapes], np.int64).reshape(len(stored_shapes), 3)
        lengths = shapes.prod(axis=1)
        images = np.zeros((len(frame_by_timestamp), _LASER_SLOT_COUNT, 4), np.int64)
        for timestamp, laser, first_index, shape in zip(
            timestamps, lasers, np.cumsum(lengths) - lengths, shapes, strict=True
        ):
            if timestamp in frame_by_timestamp:
                images[frame_by_timestamp[timestamp], laser] = first_index, *shape
        if return_index == 0 and component != "lidar_segmentation" and not images[:, TOP_LASER, 1].all():
            raise ValueError("it lacks the top laser in some frames")
        index[f"{component}_{return_index}"] = images
        index[f"{component}_{return_index}_pages"] = list_pages(
            path, metadata, f"{column}.values", physical_type, lengths
        )
    return index


def _build_calibration_index(path: Path, images: np.ndarray) -> dict[str, np.ndarray]:
    columns = read_columns(
        path, _LASER_COLUMN, *(f"[LiDARCalibrationComponent].{name}" for name in _CALIBRATION_COLUMNS)
    )
    extrinsics = np.zeros((_LASER_SLOT_COUNT, 4, 4))
    inclination_ranges = np.zeros((_LASER_SLOT_COUNT, 2))
    beams = []
    for laser, extrinsic, min_inclination, max_inclination, inclinations in zip(*columns, strict=True):
        extrinsics[laser] = np.reshape(extrinsic, (4, 4))
        inclination_ranges[laser] = (min_inclination, max_inclination)
        beams += [(laser, inclination) for inclination in inclinations or ()]
    if missing := set(np.flatnonzero(images[:, :, 1].any(axis=0)).tolist()).difference(columns[0]):
        raise ValueError(f"it lacks laser {min(missing)}")
    lasers, inclinations = np.reshape(beams, (-1, 2)).T
    return {"mount": extrinsics, "span": inclination_ranges, "beam_laser": lasers, "beams": inclinations}


def _build_pose_index(path: Path, frame_by_timestamp: dict[int, int]) -> dict[str, np.ndarray]:
    poses = dict(
        zip(*read_columns(path, _TIMESTAMP_COLUMN, "[VehiclePoseComponent].world_from_vehicle.transform"), strict=True)
    )
    if missing := frame_by_timestamp.keys() - poses:
        raise ValueError(f"it lacks the frame at {min(missing)}")
    return {
        "pose": np.array([poses[timestamp] for timestamp in frame_by_timestamp], np.float64).reshape(
            len(frame_by_timestamp), 4, 4
        )
    }


def _build_box_index(path: Path, frame_by_timestamp: dict[int, int]) -> dict[str, np.ndarray]:
    names = (
        f"[LiDARBoxComponent].{name}" for name in (*_BOX_GEOMETRY_COLUMNS, "speed.x", "speed.y", *_BOX_INTEGER_COLUMNS)
    )
    timestamps, ids, *columns = read_columns(path, _TIMESTAMP_COLUMN, "key.laser_object_id", *names)
    tracks = {name: hash_object_id(name) for name in set(ids)}
    integer_columns = [*([value or 0 for value in column] for column in columns[9:]), [tracks[name] for name in ids]]
    return {
        "box_frame": np.array([frame_by_timestamp.get(timestamp, -1) for timestamp in timestamps], np.int32),
        "box_measures": np.array(columns[:9], np.float64).T.copy(),
        "box_numbers": np.array(integer_columns, np.int64).T.copy(),
    }
