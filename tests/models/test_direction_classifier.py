import math
from dataclasses import replace

import numpy as np
import torch

from lidarpan.deploy.runtime.boxes import Detections
from lidarpan.deploy.runtime.direction import correct_directions
from lidarpan.structures import Boxes, Sample
from lidarpan.structures.batch import Batch
from lidarpan_ops.capacity import Capacities
from tests.models.test_family import NoHostTensors
from tests.support import builders

CLASSIFIER = "model.heads.detection.direction_classifier=true"


def build_wedge_sample(rng):
    """Return a sample of boxes at random yaws that hold wedges with a low front. The last box has no points."""
    yaws = rng.uniform(-math.pi, math.pi, 7)
    geometry = np.array([[6 * index - 18, 5, -1, 4, 2, 1.6, yaw] for index, yaw in enumerate(yaws)], np.float32)
    wedges = []
    for box, point_count in zip(geometry, [20, 50, 100, 200, 300, 500], strict=False):
        x, y = rng.uniform(-1, 1, (2, point_count)) * [[2], [1]]
        xy = (x + 1j * y) * np.exp(1j * box[6])
        wedges.append(np.column_stack([xy.real, xy.imag, -0.35 * x]) + box[:3])
    return Sample("wedges", rng.permutation(np.concatenate(wedges)), boxes=Boxes(geometry, np.zeros(7, int)))


def test_trained_classifier_reverses_only_backward_boxes_in_torch_and_numpy():
    rng = np.random.default_rng(0)
    network = builders.build_network(CLASSIFIER)
    classifier = network.heads["detection"].direction_classifier
    optimizer = torch.optim.Adam(classifier.parameters(), 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        classifier.loss(Batch.from_samples([build_wedge_sample(rng)])).backward()
        optimizer.step()

    samples = [build_wedge_sample(rng) for _ in range(2)]
    batch = Batch.from_samples(samples)
    geometry = batch.boxes.geometry.clone()
    geometry[:, ::2, 6] -= math.pi * geometry[:, ::2, 6].sign()
    expected = torch.cat([batch.boxes.geometry[:, :-1], geometry[:, -1:]], 1)
    with torch.no_grad():
        actual = classifier(replace(batch.boxes, geometry=geometry), network.extract_features(batch))
    torch.testing.assert_close(actual.geometry, expected)

    layers = [(weight.detach().numpy(), bias.detach().numpy()) for weight, bias in classifier.get_layers()]
    detections = Detections(geometry[0].numpy(), np.zeros(7, int), np.ones(7))
    corrected = correct_directions(detections, samples[0].points[:, :3], layers)
    np.testing.assert_allclose(corrected.geometry, expected[0], atol=1e-5)


def test_head_trains_the_classifier_only_on_reliable_headings():
    network = builders.build_network(CLASSIFIER)
    sample = builders.get_dataset()[0]
    reliable_loss, unreliable_loss = (
        network.compute_batch_losses(Batch.from_samples([replace(sample, reliable_headings=is_reliable)]))["detection"][
            "point_direction"
        ]
        for is_reliable in (True, False)
    )
    assert abs(reliable_loss - math.log(2)) < 0.1
    assert unreliable_loss == 0


@torch.no_grad()
def test_padded_inference_equals_exact_inference_without_synchronizing():
    network = builders.build_calibrated_network(CLASSIFIER)
    labeled_batch = builders.build_batch(0)
    batch = Batch(labeled_batch.points, labeled_batch.batch_index, 1)
    uncorrected = network(batch).boxes
    network.heads["detection"].direction_classifier.layers[-1].weight.mul_(1e3)
    expected = network(batch).boxes
    assert not torch.equal(expected.geometry, uncorrected.geometry)

    padded_batch = Batch(
        torch.cat([batch.points, torch.full((37, 5), math.nan)]),
        torch.cat([batch.batch_index, batch.batch_index.new_full((37,), -1)]),
        1,
    )
    capacities = Capacities()
    actual = capacities.run(lambda: network(padded_batch, capacities)).boxes
    torch.testing.assert_close(actual.geometry[actual.valid], expected.geometry[expected.valid], atol=1e-3, rtol=0)
    network = network.to("meta")
    padded_batch = padded_batch.to("meta")
    with NoHostTensors():
        network(padded_batch, Capacities())
