"""`compress_model`: pruning and recovery on a dataset. `lidarpan` exports it."""

from pathlib import Path

import torch

from lidarpan.datasets.opening import DataSettings
from lidarpan.deploy.compression.pruning import prune_network
from lidarpan.deploy.compression.recovery import distill_network
from lidarpan.deploy.compression.samples import InterleavedSamples
from lidarpan.deploy.validation import check_lidar_only
from lidarpan.errors import InputError
from lidarpan.models.network import Network
from lidarpan.utils.devices import choose_device

MAX_CALIBRATION_FRAMES = 256
MAX_DISTILLATION_FRAMES = 10**7
DEFAULT_STEPS = 7500
DEFAULT_BATCH_SIZES = {"cpu": 1, "cuda": 4}


def compress_model(
    model: Network,
    data: DataSettings | str | Path,
    *,
    flops: float = 0.5,
    steps: int | None = None,
    batch_size: int | None = None,
    calibration_frames: int = 24,
    learning_rate: float = 3e-3,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> Network:
    """Return a narrower copy of `model`, in eval mode on the CPU, with at most the fraction `flops` of its FLOPs.

    `data` is a dataset directory, "simulated", or a config's `data` section. Only its training split is read, and it
    needs no labels. Pruning measures `calibration_frames` frames on the CPU. Distillation then takes `steps` steps of
    `batch_size` frames on `device`, with a peak `learning_rate`. The defaults are 7,500 steps, of 1 frame on the CPU
    and of 4 on a GPU. `seed` selects the frames.
    """
    check_lidar_only(model.spec)
    if not 0 < flops < 1:
        raise InputError(f"`flops` is a fraction of the model's FLOPs above 0 and below 1, not {flops}.")
    if not 1 <= calibration_frames <= MAX_CALIBRATION_FRAMES:
        raise InputError(f"`calibration_frames` must be from 1 to {MAX_CALIBRATION_FRAMES}, not {calibration_frames}.")
    training_device = choose_device(device)
    steps = DEFAULT_STEPS if steps is None else steps
    batch_size = DEFAULT_BATCH_SIZES[training_device.type] if batch_size is None else batch_size
    if batch_size < 1 or steps * batch_size > MAX_DISTILLATION_FRAMES:
        raise InputError(
            f"`batch_size` must be at least 1, and `steps` × `batch_size` at most {MAX_DISTILLATION_FRAMES:,}; "
            f"`steps` is {steps} and `batch_size` is {batch_size}."
        )
    if steps < 0 or seed < 0:
        raise InputError(f"`steps` and `seed` must not be negative; they are {steps} and {seed}.")
    if not 0 < learning_rate <= 1:
        raise InputError(f"`learning_rate` must be above 0 and at most 1, not {learning_rate}.")
    if not isinstance(data, DataSettings):
        data = DataSettings.parse({"sources": [str(data)]}, "`data`")
    calibration_samples = InterleavedSamples(data, model.spec, calibration_frames, 2 * seed)
    pruned = prune_network(model, [calibration_samples[index] for index in range(calibration_frames)], flops, seed)
    if not steps:
        return pruned
    samples = InterleavedSamples(data, model.spec, steps * batch_size, 2 * seed + 1)
    return distill_network(pruned, model, samples, learning_rate, training_device, batch_size)
