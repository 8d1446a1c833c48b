"""The functions that a custom training loop needs. `lidarpan` exports them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from lidarpan.config import load_config
from lidarpan.datasets.base import Dataset, Split
from lidarpan.datasets.opening import open_dataset
from lidarpan.datasets.training import TrainingSamples
from lidarpan.errors import InputError
from lidarpan.inference.evaluation import open_for_model
from lidarpan.models.network import Network
from lidarpan.structures import Sample
from lidarpan.structures.batch import Batch
from lidarpan.training.distributed import SINGLE_PROCESS
from lidarpan.training.settings import RunSettings
from lidarpan.training.validation import validate_network

type Config = RunSettings | str | Path


def load_settings(config: Config, *overrides: str) -> RunSettings:
    """Return the validated settings of `config`, a shipped config's name or a YAML file.

    `overrides` are `key=value` strings as on the command line, such as "data.sources=/data/kitti".
    """
    if not isinstance(config, RunSettings):
        return RunSettings.parse(load_config(config, overrides), config)
    if overrides:
        raise InputError("overrides apply to a config's name or file, not to loaded settings.")
    return config


def build_model(config: Config) -> Network:
    """Return the randomly initialized network of `config`, with the classes, grid and sensor of its dataset."""
    settings = load_settings(config)
    dataset = open_dataset(settings.data, "train", requires_labels=not settings.is_pretraining)
    return Network(settings.build_model_spec(dataset.info))


class AugmentedDataset(Dataset):
    """The frames of `dataset`, augmented anew at each access as `settings` specify.

    Random numbers come from torch's generator, which `DataLoader` seeds differently for each worker and epoch.
    """

    def __init__(self, dataset: Dataset, settings: RunSettings) -> None:
        self.info = dataset.info
        self._frame_count = len(dataset)
        sample_count = max(round(settings.train.epochs * len(dataset)), 1)  # sizes the GT sampling database
        self._samples = TrainingSamples(dataset, settings.augment, settings.train.seed, sample_count)

    def __len__(self) -> int:
        return self._frame_count

    def __getitem__(self, index: int) -> Sample:
        rng = np.random.default_rng(int(torch.randint(1 << 62, ())))
        return self._samples.augment_frame(range(self._frame_count)[index], rng)


def build_dataset(config: Config, split: Split = "train", *, augment: bool | None = None) -> Dataset:
    """Return the samples of `split` of the data in `config`, as a map-style dataset for `DataLoader`.

    `augment` applies the config's augmentation; by default only the training split has it.
    """
    settings = load_settings(config)
    dataset = open_dataset(settings.data, split, requires_labels=not settings.is_pretraining)
    return AugmentedDataset(dataset, settings) if (split == "train" if augment is None else augment) else dataset


def collate_samples(samples: Sequence[Sample]) -> Batch:
    """Concatenate `samples` into one `Batch` on the CPU. Pass it to `DataLoader` as `collate_fn`."""
    return Batch.from_samples(samples)


def evaluate_model(model: Network, config: Config, split: Split = "val") -> dict[str, float]:
    """Score `model`, on its own device, on every frame of `split` of the data in `config`.

    Returns fractions by name, such as "semantic/mIoU", as `lidarpan evaluate` does.
    """
    dataset = open_for_model(load_settings(config).data, split, model.spec)
    return validate_network(
        model,
        next(model.parameters()).device,
        dataset,
        range(len(dataset)),
        SINGLE_PROCESS,
        include_without_images=True,
    )
