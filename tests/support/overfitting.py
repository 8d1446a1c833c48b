"""Helpers that train on three simulated scans and evaluate on the same scans."""

from dataclasses import replace

import numpy as np

from lidarpan.config import load_config
from lidarpan.datasets.base import Dataset
from lidarpan.datasets.opening import open_dataset
from lidarpan.inference.evaluation import evaluate_predictor
from lidarpan.inference.predictor import Predictor
from lidarpan.structures import Raster
from lidarpan.structures.batch import Batch
from lidarpan.training.settings import RunSettings
from lidarpan.training.trainer import Trainer
from tests.support.builders import get_small_config_path
from tests.support.cuda_emulation import DEVICE

MAX_RANGE = 19.2


class CroppedDataset(Dataset):
    """Three scans, cropped to the grid."""

    def __init__(self, settings):
        full_dataset = open_dataset(settings.data, "train")
        self.info, self.reader, self.samples = (
            full_dataset.info,
            None,
            [self._crop_sample(full_dataset[frame]) for frame in range(3)],
        )

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.samples[index]

    @staticmethod
    def _crop_sample(sample):
        sample = sample.select_points(np.flatnonzero(np.abs(sample.points[:, :2]).max(1) < MAX_RANGE))
        centers = np.stack(np.meshgrid(*[np.arange(-MAX_RANGE + 0.1, MAX_RANGE, 0.2)] * 2), -1)
        bev = sample.bev.sample_values(centers.reshape(-1, 2)).reshape(-1, *centers.shape[:2])
        inside_mask = np.abs(sample.boxes.center[:, :2]).max(1) < MAX_RANGE
        return replace(
            sample, boxes=sample.boxes[inside_mask], bev=Raster.from_extent(bev, (-MAX_RANGE, MAX_RANGE) * 2)
        )


def overfit_model(name, *overrides):
    """Train the small model `name` with `overrides`. Returns the network, the scans and each step's loss terms."""
    config = load_config(
        get_small_config_path(name),
        [
            f"data.grid={{low: [-{MAX_RANGE}, -{MAX_RANGE}, -3], high: [{MAX_RANGE}, {MAX_RANGE}, 3.4]}}",
            "data.simulator={beams: 32, columns: 512, scene_frames: 1, train_frames: 4}",
            *overrides,
        ],
    )
    config["data"]["grid"].setdefault("voxel", [0.2, 0.2, 0.2])
    settings = RunSettings.parse(config, name)
    scans = CroppedDataset(settings)
    step_count = settings.train.steps
    trainer = Trainer(settings.build_model_spec(scans.info), settings.train, step_count, DEVICE)
    history = [trainer.step(step, Batch.from_samples([scans[step % 3]]).to(DEVICE)) for step in range(step_count)]
    return trainer.network, scans, history


def evaluate_network(network, scans):
    return evaluate_predictor(Predictor(network, DEVICE), scans, range(3)).compute()
