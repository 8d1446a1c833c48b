"""The default metrics of any dataset, and the base class for public benchmarks."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from lidarpan.datasets.base import Dataset, Reader
from lidarpan.datasets.official.submission import Submission
from lidarpan.datasets.remapped import RemappedDataset
from lidarpan.errors import FileError, InputError
from lidarpan.metrics import Curve, Metric, Scorer
from lidarpan.metrics.bev import MapIoU
from lidarpan.metrics.depth import DepthScores
from lidarpan.metrics.detection import DetectionAP
from lidarpan.metrics.panoptic import PanopticQuality
from lidarpan.metrics.point_values import PointValueScores
from lidarpan.metrics.semantic import SemanticIoU
from lidarpan.structures import Boxes, Prediction, Sample
from lidarpan.structures.taxonomy import find_class_indices

ProgressWrapper = Callable[[Sequence[int]], Iterable[int]]
"""Wraps the iteration over frame indices, as `rich.progress.track` does."""


def build_label_map(names: Iterable[str | None], target_names: Sequence[str]) -> np.ndarray:
    """Return the (len(names) + 1,) index in `target_names` of each of `names`, or -1. The last entry maps label -1."""
    return np.array(find_class_indices([*names, None], target_names), np.int64)


def build_box_label_map(names: Sequence[str], official_names: Sequence[str]) -> np.ndarray | None:
    """Return the label map from box class `names` to `official_names`; None unless one list contains the other."""
    label_map = build_label_map(names, official_names)
    return label_map if names and np.count_nonzero(label_map >= 0) == min(len(names), len(official_names)) else None


def build_point_label_map(names: Sequence[str], official_names: Sequence[str]) -> np.ndarray | None:
    """Return the label map from point class `names` to `official_names`; None unless they differ only in order."""
    label_map = build_label_map(names, official_names)
    return label_map if sorted(label_map[:-1]) == list(range(len(official_names))) else None


def find_directory_with_files(directories: Iterable[Path], names: Sequence[str]) -> Path | None:
    """Return the first of `directories` that contains any of the files `names`, or None."""
    return next(
        (
            directory
            for directory in directories
            if directory.is_dir() and any((directory / name).is_file() for name in names)
        ),
        None,
    )


def require_files(directory: Path, names: Sequence[str]) -> None:
    """Raise `InputError` unless `directory` contains every file in `names`."""
    if missing := [name for name in names if not (directory / name).is_file()]:
        raise FileError(
            f"{directory / missing[0]} is missing ({len(missing):,} of the split's {len(names):,} frames are). "
            "Predict every frame, or score the split that these predictions are for.",
            path=directory / missing[0],
            prefix=False,
        )


class DelegatingMetric(Metric):
    """A metric whose values and curves come from another accumulator."""

    def __init__(
        self, get_metrics: Callable[[], dict[str, float]], get_curves: Callable[[], list[Curve]] = list
    ) -> None:
        self._get_metrics = get_metrics
        self._get_curves = get_curves

    def update(self, index: int, sample: Sample, prediction: Prediction) -> None:
        pass

    def compute(self) -> dict[str, float]:
        return self._get_metrics()

    def compute_curves(self) -> list[Curve]:
        return self._get_curves()


class ApAccumulator(Protocol):
    def compute(self) -> dict[str, float]: ...

    def compute_curves(self) -> list[Curve]: ...


class OfficialBoxMetric[ReaderType: Reader, ApType: ApAccumulator](DelegatingMetric):
    """Accumulates predicted boxes in `ap`, against the annotations of `reader`.

    `label_map` gives the benchmark's index of each box class of the run, or -1. With None, `update` adds nothing.
    """

    def __init__(self, ap: ApType, reader: ReaderType, label_map: np.ndarray | None) -> None:
        super().__init__(ap.compute, ap.compute_curves)
        self.ap = ap
        self._reader = reader
        self._label_map = label_map

    def update(self, index: int, sample: Sample, prediction: Prediction) -> None:
        if sample.boxes is not None and prediction.boxes is not None and self._label_map is not None:
            self._add_boxes(index, sample, prediction.boxes, self._label_map)

    @abstractmethod
    def _add_boxes(self, index: int, sample: Sample, boxes: Boxes, label_map: np.ndarray) -> None: ...


class Benchmark:
    """New accumulators for one pass over a dataset. Subclasses add a benchmark's official metrics and file formats."""

    min_points = 15
    fallback_class = ""
    """The class that a submission gives to points of class -1. Scoring does the same, to match the leaderboard."""
    format_hint = ""
    """The files that `score_submission` looks for, for the error message when none is found."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.taxonomy = dataset.info.taxonomy
        self.has_native_classes = isinstance(dataset, RemappedDataset) and dataset.keeps_segments
        """Whether the ground-truth point classes are the dataset's originals, neither renamed nor merged."""
        self.semantic = SemanticIoU(self.taxonomy.classes)
        self.panoptic = PanopticQuality(self.taxonomy, self.min_points)
        self.detection = DetectionAP(self.taxonomy.box_classes)
        self.bev = MapIoU(self.taxonomy.map_layers)
        self.point_values = PointValueScores(self.taxonomy, dataset.info.sensor)
        self.depth = DepthScores(dataset.info.sensor)
        self.official_metrics: list[Metric] = []

    def build_scorer(self) -> Scorer:
        """Return a scorer over the default and official metrics."""
        classes = self.taxonomy.classes
        fallback_label = (
            classes.index(self.fallback_class) if self.has_native_classes and self.fallback_class in classes else None
        )
        default_metrics = self.semantic, self.panoptic, self.detection, self.bev, self.point_values, self.depth
        return Scorer([*default_metrics, *self.official_metrics], fallback_label)

    def create_submission(self, directory: Path) -> Submission:
        """Return a writer of submission files in `directory`, or raise if the layout has no submission format."""
        raise InputError(
            f"data of type {self.dataset.info.layout} has no submission format. "
            "Give one nuScenes, SemanticKITTI, KITTI object, Waymo, Argoverse 2 or Lyft dataset."
        )

    def score_submission(self, path: Path, progress: ProgressWrapper) -> bool:
        """Accumulate the benchmark-format predictions at `path`, iterating with `progress`.

        Return False if it has none.
        """
        return False

    def build_class_mismatch_error(self, official_names: Sequence[str]) -> InputError:
        """Return the error for a run whose classes are not the benchmark's `official_names`."""
        return InputError(
            f"the {self.dataset.info.layout} benchmark's files need its classes ({', '.join(official_names)}), but "
            "this run "
            f"has: {', '.join(self.taxonomy.classes)}. Use a model or data.classes with the benchmark's classes."
        )
