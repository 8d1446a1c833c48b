"""Ties in the matching cost of TransFusion's head."""

import pytest
import torch

from lidarpan.models.heads import detection
from lidarpan.models.heads.query import QueryHead, QueryOutputs, QuerySettings
from lidarpan.structures.batch import Batch
from tests.models.test_detectors import BEV_SPECS, BUILD_CONTEXT, build_sample


@pytest.mark.parametrize("box_order", [[0, 1], [1, 0]])
def test_assign_targets_resolves_an_l1_tie_by_squared_distance(box_order):
    """Both queries have lower x and y than both boxes. The random logits and offsets change only the rounding."""
    torch.manual_seed(0)
    head = QueryHead(QuerySettings(queries=2, width=8), BUILD_CONTEXT, BEV_SPECS)
    cells = torch.tensor([[2 * 48 + 2, 2 * 48 + 14]])
    for _ in range(30):
        logits = torch.randn(1, 2, len(head.classes))
        code = 0.1 * torch.randn(1, 2, 8)
        queries = QueryOutputs(None, None, cells, None, logits, code, None)
        geometry = detection.decode_boxes(code, cells, head.bev_grid)[0] + torch.tensor([10.0, 8, 0, 0, 0, 0, 0])
        boxes = Batch.from_samples([build_sample(geometry[box_order].numpy(), [0, 0])]).boxes
        assert head.assign_targets(queries, boxes)[0].tolist() == box_order
