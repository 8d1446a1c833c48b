"""Part combinations that no shipped config uses either work or raise an error that gives the reason."""

import re
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import pytest
import torch

from lidarpan import InputError
from lidarpan.models import camera_parts, parts
from lidarpan.models.network import Network
from lidarpan.models.postprocessing.panoptic import FusionSettings
from lidarpan.models.registry import BUILT_IN
from lidarpan.models.spec import resolve_part_class
from lidarpan.structures import Grid
from lidarpan.training.settings import RunSettings
from tests.support import builders

ODD_GRID = {"low": (-14, -10, -3), "high": (15.6, 8.4, 2.6), "voxel": (0.8, 0.8, 0.8)}
"""37 × 23 × 7 cells."""
STAGE_SETTINGS = {"widths": [4, 4, 4], "blocks": [0, 1, 0]}
ATTENTION_SETTINGS = {"widths": [4, 32, 4], "blocks": [0, 0, 0], "attention_stages": [1]}
LEVEL_SETTINGS = {"widths": [4, 4], "depths": [1, 2]}
SMALL_PART_SETTINGS = {
    "point_mlp": {"width": 4},
    "voxel_mean": {"headroom": 1},
    "vfe": {"widths": [4, 4]},
    "pillar": {"widths": [4]},
    "sparse_unet": STAGE_SETTINGS | {"decoder_widths": [4, 4, 4], "down_kernel": 2},
    "sparse_encoder": STAGE_SETTINGS | {"out_width": 4},
    "lateral_unet": STAGE_SETTINGS | {"out_width": 4},
    "residual_unet": STAGE_SETTINGS | {"decoder_widths": [4, 4], "decoder_blocks": 1},
    "sphere_unet": ATTENTION_SETTINGS | {"decoder_widths": [4, 4], "decoder_blocks": 1},
    "sphere_encoder": ATTENTION_SETTINGS | {"out_width": 4},
    "pillar_pooling": {"width": 4, "decoder_widths": [4]},
    "dense_middle": {"width": 4},
    "global_context": LEVEL_SETTINGS | {"up_width": 4},
    "cross_space": LEVEL_SETTINGS | {"up_width": 4, "blocks": 1, "heads": 1, "head_width": 4, "samples": 1},
    **dict.fromkeys(
        ["bev_pyramid", "conv_mlp", "pillar_context", "residual_pyramid"], LEVEL_SETTINGS | {"up_widths": [4, 4]}
    ),
    "cross_task": {"layers": 1, "heads": 1, "head_width": 4, "centres": 8},
    "range_panoptic": {"image": [8, 32], "widths": [4, 4], "retrieved_cells": [2], "retrieved_width": 4},
    "center": {"width": 4, "min_heat": 0, "max_candidates": 16},
    "center_groups": {"width": 4, "min_score": 0, "max_candidates": 16},
    "anchor": {"min_score": 0, "max_candidates": 16},
    "query": {"queries": 16, "width": 8, "attention_heads": 1},
    "bev_semantic": {"width": 4},
    "box_refinement": {"width": 4},
}
BACKBONES_WITHOUT_DECODER = ("dense_middle", "none")
BOX_HEADS = ("center", "center_groups", "anchor", "query")


def build_network(grid=None, **choice):
    """Build a network on `grid`. `choice` gives the type of each part, and of each head by task name."""
    default_types = {"encoder": "point_mlp", "backbone": "sparse_unet", "neck": "global_context"}
    default_types |= {"detection": "center", "semantic": "point_semantic"}
    part_configs = {
        key: {"type": name, **SMALL_PART_SETTINGS.get(name, {})}
        for key, name in (default_types | choice).items()
        if name
    }
    model = {key: part_configs.pop(key, None) for key in ("encoder", "backbone", "neck", "exchange", "refinement")}
    model |= {"heads": part_configs, "fusion": {"min_score": 0}}
    settings = RunSettings.parse({"model": model, "data": {"grid": grid or {}}}, "test")
    torch.manual_seed(0)
    return Network(settings.build_model_spec(replace(builders.get_dataset().info, grid=Grid(**ODD_GRID))))


def check_gradients_and_panoptic_output(network):
    batch = builders.build_batch()
    losses = network.compute_batch_losses(batch, network.build_voxel_indices(batch))
    sum(term for terms in losses.values() for term in terms.values()).backward()
    assert [
        name
        for name, parameter in network.named_parameters()
        if parameter.grad is None or not parameter.grad.isfinite().all()
    ] == []
    with torch.no_grad():
        decoded = network.eval()(batch)
    assert decoded.boxes.valid.any(1).all() and decoded.boxes.geometry[decoded.boxes.valid].isfinite().all()
    assert decoded.semantic.shape == decoded.instance.shape == batch.batch_index.shape and (decoded.semantic >= 0).all()


@pytest.mark.parametrize(
    ("backbone", "encoder", "head"),
    list(zip(BUILT_IN["Backbone"], cycle(["point_mlp", "voxel_mean", "vfe"]), cycle(BOX_HEADS))),
)
def test_every_backbone_works_with_context_pooling_on_odd_grid(backbone, encoder, head):
    semantic = "bev_semantic" if backbone in BACKBONES_WITHOUT_DECODER else "point_semantic"
    network = build_network(ODD_GRID, encoder=encoder, backbone=backbone, detection=head, semantic=semantic)
    assert network.build_context.grid.shape == (37, 23, 7)
    check_gradients_and_panoptic_output(network)


@pytest.mark.parametrize(("head", "exchange"), list(zip(BOX_HEADS, cycle(BUILT_IN["Exchange"]))))
def test_every_box_head_works_with_exchange_and_panoptic_fusion(head, exchange):
    heads = {"detection": head, "semantic": "class_query" if exchange == "cross_task" else "point_semantic"}
    network = build_network(exchange=exchange, **heads, instance="center_offset", refinement="box_refinement")
    check_gradients_and_panoptic_output(network)


@pytest.mark.parametrize("neck", BUILT_IN["Neck"])
def test_neck_accepts_odd_grid_or_reports_nearest_valid_grid(neck):
    if neck in ("global_context", "cross_space"):
        network = build_network(ODD_GRID, neck=neck, encoder="pillar")
    else:
        with pytest.raises(InputError, match=r"37 × 23 cells, .* stride of 8 .* nearest that works has 40 × 24"):
            build_network(ODD_GRID, neck=neck)
        network = build_network(neck=neck)
        assert network.build_context.grid.shape == (40, 24, 7)
    check_gradients_and_panoptic_output(network)


@pytest.mark.parametrize(
    ("choice", "reason"),
    [
        ({"neck": None}, "'detection' requires the BEV map, but model.neck is null"),
        ({"neck": None, "detection": None, "exchange": "cross_task"}, "the exchange requires the BEV map"),
        *(({"backbone": name}, f"'{name}' has no decoder") for name in BACKBONES_WITHOUT_DECODER),
        ({"semantic": "class_query"}, "'class_queries'.* Set model.exchange.type to cross_task"),
        (
            {"semantic": "class_query", "exchange": "range_panoptic"},
            "'class_queries'.* Set model.exchange.type to cross_task",
        ),
        ({"backbone": "none", "exchange": "range_panoptic"}, "reads 2 stages of the backbone, which has 1"),
        ({"backbone": "pillar_pooling", "encoder": "pillar"}, "one voxel in each pillar"),
        ({"detection": None, "semantic": "bev_map", "exchange": "cross_task"}, "needs a head that learns boxes"),
        ({"neck": "sparse_unet"}, "'sparse_unet' is not a built-in neck"),
        ({"training": "bev_map"}, "the name 'training' is reserved"),
    ],
)
def test_invalid_combination_raises_error_with_reason(choice, reason):
    with pytest.raises(InputError, match=reason):
        build_network(**choice)


def test_exchange_has_no_heatmap_loss_without_box_head():
    network = build_network(exchange="cross_task", detection=None, semantic="class_query")
    batch = builders.build_batch()
    assert "heat" not in network.compute_batch_losses(batch, network.build_voxel_indices(batch))["exchange"]


def test_manual_lists_exactly_the_registered_parts_and_settings():
    rows = [line.split("|") for line in (Path(__file__).parents[2] / "docs/parts.md").read_text().splitlines()]
    actual = {word for row in rows if len(row) > 4 for word in re.findall(r"`(\w+)`", row[1] + row[2])}
    expected = {"type", "fusion", *FusionSettings.model_fields}
    for base_class_name, names in BUILT_IN.items():
        for name in names:
            base_class = (vars(parts) | vars(camera_parts))[base_class_name]
            expected |= {name, *resolve_part_class({"type": name}, base_class).settings_class.model_fields}
    assert actual == expected
