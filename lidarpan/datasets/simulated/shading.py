"""Colors of a scene, and the shading of ray hits for cameras. Colors are RGB from 0 to 255."""

import math
from typing import NamedTuple

import numpy as np

from lidarpan.datasets.simulated import ground
from lidarpan.datasets.simulated.ground import ROAD, SIDEWALK, VEHICLE, TerrainParameters, classify_surface
from lidarpan.datasets.simulated.noise import sample_smooth_noise
from lidarpan.datasets.simulated.raycast import GROUND_HIT, LEAVES, MATTE, MAX_RANGE, NO_HIT, Primitive, is_window
from lidarpan.structures import IGNORE
from lidarpan_ops.jit import jit

Color = tuple[float, float, float]

TAXI_COLOR = (255, 200, 20)
_PAINTS = [(230, 230, 230), (150, 155, 160), (45, 45, 50), (170, 35, 35), (35, 70, 160), (40, 100, 110)]
_PALETTES = {
    ground.VEHICLE: _PAINTS,
    ground.PEDESTRIAN: [*_PAINTS, (130, 70, 140), (200, 120, 130)],
    ground.TWO_WHEELER: _PAINTS,
    ground.VEGETATION: [(50, 105, 45), (75, 125, 50), (40, 85, 55)],
    ground.BUILDING: [(205, 195, 180), (165, 100, 80), (180, 180, 185), (225, 220, 210)],
    ground.FENCE: [(130, 100, 75), (160, 160, 160), (80, 85, 85)],
    ground.POLE: [(140, 145, 150), (70, 75, 80)],
    IGNORE: [(60, 90, 70), (120, 120, 125)],
}
_ASPHALT = (85.0, 85.0, 90.0)
_ROAD_PAINT = (225.0, 225.0, 220.0)
_PAVING = (160.0, 155.0, 150.0)
_GRASS = (95.0, 135.0, 70.0)
_GLASS = (35.0, 50.0, 65.0)
_TIRE = (25.0, 25.0, 25.0)
_BARK = (90.0, 70.0, 50.0)
_HORIZON = (200.0, 215.0, 230.0)
_ZENITH = (105.0, 155.0, 225.0)
_AMBIENT_FRACTION = 0.6


class Appearance(NamedTuple):
    """What cameras see of a scene and the LiDAR does not."""

    body_colors: np.ndarray
    """(B, 3) float64."""
    sun_azimuth: float
    """In radians, in the world frame."""
    sun_elevation: float
    exposure: float


def sample_appearance(rng: np.random.Generator, body_labels: np.ndarray, is_taxi: np.ndarray) -> Appearance:
    """Draw from `rng` the lighting, and a color for each of (B,) `body_labels`: yellow where (B,) `is_taxi`."""
    colors = np.zeros((len(body_labels), 3))
    for label, palette in _PALETTES.items():
        mask = body_labels == label
        colors[mask] = rng.choice(palette, np.count_nonzero(mask))
    colors[is_taxi] = TAXI_COLOR
    colors += rng.uniform(-12, 12, colors.shape)
    return Appearance(colors, rng.uniform(0, math.tau), rng.uniform(0.3, 1.2), rng.uniform(0.85, 1.15))


@jit()
def _blend_colors(start: Color, end: Color, fraction: float) -> Color:
    return (
        start[0] + fraction * (end[0] - start[0]),
        start[1] + fraction * (end[1] - start[1]),
        start[2] + fraction * (end[2] - start[2]),
    )


@jit()
def _compute_normal(primitive: Primitive, x: float, y: float, z: float) -> tuple[float, float, float]:
    """Return the outward normal in the body frame, not normalized, at the surface point (x, y, z), each within ±1."""
    x_face = abs(x) + primitive.taper_x * (z + 1) / 2
    y_face = abs(y) + primitive.taper_y * (z + 1) / 2
    quadric = primitive.round_x * x * x + primitive.round_y * y * y + primitive.round_z * z * z
    # The point lies on the bounding surface whose function is largest.
    largest = max(x_face, y_face, abs(z), quadric)
    if largest == quadric:
        gradient = (primitive.round_x * x, primitive.round_y * y, primitive.round_z * z)
    elif largest == x_face:
        gradient = (math.copysign(1.0, x), 0.0, primitive.taper_x / 2)
    elif largest == y_face:
        gradient = (0.0, math.copysign(1.0, y), primitive.taper_y / 2)
    else:
        gradient = (0.0, 0.0, z)
    normal_x = gradient[0] / primitive.half_x
    return normal_x, gradient[1] / primitive.half_y, gradient[2] / primitive.half_z - primitive.shear * normal_x


@jit()
def _shade_primitive(
    primitive: Primitive, color: Color, position: tuple[float, float, float], sun: tuple[float, float, float]
) -> tuple[Color, float]:
    """Return the color and brightness of `primitive`, on a body of `color`, at `position` under the direction `sun`.

    `position` is in meters; both it and `sun` are in the body frame.
    """
    height = position[2] - primitive.z
    x = (position[0] - primitive.x - primitive.shear * height) / primitive.half_x
    y = (position[1] - primitive.y) / primitive.half_y
    z = height / primitive.half_z
    normal = _compute_normal(primitive, x, y, z)
    length = math.sqrt(normal[0] ** 2 + normal[1] ** 2 + normal[2] ** 2) + 1e-9
    incidence = (normal[0] * sun[0] + normal[1] * sun[1] + normal[2] * sun[2]) / length
    brightness = _AMBIENT_FRACTION + (1 - _AMBIENT_FRACTION) * max(incidence, 0.0)
    if primitive.material == LEAVES:
        brightness *= 1 + 0.3 * sample_smooth_noise(4 * (position[0] + position[2]), 4 * (position[1] - position[2]))
    elif is_window(primitive, x, y, z):
        color = _GLASS
    elif primitive.label == VEHICLE and primitive.round_x == 1 and primitive.round_y == 0:
        color = _TIRE
    elif primitive.label == ground.VEGETATION and primitive.material == MATTE:
        color = _BARK
    return color, brightness


@jit()
def shade_hits(
    roads: np.ndarray,
    terrain: TerrainParameters,
    land_cover: np.ndarray,
    primitives: np.ndarray,
    body_indices: np.ndarray,
    body_poses: np.ndarray,
    pose: np.ndarray,
    appearance: Appearance,
    slopes: np.ndarray,
    ranges: np.ndarray,
    hits: np.ndarray,
) -> np.ndarray:
    """Return the (columns, rows, 3) uint8 colors of the rays with (columns, rows) `ranges` and `hits`.

    `roads`, `terrain` and `land_cover` describe the ground, and `primitives`, `body_indices` and `body_poses` the
    objects, as in `intersect_primitives`. `pose` is the viewpoint in the world frame, and `slopes` are the rows'
    elevation tangents. `appearance` gives the colors and lighting.
    """
    column_count, row_count = ranges.shape
    panorama = np.empty((column_count, row_count, 3), np.uint8)
    sun_z = math.sin(appearance.sun_elevation)
    sun_xy = math.cos(appearance.sun_elevation)
    sun_cos = sun_xy * math.cos(appearance.sun_azimuth - pose[3])
    sun_sin = sun_xy * math.sin(appearance.sun_azimuth - pose[3])
    body_cosines = np.cos(body_poses[:, 3])
    body_sines = np.sin(body_poses[:, 3])
    for column in range(column_count):
        azimuth = 2 * math.pi * column / column_count
        ray_x = math.cos(azimuth)
        ray_y = math.sin(azimuth)
        world_ray_x = math.cos(azimuth + pose[3])
        world_ray_y = math.sin(azimuth + pose[3])
        for row in range(row_count):
            hit = hits[column, row]
            hit_range = ranges[column, row]
            haze = min(hit_range / MAX_RANGE, 1.0) ** 3
            if hit == NO_HIT:
                color = _blend_colors(_HORIZON, _ZENITH, min(max(2 * slopes[row], 0.0), 1.0))
                brightness = 1.0
                haze = 0.0
            elif hit == GROUND_HIT:
                x = pose[0] + hit_range * world_ray_x
                y = pose[1] + hit_range * world_ray_y
                label, is_painted, _, _, _ = classify_surface(roads, terrain.corner_radius, land_cover, x, y)
                surface_color = _ASPHALT if label == ROAD else _PAVING if label == SIDEWALK else _GRASS
                color = _ROAD_PAINT if is_painted else surface_color
                brightness = _AMBIENT_FRACTION + (1 - _AMBIENT_FRACTION) * sun_z + 0.06 * sample_smooth_noise(x, y)
            else:
                body = body_indices[hit]
                cos = body_cosines[body]
                sin = body_sines[body]
                x = hit_range * ray_x - body_poses[body, 0]
                y = hit_range * ray_y - body_poses[body, 1]
                colors = appearance.body_colors
                color, brightness = _shade_primitive(
                    primitives[hit],
                    (colors[body, 0], colors[body, 1], colors[body, 2]),
                    (x * cos + y * sin, y * cos - x * sin, hit_range * slopes[row] - body_poses[body, 2]),
                    (sun_cos * cos + sun_sin * sin, sun_sin * cos - sun_cos * sin, sun_z),
                )
            color = _blend_colors((brightness * color[0], brightness * color[1], brightness * color[2]), _HORIZON, haze)
            panorama[column, row, 0] = min(max(appearance.exposure * color[0], 0.0), 255.0)
            panorama[column, row, 1] = min(max(appearance.exposure * color[1], 0.0), 255.0)
            panorama[column, row, 2] = min(max(appearance.exposure * color[2], 0.0), 255.0)
    return panorama
