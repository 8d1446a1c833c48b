"""The nuScenes reader."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np

from lidarpan.datasets.base import DatasetInfo, FrameMetadata, Reader, Split
from lidarpan.datasets.caching import compute_digest, get_file_signature
from lidarpan.datasets.error_collection import capture_error
from lidarpan.datasets.nuscenes.cameras import NuScenesImages, load_image_index
from lidarpan.datasets.nuscenes.index import NuScenesIndex, load_index
from lidarpan.datasets.nuscenes.maps import LAYERS, CityMap
from lidarpan.datasets.nuscenes.metadata import CATEGORIES, STUFF, THINGS, get_official_splits
from lidarpan.datasets.nuscenes.records import Annotations, NuScenesFrame
from lidarpan.datasets.point_labels import (
    assign_instance_ids,
    build_id_table,
    check_label_count,
    count_scan_points,
    get_file_size,
    map_class_ids,
    read_binary_labels,
    read_npz_labels,
)
from lidarpan.datasets.source import Source
from lidarpan.datasets.splits import select_scenes
from lidarpan.datasets.sweeps import append_sweeps, update_sensor_sweeps
from lidarpan.errors import FileError, InputError
from lidarpan.geometry.sweeps import Sweep
from lidarpan.geometry.transforms import convert_quaternions_to_matrices
from lidarpan.io.images import read_camera
from lidarpan.io.scans import NUSCENES_SENSOR, read_scan
from lidarpan.structures import IGNORE, Boxes, CameraImage, CameraSettings, Grid, LabelKind, Sample, Sensor, Taxonomy
from lidarpan.structures.taxonomy import normalize_class_name


def select_tables_directory(directories: Iterable[Path], split: Split) -> Path:
    """Return the largest release among the table `directories`. A test release is preferred only for that `split`."""
    return max(
        sorted(directories),
        key=lambda path: (("test" in path.name) == (split == "test"), get_file_size(path / "sample_data.json")),
    )


class NuScenesReader(Reader):
    layout = "nuscenes"
    expected_files = "a table directory such as v1.0-trainval/ with sample_data.json, beside samples/LIDAR_TOP"
    # Another dataset with nuScenes' tables overrides these.
    default_taxonomy: ClassVar[Taxonomy] = Taxonomy(things=THINGS, stuff=STUFF)
    default_categories: ClassVar[Mapping[str, str | None]] = CATEGORIES
    default_grid: ClassVar[Grid] = Grid(low=(-54.0, -54.0, -5.0), high=(54.0, 54.0, 3.0), voxel=(0.075, 0.075, 0.2))
    default_sensor: ClassVar[Sensor] = NUSCENES_SENSOR.model_copy(update={"sweeps": 10})
    scan_directory_name: ClassVar[str] = "samples"

    @classmethod
    def find_root(cls, path: Path) -> Path | None:
        if (path / "sample_data.json").is_file():
            return path
        candidates = [path, path.parent] if path.name in ("samples", "sweeps", "maps") else [path]
        return next((root for root in candidates if any(root.glob("*/sample_data.json"))), None)

    def __init__(self, root: Path, source: Source, split: Split) -> None:
        self.tables_directory = self._find_tables_directory(root, split)
        self.root = self.tables_directory.parent
        self._index = index = self._load_index(split)
        exists_mask = self._check_files_exist(index.scan_file)
        scenes = np.char.decode(index.scene_name)
        # The dataset comes in ten archives of whole scenes, and users often download only some.
        available_scenes = np.unique(scenes[index.frame_scene[exists_mask[index.frame_scan]]]).tolist()
        if not available_scenes:
            raise FileError(
                f"none of the scans in {self.tables_directory.name} is here. Unpack them.",
                path=self._get_directory(self.scan_directory_name),
            )
        scene_source = (
            source.clear_scene_selection() if split == "test" else source
        )  # the test release has its own tables
        default_splits = self._get_default_splits(scenes.tolist(), scene_source, split)
        selected_scenes = select_scenes(available_scenes, default_splits, scene_source, split)
        self._frame_indices = np.flatnonzero(np.isin(scenes, selected_scenes)[index.frame_scene])
        self._past_sweep_counts, recorded_counts = self._count_sweeps(
            exists_mask, source.sweeps or self.default_sensor.sweeps
        )
        ego_half_extent = source.sweep_carrier or self.default_sensor.carrier
        self._sweep_sensor = self.default_sensor.model_copy(update={"carrier": ego_half_extent})
        self._build_class_tables(source)

        self._has_boxes = len(index.box_center) > 0
        self.has_lidarseg, self.has_panoptic = (
            (self.tables_directory / f"{name}.json").exists() and split != "test" for name in ("lidarseg", "panoptic")
        )
        if not self._has_boxes and split != "test":
            raise FileError(
                f"{self.tables_directory / 'sample_annotation.json'} is empty. Only the test split has no labels.",
                path=self.tables_directory / "sample_annotation.json",
                prefix=False,
            )
        self._maps = self._open_maps()
        self._check_files()
        availability: dict[LabelKind, bool] = {
            "boxes": self._has_boxes,
            "velocity": self._has_boxes,
            "semantic": self.has_lidarseg or self.has_panoptic,
            "instance": self.has_panoptic,
            "map": bool(self._maps),
        }
        stuff = self.default_taxonomy.stuff if availability["semantic"] or split == "test" else ()
        self.info = DatasetInfo(
            self.layout,
            Taxonomy(things=self.default_taxonomy.things, stuff=stuff, map_layers=LAYERS if self._maps else ()),
            self.default_grid,
            update_sensor_sweeps(self.default_sensor, self._past_sweep_counts, recorded_counts, source),
            frozenset(label_type for label_type, is_available in availability.items() if is_available),
        )

    def _find_tables_directory(self, root: Path, split: Split) -> Path:
        if (root / "sample_data.json").is_file():
            return root
        return select_tables_directory((path.parent for path in root.glob("*/sample_data.json")), split)

    def _load_index(self, split: Split) -> NuScenesIndex:
        return load_index(self.tables_directory)

    def _get_default_splits(self, scenes: list[str], source: Source, split: Split) -> dict[Split, list[str]]:
        return get_official_splits(scenes)

    def _get_directory(self, directory_name: str) -> Path:
        """Return the path of the directory that the tables call `directory_name`."""
        return self.root / directory_name

    def _get_file_path(self, file_name: str) -> Path:
        """Return the path of the sensor file that the tables call `file_name`."""
        directory_name, _, base_name = file_name.rpartition("/")
        return self._get_directory(directory_name) / base_name

    def _check_files_exist(self, files: np.ndarray) -> np.ndarray:
        """Return an (N,) mask of the `files` that exist. One listing per directory is faster than a stat per file."""
        listings: dict[bytes, set[bytes]] = {}
        exists_mask = np.empty(len(files), bool)
        for file_index, file in enumerate(files.tolist()):
            directory, _, name = file.rpartition(b"/")
            if directory not in listings:
                path = self._get_directory(directory.decode())
                listings[directory] = set(os.listdir(bytes(path))) if path.is_dir() else set()  # noqa: PTH208
            exists_mask[file_index] = name in listings[directory]
        return exists_mask

    def _count_sweeps(self, exists_mask: np.ndarray, sweep_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each frame's past sweep count up to the first missing file, and its count according to the tables."""
        scan_indices = self._index.frame_scan[self._frame_indices]
        available_counts = np.zeros(len(scan_indices), int)
        recorded_counts = np.zeros(len(scan_indices), int)
        is_contiguous = np.ones(len(scan_indices), bool)
        for _ in range(min(sweep_count - 1, len(exists_mask))):
            scan_indices = np.where(scan_indices < 0, -1, self._index.scan_previous[scan_indices])
            if scan_indices.max() < 0:
                break
            is_contiguous &= (scan_indices >= 0) & exists_mask[scan_indices]
            available_counts += is_contiguous
            recorded_counts += scan_indices >= 0
        return available_counts, recorded_counts

    def _build_class_tables(self, source: Source) -> None:
        self._categories = np.char.decode(self._index.category_name)
        self.native_classes = native_classes = dict(self.default_categories)
        things = self.default_taxonomy.things
        for name in self._categories.tolist():
            if (
                name not in native_classes
                and name not in things
                and normalize_class_name(name) not in map(normalize_class_name, source.rename)
            ):
                raise FileError(
                    f"unknown class '{name}'. Give this source "
                    f"'rename: {{{name}: CLASS}}' in data.sources, with null as the class to ignore it.",
                    path=self.tables_directory / "category.json",
                )
            native_classes.setdefault(name, name if name in things else None)
        self._native_class_by_category = np.array(
            [list(native_classes).index(name) for name in self._categories], np.int64
        )
        id_class_pairs = zip(self._index.category_index.tolist(), self._native_class_by_category.tolist(), strict=True)
        standard_class_by_id = dict(enumerate(range(len(self.default_categories))))
        self._native_class_by_id = build_id_table(
            standard_class_by_id | {raw_id: class_index for raw_id, class_index in id_class_pairs if raw_id >= 0}
        )

    def _open_maps(self) -> dict[str, CityMap]:
        directory = self.root / "maps" / "expansion"
        cities = np.char.decode(np.unique(self._index.scene_location[self._index.frame_scene[self._frame_indices]]))
        return {city: CityMap(directory / f"{city}.json") for city in cities.tolist()} if directory.is_dir() else {}

    def _check_files(self) -> None:
        for index in range(len(self)):
            with capture_error():
                scan_path = self._get_scan_path(self._index.frame_scan[self._frame_indices[index]])
                point_count = self._count_points(scan_path)
                if self.has_lidarseg:
                    path = self._get_label_path("lidarseg", index)
                    check_label_count(path, get_file_size(path), scan_path, point_count)
                if self.has_panoptic:
                    get_file_size(self._get_label_path("panoptic", index))

    def _get_scan_path(self, scan_index: int) -> Path:
        return self._get_file_path(self._index.scan_file[scan_index].decode())

    def _get_label_path(self, label_type: str, index: int) -> Path:
        files = self._index.frame_lidarseg if label_type == "lidarseg" else self._index.frame_panoptic
        if not (file := files[self._frame_indices[index]].decode()):
            raise InputError(
                f"{self.tables_directory / label_type}.json lists no labels for {self.get_sample_name(index)}. "
                f"Unpack {label_type} again."
            )
        return self.root / file

    def _count_points(self, scan_path: Path) -> int:
        return count_scan_points(scan_path, 5)

    def _read_points(self, scan_index: int) -> np.ndarray:
        return read_scan(self._get_scan_path(scan_index), columns=5, intensity_max=255.0).points

    def __len__(self) -> int:
        return len(self._frame_indices)

    def get_sample_name(self, index: int) -> str:
        file = self._index.scan_file[self._index.frame_scan[self._frame_indices[index]]].decode()
        return file.rpartition("/")[2].removesuffix(".bin").removesuffix(".pcd")

    def get_frame_files(self, index: int) -> list[Path]:
        label_types = ["lidarseg"] * self.has_lidarseg + ["panoptic"] * self.has_panoptic
        scan_path = self._get_scan_path(self._index.frame_scan[self._frame_indices[index]])
        return [scan_path, *(self._get_label_path(label_type, index) for label_type in label_types)]

    @cached_property
    def cache_key(self) -> str:
        shared_paths = [*sorted(self.tables_directory.glob("*.json")), *(city.path for city in self._maps.values())]
        scan_indices = self._index.frame_scan[self._frame_indices]
        for age in range(self._past_sweep_counts.max()):
            scan_indices = self._index.scan_previous[scan_indices]
            shared_paths += map(self._get_scan_path, scan_indices[self._past_sweep_counts > age].tolist())
        return compute_digest(
            super().cache_key,
            self._past_sweep_counts.tobytes(),
            self._sweep_sensor.carrier,
            *map(get_file_signature, shared_paths),
        )

    def frame(self, index: int) -> NuScenesFrame:
        """Return the tokens, scene, location and pose of frame `index`."""
        table = self._index
        frame_index = self._frame_indices[index]
        scan_index = table.frame_scan[frame_index]
        scene_index = table.frame_scene[frame_index]
        return NuScenesFrame(
            table.frame_token[frame_index].decode(),
            table.scan_token[scan_index].decode(),
            table.scene_name[scene_index].decode(),
            table.scene_location[scene_index].decode(),
            table.scan_global_from_sensor[scan_index],
            table.scan_ego_position[scan_index],
        )

    def get_frame_metadata(self, index: int) -> FrameMetadata:
        frame = self.frame(index)
        scan_index = self._index.frame_scan[self._frame_indices[index]]
        return FrameMetadata(frame.scene, 1e-6 * int(self._index.scan_time[scan_index]), frame.global_from_sensor)

    def _get_box_slice(self, index: int) -> slice:
        return slice(*self._index.frame_first_box[self._frame_indices[index] :][:2])

    def annotations(self, index: int) -> Annotations:
        """Return all annotations of frame `index`, in the global frame."""
        table = self._index
        box_slice = self._get_box_slice(index)
        attributes = np.array([*map(bytes.decode, table.attribute_name.tolist()), ""])
        return Annotations(
            self._categories[table.box_category[box_slice]],
            attributes[table.box_attribute[box_slice]],
            table.box_instance[box_slice],
            table.box_center[box_slice],
            table.box_size[box_slice],
            table.box_rotation[box_slice],
            table.box_velocity[box_slice],
            table.box_lidar_points[box_slice],
            table.box_radar_points[box_slice],
        )

    def read_panoptic_labels(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the panoptic labels of frame `index`: (N,) indices into `native_classes`, and the (N,) raw labels.

        The classes differ from lidarseg's where a thing point lies in no box or in several: such points are noise.
        """
        path = self._get_label_path("panoptic", index)
        scan_path = self.get_frame_files(index)[0]
        raw_labels = read_npz_labels(path, scan_path, count_scan_points(scan_path, 5))
        return map_class_ids(
            raw_labels // 1000, self._native_class_by_id, path, "category.json does not list it."
        ), raw_labels

    def read_object_labels(self, index: int) -> np.ndarray:
        box_slice = self._get_box_slice(index)
        labels = self._native_class_by_category[self._index.box_category[box_slice]]
        return np.where(self._index.box_lidar_points[box_slice] == 0, IGNORE, labels)

    def _build_boxes(self, index: int, global_from_sensor: np.ndarray) -> Boxes:
        annotations = self.annotations(index)
        rotation = global_from_sensor[:3, :3]
        heading = convert_quaternions_to_matrices(annotations.rotation)[:, :, 0] @ rotation
        center = (annotations.center - global_from_sensor[:3, 3]) @ rotation
        yaw = np.arctan2(heading[:, 1], heading[:, 0])
        return Boxes(
            np.column_stack([center, annotations.size[:, [1, 0, 2]], yaw]).astype(np.float32),
            self.read_object_labels(index),
            velocity=(annotations.velocity[:, :2] @ rotation[:2, :2]).astype(np.float32),
            track=annotations.instance.astype(np.int64),
        )

    @cached_property
    def _images(self) -> NuScenesImages | None:
        """The image index, or None if no directory can hold images: indexing a full release is slow."""
        directories = (self.root / "samples").glob("*/")
        has_images = any(not directory.name.upper().startswith(("LIDAR", "RADAR")) for directory in directories)
        return load_image_index(self.tables_directory) if has_images or self._get_directory("images").is_dir() else None

    def list_camera_names(self) -> tuple[str, ...]:
        if (images := self._images) is None:
            return ()
        split_mask = np.isin(images.sample_token, self._index.frame_token[self._frame_indices])
        camera_names = images.camera_name[split_mask][self._check_files_exist(images.file_name[split_mask])]
        return tuple(name.decode() for name in np.unique(camera_names).tolist())

    def read_cameras(self, index: int, settings: CameraSettings) -> tuple[CameraImage, ...]:
        if (images := self._images) is None:
            return ()
        frame = self.frame(index)
        cameras = []
        for image_index in images.find_images(frame.sample_token):
            path = self._get_file_path(images.file_name[image_index].decode())
            if settings.is_selected(images.camera_name[image_index].decode()) and path.is_file():
                calibration = images.get_calibration(image_index, frame.global_from_sensor)
                cameras.append(read_camera(path, calibration, settings.resized_width))
        return tuple(cameras)

    def read_sample(self, index: int) -> Sample:
        table = self._index
        frame = self.frame(index)
        scan_index = keyframe_index = table.frame_scan[self._frame_indices[index]]
        sample = Sample(
            self.get_sample_name(index),
            self._read_points(keyframe_index),
            boxes=self._build_boxes(index, frame.global_from_sensor) if self._has_boxes else None,
            bev=self._maps[frame.location].rasterize_patch(frame.global_from_sensor) if self._maps else None,
        )
        if self.has_panoptic:
            semantic, raw_labels = self.read_panoptic_labels(index)
            sample = replace(
                sample,
                semantic=semantic,
                instance=assign_instance_ids(raw_labels, raw_labels % 1000 > 0),
                segment=raw_labels,
            )
        if self.has_lidarseg:
            path = self._get_label_path("lidarseg", index)
            ids = read_binary_labels(path, "u1", self._get_scan_path(keyframe_index), len(sample.points))
            sample = replace(
                sample, semantic=map_class_ids(ids, self._native_class_by_id, path, "category.json does not list it.")
            )
        sweeps = []
        for _ in range(self._past_sweep_counts[index]):
            scan_index = table.scan_previous[scan_index]
            keyframe_from_sweep = np.linalg.solve(frame.global_from_sensor, table.scan_global_from_sensor[scan_index])
            time_lag = 1e-6 * (table.scan_time[keyframe_index] - table.scan_time[scan_index])
            sweeps.append(Sweep(self._read_points(scan_index), keyframe_from_sweep, time_lag))
        return append_sweeps(sample, sweeps, self._sweep_sensor)
