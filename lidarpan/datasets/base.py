"""Abstract base classes for datasets and for the readers of on-disk layouts."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np

from lidarpan.datasets.caching import compute_digest, get_file_signature
from lidarpan.datasets.source import Source
from lidarpan.structures import CameraImage, CameraSettings, Grid, LabelKind, Sample, Sensor, Taxonomy

Split = Literal["train", "val", "test"]


@dataclass(frozen=True)
class DatasetInfo:
    """A dataset's default taxonomy, grid and sensor, which let one model config work with every dataset."""

    layout: str
    taxonomy: Taxonomy
    grid: Grid
    sensor: Sensor
    labels: frozenset[LabelKind]
    """The label types that the frames have, whether read or derived."""
    intensity_max: float | None = None
    """The raw intensity that the reader maps to 1, if the layout does not fix it. A trained model stores it."""
    cameras: CameraSettings | None = None
    """`data.cameras`. It is not part of `cache_key`, as no cache holds images."""
    camera_names: tuple[str, ...] = ()
    """The cameras that `cameras` selects and that have images. Set by `open_dataset`."""

    @property
    def cache_key(self) -> str:
        return compute_digest(
            self.layout, self.taxonomy, self.grid, self.sensor, sorted(self.labels), self.intensity_max
        )


@dataclass(frozen=True)
class FrameMetadata:
    """The scene name, timestamp in seconds and optional (4, 4) sensor pose of one frame of a sequence."""

    scene: str
    time: float
    world_from_sensor: np.ndarray | None


class Dataset(ABC):
    """The frames of one split.

    Reading a frame is single-threaded, has no side effects and may run in a forked worker.
    """

    info: DatasetInfo
    reader: "Reader | None" = None
    """The underlying reader, with the same frames in the same order. None unless there is exactly one."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Sample: ...

    def read_lidar_sample(self, index: int) -> Sample:
        """Return frame `index` for a caller that ignores its cameras. Override it to skip reading the images."""
        return self[index]

    def list_camera_names(self) -> tuple[str, ...]:
        """Return the names of the cameras. By default, those in up to 8 evenly spaced frames."""
        return tuple(dict.fromkeys(camera.name for sample in self._read_probe_samples() for camera in sample.cameras))

    def _read_probe_samples(self) -> Iterator[Sample]:
        return (self[index] for index in np.unique(np.linspace(0, len(self) - 1, 8, dtype=int)).tolist())

    def frame_from_laser(self, index: int) -> np.ndarray:
        """Return the (4, 4) pose of the main laser, the origin of its beams, in the coordinates of sample `index`."""
        return np.eye(4)

    def get_frame_metadata(self, index: int) -> FrameMetadata | None:
        """Return the metadata of frame `index`, or None unless the frames form sequences whose boxes have track ids."""
        return None

    def list_frame_names(self) -> list[str]:
        """Return an identifier for each frame, without reading any: the reader's sample names, or else indices."""
        return list(map(self.reader.get_sample_name if self.reader else str, range(len(self))))

    def get_label_types(self, index: int) -> frozenset[LabelKind]:
        """Return the label types of frame `index`, without reading it. By default, those of the whole dataset."""
        return self.info.labels

    def read_object_labels(self, index: int) -> np.ndarray | None:
        """Return the indices into the taxonomy's `labels` of the objects in frame `index`, without reading its points.

        With None, the default, class balancing reads the whole frame.
        """
        return None

    @cached_property
    def cache_key(self) -> str:
        """A hash that changes with the frames or their labels. The default hashes up to 8 evenly spaced frames."""
        content = []
        for sample in self._read_probe_samples():
            arrays = [sample.points, sample.semantic, None if sample.boxes is None else sample.boxes.geometry]
            content += [array.tobytes() for array in arrays if array is not None]
        return compute_digest(type(self).__qualname__, self.info.cache_key, len(self), *content)


class Reader(ABC):
    """Reads one split of one on-disk layout. `RemappedDataset` maps its classes and derives further labels.

    The constructor selects scenes with `splits.select_scenes` and raises `InputError` for every problem that it can
    detect. `find_root` is also called on directories of other layouts, so a reader's module must import quickly.
    """

    layout: ClassVar[str]
    expected_files: ClassVar[str]
    """Describes the files that `find_root` requires, for the error about an unrecognized directory."""
    supported_keys: ClassVar[Collection[str]] = ()
    """The keys of `FolderSettings` that the layout accepts."""

    info: DatasetInfo
    """The default classes, the sweep count available on disk, and the label types and map layers in the files."""
    native_classes: Mapping[str, str | None]
    """Maps each point or box class name in the files to its label in `info.taxonomy`, or to None if it is ignored.
    `read_sample` returns indices into this mapping, so a config can use names beyond the default classes."""

    @classmethod
    @abstractmethod
    def find_root(cls, path: Path) -> Path | None:
        """Return the dataset root if the absolute `path` is the root or a standard subdirectory, else None."""

    @abstractmethod
    def __init__(self, root: Path, source: Source, split: Split) -> None: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_sample_name(self, index: int) -> str:
        """Return the name of the sample that `read_sample` returns for `index`."""

    @abstractmethod
    def get_frame_files(self, index: int) -> list[Path]:
        """Return the files of frame `index`: its scan first, then those that its labels need.

        Past sweeps are excluded.
        """

    @abstractmethod
    def read_sample(self, index: int) -> Sample:
        """Read frame `index`. Its `semantic` and `boxes.label` values are indices into `native_classes`, or -1."""

    def list_camera_names(self) -> tuple[str, ...]:
        """Return the names of the cameras that have images in this split. Called only if cameras are requested."""
        return ()

    def read_cameras(self, index: int, settings: CameraSettings) -> tuple[CameraImage, ...]:
        """Read the images of frame `index` that `settings` selects, at `settings.resized_width` columns or more.

        They are calibrated against the file's coordinates, before `Sample.origin` and `Sample.heading` are removed.
        """
        return ()

    def frame_from_laser(self, index: int) -> np.ndarray:
        """Return the (4, 4) laser pose in sample `index`: by default the identity."""
        return np.eye(4)

    def get_frame_metadata(self, index: int) -> FrameMetadata | None:
        """Return the metadata of frame `index`, or None; see `Dataset.get_frame_metadata`."""
        return None

    def get_label_types(self, index: int) -> frozenset[LabelKind]:
        """Return the label types in the files of frame `index`, without reading them."""
        return self.info.labels

    def read_object_labels(self, index: int) -> np.ndarray | None:
        """Return indices into `native_classes`, or -1, for the boxes of frame `index`, without reading its points.

        A reader without boxes returns the distinct point labels. None means that the whole frame must be read.
        """
        return None

    @cached_property
    def cache_key(self) -> str:
        """A hash that changes when the files are edited, copied or moved."""
        files = dict.fromkeys(path for index in range(len(self)) for path in self.get_frame_files(index))
        return compute_digest(
            self.info.cache_key,
            self.native_classes,
            *map(self.get_sample_name, range(len(self))),
            *map(get_file_signature, files),
        )
