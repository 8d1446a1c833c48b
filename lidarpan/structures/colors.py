"""Colors for classes, map layers and instances, as RGB from 0 to 1, chosen for a dark background."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import hsv_to_rgb, to_rgb

from lidarpan.structures.taxonomy import normalize_class_name

# The hues follow Cityscapes and SemanticKITTI: blue cars, red people, purple roads, green plants, yellow buildings.
_NAMES_BY_COLOR = {
    "#38b6ff": "car vehicle",
    "#5c6cff": "truck",
    "#9fe0ff": "van",
    "#19d3c5": "bus tram train",
    "#a9b0ff": "other_vehicle trailer",
    "#d6e05a": "construction_vehicle construction",
    "#ff3b4e": "pedestrian person",
    "#ff9c9c": "person_sitting",
    "#ff8f1f": "two_wheeler cyclist bicyclist rider",
    "#5cffd0": "bicycle",
    "#ffc08a": "motorcycle",
    "#ff4fc3": "motorcyclist",
    "#7f62b8": "road driveable_surface drivable_surface drivable_area ground",
    "#d58bc8": "sidewalk walkway walkable",
    "#6484ab": "parking carpark_area carpark",
    "#9c5670": "other_ground other_flat",
    "#a3bd6a": "terrain grass",
    "#3b9c55": "vegetation tree",
    "#9a6633": "trunk tree_trunk",
    "#dfbd62": "building manmade",
    "#c9785a": "fence barrier wall",
    "#f4f1de": "pole",
    "#ffee33": "traffic_sign sign ped_crossing crossing crosswalk",
    "#ff6a2b": "traffic_cone trafficcone construction_cone stop_line",
    "#b6ff3b": "traffic_light",
    "#ffffff": "divider lane_divider lane_marking lane_marker",
    "#aab3bd": "curb misc",
}
_COLOR_BY_NAME = {name: color for color, names in _NAMES_BY_COLOR.items() for name in names.split()}


def _get_conventional_color(name: str) -> str | None:
    """Return the hex color of `name`, or of its most specific dotted part, as in `human.pedestrian.adult`."""
    parts = normalize_class_name(name).split(".")
    return next((_COLOR_BY_NAME[part] for part in reversed(parts) if part in _COLOR_BY_NAME), None)


def generate_id_colors(ids: np.ndarray) -> np.ndarray:
    """Return (N, 3) bright colors for (N,) integer `ids`. Consecutive ids are far apart in hue."""
    ids = ids.astype(np.float64)
    hue = ids * 0.618034 % 1
    saturation = 0.9 - ids * 0.414214 % 0.5
    value = 1 - ids * 0.732051 % 0.25
    return hsv_to_rgb(np.stack([hue, saturation, value], axis=-1))


def assign_class_colors(names: Sequence[str]) -> np.ndarray:
    """Return (len(names), 3) distinct colors for `names`.

    A name gets its conventional color if that is unused, otherwise the candidate farthest from all assigned colors.
    """
    colors = np.zeros((len(names), 3))
    used_colors = set()
    unassigned_indices = []
    for index, name in enumerate(names):
        color = _get_conventional_color(name)
        if color is None or color in used_colors:
            unassigned_indices.append(index)
        else:
            colors[index] = to_rgb(color)
            used_colors.add(color)
    candidates = generate_id_colors(np.arange(256 + len(unassigned_indices)))
    distance = np.linalg.norm(candidates[:, None] - colors, axis=-1).min(axis=1, initial=2)
    for index in unassigned_indices:
        colors[index] = candidates[distance.argmax()]
        distance = np.minimum(distance, np.linalg.norm(candidates - colors[index], axis=-1))
    return colors
