"""The .npz file of a result: point labels, the BEV map, depth maps and additional per-point arrays."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from lidarpan.errors import FileError, InputError
from lidarpan.io.scans import NPY_PARSE_ERRORS
from lidarpan.structures import Prediction, Taxonomy
from lidarpan.structures.depth import DepthMaps

MAX_BYTES = 512 * 2**20
"""The maximum uncompressed size of a result file."""

_CONTENT_KEYS = {"semantic", "instance", "bev", "rotation", "point_value_names", "depth_maps"}
_DEPTH_KEYS = {"depth_map_names", "depth_map_intrinsics", "depth_maps_use_scored_points"}
_RESERVED_KEYS = {*_CONTENT_KEYS, *_DEPTH_KEYS, "class_names", "bev_names", "bev_extent"}


class UnknownClassError(FileError):
    """A result file names a class that is not in the taxonomy it is read with."""


def check_file_size(size: int, path: Path) -> None:
    """Raise an `InputError` naming `path` if `size` in bytes exceeds `MAX_BYTES`."""
    if size > MAX_BYTES:
        raise FileError(f"{size:,} bytes exceed the limit of {MAX_BYTES:,}. Give one scan's result a file.", path=path)


def get_class_index(name: str, class_names: tuple[str, ...], kind: str, path: Path) -> int:
    """Return the index of `name` in `class_names`, or raise an `UnknownClassError` that names `kind` and `path`."""
    if name not in class_names:
        raise UnknownClassError(
            f"unknown {kind} '{name}'. Rename it to one of: {', '.join(class_names) or '(none)'}. "
            "To score results in a model's own classes, also pass the `model` that predicted them.",
            path=path,
        )
    return class_names.index(name)


def validate_rotation(values: ArrayLike | None, path: Path) -> np.ndarray | None:
    """Return `values` as a (3, 3) float64 orthonormal matrix, or None for None. `path` names the file in errors."""
    if values is None:
        return None
    matrix = np.array(values, np.float64)
    if matrix.shape != (3, 3) or not (abs(matrix) < 2).all() or abs(matrix @ matrix.T - np.eye(3)).max() > 1e-3:
        raise FileError("'rotation' must be a 3 × 3 rotation matrix. Correct or remove it.", path=path)
    return matrix


def _collect_arrays(prediction: Prediction) -> dict[str, np.ndarray]:
    arrays = {}
    if prediction.semantic is not None:
        arrays["semantic"] = prediction.semantic.astype(np.int32, copy=False)
        arrays["class_names"] = np.array(prediction.class_names, str)
    if prediction.confidence is not None:  # a point value of this name takes precedence
        arrays["confidence"] = prediction.confidence.astype(np.float16)
    if prediction.instance is not None:
        arrays["instance"] = prediction.instance.astype(np.int32, copy=False)
    if prediction.bev is not None:
        arrays["bev"] = prediction.bev.astype(np.float32, copy=False)
        arrays["bev_names"] = np.array(prediction.bev_names, str)
        arrays["bev_extent"] = np.array(prediction.bev_extent, np.float64)
    if prediction.rotation is not None:
        arrays["rotation"] = prediction.rotation.astype(np.float64)
    if (depth := prediction.depth) is not None:
        arrays["depth_maps"] = depth.values.astype(np.float32, copy=False)
        arrays["depth_map_names"] = np.array(depth.names, str)
        arrays["depth_map_intrinsics"] = depth.intrinsics.astype(np.float64)
        arrays["depth_maps_use_scored_points"] = np.array(depth.uses_scored_points)
    if prediction.point_values:
        if reserved_names := prediction.point_values.keys() & _RESERVED_KEYS:
            raise InputError(
                f"a point value cannot be named '{min(reserved_names)}'. Rename it in the head that gives it."
            )
        arrays["point_value_names"] = np.array(list(prediction.point_values), str)
        arrays |= {name: values.astype(np.float32, copy=False) for name, values in prediction.point_values.items()}
    return arrays


def write_arrays(path: Path, prediction: Prediction) -> None:
    """Write the point labels, map, rotation, depth and point values of `prediction` to the .npz file `path`."""
    # numpy.savez_compressed offers no compression level, and its default is several times slower.
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for key, array in _collect_arrays(prediction).items():
            with archive.open(f"{key}.npy", "w") as member:
                np.save(member, array, allow_pickle=False)


class ResultArrays:
    """The arrays of the result .npz file at `path`, validated on access."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            try:
                archive = zipfile.ZipFile(file)
                check_file_size(sum(member.file_size for member in archive.infolist()), path)
                self.arrays = {
                    member.removesuffix(".npy"): np.lib.format.read_array(archive.open(member), allow_pickle=False)
                    for member in archive.namelist()
                }
            except InputError:
                raise
            except (
                *NPY_PARSE_ERRORS,
                OSError,
                EOFError,
                MemoryError,
                RuntimeError,
                zipfile.BadZipFile,
                zlib.error,
            ) as error:
                raise FileError("truncated, or not a .npz file without pickles. Write it again.", path=path) from error
        if self.arrays and not self.arrays.keys() & _CONTENT_KEYS:
            raise FileError("not a result file. Name its arrays 'semantic', 'instance' or 'bev'.", path=path)

    def _get_array(self, key: str, dtype_kinds: str, ndim: int, description: str) -> np.ndarray:
        array = self.arrays.get(key)
        if array is None or array.dtype.kind not in dtype_kinds or array.ndim != ndim:
            raise FileError(f"'{key}' must be there, and hold {description}.", path=self.path)
        return array

    def read_semantic(self, taxonomy: Taxonomy) -> np.ndarray | None:
        """Return (N,) int32 labels remapped by name to the classes of `taxonomy`, or None if absent."""
        if "semantic" not in self.arrays:
            return None
        labels = self._get_array("semantic", "iu", 1, "one integer for each point")
        names = self._get_array("class_names", "U", 1, "the name of each class in 'semantic'").tolist()
        if len(labels) and (labels.min() < -1 or labels.max() >= len(names)):
            raise FileError(f"'semantic' must be from -1 to {len(names) - 1}, to index 'class_names'.", path=self.path)
        shifted_labels = labels.astype(np.intp) + 1
        lookup_table = np.full(len(names) + 1, -1, np.int32)
        for label in np.flatnonzero(np.bincount(shifted_labels)[1:]):
            lookup_table[label + 1] = get_class_index(names[label], taxonomy.classes, "class", self.path)
        return lookup_table[shifted_labels]

    def read_instance(self, box_instance_ids: np.ndarray) -> np.ndarray | None:
        """Return (N,) int32 instance ids, renumbered so that `box_instance_ids[k - 1]` becomes k, or None if absent."""
        if "instance" not in self.arrays:
            return None
        instance_ids = self._get_array("instance", "iu", 1, "one integer for each point")
        if len(instance_ids) and (instance_ids.min() < 0 or instance_ids.max() >= 2**31):
            raise FileError(f"'instance' must be from 0, for none, to {2**31 - 1}.", path=self.path)
        if instance_ids.shape != self.arrays.get("semantic", instance_ids).shape:
            raise FileError("'instance' and 'semantic' differ in length. Give each one value a point.", path=self.path)
        if (box_instance_ids == np.arange(len(box_instance_ids)) + 1).all():
            return instance_ids.astype(np.int32)
        unique_ids, inverse_indices = np.unique(instance_ids, return_inverse=True)
        id_mapping = {instance_id: index for index, instance_id in enumerate([0, *box_instance_ids.tolist()])}
        return np.array(
            [id_mapping.setdefault(stored_id, len(id_mapping)) for stored_id in unique_ids.tolist()], np.int32
        )[inverse_indices]

    def read_confidence(self) -> np.ndarray | None:
        """Return the (N,) float32 probability of each point's class, or None if absent."""
        if "confidence" not in self.arrays or "confidence" in self.read_names("point_value_names"):
            return None
        confidence = self._get_array("confidence", "f", 1, "one probability for each point")
        if confidence.shape != np.shape(self.arrays.get("semantic", 0)):
            raise FileError("'confidence' needs a 'semantic' of equal length. Correct or remove it.", path=self.path)
        return confidence.astype(np.float32)

    def read_names(self, key: str) -> list[str]:
        """Return the strings stored under `key`; empty if absent."""
        return self._get_array(key, "U", 1, "names").tolist() if key in self.arrays else []

    def read_rotation(self) -> np.ndarray | None:
        matrix = self._get_array("rotation", "fiu", 2, "a 3 × 3 matrix") if "rotation" in self.arrays else None
        return validate_rotation(matrix, self.path)

    def read_point_values(self) -> dict[str, np.ndarray]:
        values = {}
        for name in self.read_names("point_value_names"):
            ndim = 2 if np.ndim(self.arrays.get(name, 0)) == 2 else 1
            values[name] = self._get_array(name, "fiub", ndim, "numbers for each point").astype(np.float32)
        return values

    def read_depth(self) -> DepthMaps | None:
        """Return the depth maps, or None if absent."""
        if "depth_maps" not in self.arrays or "depth_maps" in self.read_names("point_value_names"):
            return None
        values = self._get_array("depth_maps", "f", 3, "(camera, row, column) depths in meters")
        names = self._get_array("depth_map_names", "U", 1, "the camera name of each depth map").tolist()
        intrinsics = self._get_array("depth_map_intrinsics", "fiu", 3, "a 3 × 3 matrix for each depth map")
        flag_key = "depth_maps_use_scored_points"
        uses_scored_points = flag_key in self.arrays and bool(self._get_array(flag_key, "b", 0, "one boolean"))
        if len(set(names)) != len(names) or len(names) != len(values):
            raise FileError(f"'depth_map_names' is {names}; expected {len(values)} distinct names.", path=self.path)
        if intrinsics.shape != (len(values), 3, 3) or not np.isfinite(intrinsics).all():
            raise FileError(f"'depth_map_intrinsics' must hold {len(values)} finite 3 × 3 matrices.", path=self.path)
        return DepthMaps(tuple(names), values.astype(np.float32), intrinsics.astype(np.float64), uses_scored_points)

    def read_bev(self, taxonomy: Taxonomy) -> tuple[np.ndarray | None, tuple[float, float, float, float] | None]:
        """Return (layers, y, x) probabilities in the layer order of `taxonomy` and their extent, or (None, None)."""
        if "bev" not in self.arrays or not taxonomy.map_layers:
            return None, None
        layers = self._get_array("bev", "fiub", 3, "(layer, y, x) probabilities")
        names = self._get_array("bev_names", "U", 1, "the name of each layer of 'bev'").tolist()
        extent = self._get_array("bev_extent", "fiu", 1, "x min, x max, y min and y max").astype(np.float64)
        if len(names) != len(layers) or not layers.size or not ((layers >= 0) & (layers <= 1)).all():
            raise FileError("'bev' must hold probabilities from 0 to 1, one layer to each 'bev_names'.", path=self.path)
        if len(extent) != 4 or not (np.isfinite(extent).all() and (extent[::2] < extent[1::2]).all()):
            raise FileError(f"'bev_extent' must be x min, x max, y min and y max, not {extent}.", path=self.path)
        if missing := [name for name in taxonomy.map_layers if name not in names]:
            raise FileError(f"the map layer '{missing[0]}' is missing. It has: {', '.join(names)}.", path=self.path)
        return layers[[names.index(name) for name in taxonomy.map_layers]].astype(np.float32), tuple(extent.tolist())
