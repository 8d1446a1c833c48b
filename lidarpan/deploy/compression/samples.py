"""Augmented training frames in a model's frame, from sources whose classes need not agree with it or each other."""

import numpy as np

from lidarpan.augment.pipeline import AugmentSettings, PasteSettings
from lidarpan.datasets.base import Dataset
from lidarpan.datasets.concat import AlignedDataset
from lidarpan.datasets.opening import DataSettings, GridSettings, open_dataset
from lidarpan.datasets.source import Source
from lidarpan.datasets.training import TrainingSamples
from lidarpan.models.spec import ModelSpec
from lidarpan.structures import Sample


def open_training_sources(data: DataSettings, spec: ModelSpec) -> list[Dataset]:
    """Open the training split of each source of `data` with its own classes, and the inputs of the model `spec`."""
    update = {
        "grid": GridSettings(**spec.grid.model_dump()),
        "sweeps": data.sweeps or spec.sensor.sweeps,
        "point_features": spec.sensor.point_features,
        "classes": data.classes and data.classes.model_copy(update={"map_layers": ()}),  # one source may lack a layer
    }
    datasets = []
    for source in data.sources or [Source(type="simulated")]:
        scenes = dict.fromkeys(["train_scenes", "val_scenes"] if source.type == "simulated" else [])
        source_data = data.model_copy(update=update | scenes | {"sources": (source,)})
        datasets.append(open_dataset(source_data, "train", requires_labels=False))
    return datasets


def _build_augment_settings(dataset: Dataset) -> AugmentSettings:
    # Pasted objects keep rare classes in view. The original network provides the targets, not their labels.
    has_objects = bool(dataset.info.labels & {"boxes", "instance"})
    paste = PasteSettings(count=8 * has_objects, fade=0, fill_quota=False, database_frames=64)
    return AugmentSettings(
        paste=paste,
        polar_mix=0.5,
        laser_mix=0.1,
        scale=0.1,
        tilt=0.02,
        drop_beams=0.15,
        drop_points=0.2,
        intensity_gain=1.4,
        intensity_gamma=1.3,
        drop_intensity=0.1,
    )


class InterleavedSamples(TrainingSamples):
    """`sample_count` augmented, unlabeled frames of the training split of `data`, in the frame of the model `spec`.

    The sources take turns in proportion to their `weight`, by default equally. `seed` selects the frames.
    """

    def __init__(self, data: DataSettings, spec: ModelSpec, sample_count: int, seed: int) -> None:
        self._sample_count = sample_count
        self._sequences = [
            TrainingSamples(
                AlignedDataset(dataset, spec.sensor, ""), _build_augment_settings(dataset), seed, sample_count
            )
            for dataset in open_training_sources(data, spec)
        ]
        weights = np.array([source.weight or 1 for source in data.sources] or [1])
        due_times = (np.arange(sample_count) + 0.5) / weights[:, None]
        self._order = due_times.argsort(axis=None, kind="stable")[:sample_count]

    def __getitem__(self, index: int) -> Sample:
        source_index, sample_index = divmod(int(self._order[index]), self._sample_count)
        sample = self._sequences[source_index][sample_index]
        return Sample(sample.name, sample.points, feature_names=sample.feature_names)
