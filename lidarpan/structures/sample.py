"""One dataset frame and its available labels."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from lidarpan.errors import InputError
from lidarpan.structures.boxes import Boxes
from lidarpan.structures.camera import CameraImage
from lidarpan.structures.keypoints import Keypoints
from lidarpan.structures.point_features import BASE_COLUMNS, select_feature_columns
from lidarpan.structures.raster import Raster
from lidarpan.structures.scan import Sensor

IGNORE = -1
LabelKind = Literal["boxes", "velocity", "semantic", "instance", "map", "paired_regions", "camera_regions"]
PRETRAINING_LABELS: frozenset[LabelKind] = frozenset({"paired_regions", "camera_regions"})
"""Keypoints in two views of a frame, and in one view with images. Augmentation supplies them, not a dataset."""


@dataclass(frozen=True)
class Sample:
    """Absent labels are None, never background."""

    name: str
    """Unique in its dataset, and safe as a file name."""
    points: np.ndarray
    """(N, 5 + K) float32, as in `Scan`. A reader puts the whole keyframe first, in file order, then past sweeps.

    (N, 3) and (N, 4) points get zero intensity and time lag, and other numeric types are converted."""
    semantic: np.ndarray | None = None
    """(N,) int32 indices into the taxonomy's `labels`; -1 where unlabeled, as all points of past sweeps are."""
    instance: np.ndarray | None = None
    """(N,) int32, one positive id for each object in the frame; 0 for none."""
    segment: np.ndarray | None = None
    """(N,) int64 ground-truth panoptic segment ids, where a benchmark splits them more finely than `instance`."""
    boxes: Boxes | None = None
    annotated_region: Raster | None = None
    """One layer that is 1 where objects are annotated with boxes. None means everywhere."""
    bev: Raster | None = None
    """One layer for each of the taxonomy's `map_layers`."""
    origin: tuple[float, float, float] | None = None
    """As in `Scan`: subtracted from the file's coordinates, for both points and boxes."""
    heading: float = 0.0
    """The sensor's yaw in the file's frame. It is removed after `origin`, so the sample has the sensor's axes."""
    sensor: Sensor | None = None
    """The mounting of the dataset's sensor. If None, a predictor assumes the one that its model expects."""
    feature_names: tuple[str, ...] = ()
    """The names of the K columns of `points` after the fifth."""
    reliable_headings: bool = True
    """False if the yaw of `boxes` gives only their axis. The direction is then neither trained nor scored."""
    annotated_classes: np.ndarray | None = None
    """A mask over the taxonomy's `box_classes` of those that `boxes` annotates; None means all. The other classes have
    no negatives in this sample, and their predictions are not scored."""
    cameras: tuple[CameraImage, ...] = ()
    """The frame's images, calibrated against `points`. A camera without an image for this frame is absent."""
    keypoints: Keypoints | None = None
    second_view: "Sample | None" = None
    """In pre-training, the same frame and `keypoints` under another augmentation. Collation appends it to the batch."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "feature_names", tuple(self.feature_names))
        object.__setattr__(self, "cameras", tuple(self.cameras))
        object.__setattr__(self, "points", self._standardize_points())
        for field_name, labels in self._get_point_labels().items():
            if labels.shape != (len(self.points),):
                raise InputError(
                    f"{self.name}: Sample.{field_name} has shape {labels.shape}; expected ({len(self.points)},)."
                )

    def _standardize_points(self) -> np.ndarray:
        points = np.asarray(self.points)
        column_count = len(BASE_COLUMNS) + len(self.feature_names)
        if not self.feature_names and points.shape[1:] in ((3,), (4,)):
            points = np.pad(points, [(0, 0), (0, column_count - points.shape[1])])
        if points.shape[1:] != (column_count,) or points.dtype.kind not in "fiu":
            raise InputError(
                f"{self.name}: Sample.points is {points.shape} {points.dtype}; expected (N, {column_count}) numbers: "
                f"{', '.join([*BASE_COLUMNS, *self.feature_names])}. Name any further columns in Sample.feature_names."
            )
        return points.astype(np.float32, copy=False)

    def select_features(self, names: tuple[str, ...]) -> Self:
        """Return the sample with exactly the features `names`, in that order. A missing one raises `InputError`."""
        if names == self.feature_names:
            return self
        points = select_feature_columns(self.points, self.feature_names, names, self.name)
        sensor = self.sensor and self.sensor.model_copy(update={"point_features": names})
        return replace(self, points=points, sensor=sensor, feature_names=names)

    def _get_point_labels(self) -> dict[str, np.ndarray]:
        labels_by_field = {"semantic": self.semantic, "instance": self.instance, "segment": self.segment}
        return {field_name: labels for field_name, labels in labels_by_field.items() if labels is not None}

    def select_points(self, indices: np.ndarray) -> Self:
        """Return the sample with only the points at (K,) `indices`, and their labels."""
        labels = {field_name: labels.take(indices) for field_name, labels in self._get_point_labels().items()}
        return replace(self, points=self.points.take(indices, axis=0), **labels)  # type: ignore[arg-type]
