"""The ground of a scene in the world frame: roads as circular arcs, terrain, land cover and the BEV map."""

import math
from typing import NamedTuple

import numpy as np

from lidarpan.datasets.simulated.noise import sample_smooth_noise
from lidarpan_ops.jit import jit

VEHICLE, PEDESTRIAN, TWO_WHEELER, ROAD, SIDEWALK, TERRAIN, VEGETATION, BUILDING, FENCE, POLE = range(10)
LAWN, PAVING, PARKING_LOT, BUILT = range(4)
LAND_COVER_CELL_SIZE = 0.5
LAND_COVER_CELL_COUNT = 512
"""The cell size in meters and the side length in cells of the square land cover grid, centered on the origin."""


class Road(NamedTuple):
    """An arc through (x, y). Road coordinates are meters `along` the arc from that point, and `across` it to the
    left.
    """

    x: float
    y: float
    cos: float
    sin: float
    radius: float
    """Positive where the road bends left. A straight road has a very large one."""
    start: float
    """0 for a road that begins at (x, y), as at a T junction; else minus infinity."""
    half_width: float
    median: float
    """Half the width of the strip of grass down the middle."""
    lanes: float
    """The lane count in each direction."""
    lane_width: float
    marked: float
    left_verge: float
    right_verge: float
    left_walk: float
    right_walk: float
    first_crossing: float
    second_crossing: float

    def to_world_pose(self, along: float, across: float) -> tuple[float, float, float]:
        """Return the world x, y and road heading at the road coordinates `along` and `across`."""
        heading = math.atan2(self.sin, self.cos) + along / self.radius
        arc_radius = self.radius - across
        x = self.x - self.sin * self.radius + math.sin(heading) * arc_radius
        return x, self.y + self.cos * self.radius - math.cos(heading) * arc_radius, heading

    def get_margin_widths(self, side: int) -> tuple[float, float]:
        """Return the widths of the verge and the sidewalk on `side`: 1 for left, -1 for right."""
        return (self.left_verge, self.left_walk) if side > 0 else (self.right_verge, self.right_walk)


class TerrainParameters(NamedTuple):
    """Scene-wide parameters of the terrain's shape and of its surfaces' reflectance."""

    curb_height: float
    corner_radius: float
    """The radius of the curb at junctions."""
    slope_x: float
    slope_y: float
    undulation_amplitude: float
    bank_height: float
    """The height of banks and ditches, which begin `bank_start` from the curb."""
    bank_start: float
    phase: float
    grass_height: float
    asphalt_albedo: float
    paving_albedo: float
    grass_albedo: float
    paint_albedo: float


@jit(forceinline=True)
def find_nearest_road(roads: np.ndarray, corner_radius: float, x: float, y: float) -> tuple[float, int, float, float]:
    """Find which of `roads` is nearest to (`x`, `y`), with junction curbs rounded to `corner_radius`.

    Returns the signed curb distance (negative on the road), the road's index, the `across` coordinate on it, and the
    curb distance of the second nearest road.
    """
    nearest_distance = 1e3
    second_distance = 1e3
    nearest_index = 0
    nearest_across = 0.0
    for road_index in range(len(roads)):
        road = roads[road_index]
        longitudinal = (x - road.x) * road.cos + (y - road.y) * road.sin
        radial = road.radius - ((y - road.y) * road.cos - (x - road.x) * road.sin)
        across = road.radius - math.copysign(math.sqrt(longitudinal * longitudinal + radial * radial), road.radius)
        curb_distance = max(abs(across) - road.half_width, 4 * (road.start - longitudinal))
        if road.median > 0:
            curb_distance = max(curb_distance, road.median - abs(across))
        if curb_distance < nearest_distance:
            nearest_distance, second_distance, nearest_index, nearest_across = (
                curb_distance,
                nearest_distance,
                road_index,
                across,
            )
        elif curb_distance < second_distance:
            second_distance = curb_distance
    if second_distance < corner_radius and nearest_distance > 0 and abs(nearest_across) > roads[nearest_index].median:
        nearest_distance = corner_radius - math.sqrt(
            (corner_radius - nearest_distance) ** 2 + (corner_radius - second_distance) ** 2
        )
    return nearest_distance, nearest_index, nearest_across, second_distance


@jit()
def compute_smooth_height(terrain: TerrainParameters, x: float, y: float, curb_distance: float) -> float:
    """Return the height of `terrain` at (`x`, `y`), `curb_distance` from the curb, excluding the curb's step."""
    height = (
        terrain.slope_x * x
        + terrain.slope_y * y
        + terrain.undulation_amplitude * sample_smooth_noise(x / 45 + terrain.phase, y / 45)
    )
    if curb_distance < 0:
        return height + 0.02 * min(-curb_distance, 4.0)
    if curb_distance > terrain.bank_start:
        ramp = min((curb_distance - terrain.bank_start) / 7, 1.0)
        height += ramp * terrain.bank_height * (0.3 + sample_smooth_noise(x / 22, y / 22 + terrain.phase))
    return height


@jit()
def compute_ground_heights(roads: np.ndarray, terrain: TerrainParameters, positions: np.ndarray) -> np.ndarray:
    """Return the (N,) ground heights of `roads` and `terrain` at `positions`, whose first two columns are x and y."""
    ground_heights = np.empty(len(positions))
    for index in range(len(positions)):
        x = positions[index, 0]
        y = positions[index, 1]
        curb_distance = find_nearest_road(roads, terrain.corner_radius, x, y)[0]
        ground_heights[index] = compute_smooth_height(terrain, x, y, curb_distance) + terrain.curb_height * (
            curb_distance > 0
        )
    return ground_heights


@jit()
def _get_cell_index(coordinate: float) -> int:
    return min(max(int(coordinate / LAND_COVER_CELL_SIZE + LAND_COVER_CELL_COUNT / 2), 0), LAND_COVER_CELL_COUNT - 1)


@jit()
def try_reserve_footprint(
    roads: np.ndarray,
    corner_radius: float,
    land_cover: np.ndarray,
    pose: tuple[float, float, float],
    size: tuple[float, float],
    clearance: float,
    cover_type: int,
) -> bool:
    """Return whether a rectangle of `size` at `pose` (x, y, yaw) is free, and if so write `cover_type` to `land_cover`.

    It is free if it overlaps no building and is `clearance` meters from every curb of `roads`, whose junctions have
    `corner_radius`. `LAWN` is never written.
    """
    cos = math.cos(pose[2])
    sin = math.sin(pose[2])
    for is_write_pass in range(1 + (cover_type != LAWN)):
        spacing = 0.7 * LAND_COVER_CELL_SIZE if is_write_pass else 2.0
        steps_u = int(size[0] / spacing) + 1
        steps_v = int(size[1] / spacing) + 1
        for i in range(steps_u + 1):
            for j in range(steps_v + 1):
                u = (i / steps_u - 0.5) * size[0]
                v = (j / steps_v - 0.5) * size[1]
                x = pose[0] + u * cos - v * sin
                y = pose[1] + u * sin + v * cos
                row = _get_cell_index(y)
                column = _get_cell_index(x)
                if is_write_pass:
                    land_cover[row, column] = cover_type
                elif land_cover[row, column] == BUILT or find_nearest_road(roads, corner_radius, x, y)[0] < clearance:
                    return False
    return True


@jit(inline="always")
def classify_surface(
    roads: np.ndarray, corner_radius: float, land_cover: np.ndarray, x: float, y: float
) -> tuple[int, bool, bool, bool, bool]:
    """Classify the ground at (`x`, `y`) from `roads`, their `corner_radius` and `land_cover`.

    Returns the class, and whether the point is painted, on a divider, on a crossing and on a walkway.
    """
    curb_distance, index, across, second_curb_distance = find_nearest_road(roads, corner_radius, x, y)
    road = roads[index]
    if curb_distance > -0.02:
        verge_width, sidewalk_width = (
            (road.left_verge, road.left_walk) if across > 0 else (road.right_verge, road.right_walk)
        )
        if abs(across) <= road.median + 0.02:
            return TERRAIN, False, False, False, False
        if verge_width - 0.02 <= curb_distance < verge_width + sidewalk_width and sidewalk_width > 0:
            return SIDEWALK, False, False, False, True
        cover_type = land_cover[_get_cell_index(y), _get_cell_index(x)]
        return (
            ROAD if cover_type == PARKING_LOT else TERRAIN if cover_type == LAWN else SIDEWALK,
            False,
            False,
            False,
            False,
        )
    if second_curb_distance < 1:
        return ROAD, False, False, False, False
    longitudinal = (x - road.x) * road.cos + (y - road.y) * road.sin
    radial = road.radius - ((y - road.y) * road.cos - (x - road.x) * road.sin)
    along = road.radius * math.atan2(longitudinal / road.radius, radial / road.radius)
    if min(abs(along - road.first_crossing), abs(along - road.second_crossing)) < 1.8:
        return ROAD, across - np.floor(across) < 0.5, False, True, False
    if not road.marked:
        return ROAD, False, False, False, False
    lane = (abs(across) - road.median) / road.lane_width
    line = np.floor(lane + 0.5)
    line_distance = abs(lane - line) * road.lane_width
    between_lanes = line < road.lanes and (line > 0 or road.median == 0)
    is_solid = not between_lanes or (line == 0 and road.lanes > 1)
    is_painted = line_distance < 0.07 and line <= road.lanes and (is_solid or along / 9 - np.floor(along / 9) < 0.4)
    return ROAD, is_painted, between_lanes and line_distance < 0.3, False, False


@jit()
def rasterize_map(
    roads: np.ndarray, corner_radius: float, land_cover: np.ndarray, pose: np.ndarray, max_range: float, cell_count: int
) -> np.ndarray:
    """Rasterize `roads`, with `corner_radius` and `land_cover`, within `max_range` meters of `pose` (x, y, z, yaw).

    Returns (4, cell_count, cell_count) layers, indexed by y then x: drivable area, divider, crossing and walkway.
    """
    layers = np.zeros((4, cell_count, cell_count), np.int8)
    cos = math.cos(pose[3])
    sin = math.sin(pose[3])
    cell_size = 2 * max_range / cell_count
    for row in range(cell_count):
        for column in range(cell_count):
            u = (column + 0.5) * cell_size - max_range
            v = (row + 0.5) * cell_size - max_range
            x = pose[0] + u * cos - v * sin
            y = pose[1] + u * sin + v * cos
            label, _, divider, crossing, walkway = classify_surface(roads, corner_radius, land_cover, x, y)
            layers[0, row, column] = label == ROAD
            layers[1, row, column] = divider
            layers[2, row, column] = crossing
            layers[3, row, column] = walkway
    return layers
