"""The poses, annotations, map and cameras of one Argoverse 2 log."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from lidarpan.datasets.argoverse2.maps import VectorMap, read_map_arrays
from lidarpan.datasets.argoverse2.tables import BOX_TYPES, POSE_TYPES, FeatherTable
from lidarpan.datasets.caching import compute_digest, get_file_signature, load_or_build_arrays
from lidarpan.datasets.velocities import compute_track_velocities
from lidarpan.errors import FileError
from lidarpan.io.images import CameraCalibration, read_camera
from lidarpan.metrics.argoverse2 import CLASSES
from lidarpan.structures import Boxes, CameraImage, CameraSettings

NATIVE_CLASSES: dict[str, str | None] = {
    **{name: name for name in CLASSES},
    **dict.fromkeys(("animal", "official_signaler", "railed_vehicle", "traffic_light_trailer")),
}
"""The 30 categories in lower case. The benchmark does not score the last four."""
_RING_CAMERAS = tuple(
    f"ring_{direction}"
    for direction in ("front_center", "front_left", "front_right", "side_left", "side_right", "rear_left", "rear_right")
)
_STEREO_CAMERAS = ("stereo_front_left", "stereo_front_right")
_CACHE_VERSION = 1
_MAX_POSE_TIME_DIFFERENCE_NS = 10_000_000
_MAX_IMAGE_TIME_DIFFERENCE_NS = 51_000_000
"""One period of the 20 Hz cameras, which allows for one dropped image."""
_DEFAULT_LASER_POSITION = (1.35, 0.0, 1.64)
"""The upper LiDAR in the ego frame, in meters, for a log without calibration."""


@dataclass(frozen=True)
class Annotations:
    boxes: Boxes
    """float64, in the ego frame, with velocities and track ids. Labels index `NATIVE_CLASSES`."""
    point_counts: np.ndarray
    """(M,) LiDAR points inside each box."""


def list_timestamps(directory: Path, suffix: str) -> np.ndarray:
    """Return the ascending (N,) int64 timestamps of the files in `directory` that are named NANOSECONDS + `suffix`."""
    names = (path.name.removesuffix(suffix) for path in directory.glob(f"*{suffix}"))
    return np.array(sorted(int(name) for name in names if name.isdecimal() and int(name) < 2**63), np.int64)


def _find_nearest_indices(sorted_values: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the index of the entry of the non-empty `sorted_values` that is nearest to each of `queries`."""
    return np.searchsorted(sorted_values[:-1] + np.diff(sorted_values) // 2, queries)


class Log:
    """The log in `directory`. Its tables are parsed once, and then memory-mapped from the cache.

    `annotations.feather` is read only with `has_annotations`. Timestamps are int64 nanoseconds.
    """

    def __init__(self, directory: Path, has_annotations: bool) -> None:
        self.directory = directory
        self.pose_path = directory / "city_SE3_egovehicle.feather"
        self.annotation_path = directory / "annotations.feather" if has_annotations else None
        self.map_path = min(directory.glob("map/log_map_archive_*.json"), default=None)
        self._extrinsics_path = directory / "calibration" / "egovehicle_SE3_sensor.feather"
        self._image_timestamps: dict[str, np.ndarray] = {}
        paths = [path for path in (self.pose_path, self.annotation_path, self.map_path) if path]
        self.cache_key = compute_digest(
            _CACHE_VERSION, *(get_file_signature(path) if path.is_file() else path for path in paths)
        )

    def _read_poses(self) -> dict[str, np.ndarray]:
        table = FeatherTable(self.pose_path, {"timestamp_ns": "int64", **POSE_TYPES})
        timestamps = table.get_column("timestamp_ns")
        if not len(timestamps):
            raise FileError("the table has no rows. Download it again.", path=self.pose_path)
        order = np.argsort(timestamps)
        return {"timestamps": timestamps[order], "city_from_ego": table.compute_poses()[order]}

    def _read_map(self) -> dict[str, np.ndarray]:
        if self.map_path is None:
            raise FileError("no log_map_archive_*.json here. Download the log's map.", path=self.directory / "map")
        return read_map_arrays(self.map_path)

    def _read_boxes(self) -> dict[str, np.ndarray]:
        assert self.annotation_path is not None
        table = FeatherTable(self.annotation_path, {**BOX_TYPES, "track_uuid": "string", "num_interior_pts": "int64"})
        categories, category_indices = table.encode_strings("category")
        if unknown_categories := [name for name in categories if name.lower() not in NATIVE_CLASSES]:
            raise FileError(
                f"unknown category '{unknown_categories[0]}'; expected one of: {', '.join(NATIVE_CLASSES).upper()}.",
                path=self.annotation_path,
            )
        label_by_category = np.array([list(NATIVE_CLASSES).index(name.lower()) for name in categories], np.int64)
        timestamps = table.get_column("timestamp_ns")
        geometry = table.compute_box_geometry()
        _, tracks = table.encode_strings("track_uuid")
        columns = {
            "timestamps": timestamps,
            "geometry": geometry,
            "labels": label_by_category[category_indices],
            "velocities": self._compute_velocities(timestamps, tracks, geometry[:, :3]),
            "tracks": tracks,
            "point_counts": table.get_column("num_interior_pts"),
        }
        order = np.argsort(timestamps, kind="stable")
        return {name: column[order] for name, column in columns.items()}

    def _compute_velocities(self, timestamps: np.ndarray, tracks: np.ndarray, centers: np.ndarray) -> np.ndarray:
        """Return the (M, 2) ground-relative velocities of the ego-frame `centers`, along the ego frame's axes."""
        order = np.lexsort((timestamps, tracks))
        is_same_track = np.diff(tracks[order]) == 0
        previous_indices, next_indices = np.full((2, len(order)), -1)
        previous_indices[order[1:][is_same_track]] = order[:-1][is_same_track]
        next_indices[order[:-1][is_same_track]] = order[1:][is_same_track]
        city_from_ego = self.get_poses(timestamps)
        city_centers = np.einsum("mij,mj->mi", city_from_ego[:, :3, :3], centers) + city_from_ego[:, :3, 3]
        times = 1e-9 * (timestamps - timestamps[:1])
        city_velocities = compute_track_velocities(city_centers, times, previous_indices, next_indices)
        return np.einsum("mi,mij->mj", city_velocities, city_from_ego[:, :3, :2])

    @cached_property
    def _poses(self) -> dict[str, np.ndarray]:
        return load_or_build_arrays(f"argoverse2-poses-{self.cache_key}", self._read_poses)

    @cached_property
    def _boxes(self) -> dict[str, np.ndarray]:
        return load_or_build_arrays(f"argoverse2-boxes-{self.cache_key}", self._read_boxes)

    def load_vector_map(self) -> VectorMap:
        """Return the log's map. Raises `FileError` if it has none."""
        return VectorMap(**load_or_build_arrays(f"argoverse2-map-{self.cache_key}", self._read_map))

    @cached_property
    def _ego_from_sensors(self) -> dict[str, np.ndarray]:
        table = FeatherTable(self._extrinsics_path, {"sensor_name": "string", **POSE_TYPES})
        return dict(zip(table.get_column("sensor_name"), table.compute_poses(), strict=True))

    @property
    def ego_from_laser(self) -> np.ndarray:
        """The (4, 4) pose of the upper LiDAR."""
        if self._extrinsics_path.is_file() and "up_lidar" in self._ego_from_sensors:
            return self._ego_from_sensors["up_lidar"]
        pose = np.eye(4)
        pose[:3, 3] = _DEFAULT_LASER_POSITION
        return pose

    def list_annotated_timestamps(self) -> np.ndarray:
        """Return the ascending timestamps that have boxes."""
        return np.unique(self._boxes["timestamps"]) if self.annotation_path else np.zeros(0, np.int64)

    def get_poses(self, timestamps: np.ndarray) -> np.ndarray:
        """Return the (N, 4, 4) `city_from_ego` at the (N,) `timestamps`."""
        indices = _find_nearest_indices(self._poses["timestamps"], timestamps)
        is_missing = np.abs(self._poses["timestamps"][indices] - timestamps) > _MAX_POSE_TIME_DIFFERENCE_NS
        if is_missing.any():
            raise FileError(
                f"no pose within 10 ms of timestamp_ns {timestamps[is_missing.argmax()]}. Download the log again.",
                path=self.pose_path,
            )
        return self._poses["city_from_ego"][indices]

    def get_annotations(self, timestamp: int) -> Annotations:
        """Return all boxes at `timestamp`."""
        box_slice = slice(*np.searchsorted(self._boxes["timestamps"], [timestamp, timestamp + 1]))
        columns = {name: np.array(column[box_slice]) for name, column in self._boxes.items()}
        boxes = Boxes(columns["geometry"], columns["labels"], velocity=columns["velocities"], track=columns["tracks"])
        return Annotations(boxes, columns["point_counts"])

    def _list_image_timestamps(self, camera_name: str) -> np.ndarray:
        """Return the ascending timestamps of the images of `camera_name` that are on disk."""
        if camera_name not in self._image_timestamps:
            directory = self.directory / "sensors" / "cameras" / camera_name
            self._image_timestamps[camera_name] = list_timestamps(directory, ".jpg")
        return self._image_timestamps[camera_name]

    def list_camera_names(self, settings: CameraSettings) -> list[str]:
        """Return the cameras that have images: those of the ring, and the stereo pair only if `settings` has names."""
        names = _RING_CAMERAS + _STEREO_CAMERAS if settings.names else _RING_CAMERAS
        return [name for name in names if len(self._list_image_timestamps(name))]

    @cached_property
    def _intrinsics_table(self) -> FeatherTable:
        column_types = dict.fromkeys(("fx_px", "fy_px", "cx_px", "cy_px", "height_px", "width_px"), "float64")
        return FeatherTable(
            self._extrinsics_path.with_name("intrinsics.feather"), column_types | {"sensor_name": "string"}
        )

    def build_camera_calibration(self, camera_name: str, image_ego_from_sweep_ego: np.ndarray) -> CameraCalibration:
        """Return the calibration of `camera_name`, after the (4, 4) ego motion `image_ego_from_sweep_ego`."""
        table = self._intrinsics_table
        calibrated_names = table.get_column("sensor_name").tolist()
        for path, names in ((table.path, calibrated_names), (self._extrinsics_path, list(self._ego_from_sensors))):
            if camera_name not in names:
                raise FileError(f"no row has the sensor_name '{camera_name}'. Download it again.", path=path)
        # The images are already undistorted, so the coefficients k1 to k3 do not apply.
        values = table.get_finite_columns(("fx_px", "fy_px", "cx_px", "cy_px", "height_px", "width_px"))
        focal_x, focal_y, center_u, center_v, height, width = values[calibrated_names.index(camera_name)]
        return CameraCalibration(
            camera_name,
            np.array([[focal_x, 0, center_u], [0, focal_y, center_v], [0, 0, 1]]),
            np.linalg.solve(self._ego_from_sensors[camera_name], image_ego_from_sweep_ego),
            (int(height), int(width)),
            source=table.path,
        )

    def read_cameras(self, timestamp: int, settings: CameraSettings) -> tuple[CameraImage, ...]:
        """Read the image nearest to the sweep at `timestamp` for each camera of `settings` that has one."""
        cameras = []
        for name in filter(settings.is_selected, self.list_camera_names(settings)):
            image_timestamps = self._list_image_timestamps(name)
            nearby_timestamps = image_timestamps[np.abs(image_timestamps - timestamp) <= _MAX_IMAGE_TIME_DIFFERENCE_NS]
            if len(nearby_timestamps):
                image_timestamp = nearby_timestamps[np.abs(nearby_timestamps - timestamp).argmin()]
                ego_motion = np.linalg.solve(*self.get_poses(np.array([image_timestamp, timestamp])))
                path = self.directory / "sensors" / "cameras" / name / f"{image_timestamp}.jpg"
                calibration = self.build_camera_calibration(name, ego_motion)
                cameras.append(read_camera(path, calibration, settings.resized_width))
        return tuple(cameras)
