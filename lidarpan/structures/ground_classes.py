"""The ground surface type of each class name."""

DRIVABLE, WALKWAY, OTHER_GROUND = range(3)
GROUND_TYPE_BY_CLASS = {
    **dict.fromkeys(["road", "parking", "lane_marking", "lane_marker"], DRIVABLE),
    **dict.fromkeys(["driveable_surface", "drivable_surface", "drivable_area"], DRIVABLE),
    **dict.fromkeys(["sidewalk", "walkway"], WALKWAY),
    **dict.fromkeys(["terrain", "other_ground", "other_flat", "curb", "walkable"], OTHER_GROUND),
}
"""Keys are names as returned by `normalize_class_name`."""
