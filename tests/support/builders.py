"""Small networks and batches for tests."""

from functools import cache
from pathlib import Path

import torch

from lidarpan.config import load_config
from lidarpan.datasets.opening import open_dataset
from lidarpan.inference.predictor import STARTER_MODEL_PATH
from lidarpan.models.network import Network
from lidarpan.models.serialization import load_model
from lidarpan.models.spec import ModelSpec
from lidarpan.structures.batch import Batch
from lidarpan.training.settings import RunSettings

SMALL_MODELS = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("models/small/*.yaml"))}
"""Each shipped model at reduced width, with a schedule that overfits a few scans."""
SMALL_CAMERA_MODELS = {
    path.stem: path for path in sorted(Path(__file__).parents[1].glob("models/small_cameras/*.yaml"))
}
"""The same for the models that have a camera branch."""
SMALL_DATA_OVERRIDES = (
    "data.grid={low: [-20, -12.8, -3], high: [21.2, 12.8, 1.8], voxel: [0.4, 0.4, 0.4]}",
    "data.simulator={beams: 16, columns: 256, train_frames: 4, val_frames: 2}",
)


def get_small_config_path(name):
    return (SMALL_MODELS | SMALL_CAMERA_MODELS)[name]


def build_settings(*overrides):
    return RunSettings.parse(load_config("lidarmultinet-tiny", [*SMALL_DATA_OVERRIDES, *overrides]), "test")


@cache
def get_dataset():
    return open_dataset(build_settings().data, "train")


def build_batch(*frame_indices):
    return Batch.from_samples([get_dataset()[frame_index] for frame_index in frame_indices or (0, 2)])


def build_network(*overrides, labels=None):
    torch.manual_seed(0)
    info = get_dataset().info
    labels = info.labels if labels is None else frozenset(labels)
    model = build_settings(*overrides).model.select_trainable_parts(labels)
    return Network(ModelSpec(model=model, taxonomy=info.taxonomy, grid=info.grid, sensor=info.sensor, labels=labels))


def load_starter(**changes):
    """Load the starter network without ground leveling and rotation averaging, unless `changes` enable them."""
    network = load_model(STARTER_MODEL_PATH)
    model = network.spec.model.model_copy(update={"finds_ground": False, "quarter_turns": False} | changes)
    network.spec = network.spec.model_copy(update={"model": model})
    return network


@torch.no_grad()
def calibrate_batch_norms(model, example_batch):
    """Set the BatchNorm statistics of an untrained `model` from `example_batch`, and give the norms nonzero biases."""
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
            module.bias.normal_(0, 0.3)
    model.compute_batch_losses(example_batch, model.build_voxel_indices(example_batch))


@torch.no_grad()
def build_calibrated_network(*overrides):
    """Build an untrained network with `overrides`, in eval mode, that predicts boxes and points of every class."""
    model = build_network("model.fusion.min_score=0.2", *overrides)
    calibrate_batch_norms(model, build_batch())
    if "detection" in model.heads:
        head = model.heads["detection"]
        head.layers[-1].bias[head.channel_slices["heat"]] = -2.5
        head.layers[-1].bias[head.channel_slices["size"]] = 1.0
    return model.eval()
