"""TransFusion's NMS-free head: heatmap peaks initialize queries, which attend to each other and to the BEV map."""

from typing import Any, NamedTuple, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
from torch import Tensor, nn

from lidarpan.config import Settings
from lidarpan.models.heads import detection
from lidarpan.models.heads.center_targets import assign_heatmap_targets, compute_gaussian_focal_loss
from lidarpan.models.heads.detection import (
    CODE_WEIGHTS,
    CenterRange,
    CodeWeights,
    compute_focal_loss,
    gather_features,
    set_head_norm_eps,
)
from lidarpan.models.layers import build_conv_block, build_linear_block, flatten_bev
from lidarpan.models.outputs import BOXES, BOXES_TRUNCATED
from lidarpan.models.parts import (
    AxisLabels,
    BuildContext,
    Features,
    FeatureSpecs,
    Fraction,
    Head,
    Width,
    label_output_channels,
)
from lidarpan.models.precision import disable_autocast
from lidarpan.structures.batch import BoxBatch
from lidarpan.structures.taxonomy import normalize_class_name
from lidarpan_ops.assignment import assign
from lidarpan_ops.boxes import iou_3d

CONFIDENT_PEAK_SCORE = 0.3
"""In inference, every heatmap peak above this becomes a query. A box never scores higher than its peak."""
TIE_BREAK_WEIGHT = 1e-3
"""The weight of the squared distance in the matching cost, relative to the L1 distance.

If two queries lie on the same side of two boxes of one class in both x and y and overlap neither, both pairings have
the same L1 cost. Without this term, rounding would select one, and the box loss would depend on the hardware.
"""


class QuerySettings(Settings):
    queries: int = Field(200, ge=1, le=8192)
    """Queries in one self-attention group. Training uses one group; inference adds groups for confident peaks."""
    max_candidates: PositiveInt | None = None
    """An optional limit on the queries in inference, rounded down to whole groups, of which there is at least one."""
    width: Width = 128
    attention_heads: Width = 8
    feed_forward: Width = 256
    branch_width: Width = 64
    dropout: Fraction = 0.1
    crowded: tuple[str, ...] = ("pedestrian", "traffic_cone")
    """Classes, if present in the data, whose queries need not be 3×3 local maxima."""
    heat_weight: NonNegativeFloat = 1.0
    class_weight: NonNegativeFloat = 1.0
    box_weight: NonNegativeFloat = 0.25
    code_weights: CodeWeights = CODE_WEIGHTS
    costs: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (0.15, 0.25, 0.25)
    """Matching cost weights of the class, the distance as a fraction of the map size, and the IoU."""
    min_score: Fraction = 0.0
    centre_range: CenterRange | None = None
    """Boxes whose centers are outside this range are discarded."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.attention_heads:
            raise ValueError(f"'attention_heads' must divide 'width', which is {self.width}.")
        return self


def _build_mlp(in_channels: int, hidden_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        set_head_norm_eps(build_linear_block(in_channels, hidden_channels)), nn.Linear(hidden_channels, out_channels)
    )


def _shift_z_by_half_height(geometry: Tensor) -> Tensor:
    """Treat z as the box's bottom face, as OpenPCDet's matching does, so that converted models have the same losses."""
    return torch.cat([geometry[..., :2], geometry[..., 2:3] + geometry[..., 5:6] / 2, geometry[..., 3:]], -1)


def _embed_positions(layers: Any, xy: Tensor) -> Tensor:
    """Embed `xy`. The first of `layers` runs without autocast, as bfloat16 cannot resolve adjacent cells beyond 128."""
    with disable_autocast():
        hidden = layers[0](xy.to(layers[0].layer.weight.dtype))
    return layers[1](hidden)


class DecoderLayer(nn.Module):
    """Position embeddings are added to the attention queries, keys and values, but not to the residual path."""

    def __init__(self, settings: QuerySettings) -> None:
        super().__init__()
        width = settings.width
        dropout = settings.dropout
        self.query_position = _build_mlp(2, width, width)
        self.map_position = _build_mlp(2, width, width)
        self.among, self.across = (
            nn.MultiheadAttention(width, settings.attention_heads, dropout, batch_first=True) for _ in range(2)
        )
        hidden = nn.Linear(width, settings.feed_forward), nn.ReLU(), nn.Dropout(dropout)
        self.feed_forward = nn.Sequential(*hidden, nn.Linear(settings.feed_forward, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, query_xy: Tensor, cell_features: Tensor, cell_xy: Tensor) -> Tensor:
        """Update (B, G × Q, C) queries `x` from (B, N, C) `cell_features` at (N, 2) `cell_xy`.

        `query_xy` is (B, G, Q, 2). Self-attention stays within each of the G groups of Q queries.
        """
        position_embedding = _embed_positions(self.query_position, query_xy.flatten(0, 2)).view_as(x)
        groups = (x + position_embedding).reshape(-1, query_xy.shape[2], x.shape[2])
        cell_features = cell_features + _embed_positions(self.map_position, cell_xy)
        x = self.norms[0](x + self.dropout(self.among(groups, groups, groups, need_weights=False)[0].reshape(x.shape)))
        x = self.norms[1](
            x + self.dropout(self.across(x + position_embedding, cell_features, cell_features, need_weights=False)[0])
        )
        return self.norms[2](x + self.dropout(self.feed_forward(x)))


class QueryOutputs(NamedTuple):
    heatmap_logits: Tensor
    """(B, cells, classes) logits."""
    peak_scores: Tensor
    """(B, Q) heatmap score of each query, descending. The next two fields are its flat cell index and its class."""
    cell_indices: Tensor
    label: Tensor
    logits: Tensor
    """(B, Q, classes)."""
    code: Tensor
    """(B, Q, 8 or 10)."""
    is_truncated: Tensor
    """Whether a sample has more confident peaks than `max_candidates` allows."""


class QueryHead(Head):
    settings_class = QuerySettings
    required_labels = frozenset({"boxes"})
    required_features = frozenset({"bev"})
    outputs = (BOXES, BOXES_TRUNCATED)
    padding_safe = True
    heat: Any
    classify: Any
    crowded: Tensor
    code_weights: Tensor

    def __init__(self, settings: QuerySettings, build_context: BuildContext, input_specs: FeatureSpecs) -> None:
        super().__init__(settings, build_context, input_specs)
        self.classes = build_context.taxonomy.box_classes
        width = settings.width
        self.shared = nn.Conv2d(input_specs["bev"].channels, width, 3, padding=1)
        heatmap_conv = nn.Conv2d(width, len(self.classes), 3, padding=1)
        self.heat = nn.Sequential(set_head_norm_eps(build_conv_block(width, width)), heatmap_conv)
        self.embed_class = nn.Embedding(len(self.classes), width)
        self.decoder = DecoderLayer(settings)
        self.classify = _build_mlp(width, settings.branch_width, len(self.classes))
        branch_channels = detection.get_branch_channels(build_context.label_types)
        self.box = nn.ModuleDict(
            {name: _build_mlp(width, settings.branch_width, branch_channels[name]) for name in branch_channels}
        )
        for output_layer in (self.heat[1], self.classify[1]):
            output_layer.bias.data.fill_(detection.compute_logit(0.02))
        crowded = [normalize_class_name(name) in map(normalize_class_name, settings.crowded) for name in self.classes]
        self.register_buffer("crowded", torch.tensor(crowded)[:, None, None], persistent=False)
        self.register_buffer("code_weights", torch.tensor(settings.code_weights), persistent=False)

    def get_class_axis_labels(self) -> dict[str, AxisLabels]:
        outputs = label_output_channels("heat.1", self.classes) | label_output_channels("classify.1", self.classes)
        return {**outputs, "embed_class.weight": AxisLabels(self.classes)}

    def _select_peaks(self, peaks: Tensor, features: Features) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (B, groups, Q) scores and indices of the top (B, N) `peaks`, and whether confident ones remain."""
        group_size = min(self.settings.queries, peaks.shape[1])
        max_group_count = max(min(self.settings.max_candidates or peaks.shape[1], peaks.shape[1]) // group_size, 1)
        confident_count = (peaks > CONFIDENT_PEAK_SCORE).sum(1).max()
        required_group_count = ((confident_count + group_size - 1) // group_size).clamp(1, max_group_count)
        if self.training or max_group_count == 1:
            group_count = 1
        elif detection.has_dynamic_sizes(features):
            group_count = detection.read_export_size(required_group_count, max_group_count)
        else:
            buffer_size = features.get_buffer_size(required_group_count * group_size, group_size)
            group_count = min(buffer_size // group_size, max_group_count)
        scores, indices = (
            values.unflatten(1, (group_count, group_size)) for values in peaks.topk(group_count * group_size)
        )
        return scores, indices, confident_count > max_group_count * group_size

    def forward(self, features: Features) -> QueryOutputs:
        bev_grid = self.bev_grid
        class_count = len(self.classes)
        shared_features = self.shared(features.bev)
        logits = self.heat(shared_features).float()
        heatmaps = logits.detach().sigmoid()
        # The padding value exceeds every score, so that no border cell is a peak.
        local_maxima = nn.functional.max_pool2d(nn.functional.pad(heatmaps, (1, 1, 1, 1), value=2), 3, stride=1)
        peaks = flatten_bev(heatmaps * ((heatmaps == local_maxima) | self.crowded)).flatten(1)
        peak_scores, index, is_truncated = self._select_peaks(peaks, features)
        cell_indices = index // class_count
        label = index % class_count
        cell_features = flatten_bev(shared_features)
        cell_xy = bev_grid.unravel_indices(torch.arange(bev_grid.cell_count, device=cell_indices.device)) + 0.5
        queries = gather_features(cell_features, cell_indices.flatten(1)) + self.embed_class(label.flatten(1))
        x = self.decoder(queries, cell_xy[cell_indices], cell_features, cell_xy).flatten(0, 1)
        code = torch.cat([branch(x) for branch in self.box.values()], 1)
        class_logits, code = (values.float().unflatten(0, queries.shape[:2]) for values in (self.classify(x), code))
        peak_scores, cell_indices, label = (values.flatten(1) for values in (peak_scores, cell_indices, label))
        return QueryOutputs(flatten_bev(logits), peak_scores, cell_indices, label, class_logits, code, is_truncated)

    @torch.no_grad()
    def assign_targets(self, queries: QueryOutputs, boxes: BoxBatch) -> Tensor:
        """Match `queries` one-to-one to `boxes` at minimum cost. Returns each query's (B, Q) box index, or -1."""
        bev_grid = self.bev_grid
        (class_weight, distance_weight, iou_weight) = self.settings.costs
        geometry = detection.decode_boxes(queries.code, queries.cell_indices, bev_grid)
        label = boxes.label.clamp(min=0)
        class_cost = compute_focal_loss(queries.logits, True) - compute_focal_loss(queries.logits, False)
        predicted_xy = bev_grid.to_cells(geometry)
        gt_xy = bev_grid.to_cells(boxes.geometry)
        offsets = [
            (predicted_xy[:, :, None, axis] - gt_xy[:, None, :, axis]).abs() / bev_grid.shape[axis] for axis in range(2)
        ]
        distance = sum(offset + TIE_BREAK_WEIGHT * offset.square() for offset in offsets)
        cost = (
            class_weight * class_cost.gather(2, label[:, None].expand(-1, class_cost.shape[1], -1))
            + distance_weight * distance
        )
        cost = cost - iou_weight * iou_3d(_shift_z_by_half_height(geometry), _shift_z_by_half_height(boxes.geometry))
        return assign(cost.mT, boxes.valid & (boxes.label >= 0) & (bev_grid.ravel_coordinates(gt_xy) >= 0))

    def loss(self, outputs: QueryOutputs, features: Features) -> dict[str, Tensor]:
        settings = self.settings
        boxes = features.batch.boxes
        class_count = len(self.classes)
        assert boxes is not None
        target, negative_mask = assign_heatmap_targets(features.batch, self.bev_grid, class_count)
        heatmap_loss = compute_gaussian_focal_loss(
            detection.clamp_heatmap_logits(outputs.heatmap_logits), target, negative_mask
        ).sum() / (target == 1).sum().clamp(min=1)
        assignment = self.assign_targets(outputs, boxes)
        matched_mask = assignment >= 0
        box_indices = assignment.clamp(min=0)
        class_targets = boxes.label.gather(1, box_indices).where(matched_mask, -1)[..., None] == torch.arange(
            class_count, device=box_indices.device
        )
        class_loss = compute_focal_loss(outputs.logits, class_targets) * (
            matched_mask[..., None] | gather_features(negative_mask, outputs.cell_indices)
        )
        box_loss = detection.compute_box_code_loss(
            outputs.code, boxes, box_indices, outputs.cell_indices, self.bev_grid, self.code_weights
        )
        matched_count = matched_mask.sum().clamp(min=1)
        return {
            "heat": settings.heat_weight * heatmap_loss,
            "class": settings.class_weight * class_loss.sum() / matched_count,
            "box": settings.box_weight * box_loss.where(matched_mask, 0).sum() / matched_count,
        }

    def decode(self, outputs: QueryOutputs, features: Features) -> dict[str, Any]:
        geometry = detection.decode_boxes(outputs.code, outputs.cell_indices, self.bev_grid)
        score = outputs.logits.gather(2, outputs.label[..., None])[..., 0].sigmoid() * outputs.peak_scores
        keep_mask = score > self.settings.min_score
        keep_mask &= detection.is_center_in_range(geometry, self.settings.centre_range)
        # After the first group only confident peaks count, so that the size of the buffer changes no result.
        is_in_first_group = torch.arange(score.shape[1], device=score.device) < self.settings.queries
        keep_mask &= is_in_first_group | (outputs.peak_scores > CONFIDENT_PEAK_SCORE)
        boxes = detection.sort_boxes_by_score(geometry, outputs.label, score, keep_mask, outputs.code[..., 8:])
        return {BOXES.name: boxes, BOXES_TRUNCATED.name: outputs.is_truncated}
