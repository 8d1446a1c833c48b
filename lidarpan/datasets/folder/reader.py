"""The reader for user-provided scans with boxes, point labels or both."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from lidarpan.augment.transform import transform_sample
from lidarpan.datasets.base import DatasetInfo, Split
from lidarpan.datasets.caching import compute_digest
from lidarpan.datasets.camera_files import ImageFileReader
from lidarpan.datasets.error_collection import capture_error
from lidarpan.datasets.folder.class_list import read_class_list
from lidarpan.datasets.folder.labels import (
    LabelFileIndex,
    count_point_labels,
    read_boxes,
    read_point_labels,
    shift_boxes_to_scan_origin,
)
from lidarpan.datasets.folder.model_labels import DATASET_DIRECTORY, RECORD_DIRECTORY, ModelLabeledFrame
from lidarpan.datasets.paths import resolve_child_path
from lidarpan.datasets.point_labels import (
    IGNORED_CLASS_NAMES,
    assign_instance_ids,
    build_id_table,
    check_label_count,
    count_scan_points,
    get_file_size,
    map_class_ids,
)
from lidarpan.datasets.scan_format import estimate_shared_intensity_max, select_probe_paths
from lidarpan.datasets.source import FolderSettings, Source, load_folder_settings
from lidarpan.datasets.splits import complete_default_splits, format_names, read_split_lists, select_scenes
from lidarpan.errors import FileError, InputError
from lidarpan.geometry.transforms import build_z_rotation
from lidarpan.io.origins import assign_sensor
from lidarpan.io.scans import READERS, open_array, read_scan, scan_name
from lidarpan.structures import IGNORE, Boxes, Grid, LabelKind, Sample, Scan, Sensor, Taxonomy
from lidarpan.structures.point_features import BASE_COLUMNS
from lidarpan.structures.taxonomy import find_class_indices, normalize_class_name
from lidarpan.utils.logging import log_once

_SCAN_DIRECTORIES = ("points", "scans", "velodyne", "lidar")
_SPLITS: tuple[Split, ...] = ("train", "val", "test")
_LABEL_SUFFIXES = (".txt", ".label", ".npy")
_PROBED_FILE_COUNT = 32
"""The number of point label files that are read to detect whether the dataset has instances."""


def _list_scans(directory: Path) -> list[Path]:
    """List the first non-empty scan subdirectory of `directory`.

    Among other formats, unlabeled .txt files are skipped.
    """
    for name in _SCAN_DIRECTORIES:
        scan_paths = sorted(
            path
            for path in resolve_child_path(directory, name).glob("[!.]*")
            if path.name.lower().endswith(tuple(READERS))
        )
        text_paths = [path for path in scan_paths if path.suffix.lower() == ".txt"]
        if 0 < len(text_paths) < len(scan_paths):
            label_index = LabelFileIndex(text_paths)
            non_scan_paths = {
                path
                for path in text_paths
                if not any(label_index.find_label_file(path, suffix) for suffix in _LABEL_SUFFIXES)
            }
            return [path for path in scan_paths if path not in non_scan_paths]
        if scan_paths:
            return scan_paths
    return []


def discover_frames(root: Path) -> tuple[dict[str, Path], dict[Split, list[str]]]:
    """Return each scan's path by frame name, and the splits defined by subdirectories or list files."""
    scans_by_split = {
        split: scan_paths for split in _SPLITS if (scan_paths := _list_scans(resolve_child_path(root, split)))
    }
    stems = [scan_name(scan_path) for scan_paths in scans_by_split.values() for scan_path in scan_paths]
    has_duplicate_names = len(set(stems)) < len(stems)
    frames: dict[str, Path] = {}

    def register_scans(scan_paths: Iterable[Path], prefix: str) -> list[str]:
        names = []
        for scan_path in scan_paths:
            names.append(prefix + scan_name(scan_path))
            if frames.setdefault(names[-1], scan_path) != scan_path:
                raise FileError(
                    f"{scan_path} and {frames[names[-1]]} are both frame '{names[-1]}'. Remove one.",
                    path=scan_path,
                    prefix=False,
                )
        return names

    root_names = [] if scans_by_split.keys() & {"train", "val"} else register_scans(_list_scans(root), "")
    listed_scenes = read_split_lists(root, root_names) if root_names else {}
    return frames, listed_scenes | {
        split: register_scans(scan_paths, f"{split}_" * (has_duplicate_names or bool(root_names)))
        for split, scan_paths in scans_by_split.items()
    }


def _get_required_label_suffixes(
    paths_by_suffix: dict[str, list[Path]], label_index: LabelFileIndex, scan_paths: list[Path], requires_labels: bool
) -> list[str]:
    """Return the suffixes of the label files that each of `scan_paths` must have.

    Unless `requires_labels`, those are the suffixes that all of them do have.
    """
    if paths_by_suffix[".label"] and paths_by_suffix[".npy"]:
        raise InputError(
            f"{paths_by_suffix['.label'][0]} and {paths_by_suffix['.npy'][0]}: keep point labels in only one format."
        )
    suffixes = [suffix for suffix, paths in paths_by_suffix.items() if paths]
    if not requires_labels:
        return [
            suffix
            for suffix in suffixes
            if all(label_index.find_label_file(scan_path, suffix) for scan_path in scan_paths)
        ]
    if not suffixes:
        raise FileError(
            "no such file, and no other labels. "
            "Give each scan boxes in "
            "labels/NAME.txt, point labels in labels/NAME.label or labels/NAME.npy, or both. "
            "The config 'calico' pre-trains without labels.",
            path=label_index.get_label_path(scan_paths[0], ".txt"),
        )
    return suffixes


def _report_model_labels(root: Path, names: list[str], split: Split) -> None:
    if frame_count := sum(ModelLabeledFrame(root, name).has_uncorrected_labels() for name in names):
        consequence = "" if split == "train" else " Scores on them measure agreement with that model, not accuracy."
        log_once(
            f"{root}: {frame_count} of the {split} split's {len(names)} frames are model-labelled and uncorrected."
            + consequence
        )


class FolderReader(ImageFileReader):
    layout = "folder"
    expected_files = "scans in points/ (or scans/, velodyne/, lidar/) beside labels/, here or inside train/ and val/"
    supported_keys = tuple(FolderSettings.model_fields)

    @classmethod
    def find_root(cls, path: Path) -> Path | None:
        if (path / DATASET_DIRECTORY / RECORD_DIRECTORY).is_dir() and not _list_scans(path):
            return path / DATASET_DIRECTORY
        if path.name.lower() in (*_SCAN_DIRECTORIES, "labels") and _list_scans(path.parent):
            path = path.parent
        if path.name.lower() in _SPLITS and _list_scans(path):
            return path.parent
        return (
            path
            if any(_list_scans(resolve_child_path(path, subdirectory)) for subdirectory in ("", *_SPLITS))
            else None
        )

    def __init__(self, root: Path, source: Source, split: Split) -> None:
        self.root = root
        self._settings = load_folder_settings(root, source)
        frames, listed_scenes = discover_frames(root)
        names = list(frames)

        # Classes come from every split's files, so that they are the same in each.
        label_index = LabelFileIndex(frames.values())
        paths_by_suffix = {
            suffix: [path for scan_path in frames.values() if (path := label_index.find_label_file(scan_path, suffix))]
            for suffix in _LABEL_SUFFIXES
        }
        if split == "test" and not any(paths_by_suffix.values()):  # without labels, no frame can be trained on
            selected_names = select_scenes(names, {"test": listed_scenes.get("test", names)}, source, split)
        else:
            selected_names = select_scenes(names, complete_default_splits(names, source, listed_scenes), source, split)
        self._names = np.array(selected_names)
        if self._settings.model_labelled:
            _report_model_labels(root, selected_names, split)
        scan_paths = [frames[name] for name in selected_names]
        suffixes = _get_required_label_suffixes(
            paths_by_suffix, label_index, scan_paths, source.requires_labels and split != "test"
        )
        files = (
            (scan_path, *(label_index.get_label_path(scan_path, suffix) for suffix in suffixes))
            for scan_path in scan_paths
        )
        self._files = np.array([[str(path) for path in paths] for paths in files])
        taxonomy = self._build_taxonomy(paths_by_suffix[".txt"], paths_by_suffix[".label"] + paths_by_suffix[".npy"])
        point_files = paths_by_suffix[".label"] or paths_by_suffix[".npy"]
        probed_paths = point_files[:: len(point_files) // _PROBED_FILE_COUNT + 1]
        if taxonomy.things and not paths_by_suffix[".txt"]:  # only point labels can provide the instances
            probed_paths += point_files
        has_semantic = bool({".label", ".npy"} & set(suffixes))
        availability: dict[LabelKind, bool] = {
            "boxes": ".txt" in suffixes,
            "semantic": has_semantic,
            "instance": has_semantic
            and any((read_point_labels(path)[1] > 0).any() for path in probed_paths if count_point_labels(path)),
        }

        self._column_count = self._settings.columns
        self._feature_names = source.point_features or ()
        self._intensity_max_by_suffix: dict[str, float | None] = {}
        first_scan, first_path = self._read_first_valid_scan()
        if first_path.suffix.lower() == ".bin":
            self._column_count = get_file_size(first_path) // (4 * len(first_scan.points))
        self._check_files(has_semantic)
        self._intensity_max_by_suffix = self._estimate_intensity_scales(list(frames.values()))
        intensity_scales = set(self._intensity_max_by_suffix.values())
        sensor = self._settings.sensor or first_scan.sensor or Sensor()
        if first_scan.origin and first_scan.sensor:  # In map coordinates, the ego vehicle is not at the origin.
            sensor = sensor.model_copy(update={"carrier": first_scan.sensor.carrier})
        sensor = sensor.model_copy(update={"point_features": self._feature_names})
        min_z = round(-sensor.height - 3.2, 1)
        grid = Grid(low=(-51.2, -51.2, min_z), high=(51.2, 51.2, round(min_z + 8, 1)), voxel=(0.1, 0.1, 0.2))
        self.info = DatasetInfo(
            self.layout,
            taxonomy,
            grid,
            sensor,
            frozenset(label_type for label_type in availability if availability[label_type]),
            intensity_scales.pop() if len(intensity_scales) == 1 else None,
        )

    def _estimate_intensity_scales(self, scan_paths: list[Path]) -> dict[str, float | None]:
        """Return the `intensity_max` of each file type among `scan_paths`, which are those of all splits."""
        paths_by_suffix = defaultdict[str, list[Path]](list)
        for path in scan_paths:
            paths_by_suffix[path.suffix.lower()].append(path)
        column_count = self._column_count or (
            len(BASE_COLUMNS) + len(self._feature_names) if self._feature_names else None
        )
        return {
            suffix: self._settings.intensity_max
            or estimate_shared_intensity_max(select_probe_paths(paths), column_count)
            for suffix, paths in paths_by_suffix.items()
        }

    def _build_taxonomy(self, box_files: list[Path], point_files: list[Path]) -> Taxonomy:
        labels = self._settings.labels
        if labels is None and (class_list_path := resolve_child_path(self.root, "classes.txt")).is_file():
            labels = FolderSettings.parse(
                {"labels": read_class_list(class_list_path, requires_ids=bool(point_files))}, class_list_path
            ).labels
        things = self._settings.things or ()
        if point_files and not labels:
            raise FileError(
                f"nothing names its class ids. List the names in {self.root / 'classes.txt'}, "
                "one a line from id 0, or under 'labels' in this source's entry of data.sources.",
                path=point_files[0],
            )
        names: dict[str, str] = {}
        for name in filter(None, [*(labels or {}).values(), *things]):
            names.setdefault(normalize_class_name(name), name)
        has_class_list = bool(names)
        box_class_keys = set()
        for path in box_files:
            with capture_error():
                for name in read_boxes(path, self._settings.yaw_unit)[1]:
                    if has_class_list and normalize_class_name(name) not in (*names, *IGNORED_CLASS_NAMES):
                        raise FileError(
                            f"unknown class '{name}'. Correct it, or add it to: {format_names(names.values())}.",
                            path=path,
                        )
                    names.setdefault(normalize_class_name(name), name)
                    box_class_keys.add(normalize_class_name(name))
        keys = list(names) if has_class_list else sorted(names)
        self.native_classes = {names[key]: None if key in IGNORED_CLASS_NAMES else names[key] for key in keys}
        self._index_by_name = {key: class_index for class_index, key in enumerate(keys)}
        class_by_id = {
            raw_id: self._index_by_name[normalize_class_name(name)] if name else IGNORE
            for raw_id, name in (labels or {}).items()
        }
        self._native_class_by_id = build_id_table({IGNORE: IGNORE} | class_by_id)
        classes = [key for key in keys if key not in IGNORED_CLASS_NAMES]
        thing_keys = {*box_class_keys, *map(normalize_class_name, things)} if point_files else set(classes)
        return Taxonomy(
            things=tuple(names[key] for key in classes if key in thing_keys),
            stuff=tuple(names[key] for key in classes if key not in thing_keys),
        )

    def _check_files(self, has_semantic: bool) -> None:
        for index in range(len(self)):
            with capture_error():
                scan_path, *label_paths = self.get_frame_files(index)
                for path in label_paths:
                    if not path.is_file():
                        raise FileError(
                            "no such file, though other frames have theirs. Add it (empty for a frame without "
                            "boxes), or leave the frame out of the split.",
                            path=path,
                        )
                point_count = None
                if scan_path.suffix.lower() == ".bin" and self._column_count:
                    point_count = count_scan_points(scan_path, self._column_count)
                elif scan_path.suffix.lower() == ".npy":
                    point_count = (
                        array.size if (array := open_array(scan_path)).dtype.names else len(np.atleast_1d(array))
                    )
                if has_semantic and point_count is not None:
                    check_label_count(label_paths[-1], count_point_labels(label_paths[-1]), scan_path, point_count)

    def _read_first_valid_scan(self) -> tuple[Scan, Path]:
        for index in range(len(self) - 1):
            with capture_error():
                return self._read_scan(index), self.get_frame_files(index)[0]
        return self._read_scan(len(self) - 1), self.get_frame_files(len(self) - 1)[0]

    def _read_scan(self, index: int) -> Scan:
        path = self.get_frame_files(index)[0]
        intensity_max = self._intensity_max_by_suffix.get(path.suffix.lower(), self._settings.intensity_max)
        return read_scan(
            path, columns=self._column_count, intensity_max=intensity_max, feature_names=self._feature_names
        )

    def __len__(self) -> int:
        return len(self._names)

    def get_sample_name(self, index: int) -> str:
        return str(self._names[index])

    def get_frame_files(self, index: int) -> list[Path]:
        return [Path(name) for name in self._files[index].tolist()]

    @cached_property
    def cache_key(self) -> str:
        return compute_digest(
            super().cache_key, self._settings, self._native_class_by_id.tobytes(), self._intensity_max_by_suffix
        )

    def read_object_labels(self, index: int) -> np.ndarray | None:
        if "boxes" not in self.info.labels:
            return None
        return np.array(
            find_class_indices(
                read_boxes(self.get_frame_files(index)[1], self._settings.yaw_unit)[1], self.native_classes
            ),
            np.int64,
        )

    def read_sample(self, index: int) -> Sample:
        (scan_path, *label_paths) = self.get_frame_files(index)
        scan = self._read_scan(index)
        if scan.origin is not None:
            scan = assign_sensor(scan, self.info.sensor)
        boxes = semantic = instance = None
        if "boxes" in self.info.labels:
            geometry, names = read_boxes(label_paths[0], self._settings.yaw_unit)
            classes = np.array([self._index_by_name[normalize_class_name(name)] for name in names], np.int64)
            boxes = Boxes(shift_boxes_to_scan_origin(geometry, scan, label_paths[0]), classes)
        if "semantic" in self.info.labels:
            check_label_count(label_paths[-1], count_point_labels(label_paths[-1]), scan_path, len(scan.points))
            class_ids, instance_ids = read_point_labels(label_paths[-1])
            semantic = map_class_ids(
                class_ids,
                self._native_class_by_id,
                label_paths[-1],
                "Name it in the class list, or as null in 'labels'.",
            )
            if "instance" in self.info.labels:
                instance = assign_instance_ids(instance_ids << 17 | class_ids + 1, instance_ids > 0)
        sample = Sample(
            self.get_sample_name(index),
            scan.points,
            semantic,
            instance,
            boxes=boxes,
            origin=scan.origin,
            feature_names=scan.feature_names,
        )
        if self._settings.reliable_headings is False:
            sample = replace(sample, reliable_headings=False)
        if scan.heading:
            sample = replace(transform_sample(sample, build_z_rotation(-scan.heading)), heading=scan.heading)
        return sample
