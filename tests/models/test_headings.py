import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from lidarpan.inference.tta import merge_boxes
from lidarpan.models.heads.center import CenterSettings
from lidarpan.structures.batch import Batch, BoxBatch
from tests.support import builders

DIRECTION_LOSS = "model.heads.detection.direction_weight=2"


def reverse_boxes(sample):
    geometry = sample.boxes.geometry + np.array([0, 0, 0, 0, 0, 0, math.pi], np.float32)
    return replace(sample, boxes=replace(sample.boxes, geometry=geometry))


@torch.no_grad()
def compute_detection_losses(network, samples):
    batch = Batch.from_samples(samples)
    losses = network.compute_batch_losses(batch, network.build_voxel_indices(batch))["detection"]
    return {name: loss.item() for name, loss in losses.items()}


@pytest.mark.parametrize(
    "head",
    [
        "{type: center, width: 8, yaw_axis: true, direction_weight: 2}",
        "{type: center, width: 8, yaw_axis: true}",
        "{type: center, width: 8}",
        "{type: center_groups}",
        "{type: anchor}",
    ],
)
def test_loss_depends_on_direction_only_if_headings_are_reliable(head):
    network = builders.build_network(
        "model.refinement=null", "model.heads.detection=null", f"model.heads.detection={head}"
    )
    reliable = builders.get_dataset()[0]
    unreliable = replace(builders.get_dataset()[2], reliable_headings=False)
    expected = pytest.approx(compute_detection_losses(network, [reliable, unreliable]), rel=1e-5)
    assert compute_detection_losses(network, [reliable, reverse_boxes(unreliable)]) == expected
    assert compute_detection_losses(network, [reverse_boxes(reliable), unreliable]) != expected


def test_direction_loss_is_logistic_in_the_projection_on_the_heading():
    network = builders.build_network("model.refinement=null", DIRECTION_LOSS)
    head = network.heads["detection"]
    with torch.no_grad():
        head.layers[2].weight.zero_()
        head.layers[2].bias[head.channel_slices["yaw"]] = torch.tensor([3.0, 0.0])
    sample = builders.get_dataset()[0]
    geometry = sample.boxes.geometry.copy()
    geometry[:, 6] = math.pi / 3
    losses = compute_detection_losses(network, [replace(sample, boxes=replace(sample.boxes, geometry=geometry))])
    assert losses["direction"] == pytest.approx(2 * math.log(1 + math.exp(-1.5)))


def test_direction_weight_requires_yaw_axis():
    with pytest.raises(ValidationError, match="yaw_axis"):
        CenterSettings(direction_weight=1)


@pytest.mark.parametrize(("vote_direction", "expected_yaw"), [(False, 0.2), (True, 0.2 - math.pi)])
def test_merge_boxes_votes_on_direction(vote_direction, expected_yaw):
    box_batches = [
        BoxBatch(
            torch.tensor([[[5, 0, 0, 4, 2, 1.5, yaw]]]),
            torch.zeros(1, 1, dtype=torch.long),
            torch.ones(1, 1, dtype=torch.bool),
            score=torch.tensor([[score]]),
        )
        for yaw, score in [(0.2, 0.9), (0.2 - math.pi, 0.6), (0.2 + math.pi, 0.6)]
    ]
    merged = merge_boxes(box_batches, vote_direction=vote_direction)
    assert merged.geometry[merged.valid][:, 6].tolist() == pytest.approx([expected_yaw], abs=1e-5)
