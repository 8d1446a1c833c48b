"""Renders BEVFusion's ground-truth maps with nuscenes-devkit: `nuscenes_map_official.py DATA POSES.npy MASKS.npy`."""

import math
import sys

import numpy as np
import shapely
from nuscenes.map_expansion.map_api import NuScenesMap

LAYERS = ["drivable_area", "ped_crossing", "walkway", "stop_line", "carpark_area", "road_divider", "lane_divider"]

# The devkit loops over a line's parts as Shapely 1 allowed.
shapely.MultiLineString.__iter__ = lambda lines: iter(lines.geoms)

city_map = NuScenesMap(sys.argv[1], "boston-seaport")
masks = []
for pose in np.load(sys.argv[2]):
    degrees = math.atan2(pose[1, 0], pose[0, 0]) / math.pi * 180
    layer_masks = city_map.get_map_mask((*pose[:2, 3], 100, 100), degrees, LAYERS, (200, 200))
    masks.append([*layer_masks[:5], layer_masks[5] | layer_masks[6]])
np.save(sys.argv[3], masks)
