"""The format-independent interface to one 20-second Waymo segment."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from lidarpan.datasets.caching import compute_digest, get_file_signature, load_or_build_arrays
from lidarpan.datasets.waymo.cameras import EncodedImage
from lidarpan.datasets.waymo.metadata import BOX_TYPES
from lidarpan.errors import FileError, InputError

TOP_LASER = 1
"""The id of the roof laser. The four perimeter lasers have ids 2 to 5."""
_INDEX_VERSION = 2


@contextmanager
def translate_decode_errors(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    """Convert common decoder exceptions, and any `error_types`, to an `InputError` that names `path`."""
    error_types += (OSError, ValueError, LookupError, TypeError, AttributeError)
    try:
        yield
    except InputError:
        raise
    except error_types as error:
        cause = str(getattr(error, "strerror", None) or error).partition("\n")[0].rstrip(". ")
        raise FileError(f"not a readable Waymo file ({cause}). Download it again.", path=path) from error


def hash_object_id(object_id: str) -> int:
    """Return a stable 56-bit track id for the string `object_id`."""
    return int.from_bytes(hashlib.sha256(object_id.encode()).digest()[:7])


@dataclass(frozen=True)
class Annotations:
    """Every box of a frame, signs and boxes without points included, in the file's order."""

    geometry: np.ndarray
    """(M, 7) float64 as in `Boxes`, in the vehicle's frame."""
    speed: np.ndarray
    """(M, 2) float64 along the world's x and y; NaN where the file gives none."""
    type: np.ndarray
    """(M,) int64 into `BOX_TYPES`."""
    difficulty: np.ndarray
    """(M,) int64 as annotated: level 1 or 2, or 0 for none."""
    points: np.ndarray
    track: np.ndarray

    @classmethod
    def from_rows(cls, float_values: np.ndarray, integer_values: np.ndarray) -> "Annotations":
        """Build from (M, 9) `float_values` and (M, 4) `integer_values`, whose columns are the fields in order."""
        float_values = float_values.reshape(-1, 9)
        integer_values = integer_values.reshape(-1, 4)
        if not np.isin(integer_values[:, 0], range(len(BOX_TYPES))).all() or not np.isfinite(float_values[:, :7]).all():
            raise ValueError("a box has an unknown type, or non-finite geometry")
        return cls(float_values[:, :7], float_values[:, 7:], *integer_values.T)

    @property
    def hard(self) -> np.ndarray:
        """(M,) bool: the benchmark's level 2."""
        return np.where(self.difficulty > 0, self.difficulty == 2, self.points <= 5)


@dataclass(frozen=True)
class RangeImage:
    """One return of one laser."""

    laser: int
    echo: int
    """0 for the first return, and 1 for the second."""
    values: np.ndarray
    """(H, W, 4) float32: range, intensity, elongation, and 1 inside a no-label zone."""
    vehicle_from_laser: np.ndarray
    inclinations: np.ndarray
    """(H,) float64 from the lowest beam up; empty if the beams are uniform over `inclination_range`."""
    inclination_range: tuple[float, float]
    poses: np.ndarray | None
    """(H, W, 6) float32: the vehicle's roll, pitch, yaw and world position at each pixel's capture time."""
    labels: np.ndarray | None
    """(H, W, 2) int32: instance and class."""

    def __post_init__(self) -> None:
        size = self.values.shape[:2]
        arrays = ((self.values, 4), (self.poses, 6), (self.labels, 2))
        if any(array is not None and array.shape != (*size, channel_count) for array, channel_count in arrays):
            raise ValueError(f"the ranges, poses and labels of laser {self.laser} differ in shape")
        if len(self.inclinations) not in (0, size[0]):
            raise ValueError(f"laser {self.laser} has {size[0]} rows but {len(self.inclinations)} beams")


@dataclass(frozen=True)
class RawFrame:
    """One frame's (4, 4) vehicle pose and its range images."""

    world_from_vehicle: np.ndarray
    images: list[RangeImage]

    def __post_init__(self) -> None:
        if not any(image.laser == TOP_LASER and image.poses is not None for image in self.images):
            raise ValueError("a frame lacks the top laser or its poses")
        if not abs(np.linalg.det(self.world_from_vehicle) - 1) < 0.01:
            raise ValueError("a frame's pose is not a rigid motion")


class Segment(ABC):
    """One segment, whose frames are indexed in chronological order."""

    def __init__(self, path: Path) -> None:
        self.path = path
        """The file with the range images."""

    @abstractmethod
    def list_files(self) -> list[Path]:
        """Return `path`, followed by every other file that is read."""

    @abstractmethod
    def get_label_path(self) -> Path:
        """Return the file that contains the segmentation labels."""

    @abstractmethod
    def _build_index(self) -> dict[str, np.ndarray]: ...

    @abstractmethod
    def read_raw_frame(self, frame_index: int) -> RawFrame:
        """Read the pose and range images of frame `frame_index`."""

    @abstractmethod
    def read_vehicle_pose(self, frame_index: int) -> np.ndarray:
        """Return the (4, 4) world-from-vehicle pose of frame `frame_index`, without decoding its images."""

    @abstractmethod
    def read_annotations(self, frame_index: int) -> Annotations:
        """Read all boxes of frame `frame_index`."""

    @abstractmethod
    def has_camera_images(self) -> bool:
        """Return whether the segment's camera images are on disk."""

    @abstractmethod
    def read_camera_images(self, frame_index: int, camera_ids: Collection[int]) -> list[EncodedImage]:
        """Read the images that frame `frame_index` has of the cameras `camera_ids`, without decoding them."""

    @property
    def cache_key(self) -> str:
        with translate_decode_errors(self.path):
            return compute_digest(_INDEX_VERSION, [get_file_signature(path) for path in self.list_files()])

    @cached_property
    def index(self) -> dict[str, np.ndarray]:
        """Cached arrays: `context` (1,), `timestamp` and `segmented` (frames,), `vehicle_from_top` (4, 4)."""
        return load_or_build_arrays(f"waymo-segment-{self.cache_key}", self._build_index)
