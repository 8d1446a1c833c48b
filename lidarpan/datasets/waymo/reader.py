"""The Waymo reader. Points and boxes are in the vehicle frame."""

import logging
import re
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from lidarpan.datasets.base import DatasetInfo, FrameMetadata, Reader, Split
from lidarpan.datasets.caching import compute_digest, load_or_build_arrays
from lidarpan.datasets.error_collection import capture_error
from lidarpan.datasets.point_labels import assign_instance_ids, build_id_table, map_class_ids
from lidarpan.datasets.source import Source
from lidarpan.datasets.splits import select_scenes_by_directory
from lidarpan.datasets.sweeps import append_sweeps
from lidarpan.datasets.waymo.cameras import CAMERA_NAMES
from lidarpan.datasets.waymo.metadata import BOX_TYPES, NATIVE_CLASSES, POINT_CLASSES, TAXONOMY
from lidarpan.datasets.waymo.range_images import Keyframe, to_keyframe
from lidarpan.datasets.waymo.segment import Annotations, Segment
from lidarpan.errors import FileError, MissingDependencyError
from lidarpan.geometry.sweeps import Sweep
from lidarpan.io.images import read_camera
from lidarpan.structures import IGNORE, Boxes, CameraImage, CameraSettings, Grid, LabelKind, Raster, Sample, Sensor
from lidarpan.utils.logging import iterate_with_progress

logger = logging.getLogger(__name__)

_GRID = Grid(low=(-75.2, -75.2, -2.0), high=(75.2, 75.2, 4.0), voxel=(0.1, 0.1, 0.15))
_FORMATS = {
    ".tfrecord": ("lidarpan.datasets.waymo.tfrecord:TFRecordSegment", "protobuf"),
    ".parquet": ("lidarpan.datasets.waymo.parquet:ParquetSegment", "pyarrow"),
}
_SPLIT_DIRECTORY_PATTERN = re.compile(r"(train|val|test)(ing|idation)?(_\d+)?")
NATIVE_CLASS_BY_ID = build_id_table({0: IGNORE} | {raw: raw for raw in range(1, len(POINT_CLASSES))})
_NATIVE_CLASS_BY_TYPE = np.array([list(NATIVE_CLASSES).index(name) for name in BOX_TYPES])
_IS_THING = np.isin(POINT_CLASSES, TAXONOMY.things)
_ZONE_MAX_RANGE = 128.0
_ZONE_CELL_COUNT = 256


@dataclass(frozen=True)
class WaymoFrame:
    context: str
    """The segment's name."""
    timestamp: int
    """In microseconds."""
    segmented: bool
    """Whether the frame has segmentation labels."""


def _parse_scene_name(file_name: str) -> str:
    """Return the segment name in `file_name`, which is the same for both formats."""
    return file_name.partition(".")[0].removeprefix("segment-").removesuffix("_with_camera_labels")


def _list_segment_files(directory: Path) -> list[Path]:
    files = [*directory.glob("*.tfrecord"), *directory.glob("lidar/*.parquet")]
    return sorted((path for path in files if path.name[0] != "."), key=lambda path: (path.suffix, path.name))


def _list_segment_directories(root: Path) -> list[Path]:
    """Return the directories that may contain segments, with or without a split in their name."""
    split_directories = [
        directory for directory in sorted(root.iterdir()) if _SPLIT_DIRECTORY_PATTERN.fullmatch(directory.name)
    ]
    shard_directories = [
        shard_directory
        for directory in split_directories
        for shard_directory in sorted(directory.glob(f"{directory.name}_[0-9]*"))
    ]
    return [root, root / "raw_data", *split_directories, *shard_directories]


def _select_segments(root: Path, source: Source, split: Split) -> list[Path]:
    files: dict[str, Path] = {}
    defaults: dict[Split, list[str]] = {}
    splits: dict[str, Split] = {"train": "train", "val": "val", "test": "test"}
    for directory in _list_segment_directories(root):
        for path in _list_segment_files(directory):
            files.setdefault(_parse_scene_name(path.name), path)
            if split_match := _SPLIT_DIRECTORY_PATTERN.fullmatch(directory.name):
                defaults.setdefault(splits[split_match[1]], []).append(_parse_scene_name(path.name))
    scenes = select_scenes_by_directory(root, sorted(files), defaults, source, split, _parse_scene_name)
    return [files[scene] for scene in scenes]


def _open_segment(path: Path) -> Segment:
    class_path, package = _FORMATS[path.suffix]
    try:
        return resolve_name(class_path)(path)
    except ImportError as error:
        raise MissingDependencyError(f"reading it needs {package}. Run: pip install {package}", path=path) from error


@dataclass
class _IncompleteIndexError(Exception):
    """Prevents caching of a frame table from which `collect_errors` has omitted unreadable segments."""

    table: dict[str, np.ndarray]


def _build_frame_table(paths: list[Path]) -> dict[str, np.ndarray]:
    logger.info("Indexing %d Waymo segments. Later runs reuse the index.", len(paths))
    empty_table = {"context": np.array([""]), "timestamp": np.zeros(0, np.int64), "segmented": np.zeros(0, bool)}
    segment_tables = [{name: array[:0] for name, array in empty_table.items()}]
    for path in iterate_with_progress(paths, "Indexing"):
        segment_tables.append(empty_table)
        with capture_error():
            index = _open_segment(path).index
            # Copy the arrays, as each memory map keeps a file open.
            segment_tables[-1] = {name: np.array(index[name]) for name in empty_table}
    table = {name: np.concatenate([segment_table[name] for segment_table in segment_tables]) for name in empty_table}
    table["first"] = np.cumsum([len(segment_table["timestamp"]) for segment_table in segment_tables])
    if any(segment_table is empty_table for segment_table in segment_tables):
        raise _IncompleteIndexError(table)
    return table


def _compute_annotated_region(keyframe: Keyframe) -> Raster | None:
    """Return a raster that excludes the 1 m cells with a point in a no-label zone, or None if there are none."""
    if not keyframe.in_no_label_zone.any():
        return None
    x, y = keyframe.points[keyframe.in_no_label_zone, :2].T
    counts = np.histogram2d(y, x, _ZONE_CELL_COUNT, [(-_ZONE_MAX_RANGE, _ZONE_MAX_RANGE)] * 2)[0]
    return Raster.from_extent((counts[None] == 0).astype(np.int8), (-_ZONE_MAX_RANGE, _ZONE_MAX_RANGE) * 2)


def _get_native_labels(annotations: Annotations) -> np.ndarray:
    """Return the index into `NATIVE_CLASSES` of each box in `annotations`; `IGNORE` for a box without points."""
    # A sign keeps its label so that it is dropped as stuff instead of remaining as an ignored box.
    is_ignored = (annotations.points == 0) & (annotations.type != BOX_TYPES.index("sign"))
    return np.where(is_ignored, IGNORE, _NATIVE_CLASS_BY_TYPE[annotations.type])


class WaymoReader(Reader):
    layout = "waymo"
    expected_files = "training/ and validation/ with lidar/*.parquet (v2) or *.tfrecord (v1)"
    native_classes = NATIVE_CLASSES

    @classmethod
    def find_root(cls, path: Path) -> Path | None:
        root = path.parent if _SPLIT_DIRECTORY_PATTERN.fullmatch(path.name) or path.name == "raw_data" else path
        return root if any(map(_list_segment_files, _list_segment_directories(root))) else None

    def __init__(self, root: Path, source: Source, split: Split) -> None:
        keys = {}
        for path in _select_segments(root, source, split):
            with capture_error():
                keys[path] = _open_segment(path).cache_key
        self._paths = list(keys)
        self._key = compute_digest(*keys.values())
        try:
            self._table = load_or_build_arrays(f"waymo-{self._key}", lambda: _build_frame_table(self._paths))
        except _IncompleteIndexError as error:
            self._table = error.table
        self._has_boxes = split != "test"
        for directory in {path.parent.parent / "lidar_box" for path in self._paths if path.suffix == ".parquet"}:
            if self._has_boxes and not directory.is_dir():
                raise FileError(
                    f"{directory} is missing. Download that component; only the test split has no boxes.",
                    path=directory,
                    prefix=False,
                )
        label_types: list[LabelKind] = ["boxes", "velocity"] if self._has_boxes else []
        if self._table["segmented"].any():
            label_types += ["semantic", "instance"]
        # The origin is on the ground under the rear axle, and the files hold no returns from the car itself.
        sensor = Sensor(
            height=0,
            carrier=(0, 0),
            sweeps=min(source.sweeps or 1, int(np.diff(self._table["first"]).max(initial=1))),
            point_features=("elongation",) if "elongation" in (source.point_features or ()) else (),
        )
        self.info = DatasetInfo(self.layout, TAXONOMY, _GRID, sensor, frozenset(label_types))

    def __len__(self) -> int:
        return len(self._table["timestamp"])

    def _locate_frame(self, index: int) -> tuple[int, int]:
        """Return the index of the segment that contains frame `index`, and the frame's index in that segment."""
        segment_index = int(np.searchsorted(self._table["first"], index, "right")) - 1
        return segment_index, index - int(self._table["first"][segment_index])

    def _get_segment(self, index: int) -> tuple[Segment, int]:
        segment_index, frame_index = self._locate_frame(index)
        return _get_cached_segment(self._paths[segment_index], self._key), frame_index

    def frame(self, index: int) -> WaymoFrame:
        """Return the segment name, timestamp and segmentation flag of frame `index`."""
        table = self._table
        context = str(table["context"][self._locate_frame(index)[0]])
        return WaymoFrame(context, int(table["timestamp"][index]), bool(table["segmented"][index]))

    def get_frame_metadata(self, index: int) -> FrameMetadata:
        frame = self.frame(index)
        (segment, frame_index) = self._get_segment(index)
        return FrameMetadata(frame.context, 1e-6 * frame.timestamp, segment.read_vehicle_pose(frame_index))

    def get_sample_name(self, index: int) -> str:
        return f"{_parse_scene_name(self._paths[self._locate_frame(index)[0]].name)}_{self._table['timestamp'][index]}"

    def get_frame_files(self, index: int) -> list[Path]:
        return self._get_segment(index)[0].list_files()

    @cached_property
    def cache_key(self) -> str:
        return compute_digest(self.info.cache_key, self.native_classes, self._key)

    def frame_from_laser(self, index: int) -> np.ndarray:
        return np.array(self._get_segment(index)[0].index["vehicle_from_top"])

    def annotations(self, index: int) -> Annotations:
        """Return all boxes of frame `index`, as stored."""
        segment, frame_index = self._get_segment(index)
        return segment.read_annotations(frame_index)

    def keyframe(self, index: int) -> Keyframe:
        """Return the points of frame `index` without past sweeps, with each point's laser, return and pixel."""
        segment, frame_index = self._get_segment(index)
        return to_keyframe(
            segment.read_raw_frame(frame_index), include_elongation=bool(self.info.sensor.point_features)
        )

    def get_label_types(self, index: int) -> frozenset[LabelKind]:
        return self.info.labels if self._table["segmented"][index] else self.info.labels - {"semantic", "instance"}

    def read_object_labels(self, index: int) -> np.ndarray | None:
        return _get_native_labels(self.annotations(index)) if self._has_boxes else None

    def _build_boxes(self, index: int, world_from_vehicle: np.ndarray) -> Boxes:
        annotations = self.annotations(index)
        return Boxes(
            annotations.geometry.astype(np.float32),
            _get_native_labels(annotations),
            velocity=(annotations.speed @ world_from_vehicle[:2, :2]).astype(np.float32),
            track=annotations.track,
        )

    def list_camera_names(self) -> tuple[str, ...]:
        for path in self._paths:
            with capture_error():
                if _open_segment(path).has_camera_images():
                    return tuple(CAMERA_NAMES.values())
        return ()

    def read_cameras(self, index: int, settings: CameraSettings) -> tuple[CameraImage, ...]:
        segment, frame_index = self._get_segment(index)
        camera_ids = [camera_id for camera_id, name in CAMERA_NAMES.items() if settings.is_selected(name)]
        images = sorted(segment.read_camera_images(frame_index, camera_ids), key=lambda image: image.calibration.name)
        return tuple(
            read_camera(image.data, image.calibration, settings.resized_width, source=image.path) for image in images
        )

    def read_sample(self, index: int) -> Sample:
        (segment, frame_index) = self._get_segment(index)
        keyframe = self.keyframe(index)
        timestamps = self._table["timestamp"]
        sample = Sample(self.get_sample_name(index), keyframe.points, feature_names=self.info.sensor.point_features)
        if self._has_boxes:
            sample = replace(
                sample,
                boxes=self._build_boxes(index, keyframe.world_from_vehicle),
                annotated_region=_compute_annotated_region(keyframe),
            )
        if keyframe.labels is not None:
            instance, ids = keyframe.labels.T.astype(np.int64)
            semantic = map_class_ids(
                ids, NATIVE_CLASS_BY_ID, segment.get_label_path(), "Waymo's are 0 to 22. Download it again."
            )
            instance = assign_instance_ids(instance << 8 | ids, (instance > 0) & _IS_THING[ids])
            sample = replace(sample, semantic=semantic, instance=instance)
        sweeps = []
        for past_index in range(index - 1, index - min(frame_index + 1, self.info.sensor.sweeps), -1):
            past_frame = self.keyframe(past_index)
            keyframe_from_sweep = np.linalg.solve(keyframe.world_from_vehicle, past_frame.world_from_vehicle)
            sweeps.append(
                Sweep(past_frame.points, keyframe_from_sweep, 1e-6 * (timestamps[index] - timestamps[past_index]))
            )
        return append_sweeps(sample, sweeps, self.info.sensor)


@lru_cache(maxsize=4)
def _get_cached_segment(path: Path, key: str) -> Segment:
    """Open the segment at `path`, keeping recent indices mapped. `key` invalidates the entry when the files change."""
    return _open_segment(path)
