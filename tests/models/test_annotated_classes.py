"""A class that a sample does not annotate is not trained as background."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lidarpan.models.losses import SegmentationLoss
from lidarpan.models.parts import BuildContext, Features, FeatureSpec, FeatureSpecs, Head
from lidarpan.models.spec import build_part
from lidarpan.models.task_interaction.range_panoptic import DetectionGuidance, ForegroundOutput
from lidarpan.structures import Boxes, Grid, Sample, Sensor, Taxonomy
from lidarpan.structures.batch import Batch
from lidarpan.structures.point_targets import PointTargetGenerator
from lidarpan_ops.voxelize import voxelize

GRID = Grid(low=(0, 0, -3), high=(16, 16, 1), voxel=(1, 1, 4))
BUILD_CONTEXT = BuildContext(Taxonomy(things=("car", "pedestrian")), GRID, Sensor(), frozenset({"boxes"}))
HEAD_CONFIGS = {
    "center": {"width": 4},
    "center_groups": {"width": 4},
    "anchor": {},
    "query": {"queries": 8, "width": 4, "attention_heads": 1, "feed_forward": 4, "crowded": ["car"]},
}


@pytest.mark.parametrize("head_type", HEAD_CONFIGS)
def test_unannotated_class_has_no_negative_loss(head_type):
    """In a frame without objects, the loss is the sum of each annotated class's negative loss."""
    torch.manual_seed(0)
    input_specs = FeatureSpecs(bev=FeatureSpec(2, shape=GRID.shape))
    head = build_part({"type": head_type, **HEAD_CONFIGS[head_type]}, Head, BUILD_CONTEXT, input_specs)
    sample = Sample("empty", np.ones((1, 5)), boxes=Boxes(np.zeros((0, 7), np.float32), np.zeros(0, int)))
    voxels = voxelize(torch.zeros(1, 5), GRID.low, GRID.voxel, GRID.shape)
    bev = torch.randn(1, 2, 16, 16)

    def compute_loss(class_mask):
        batch = Batch.from_samples([replace(sample, annotated_classes=class_mask and np.array(class_mask))])
        features = Features(batch, voxels, batch.points, bev)
        torch.manual_seed(0)
        return sum(head.loss(head(features), features).values()).item()

    car_loss = compute_loss([True, False])
    pedestrian_loss = compute_loss([False, True])
    assert compute_loss([False, False]) == 0 < min(car_loss, pedestrian_loss)
    assert car_loss + pedestrian_loss == pytest.approx(compute_loss(None), rel=1e-4)


def build_car_sample(**fields):
    """Return a sample whose first point is in a car's box, with three points outside it."""
    points = np.float32([[x, 8, 0, 0, 0] for x in (2, 6, 10, 14)])
    return Sample("car", points, boxes=Boxes(np.float32([[2, 8, 0, 2, 2, 2, 0]]), np.zeros(1, int)), **fields)


@pytest.mark.parametrize(
    ("class_mask", "semantic", "expected"),
    [
        ([True, True], None, [1, 0, 0, 0]),
        ([True, False], None, [1, np.nan, np.nan, np.nan]),
        ([True, False], np.int32([0, 1, 2, -1]), [1, np.nan, 0, np.nan]),
    ],
)
def test_foreground_target_ignores_points_that_may_be_of_an_unannotated_class(class_mask, semantic, expected):
    batch = Batch.from_samples([build_car_sample(semantic=semantic, annotated_classes=np.array(class_mask))])
    generator = PointTargetGenerator(Taxonomy(things=("car", "pedestrian"), stuff=("road",)))
    np.testing.assert_array_equal(generator.compute_foreground(batch)[:, 0], expected)


def test_range_view_guidance_does_not_penalize_an_unannotated_class():
    class_names = ("car", "pedestrian", "(none)")
    guidance = SimpleNamespace(class_names=class_names, criterion=SegmentationLoss(Taxonomy(stuff=class_names)))

    def compute_cross_entropy(class_mask):
        batch = Batch.from_samples([build_car_sample(annotated_classes=np.array(class_mask))])
        logits = torch.tensor([[0.5, 0.3, 0.2], *[[0.1, 0.7, 0.2]] * 3]).log()
        output = ForegroundOutput(batch.points[:, :3], logits, torch.zeros(4, 2))
        voxels = voxelize(batch.points, GRID.low, GRID.voxel, GRID.shape)
        features = Features(batch, voxels, batch.points, torch.zeros(0), exchange_output=output)
        return DetectionGuidance.loss(guidance, features)["cross_entropy"].item()

    assert compute_cross_entropy([True, True]) == pytest.approx(-np.log([0.5, 0.2, 0.2, 0.2]).mean())
    assert compute_cross_entropy([True, False]) == pytest.approx(-np.log([0.5, 0.9, 0.9, 0.9]).mean())
