"""Class ids of the SemanticKITTI and LAS formats."""

from lidarpan.structures.taxonomy import normalize_class_name

SEMANTICKITTI_NAMES = {
    **{0: "unlabeled", 1: "outlier", 10: "car", 11: "bicycle", 13: "bus", 15: "motorcycle", 16: "on-rails"},
    **{18: "truck", 20: "other-vehicle", 30: "person", 31: "bicyclist", 32: "motorcyclist", 40: "road"},
    **{44: "parking", 48: "sidewalk", 49: "other-ground", 50: "building", 51: "fence", 52: "other-structure"},
    **{60: "lane-marking", 70: "vegetation", 71: "trunk", 72: "terrain", 80: "pole", 81: "traffic-sign"},
    99: "other-object",
}
"""Class names by raw id, as stored in a .label file."""

_SEMANTICKITTI_IDS = {name: raw for raw, name in SEMANTICKITTI_NAMES.items()} | {
    "vehicle": 10,
    "pedestrian": 30,
    "two-wheeler": 31,
    "cyclist": 31,
}
_ASPRS_CODES = {
    **dict.fromkeys(("ground", "terrain", "sidewalk", "other-ground", "other-flat"), 2),
    **dict.fromkeys(("vegetation", "trunk"), 5),
    "building": 6,
    **dict.fromkeys(("road", "parking", "lane-marking", "driveable-surface"), 11),
}


def _to_lookup_key(name: str) -> str:
    return normalize_class_name(name).replace("_", "-")


def get_semantickitti_id(name: str) -> int | None:
    """Return the raw SemanticKITTI id of the class `name`, or None if it has none."""
    return _SEMANTICKITTI_IDS.get(_to_lookup_key(name))


def get_asprs_code(name: str) -> int:
    """Return the standard LAS classification code of the class `name`; 1 is "unclassified"."""
    return _ASPRS_CODES.get(_to_lookup_key(name), 1)
