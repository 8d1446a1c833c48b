"""Metadata stored in an exported ONNX file, for preprocessing its input and postprocessing its outputs."""

import json
from collections.abc import Mapping
from typing import Any

from lidarpan.deploy.onnx_graph import is_ego_masked_in_graph
from lidarpan.inference.preprocessing import EGO_OVERLAP_THRESHOLD, MAX_MOUNT_HEIGHT, get_labeled_bounds
from lidarpan.inference.tta import MERGE_IOU_THRESHOLD
from lidarpan.models.heads.direction import copy_direction_layers
from lidarpan.models.heads.suppression import SuppressingHead
from lidarpan.models.network import Network
from lidarpan.models.outputs import BEV_MAP, BOXES, CENTER_OFFSETS, PROBABILITIES, THING_LOGITS
from lidarpan.models.postprocessing.panoptic import NEARBY_MARGINS, SURFACE_MARGIN

FORMAT_VERSION = 1
USAGE = (
    "Give 'points' as (N, 5 + K) float32: x, y, z in metres as 'sensor' describes, intensity, time lag in seconds, "
    "and the K 'point_features' of 'sensor'. "
    "A box is centre x, y, z, length, width, height, and yaw counter-clockwise from +x. If there is an 'nms' entry, "
    "boxes are candidates in descending score: drop those under 'min_score', run greedy NMS on their rotated "
    "footprints within each group, and keep each group's first 'max_boxes'. If there is a 'carrier' entry, then drop "
    "a box whose footprint shares more than 'share' of the smaller area with a rectangle of 'size' at the origin, "
    "if its top or bottom is within 'height' of the sensor or they lie on either side of it. "
    "If 'finds_ground', 'quarter_turns', 'refinement', 'direction_layers' or 'max_points' is set, there are "
    "further steps. "
    "lidarpan.deploy.runtime.model.ExportedModel performs all of them."
)
_ONNX_OUTPUT_NAMES = {
    PROBABILITIES.name: "all_probabilities",
    CENTER_OFFSETS.name: "to_centre",
    THING_LOGITS.name: "thing",
}


def _describe_quarter_turns(network: Network) -> dict[str, Any]:
    x_min, x_max, y_min, y_max = network.bev_grid.extent
    box_tasks = network.producers[BOXES.name].tasks if BOXES.name in network.producers else ()
    return {
        "center": [(x_min + x_max) / 2, (y_min + y_max) / 2],
        "iou": MERGE_IOU_THRESHOLD,
        "vote_direction": any(network.heads[task].votes_direction for task in box_tasks),
    }


def _describe_fusion(network: Network) -> dict[str, Any]:
    return network.spec.model.fusion.model_dump(exclude={"min_score"}) | {
        "box_labels": network.fusion.box_class.tolist(),
        "surface_margin": SURFACE_MARGIN,
        "nearby_margins": NEARBY_MARGINS,
    }


def build_metadata(
    network: Network, max_points: int | None = None, refinement: Mapping[str, Any] | None = None
) -> dict[str, str]:
    """Return the ONNX metadata properties of `network`. Each value is a JSON string.

    `max_points` is the input size of a static graph, and `refinement` describes the second stage's graph.
    """
    spec = network.spec
    taxonomy = network.spec.taxonomy
    entries: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "usage": USAGE,
        "class_names": taxonomy.classes,
        "thing_names": taxonomy.things,
        "box_names": taxonomy.box_classes,
        "grid": spec.grid.model_dump(),
        "sensor": spec.sensor.model_dump(),
        "min_score": spec.model.fusion.min_score,
        "fusion": _describe_fusion(network),
        "labeled_bounds": get_labeled_bounds(spec.grid),
        "output_kinds": {
            _ONNX_OUTPUT_NAMES.get(name, name): output.kind
            for name, (output, _) in network.producers.items()
            if output.kind not in ("boxes", "flag")
        },
        "finds_ground": spec.model.finds_ground,
        "quarter_turns": _describe_quarter_turns(network) if spec.model.quarter_turns else None,
        "refinement": refinement,
        "max_points": max_points,
    }
    if spec.model.masks_points:
        size = [2 * half_size for half_size in spec.sensor.ego_half_size]
        entries["carrier"] = {
            "size": size,
            "share": EGO_OVERLAP_THRESHOLD,
            "height": MAX_MOUNT_HEIGHT,
            "masked_in_graph": is_ego_masked_in_graph(spec),
        }
    for name, (_, tasks) in network.producers.items():
        head = network.heads[tasks[0]]
        if name == BOXES.name and isinstance(head, SuppressingHead):
            iou, groups, max_boxes = head.nms_config
            group_by_class = {class_name: index for index, group in enumerate(groups) for class_name in group}
            entries["nms"] = {
                "iou": iou,
                "groups": [group_by_class[class_name] for class_name in taxonomy.box_classes],
                "max_boxes": max_boxes,
            }
            if layers := copy_direction_layers(head):
                entries["direction_layers"] = [[array.tolist() for array in layer] for layer in layers]
        elif name == BEV_MAP.name:
            entries |= {"bev_names": taxonomy.map_layers, "bev_extent": head.bev_grid.extent}
    return {key: json.dumps(value) for key, value in entries.items()}
