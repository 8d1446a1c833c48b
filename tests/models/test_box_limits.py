"""No default limit drops a confident box, in a head, in TTA merging or in panoptic fusion."""

import pytest
import torch

from lidarpan.inference.predictor import STARTER_MODEL_PATH
from lidarpan.inference.tta import merge_boxes
from lidarpan.models.compatibility import upgrade_stored_settings
from lidarpan.models.heads.suppression import run_blockwise_nms
from lidarpan.models.parts import BuildContext, Decoded, Features, FeatureSpec, FeatureSpecs, Head
from lidarpan.models.postprocessing.panoptic import FusionSettings, PanopticFusion
from lidarpan.models.serialization import load_model
from lidarpan.models.spec import build_part
from lidarpan.structures import Grid, Sensor, Taxonomy
from lidarpan.structures.batch import Batch, BoxBatch
from lidarpan_ops.boxes import nms
from lidarpan_ops.capacity import Capacities
from lidarpan_ops.voxelize import voxelize

CELL_SIZE = 6.0
"""Meters. Cars in neighboring cells do not overlap."""
SIDE_LENGTH = 66
BOX_COUNT = SIDE_LENGTH**2
"""More than 4,096, the largest limit that was once a default."""
GRID = Grid(low=(0, 0, -3), high=(SIDE_LENGTH * CELL_SIZE,) * 2 + (1,), voxel=(CELL_SIZE, CELL_SIZE, 4))
BUILD_CONTEXT = BuildContext(Taxonomy(things=("car",)), GRID, Sensor(), frozenset({"boxes"}))
HEAD_CONFIGS = {
    "center": {"width": 4},
    "center_groups": {"width": 4},
    "anchor": {},
    "query": {"queries": 99, "width": 4, "attention_heads": 1, "feed_forward": 4, "crowded": ["car"]},
}


def build_head(head_type, **settings):
    torch.manual_seed(0)
    config = {"type": head_type, **HEAD_CONFIGS[head_type], **settings}
    return build_part(config, Head, BUILD_CONTEXT, FeatureSpecs(bev=FeatureSpec(2, shape=GRID.shape))).eval()


@torch.no_grad()
def build_saturated_head(head_type, **settings):
    """Build a head that predicts a confident box in every cell."""
    head = build_head(head_type, **settings)
    for parameter in head.parameters():
        parameter.zero_()
    if head_type == "center":
        head.layers[-1].bias[head.channel_slices["heat"]] = 5
    elif head_type == "anchor":
        head.predict.bias[0] = 5
    else:
        head.heat[1].bias.fill_(5)
    return head


def build_features(points, bev, capacities=None):
    batch = Batch(points, torch.zeros(len(points)).int(), 1)
    return Features(batch, voxelize(points, GRID.low, GRID.voxel, GRID.shape, capacities=capacities), points, bev)


@torch.no_grad()
def run_head(head, bev=None, capacities=None):
    bev = torch.zeros(1, 2, SIDE_LENGTH, SIDE_LENGTH) if bev is None else bev
    features = build_features(torch.zeros(1, 5), bev, capacities)
    return head.decode(head(features), features)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("head_type", HEAD_CONFIGS)
def test_default_head_returns_every_confident_box(head_type, is_padded):
    head = build_saturated_head(head_type)
    capacities = Capacities()
    outputs = capacities.run(lambda: run_head(head, capacities=capacities if is_padded else None))
    boxes = outputs["boxes"]
    assert len(boxes.geometry[boxes.valid & (boxes.score > 0.3)][:, :2].unique(dim=0)) == BOX_COUNT
    assert not outputs["boxes_truncated"]


@pytest.mark.parametrize("head_type", HEAD_CONFIGS)
def test_configured_limit_applies_and_is_reported(head_type):
    outputs = run_head(build_saturated_head(head_type, max_candidates=198))
    assert outputs["boxes"].valid.sum() == 198
    assert outputs["boxes_truncated"]


@torch.no_grad()
def test_additional_queries_leave_first_group_unchanged():
    features = build_features(torch.zeros(1, 5), torch.randn(1, 2, SIDE_LENGTH, SIDE_LENGTH))
    heads = build_head("query", max_candidates=297), build_head("query", max_candidates=99)
    for head in heads:
        head.heat[1].bias.fill_(1)
    actual, expected = (head(features).code for head in heads)
    assert actual.shape[1] == 297
    torch.testing.assert_close(actual[:, :99], expected)


def test_tta_merging_and_fusion_keep_every_box():
    box_count = 861
    centers = torch.cartesian_prod(torch.arange(21.0), torch.arange(41.0)) * CELL_SIZE
    geometry = torch.cat([centers, torch.tensor([0, 4, 2, 1.5, 0]).expand(box_count, 5)], 1)[None]
    labels = torch.zeros(1, box_count).long()
    boxes = BoxBatch(geometry, labels, labels == 0, score=torch.full((1, box_count), 0.9))
    capacities = Capacities()
    merged = capacities.run(lambda: merge_boxes([boxes] * 4, capacities))
    assert merged.valid.sum() == box_count
    features = build_features(torch.nn.functional.pad(centers, (0, 3)), torch.zeros(0))
    instance = PanopticFusion(FusionSettings(), BUILD_CONTEXT)(features, Decoded(merged)).instance
    assert sorted(instance.tolist()) == list(range(1, box_count + 1))


def test_blockwise_nms_matches_nms():
    torch.manual_seed(0)
    geometry = torch.rand(2, 300, 7) * torch.tensor([20, 20, 1, 3, 2, 1, 6]) + 0.5
    score = torch.rand(2, 300)
    valid = torch.rand(2, 300) > 0.1
    expected = nms(geometry, score, 0.1, valid=valid)
    assert 50 < expected.sum() < 400
    assert torch.equal(run_blockwise_nms(geometry, score, valid, 0.1, block_size=64), expected)


def test_starter_has_no_candidate_limit():
    assert load_model(STARTER_MODEL_PATH).heads["detection"].settings.max_candidates is None


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        ({"type": "center", "max_candidates": 4096}, None),
        ({"type": "center", "max_candidates": 64}, 64),
        ({"type": "center_groups", "max_candidates": 500, "max_boxes": None}, None),
        ({"type": "center_groups", "max_candidates": 500, "max_boxes": 83}, 500),
        ({"type": "anchor", "max_candidates": 4096, "max_boxes": 500}, 4096),
        ({"type": "query", "queries": 200, "centre_range": None}, None),
        ({"type": "query", "queries": 200, "centre_range": [-61, -61, -10, 61, 61, 10]}, 200),
    ],
)
def test_format_1_file_loses_default_limit_and_keeps_configured_limit(head, expected):
    upgraded = upgrade_stored_settings({"heads": {"detection": head}})
    assert upgraded["heads"]["detection"].get("max_candidates") == expected
