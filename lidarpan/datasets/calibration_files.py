"""Reads camera calibration files: YAML or JSON with the keys of ROS's camera_info, and KITTI's text files."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, PositiveInt, model_validator

from lidarpan.config import Settings, read_yaml
from lidarpan.config.settings import ConfigKeyError
from lidarpan.datasets.kitti.calibration import list_matrix_keys, read_matrices
from lidarpan.datasets.text_parsing import read_text
from lidarpan.errors import FileError, InputError
from lidarpan.geometry.cameras import OPTICAL_FROM_BODY, Distortion, decompose_projection
from lidarpan.geometry.transforms import (
    convert_euler_angles_to_matrices,
    convert_quaternions_to_matrices,
    is_rigid_transform,
    to_homogeneous,
)
from lidarpan.io.images import CameraCalibration

CALIBRATION_SUFFIXES = (".yaml", ".yml", ".json", ".txt")
DEFAULT_CAMERA_NAME = "camera"
"""The name of a camera that its calibration file or image directory does not name."""
_MAX_FILE_BYTES = 2**20
_SUSTECHPOINTS_KEYS = {"intrinsic": "camera_matrix", "extrinsic": "camera_from_lidar"}


def _flatten_matrix(value: Any) -> Any:
    """Return the values of a matrix that is a flat list, a list of rows, or ROS's mapping of rows, cols and data."""
    value = value.get("data") if isinstance(value, dict) else value
    if isinstance(value, list) and len(value) <= 4 and all(isinstance(row, list) for row in value):
        return [number for row in value for number in row]
    return value


Matrix = Annotated[tuple[float, ...], BeforeValidator(_flatten_matrix)]


def _reshape_matrix(values: tuple[float, ...] | None, shape: tuple[int, int], key: str) -> np.ndarray:
    if values is None or len(values) != shape[0] * shape[1]:
        raise ConfigKeyError(key, f"has {len(values or ())} values; expected a {shape[0]}×{shape[1]} matrix.")
    return np.reshape(values, shape)


class _Transform(Settings):
    """A rigid transform: a 3×4 or 4×4 `matrix`, or a `translation` in meters with one form of rotation."""

    matrix: Matrix | None = None
    translation: tuple[float, float, float] | None = None
    quaternion_xyzw: tuple[float, float, float, float] | None = None
    rpy: tuple[float, float, float] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_matrix(cls, values: Any) -> Any:
        is_matrix = isinstance(values, list) or (isinstance(values, dict) and "data" in values)
        return {"matrix": values} if is_matrix else values

    @model_validator(mode="after")
    def _validate_rigidity(self) -> Self:
        if not is_rigid_transform(self.to_matrix()):
            raise ValueError(
                "not a rigid transform. Expected a row-major matrix with the translation in its last column, or a "
                "nonzero quaternion."
            )
        return self

    def to_matrix(self) -> np.ndarray:
        keys = {key for key, value in self if value is not None}
        if keys == {"matrix"} and self.matrix and len(self.matrix) in (12, 16):
            return np.reshape(self.matrix if len(self.matrix) == 16 else (*self.matrix, 0, 0, 0, 1), (4, 4))
        if keys == {"translation", "rpy"}:
            rotation = convert_euler_angles_to_matrices(np.array(self.rpy))
        elif keys == {"translation", "quaternion_xyzw"}:
            rotation = convert_quaternions_to_matrices(np.roll(np.array([self.quaternion_xyzw]), 1))[0]
        else:
            raise ValueError("expected a 3×4 or 4×4 matrix, or 'translation' with either 'quaternion_xyzw' or 'rpy'.")
        return to_homogeneous(np.column_stack([rotation, np.array(self.translation)]))


class _CameraEntry(Settings):
    """One camera: the keys of a ROS camera_info file, its pose, and whether its images are rectified."""

    camera_name: str | int | None = None
    image_width: PositiveInt | None = None
    image_height: PositiveInt | None = None
    camera_matrix: Matrix
    distortion_model: str = "plumb_bob"
    distortion_coefficients: Matrix = ()
    rectification_matrix: Matrix = (1, 0, 0, 0, 1, 0, 0, 0, 1)
    projection_matrix: Matrix | None = None
    rectified: bool = False
    camera_from_lidar: _Transform | None = None
    lidar_from_camera: _Transform | None = None
    axes: Literal["optical", "body"] = "optical"

    def _compute_camera_from_lidar(self) -> np.ndarray:
        if self.camera_from_lidar and not self.lidar_from_camera:
            transform = self.camera_from_lidar.to_matrix()
        elif self.lidar_from_camera and not self.camera_from_lidar:
            transform = np.linalg.inv(self.lidar_from_camera.to_matrix())
        else:
            raise ConfigKeyError(
                "lidar_from_camera",
                "give either this key, the camera's pose in the LiDAR frame, or 'camera_from_lidar'.",
            )
        return OPTICAL_FROM_BODY @ transform if self.axes == "body" else transform

    def to_calibration(self, name: str, path: Path) -> CameraCalibration:
        """Return the calibration of the camera `name`, read from `path`. Raises `ConfigKeyError` if it is invalid."""
        camera_from_lidar = self._compute_camera_from_lidar()
        intrinsics = _reshape_matrix(self.camera_matrix, (3, 3), "camera_matrix")
        _validate_intrinsics(intrinsics, "camera_matrix")
        if (self.image_width is None) != (self.image_height is None):
            raise ConfigKeyError("image_width", "give both 'image_width' and 'image_height', or neither.")
        image_size = (self.image_height, self.image_width) if self.image_height and self.image_width else None
        distortion = None
        if self.rectified and self.projection_matrix:
            projection = _reshape_matrix(self.projection_matrix, (3, 4), "projection_matrix")
            rectification = to_homogeneous(_reshape_matrix(self.rectification_matrix, (3, 3), "rectification_matrix"))
            if not is_rigid_transform(rectification):
                raise ConfigKeyError("rectification_matrix", "not a rotation matrix.")
            # The pose is this camera's own, so the stereo baseline in the last column does not apply.
            intrinsics = projection[:, :3]
            _validate_intrinsics(intrinsics, "projection_matrix")
            camera_from_lidar = rectification @ camera_from_lidar
        elif self.distortion_coefficients and not self.rectified:
            try:
                distortion = Distortion(self.distortion_model, self.distortion_coefficients)
            except InputError as error:
                raise ConfigKeyError("distortion_coefficients", str(error)) from error
        return CameraCalibration(name, intrinsics, camera_from_lidar, image_size, distortion, path)


def _validate_intrinsics(intrinsics: np.ndarray, key: str) -> None:
    if min(intrinsics[0, 0], intrinsics[1, 1]) <= 0 or not np.allclose(intrinsics[2], [0, 0, 1]):
        raise ConfigKeyError(
            key, f"is {intrinsics.tolist()}; expected [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] with positive fx and fy."
        )


def _read_mapping(path: Path) -> dict[str, Any]:
    if path.suffix.lower() != ".json":
        return read_yaml(path)
    try:
        values = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise FileError(f"not valid JSON: {error.msg}.", path=path, line=error.lineno) from error
    if not isinstance(values, dict):
        raise FileError("expected a JSON object with the keys of a calibration.", path=path)
    return values


def _check_calibration_file(path: Path) -> None:
    if not path.is_file():
        raise FileError("no such calibration file.", path=path)
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise FileError("larger than 1 MiB, so not a calibration file.", path=path)


def _parse_camera(values: Any, name: str, path: Path, key_prefix: str) -> CameraCalibration:
    """Parse `values`, the entry of camera `name` at the dotted `key_prefix` of the file `path`."""
    if not isinstance(values, dict):
        raise FileError("expected 'key: value' lines.", path=path, key=key_prefix.rstrip("."))
    values = {_SUSTECHPOINTS_KEYS.get(key, key): value for key, value in values.items()}
    if (camera_info_name := values.pop("camera_info", None)) is not None:
        _check_calibration_file(camera_info_path := path.parent / str(camera_info_name))
        values = _read_mapping(camera_info_path) | values
    try:
        return _CameraEntry.parse(values, path).to_calibration(name, path)
    except ConfigKeyError as error:
        raise FileError(str(error), path=path, key=key_prefix + error.key) from error
    except InputError as error:
        raise FileError(error.args[0], path=path, key=key_prefix + (error.key or "")) from error


def _read_kitti_calibrations(path: Path) -> dict[str, CameraCalibration]:
    """Read the color cameras of the object, tracking or odometry calibration file `path`."""
    keys = list_matrix_keys(path)
    if "tr" in keys:
        (rectified_from_lidar,) = read_matrices(path, {"Tr": 12})
    else:
        rectified_from_lidar = np.matmul(*read_matrices(path, {"R0_rect": 9, "Tr_velo_to_cam": 12}))
    if not is_rigid_transform(rectified_from_lidar):
        raise FileError("the LiDAR-to-camera matrix is not a rigid transform. Expected row-major values.", path=path)
    calibrations: dict[str, CameraCalibration] = {}
    # Datasets that were converted to KITTI's layout often fill P3 with zeros.
    for key, name in (("P2", "image_2"), ("P3", "image_3")):
        try:
            (projection,) = read_matrices(path, {key: 12})
        except FileError:
            if calibrations:
                continue
            raise
        intrinsics, camera_from_rectified = decompose_projection(projection[:3])
        calibrations[name] = CameraCalibration(
            name, intrinsics, camera_from_rectified @ rectified_from_lidar, source=path
        )
    return calibrations


def read_calibrations(path: str | Path) -> dict[str, CameraCalibration]:
    """Read the calibration file `path`, and return its cameras by name.

    A `.txt` file has KITTI's format, and the cameras `image_2` and `image_3`. A YAML or JSON file lists its cameras
    under `cameras`, or describes a single one at its top level, which is named `DEFAULT_CAMERA_NAME`.
    """
    _check_calibration_file(path := Path(path))
    if path.suffix.lower() == ".txt":
        return _read_kitti_calibrations(path)
    values = _read_mapping(path)
    if "cameras" not in values:
        return {DEFAULT_CAMERA_NAME: _parse_camera(values, DEFAULT_CAMERA_NAME, path, "")}
    if len(values) > 1 or not (isinstance(entries := values["cameras"], dict) and entries):
        raise FileError("expected this to be the only top-level key, with an entry by name.", path=path, key="cameras")
    return {str(name): _parse_camera(entry, str(name), path, f"cameras.{name}.") for name, entry in entries.items()}
