"""Waymo's classes."""

from lidarpan.structures import Taxonomy

POINT_CLASSES = (
    *("undefined", "car", "truck", "bus", "other_vehicle", "motorcyclist", "bicyclist", "pedestrian", "sign"),
    *("traffic_light", "pole", "construction_cone", "bicycle", "motorcycle", "building", "vegetation", "tree_trunk"),
    *("curb", "road", "lane_marker", "other_ground", "walkable", "sidewalk"),
)
"""Indexed by the class id in the segmentation labels."""
BOX_TYPES = ("undefined", "vehicle", "pedestrian", "sign", "cyclist")
"""Indexed by the type id in the box labels."""

_THINGS = (*POINT_CLASSES[1:8], "bicycle", "motorcycle")
TAXONOMY = Taxonomy(
    things=_THINGS,
    stuff=tuple(name for name in POINT_CLASSES[1:] if name not in _THINGS),
    coarse={"vehicle": (*POINT_CLASSES[1:6], "motorcycle"), "cyclist": ("bicyclist",)},
    boxes=("vehicle", "pedestrian", "cyclist"),
)
NATIVE_CLASSES = {name: name if name in TAXONOMY.labels else None for name in (*POINT_CLASSES, *BOX_TYPES)}
"""The index of a point class in this mapping equals its id."""
