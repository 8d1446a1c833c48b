"""Computes the statistics of a dataset by reading its frames."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from lidarpan.augment.objects import compute_nonempty_box_mask
from lidarpan.datasets.base import Dataset, DatasetInfo, Reader, Split
from lidarpan.datasets.concat import AlignedDataset, ConcatDataset
from lidarpan.datasets.error_collection import capture_error, collect_errors
from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan.datasets.splits import EmptySplitError
from lidarpan.errors import InputError
from lidarpan.geometry.cameras import compute_in_image_mask, project_points
from lidarpan.structures import Grid, Sample

ProgressCallback = Callable[[Sequence[int], str], Iterable[int]]
"""Takes frame indices and a description, and yields the indices while reporting progress."""

_SAMPLED_POINT_COUNT = 1_000_000
"""The approximate number of points sampled from each split to propose a grid."""
_OUTLIER_FRACTION = 0.005
"""The fraction of the points, and of the boxes, that a proposed grid may exclude on each side."""
_GRID_DIVISIBILITY = np.array([16, 16, 8])
"""A proposed grid's edges lie at multiples of this many voxels, so that it can be downsampled several times."""
_MAX_GRID_SHAPE = np.array([2048, 2048, 128])


@dataclass(frozen=True)
class BoxStatistics:
    """Statistics of the boxes of one class."""

    name: str | None
    """The class name, or None for ignored boxes."""
    count: int
    empty_count: int
    """Boxes that contain no keyframe point."""
    outside_count: int
    """Boxes whose center is outside the grid."""
    sizes: np.ndarray
    """(3, 3): the smallest, median and largest length, width and height. NaN without boxes."""


@dataclass
class SplitStatistics:
    """Statistics of the valid keyframe points and the boxes in the readable frames of one split."""

    split: Split
    dataset: Dataset
    read_indices: list[int] = field(default_factory=list)
    unreadable_count: int = 0
    label_type_counts: list[int] = field(default_factory=list)
    """For each frame read, how many of the semantic, box and map label types it has."""
    point_count: int = 0
    outside_count: int = 0
    invalid_count: int = 0
    """Non-finite points, no-returns and points on the ego vehicle."""
    class_point_counts: np.ndarray = field(init=False)
    """(labels + 1,); the last entry counts unlabeled points. Frames without semantic labels are excluded."""
    sampled_points: list[np.ndarray] = field(default_factory=list)
    """For each frame, a random subset of the points that have a class or lie in the annotated region."""
    boxes: list[np.ndarray] = field(default_factory=list)
    """For each frame, (M, 8): center, size, label, and 1 for a box with no points."""
    camera_counts: list[int] = field(default_factory=list)
    """For each frame read, the number of its images."""
    image_counts: Counter[str] = field(default_factory=Counter)
    """By camera name, the number of images read."""
    projected_point_counts: Counter[str] = field(default_factory=Counter)
    """By camera name, the total number of points that project into its images."""

    def __post_init__(self) -> None:
        self.class_point_counts = np.zeros(len(self.dataset.info.taxonomy.labels) + 1, np.int64)

    def add_sample(self, index: int, sample: Sample, max_sampled_points: int) -> None:
        """Accumulate `sample`, which is frame `index`, and keep at most `max_sampled_points` of its points."""
        info = self.dataset.info
        keyframe_mask = sample.points[:, 4] == 0
        sample = sample.select_points(np.flatnonzero(keyframe_mask & info.sensor.compute_valid_mask(sample.points)))
        xyz = sample.points[:, :3]
        boxes = sample.boxes
        self.read_indices.append(index)
        self.label_type_counts.append(sum(labels is not None for labels in (sample.semantic, boxes, sample.bev)))
        self.camera_counts.append(len(sample.cameras))
        for camera in sample.cameras:
            pixels = project_points(xyz, camera.intrinsics, camera.camera_from_lidar)[0]
            self.image_counts[camera.name] += 1
            self.projected_point_counts[camera.name] += int(compute_in_image_mask(pixels, camera.image_size).sum())
        self.point_count += len(xyz)
        self.invalid_count += int(keyframe_mask.sum()) - len(xyz)
        self.outside_count += int(_compute_outside_mask(xyz, info.grid).sum())
        if sample.semantic is not None:
            self.class_point_counts += np.roll(
                np.bincount(sample.semantic + 1, minlength=len(self.class_point_counts)), -1
            )
        if boxes is not None:
            columns = [boxes.geometry[:, :6], boxes.label, ~compute_nonempty_box_mask(boxes.geometry, sample.points)]
            self.boxes.append(np.column_stack(columns).astype(np.float32))
        subsample = sample.select_points(
            np.random.default_rng(index).choice(len(xyz), min(max_sampled_points, len(xyz)), replace=False)
        )
        self.sampled_points.append(subsample.points[_compute_labeled_mask(subsample), :3])

    def box_facts(self) -> list[BoxStatistics]:
        """Return the statistics of each box class, followed by those of the ignored boxes if there are any."""
        info = self.dataset.info
        statistics = []
        boxes = np.concatenate([np.zeros((0, 8), np.float32), *self.boxes])
        for label, name in [*enumerate(info.taxonomy.box_classes), (-1, None)] if self.boxes else ():
            class_boxes = boxes[boxes[:, 6] == label]
            sizes = (
                np.quantile(class_boxes[:, 3:6], [0, 0.5, 1], axis=0) if len(class_boxes) else np.full((3, 3), np.nan)
            )
            if name or len(class_boxes):
                empty_count = np.count_nonzero(class_boxes[:, 7])
                outside_count = _compute_outside_mask(class_boxes[:, :3], info.grid).sum()
                statistics.append(BoxStatistics(name, len(class_boxes), int(empty_count), int(outside_count), sizes))
        return statistics


@dataclass(frozen=True)
class Survey:
    """The statistics of each split of a dataset, and the errors found while reading it."""

    splits: list[SplitStatistics]
    missing_splits: list[str]
    """One message for each split that is empty or could not be opened. An empty test split is not reported."""
    problems: list[str]
    """One message for each unreadable file."""

    @property
    def info(self) -> DatasetInfo | None:
        return self.splits[0].dataset.info if self.splits else None

    def concatenate_sampled_points(self) -> np.ndarray:
        """Return the (N, 3) labeled points sampled from all splits."""
        return np.concatenate(
            [np.zeros((0, 3), np.float32), *(xyz for statistics in self.splits for xyz in statistics.sampled_points)]
        )

    def compute_grid_coverage(self, grid: Grid) -> float:
        """Return the fraction of the sampled labeled points that lie inside `grid`."""
        return 1 - float(_compute_outside_mask(self.concatenate_sampled_points(), grid).mean())

    def proposed_grid(self) -> Grid | None:
        """Return a grid that covers nearly all labeled points and boxes, or None if there are no labeled points.

        The voxel size is increased only if the grid would exceed `_MAX_GRID_SHAPE`.
        """
        if self.info is None or not len(sampled_points := self.concatenate_sampled_points()):
            return None
        boxes = np.concatenate(
            [np.zeros((0, 8)), *(frame_boxes for statistics in self.splits for frame_boxes in statistics.boxes)]
        )
        boxes = boxes[(boxes[:, 6] >= 0) & (boxes[:, 7] == 0)]
        low, high = np.quantile(sampled_points.astype(np.float64), [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION], axis=0)
        if len(boxes):
            half_extent = boxes[:, 3:6] / 2
            half_extent[:, :2] = np.linalg.norm(half_extent[:, :2], axis=1, keepdims=True)
            low = np.minimum(low, np.quantile(boxes[:, :3] - half_extent, _OUTLIER_FRACTION, axis=0))
            high = np.maximum(high, np.quantile(boxes[:, :3] + half_extent, 1 - _OUTLIER_FRACTION, axis=0))
        # Augmentation rotates and flips a scene that surrounds the sensor, so its grid must be centered.
        surrounds_sensor = np.minimum(-low[:2], high[:2]) > (high - low)[:2] / 8
        half_extent = np.maximum(-low[:2], high[:2])
        half_extent = np.full(2, half_extent.max()) if surrounds_sensor.all() else half_extent
        low[:2] = np.where(surrounds_sensor, -half_extent, low[:2])
        high[:2] = np.where(surrounds_sensor, half_extent, high[:2])
        voxel = np.array(self.info.grid.voxel)
        voxel_scale = np.ceil((high - low) / voxel / (_MAX_GRID_SHAPE - 2 * _GRID_DIVISIBILITY)).clip(1)
        voxel *= [voxel_scale[:2].max(), voxel_scale[:2].max(), voxel_scale[2]]
        step = voxel * _GRID_DIVISIBILITY
        low = np.ceil(low / step - 1) * step
        high = np.floor(high / step + 1) * step
        return Grid(
            **{key: (values.round(6) + 0).tolist() for key, values in [("low", low), ("high", high), ("voxel", voxel)]}
        )


def _compute_outside_mask(xyz: np.ndarray, grid: Grid) -> np.ndarray:
    return np.any([(xyz[:, axis] < grid.low[axis]) | (xyz[:, axis] >= grid.high[axis]) for axis in range(3)], axis=0)


def _compute_labeled_mask(sample: Sample) -> np.ndarray:
    """Return an (N,) mask of the points that have supervision. All points are selected in a frame without labels."""
    labeled_mask = np.full(len(sample.points), sample.semantic is None or sample.boxes is not None)
    if sample.annotated_region is not None:
        labeled_mask &= sample.annotated_region.sample_values(sample.points[:, :2])[0] == 1
    return labeled_mask if sample.semantic is None else labeled_mask | (sample.semantic >= 0)


def _locate_reader(dataset: Dataset, index: int) -> tuple[Reader | None, int]:
    if isinstance(dataset, ConcatDataset):
        dataset_index, index = dataset.locate_frame(index)
        dataset = dataset.datasets[dataset_index]
    return (dataset.dataset if isinstance(dataset, AlignedDataset) else dataset).reader, index


def _accumulate_statistics(
    statistics: SplitStatistics, max_frames: int | None, problems: dict[str, str], progress: ProgressCallback
) -> None:
    dataset = statistics.dataset
    indices = (
        np.linspace(0, len(dataset) - 1, min(max_frames or len(dataset), len(dataset))).round().astype(int).tolist()
    )
    for index in progress(indices, f"Reading the {statistics.split} split"):
        reader, reader_index = _locate_reader(dataset, index)
        with capture_error():
            if not (
                problems and reader and any(str(path) in problems for path in reader.get_frame_files(reader_index))
            ):
                statistics.add_sample(index, dataset[index], math.ceil(_SAMPLED_POINT_COUNT / len(indices)))
    statistics.unreadable_count = len(indices) - len(statistics.read_indices)


def survey(
    settings: DataSettings, max_frames: int | None = None, progress: ProgressCallback = lambda frames, _: frames
) -> Survey:
    """Read every split of the dataset in `settings` and return its statistics.

    `max_frames` limits each split to that many evenly spaced frames, and `progress` wraps the loop over them.
    Unreadable files are listed in the result instead of raising.
    """
    splits: list[SplitStatistics] = []
    missing_splits: list[str] = []
    split_names: tuple[Split, ...] = ("train", "val", "test")
    with collect_errors() as problems:
        for split in split_names:
            # Only a single dataset on disk has a test split of its own.
            if split == "test" and any(statistics.dataset.reader is None for statistics in splits):
                continue
            with capture_error():
                try:
                    dataset = open_dataset(settings, split)
                except EmptySplitError as error:
                    missing_splits += [str(error)] * (split != "test")
                    continue
                except InputError:
                    missing_splits.append(
                        f"The {split} split could not be opened, so its other files were not checked."
                    )
                    raise
                splits.append(SplitStatistics(split, dataset))
                _accumulate_statistics(splits[-1], max_frames, problems, progress)
    return Survey(splits, missing_splits, list(problems.values()))
