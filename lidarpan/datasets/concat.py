"""Concatenates several sources into one dataset in a common sensor frame."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from lidarpan.augment.transform import transform_sample
from lidarpan.datasets.base import Dataset
from lidarpan.datasets.caching import compute_digest
from lidarpan.structures import LabelKind, Sample, Sensor


class AlignedDataset(Dataset):
    """`dataset` transformed into the frame of `sensor`, with `prefix` prepended to each sample name."""

    def __init__(self, dataset: Dataset, sensor: Sensor, prefix: str) -> None:
        self.dataset = dataset
        self._prefix = prefix
        self.info = replace(dataset.info, sensor=sensor.model_copy(update={"sweeps": dataset.info.sensor.sweeps}))

    def __len__(self) -> int:
        return len(self.dataset)

    @cached_property
    def cache_key(self) -> str:
        return compute_digest(self.dataset.cache_key, self.info.cache_key, self._prefix)

    def list_frame_names(self) -> list[str]:
        return [self._prefix + name for name in self.dataset.list_frame_names()]

    def frame_from_laser(self, index: int) -> np.ndarray:
        return self.info.sensor.compute_transform_from(self.dataset.info.sensor) @ self.dataset.frame_from_laser(index)

    def get_label_types(self, index: int) -> frozenset[LabelKind]:
        return self.dataset.get_label_types(index)

    def read_object_labels(self, index: int) -> np.ndarray | None:
        return self.dataset.read_object_labels(index)

    def __getitem__(self, index: int) -> Sample:
        return self._align_sample(self.dataset[index])

    def read_lidar_sample(self, index: int) -> Sample:
        return self._align_sample(self.dataset.read_lidar_sample(index))

    def _align_sample(self, sample: Sample) -> Sample:
        source_sensor = self.dataset.info.sensor
        aligned = transform_sample(sample, self.info.sensor.compute_transform_from(source_sensor))
        # Invalidate no-returns and ego points now: after the transform, the target sensor's mask would miss them.
        aligned.points[np.flatnonzero(~source_sensor.compute_valid_mask(sample.points)), :3] = np.nan
        return replace(aligned, name=self._prefix + sample.name, sensor=self.info.sensor)


class ConcatDataset(Dataset):
    """The concatenation of `datasets`, which share one taxonomy, grid and coordinate frame."""

    def __init__(self, datasets: Sequence[Dataset], weights: list[float] | None = None) -> None:
        self.datasets = list(datasets)
        self.weights = weights
        """Each dataset's relative sampling weight in training. None weights every frame equally."""
        self._offsets = [0, *accumulate(map(len, datasets))]
        infos = [dataset.info for dataset in datasets]
        self.info = replace(
            infos[0],
            layout="+".join(info.layout for info in infos),
            sensor=max((info.sensor for info in infos), key=lambda sensor: sensor.sweeps),
            labels=frozenset(label_type for info in infos for label_type in info.labels),
            camera_names=tuple(dict.fromkeys(name for info in infos for name in info.camera_names)),
        )

    def __len__(self) -> int:
        return self._offsets[-1]

    @cached_property
    def cache_key(self) -> str:
        return compute_digest(*(dataset.cache_key for dataset in self.datasets))

    def list_frame_names(self) -> list[str]:
        return [name for dataset in self.datasets for name in dataset.list_frame_names()]

    def locate_frame(self, index: int) -> tuple[int, int]:
        """Return the index of the dataset that contains frame `index`, and the frame's index in that dataset."""
        index = range(len(self))[index]
        dataset_index = bisect_right(self._offsets, index) - 1
        return dataset_index, index - self._offsets[dataset_index]

    def frame_from_laser(self, index: int) -> np.ndarray:
        dataset_index, frame_index = self.locate_frame(index)
        return self.datasets[dataset_index].frame_from_laser(frame_index)

    def __getitem__(self, index: int) -> Sample:
        dataset_index, frame_index = self.locate_frame(index)
        return self.datasets[dataset_index][frame_index]

    def read_lidar_sample(self, index: int) -> Sample:
        dataset_index, frame_index = self.locate_frame(index)
        return self.datasets[dataset_index].read_lidar_sample(frame_index)
