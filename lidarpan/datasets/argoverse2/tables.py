"""Reads Argoverse 2's Arrow Feather tables. PyArrow is imported on first use, as layout detection loads this module."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lidarpan.errors import FileError
from lidarpan.geometry.transforms import convert_quaternions_to_matrices, to_homogeneous

TRANSLATION_COLUMNS = ("tx_m", "ty_m", "tz_m")
SIZE_COLUMNS = ("length_m", "width_m", "height_m")
ROTATION_COLUMNS = ("qw", "qx", "qy", "qz")
POSE_TYPES = dict.fromkeys(ROTATION_COLUMNS + TRANSLATION_COLUMNS, "float64")
BOX_TYPES = {"timestamp_ns": "int64", "category": "string", **dict.fromkeys(SIZE_COLUMNS, "float64"), **POSE_TYPES}
"""The columns that annotations and submissions share, with their Arrow types."""


class FeatherTable:
    """The columns of the Feather file `path` that `column_types` names, cast to the Arrow types that it gives."""

    def __init__(self, path: Path, column_types: Mapping[str, str]) -> None:
        import pyarrow as arrow

        self.path = path
        self._columns: dict[str, Any] = {}
        if not path.is_file():
            raise FileError("no such file. Download it, or leave its log out of the split.", path=path)
        try:
            # Readers run in forked workers, so they must not use Arrow's thread pool.
            with arrow.OSFile(str(path)) as file:
                table = arrow.ipc.open_file(file, options=arrow.ipc.IpcReadOptions(use_threads=False)).read_all()
        except (OSError, arrow.ArrowException) as error:
            raise FileError(f"not a complete Feather file ({error}). Restore it.", path=path) from error
        for name, type_name in column_types.items():
            try:
                self._columns[name] = table[name].cast(type_name)
            except (KeyError, arrow.ArrowException) as error:
                raise FileError(f"expected one column '{name}' of type {type_name}.", path=path) from error
            if null_count := self._columns[name].null_count:
                raise FileError(f"column '{name}' has {null_count} null values; expected none.", path=path)

    def get_column(self, name: str) -> np.ndarray:
        """Return the (N,) values of the column `name`."""
        return self._columns[name].to_numpy()

    def get_finite_columns(self, names: Sequence[str]) -> np.ndarray:
        """Return the (N, len(names)) values of the columns `names`. A NaN or infinity raises `FileError`."""
        values = np.column_stack([self.get_column(name) for name in names])
        if not (is_finite := np.isfinite(values).all(axis=0)).all():
            raise FileError(
                f"column '{names[int(is_finite.argmin())]}' has a value that is not finite.", path=self.path
            )
        return values

    def encode_strings(self, name: str) -> tuple[list[str], np.ndarray]:
        """Return the distinct strings of the column `name`, and each row's (N,) int64 index into them."""
        encoded = self._columns[name].combine_chunks().dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.int64)

    def _compute_rotations(self) -> np.ndarray:
        rotations = convert_quaternions_to_matrices(self.get_finite_columns(ROTATION_COLUMNS))
        if np.isnan(rotations).any():
            raise FileError("a row has qw = qx = qy = qz = 0; expected a unit quaternion.", path=self.path)
        return rotations

    def compute_poses(self) -> np.ndarray:
        """Return the (N, 4, 4) transforms in the columns of `POSE_TYPES`."""
        poses = to_homogeneous(self._compute_rotations())
        poses[:, :3, 3] = self.get_finite_columns(TRANSLATION_COLUMNS)
        return poses

    def compute_box_geometry(self) -> np.ndarray:
        """Return the boxes in the columns of `BOX_TYPES` as (N, 7) float64 `Boxes.geometry`, in the ego frame."""
        rotations = self._compute_rotations()
        center_and_size = self.get_finite_columns(TRANSLATION_COLUMNS + SIZE_COLUMNS)
        if (center_and_size[:, 3:] <= 0).any():
            raise FileError("a box has a length_m, width_m or height_m that is not above 0.", path=self.path)
        return np.column_stack([center_and_size, np.arctan2(rotations[:, 1, 0], rotations[:, 0, 0])])
