"""Fusion separates taxis from other vehicles, which differ only in color."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from lidarpan.config import load_config
from lidarpan.datasets.opening import open_dataset
from lidarpan.structures.batch import Batch
from lidarpan.training.loop import TrainingRun
from lidarpan.training.settings import RunSettings

MAX_RANGE = 19.2
IGNORED_CLASSES = ("pedestrian", "two_wheeler", "sidewalk", "terrain", "vegetation", "building", "fence", "pole")
LIDAR_OVERRIDES = (
    f"data.grid={{low: [-{MAX_RANGE}, -{MAX_RANGE}, -3], high: [{MAX_RANGE}, {MAX_RANGE}, 3], voxel: [0.8, 0.8, 6]}}",
    "data.simulator={beams: 16, columns: 360, scene_frames: 1, val_frames: 60, taxis: true, camera_count: 4}",
    "data.classes={things: [vehicle, taxi], stuff: [road]}",
    f"data.sources={{type: simulated, rename: {{{', '.join(f'{name}: null' for name in IGNORED_CLASSES)}}}}}",
    "model.encoder.widths=[16]",
    "model.neck={widths: [16, 24], depths: [2, 2], strides: [1, 2], up_widths: [16, 8], out_stride: 1}",
    "model.heads={detection: null, semantic: {type: bev_semantic, width: 16, class_balance: 0.5}}",
    "train={steps: 300, batch_size: 2, optimizer: muon, learning_rate: 0.012, warmup: 0.1, frozen_norms: 0.2}",
    "train={validations: 0, device: cpu}",
)
CAMERA_OVERRIDES = (
    "data.cameras.image_size=[32, 64]",
    "augment.cameras=null",
    "model.camera.backbone={type: small_resnet, widths: [8, 16], blocks: [0, 0]}",
    "model.camera.neck={type: image_pyramid, width: 16, stride: 4}",
    "model.camera.view_transform={type: depth_lss, width: 8, lidar_widths: [4, 8, 8], hidden_layers: 1, oversample: 1}",
    "model.camera.view_transform.depth_bins={low: 1, high: 27, step: 1}",
)


def train_network(output_directory, *overrides):
    """Return the network that `overrides` describe, trained, and the validation samples."""
    settings = RunSettings.parse(load_config("centerpoint-pillar", overrides), "test")
    run = TrainingRun(settings, output_directory)
    run.train()
    return run.trainer.network.eval(), list(open_dataset(settings.data, "val"))


@torch.no_grad()
def compute_accuracies(network, samples):
    """Return the fraction of vehicles and taxis with the right majority class, and the point accuracy of road."""
    object_hits = []
    road_hits = []
    for sample in samples:
        predicted = network(Batch.from_samples([sample])).probabilities.argmax(1).numpy()
        is_in_grid = np.abs(sample.points[:, :2]).max(1) < MAX_RANGE
        is_correct = predicted == sample.semantic
        road_hits += is_correct[is_in_grid & (sample.semantic == 2)].tolist()
        for instance in np.unique(sample.instance[is_in_grid & (sample.instance > 0)]):
            object_hits.append(is_correct[is_in_grid & (sample.instance == instance)].mean() > 0.5)
    assert len(object_hits) > 150
    return np.mean(object_hits), np.mean(road_hits)


@pytest.mark.slow
def test_fusion_beats_lidar_alone_and_shuffled_images_lose_the_gain(tmp_path):
    lidar_accuracy, lidar_road_accuracy = compute_accuracies(*train_network(tmp_path / "lidar", *LIDAR_OVERRIDES))
    network, samples = train_network(tmp_path / "fused", *LIDAR_OVERRIDES, *CAMERA_OVERRIDES)
    fused_accuracy, _ = compute_accuracies(network, samples)
    shuffled_samples = [replace(sample, cameras=samples[index - 1].cameras) for index, sample in enumerate(samples)]
    shuffled_accuracy, _ = compute_accuracies(network, shuffled_samples)
    print(f"LiDAR {lidar_accuracy:.3f}, fused {fused_accuracy:.3f}, shuffled {shuffled_accuracy:.3f}")
    assert lidar_road_accuracy > 0.8  # the baseline has trained
    assert lidar_accuracy < 0.6 and shuffled_accuracy < 0.6  # chance is 0.5
    assert fused_accuracy > 0.75
