"""Frame-level access to a dataset in the `folder` layout, whose labels may be incomplete or absent."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import ArrayLike

from lidarpan.config import read_yaml
from lidarpan.datasets.folder.box_files import read_cuboids
from lidarpan.datasets.folder.class_list import read_class_list
from lidarpan.datasets.folder.labels import LabelFileIndex
from lidarpan.datasets.folder.model_labels import ModelLabeledFrame
from lidarpan.datasets.folder.reader import FolderReader, discover_frames
from lidarpan.datasets.paths import resolve_child_path
from lidarpan.datasets.point_labels import IGNORED_CLASS_NAMES
from lidarpan.datasets.source import Source, load_folder_settings
from lidarpan.errors import FileError
from lidarpan.io.annotations.cuboids import Cuboid
from lidarpan.io.scans import open_array, read_scan
from lidarpan.structures import IGNORE, Scan
from lidarpan.structures.boxes import BOTTOM_TRIM
from lidarpan.structures.taxonomy import normalize_class_name
from lidarpan.utils.filesystem import write_atomically


def write_dataset_settings(root: Path, values: dict[str, Any]) -> None:
    """Write `values` to `dataset.yaml` in `root`, atomically."""
    with write_atomically(root / "dataset.yaml") as temporary_path:
        temporary_path.write_text(yaml.safe_dump(values, sort_keys=False, default_flow_style=None), encoding="utf-8")


def translate_cuboids(cuboids: list[Cuboid], origin: Sequence[float] | None, sign: int) -> list[Cuboid]:
    """Return `cuboids` with `sign` × `origin`, in meters, added to their centers."""
    if origin is None:
        return cuboids
    offset = sign * np.pad(origin, (0, 4))
    return [replace(cuboid, geometry=tuple((cuboid.geometry + offset).tolist())) for cuboid in cuboids]


def is_same_cuboid(first: Cuboid, second: Cuboid, tolerance: float) -> bool:
    """Return whether `first` and `second` have one class, and no value differs by `tolerance`, in meters or radians."""
    return (
        all(abs(value - other) < tolerance for value, other in zip(first.geometry[:6], second.geometry, strict=False))
        and normalize_class_name(first.name) == normalize_class_name(second.name)
        and all(abs(math.remainder(angle, math.tau)) < tolerance for angle in np.subtract(first.angles, second.angles))
    )


class EditableDataset:
    """The frames of all splits of the dataset at `path`, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        path = path.expanduser().absolute()
        if path.exists() and not path.is_dir():
            raise FileError("is a file. Give the directory of a dataset.", path=path)
        self.root = FolderReader.find_root(path) or path
        self.settings = load_folder_settings(self.root, Source(path=str(self.root)))
        self.scan_paths = discover_frames(self.root)[0]
        self.scan_directory = next((path.parent for path in self.scan_paths.values()), self.root / "points")
        self.has_split_directories = self.scan_directory.parent != self.root
        self._label_index = LabelFileIndex(self.scan_paths.values())

    @cached_property
    def has_point_labels(self) -> bool:
        scan_paths = self.scan_paths.values()
        return any(
            self._label_index.find_label_file(path, suffix) for path in scan_paths for suffix in (".npy", ".label")
        )

    def read_scan(self, name: str) -> Scan:
        """Read the scan of the frame `name`."""
        path = self.scan_paths[name]
        columns = self.settings.columns
        if path.suffix.lower() == ".npy" and (array := open_array(path)).ndim == 2:
            columns = array.shape[1]
        return read_scan(path, columns=columns, intensity_max=self.settings.intensity_max)

    def get_box_path(self, name: str) -> Path:
        """Return the path of the box file of the frame `name`, which need not exist."""
        if name in self.scan_paths:
            return self._label_index.get_label_path(self.scan_paths[name], ".txt")
        return resolve_child_path(self.root, "labels") / f"{name}.txt"

    def read_cuboids(self, name: str) -> list[Cuboid] | None:
        """Return the boxes of the frame `name` in its file's coordinates, or None if it has no box file."""
        path = self.get_box_path(name)
        return read_cuboids(path, self.settings.yaw_unit) if path.is_file() else None

    def register_classes(self, names: Iterable[str]) -> None:
        """Add the box classes `names` to a model-labelled dataset. In any other, a class list must have them."""
        list_path = resolve_child_path(self.root, "dataset.yaml")
        labels = self.settings.labels
        if labels is None and (class_list_path := resolve_child_path(self.root, "classes.txt")).is_file():
            labels = dict(read_class_list(class_list_path, requires_ids=False))
            list_path = class_list_path
        known_keys = set(
            map(normalize_class_name, filter(None, [*(labels or {}).values(), *(self.settings.things or ())]))
        )
        name_by_key = {normalize_class_name(name): name for name in names}
        new_names = [name for key, name in name_by_key.items() if key not in (*known_keys, *IGNORED_CLASS_NAMES)]
        if not (known_keys and new_names):
            return
        if not self.settings.model_labelled or self.settings.labels is None:
            raise FileError(f"lacks the imported classes {', '.join(new_names)}. Add them.", path=list_path)
        first_id = max(self.settings.labels, default=-1) + 1
        update = {
            "labels": self.settings.labels | dict(enumerate(new_names, first_id)),
            "things": [*(self.settings.things or ()), *new_names],
        }
        write_dataset_settings(self.root, read_yaml(list_path) | update)
        self.settings = load_folder_settings(self.root, Source(path=str(self.root)))

    def update_point_labels(self, name: str, previous: Sequence[Cuboid], current: Sequence[Cuboid]) -> None:
        """Make the model's point classes of the frame `name` follow the change from `previous` boxes to `current`.

        Points of a removed box that had its class become unlabeled, and points in an added box take its class. An
        edited box is both. A file that was corrected separately is not changed.
        """
        from lidarpan_ops.cpu.boxes import find_containing_boxes

        frame = ModelLabeledFrame(self.root, name)
        if not frame.is_unmodified("point_labels") or (labels := np.load(frame.paths["point_labels"])).ndim != 1:
            return
        scan = self.read_scan(name)
        id_by_key = {
            normalize_class_name(name or ""): class_id for class_id, name in (self.settings.labels or {}).items()
        }

        def find_class_ids(cuboids: list[Cuboid], offset: ArrayLike, outside_value: int) -> np.ndarray:
            geometry = np.array([cuboid.geometry for cuboid in translate_cuboids(cuboids, scan.origin, -1)])
            geometry = geometry.reshape(-1, 7) + np.asarray(offset)
            class_ids = [id_by_key.get(normalize_class_name(cuboid.name), IGNORE) for cuboid in cuboids]
            return np.array([*class_ids, outside_value])[
                find_containing_boxes(scan.points, geometry.astype(np.float32), 0.0)
            ]

        labels[labels == find_class_ids([cuboid for cuboid in previous if cuboid not in current], 0, IGNORE)] = IGNORE
        outside_value = IGNORE - 1
        new_ids = find_class_ids([cuboid for cuboid in current if cuboid not in previous], BOTTOM_TRIM, outside_value)
        frame.replace_point_labels(np.where(new_ids == outside_value, labels, new_ids).astype(labels.dtype))
