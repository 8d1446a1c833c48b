"""Indexes the keyframe images in nuScenes' tables. The index is built only when cameras are requested."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lidarpan.datasets.caching import compute_digest, get_file_signature, load_or_build_arrays
from lidarpan.datasets.nuscenes.index import Table
from lidarpan.errors import FileError
from lidarpan.io.images import IMAGE_SUFFIXES, CameraCalibration
from lidarpan.utils.logging import log_once

_CACHE_VERSION = 1
_TABLES = ("sensor", "calibrated_sensor", "sample_data", "ego_pose")


@dataclass(frozen=True)
class NuScenesImages:
    """Columns with one row per keyframe image, sorted by sample token and then by camera. Strings are UTF-8 bytes."""

    tables_directory: Path
    sample_token: np.ndarray
    camera_name: np.ndarray
    file_name: np.ndarray
    image_size: np.ndarray
    """(images, 2) height and width; 0 where the table has none."""
    intrinsics: np.ndarray
    """(images, 3, 3); NaN if the tables lack them."""
    global_from_camera: np.ndarray
    """(images, 4, 4), with the ego pose at the image's own time stamp; NaN if the tables lack a part of it."""

    def find_images(self, sample_token: str) -> range:
        """Return the row indices of the images of the sample `sample_token`."""
        token = sample_token.encode()
        return range(self.sample_token.searchsorted(token), self.sample_token.searchsorted(token, "right"))

    def get_calibration(self, image_index: int, global_from_lidar: np.ndarray) -> CameraCalibration:
        """Return the calibration of row `image_index` against a scan with the (4, 4) pose `global_from_lidar`."""
        intrinsics = np.array(self.intrinsics[image_index])
        global_from_camera = self.global_from_camera[image_index]
        calibration_path = self.tables_directory / "calibrated_sensor.json"
        has_intrinsics = intrinsics[0, 0] > 0
        if not (has_intrinsics and np.isfinite(global_from_camera).all()):
            raise FileError(
                f"no valid {'pose' if has_intrinsics else 'calibration'} for the image "
                f"{self.file_name[image_index].decode()}. Unpack all tables from one release.",
                path=self.tables_directory / "ego_pose.json" if has_intrinsics else calibration_path,
            )
        height, width = self.image_size[image_index].tolist()
        return CameraCalibration(
            self.camera_name[image_index].decode(),
            intrinsics,
            np.linalg.solve(global_from_camera, global_from_lidar),
            (height, width) if height and width else None,
            source=calibration_path,
        )


def _is_keyframe_image(row: dict[str, Any]) -> bool:
    row["height"] = row.get("height") or 0
    row["width"] = row.get("width") or 0
    return bool(row["is_key_frame"]) and str(row["filename"]).lower().endswith(IMAGE_SUFFIXES)


def _select_rows(values: np.ndarray, table: Table, tokens: list[str]) -> np.ndarray:
    """Return the entries of `values`, a column of `table`, for `tokens`; NaN for a token that `table` lacks."""
    padded_values = np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)])
    return padded_values[[table.index_by_token.get(token, -1) for token in tokens]]


def _build_arrays(directory: Path) -> dict[str, np.ndarray]:
    log_once(f"Indexing the images of {directory}. Later runs reuse the index.", logging.INFO)
    images = Table(
        directory / "sample_data.json",
        "sample_token ego_pose_token calibrated_sensor_token filename height width",
        _is_keyframe_image,
    )
    ego_pose_tokens = images.columns["ego_pose_token"]
    used_tokens = set(ego_pose_tokens)
    ego_poses = Table(directory / "ego_pose.json", "translation rotation", lambda row: row["token"] in used_tokens)
    sensors = Table(directory / "sensor.json", "channel")
    calibrations = Table(
        directory / "calibrated_sensor.json",
        "sensor_token translation rotation camera_intrinsic",
        lambda row: bool(row.get("camera_intrinsic")),
    )
    channels = sensors.get_strings("channel")[calibrations.resolve_foreign_keys(sensors, "sensor_token")]
    channel_by_token = dict(zip(calibrations.columns["token"], channels.tolist(), strict=True))
    calibration_tokens = images.columns["calibrated_sensor_token"]
    camera_names = [
        channel_by_token.get(token) or Path(file_name).parent.name.encode()
        for token, file_name in zip(calibration_tokens, images.columns["filename"], strict=True)
    ]
    global_from_ego = _select_rows(ego_poses.compute_poses(), ego_poses, ego_pose_tokens)
    ego_from_camera = _select_rows(calibrations.compute_poses(), calibrations, calibration_tokens)
    arrays = {
        "sample_token": images.get_strings("sample_token"),
        "camera_name": np.array(camera_names, bytes),
        "file_name": images.get_strings("filename"),
        "image_size": np.column_stack([images.get_array(name, dtype=np.int32) for name in ("height", "width")]),
        "intrinsics": _select_rows(calibrations.get_array("camera_intrinsic", 3, 3), calibrations, calibration_tokens),
        "global_from_camera": global_from_ego @ ego_from_camera,
    }
    order = np.lexsort((arrays["camera_name"], arrays["sample_token"]))
    return {name: array[order] for name, array in arrays.items()}


def load_image_index(directory: Path) -> NuScenesImages:
    """Return the index of the images in the tables of `directory`. It is cached, and rebuilt when a table changes."""
    key = compute_digest(_CACHE_VERSION, *(get_file_signature(directory / f"{name}.json") for name in _TABLES))
    return NuScenesImages(directory, **load_or_build_arrays(f"nuscenes-images-{key}", lambda: _build_arrays(directory)))
