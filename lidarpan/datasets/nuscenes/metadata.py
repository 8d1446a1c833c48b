"""nuScenes' categories, classes and official splits."""

from collections.abc import Collection

from lidarpan.datasets.base import Split

THINGS = (
    *("barrier", "bicycle", "bus", "car", "construction_vehicle"),
    *("motorcycle", "pedestrian", "traffic_cone", "trailer", "truck"),
)
STUFF = ("driveable_surface", "other_flat", "sidewalk", "terrain", "manmade", "vegetation")
"""With `THINGS` before them, these are the lidarseg challenge's classes 1 to 16."""

CATEGORIES: dict[str, str | None] = {
    "noise": None,
    "animal": None,
    "human.pedestrian.adult": "pedestrian",
    "human.pedestrian.child": "pedestrian",
    "human.pedestrian.construction_worker": "pedestrian",
    "human.pedestrian.personal_mobility": None,
    "human.pedestrian.police_officer": "pedestrian",
    "human.pedestrian.stroller": None,
    "human.pedestrian.wheelchair": None,
    "movable_object.barrier": "barrier",
    "movable_object.debris": None,
    "movable_object.pushable_pullable": None,
    "movable_object.trafficcone": "traffic_cone",
    "static_object.bicycle_rack": None,
    "vehicle.bicycle": "bicycle",
    "vehicle.bus.bendy": "bus",
    "vehicle.bus.rigid": "bus",
    "vehicle.car": "car",
    "vehicle.construction": "construction_vehicle",
    "vehicle.emergency.ambulance": None,
    "vehicle.emergency.police": None,
    "vehicle.motorcycle": "motorcycle",
    "vehicle.trailer": "trailer",
    "vehicle.truck": "truck",
    "flat.driveable_surface": "driveable_surface",
    "flat.other": "other_flat",
    "flat.sidewalk": "sidewalk",
    "flat.terrain": "terrain",
    "static.manmade": "manmade",
    "static.other": None,
    "static.vegetation": "vegetation",
    "vehicle.ego": None,
}
"""Each raw category, in the order of its standard index, with its class."""

_FULL_SPLITS: dict[Split, str] = {
    "train": (
        "1-2 4-11 19-34 41-76 120-135 138-139 149-152 154-155 157-168 170-185 187-188 190-196 199-200 202-204 206-214 "
        "218-220 222 224-264 283-306 315-318 321 323-324 328 347-386 388-403 405-408 410-459 461-465 467-469 471-472 "
        "474-480 499-502 504-515 517-518 525-539 541-546 566 568 570-578 580 582-600 639-679 681 683-689 695-698 "
        "700-701 703-719 726-728 730-731 733-741 744 746-747 749-752 757-765 767-769 786-787 789-792 803-806 808-813 "
        "815-817 819-822 847-856 858 860-866 868-873 875-878 880 882-903 945 947 949 952-953 955-961 975-984 988-992 "
        "994-1025 1044-1058 1074-1102 1104-1110"
    ),
    "val": (
        "3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 632-638 770-771 775 "
        "777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 1059-1073"
    ),
    "test": (
        "77-91 111-119 140 142-148 265-266 279-282 307-314 333-343 481-498 547-551 601-604 606-624 827-831 833-842 "
        "844-846 932-933 935-943 1026-1043"
    ),
}
_MINI_SPLITS: dict[Split, str] = {"train": "61 553 655 757 796 1077 1094 1100", "val": "103 916"}


def _expand_scene_ranges(ranges: str) -> list[str]:
    spans = [span.split("-") for span in ranges.split()]
    return [f"scene-{number:04}" for span in spans for number in range(int(span[0]), int(span[-1]) + 1)]


def get_official_splits(scenes: Collection[str]) -> dict[Split, list[str]]:
    """Return the official splits of the release that contains `scenes`. The ten-scene mini release has its own."""
    is_mini = set(scenes) == set(_expand_scene_ranges(" ".join(_MINI_SPLITS.values())))
    return {
        split: _expand_scene_ranges(ranges) for split, ranges in (_MINI_SPLITS if is_mini else _FULL_SPLITS).items()
    }
