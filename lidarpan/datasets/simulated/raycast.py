"""Ray casting.

Rays are parameterized by horizontal range, so all beams of a column share one ground track. Each column traverses the
ground profile once, and a primitive is tested only against the rays that intersect its bounds.
"""

import math
from typing import NamedTuple

import numpy as np

from lidarpan.datasets.simulated.ground import (
    ROAD,
    SIDEWALK,
    TERRAIN,
    TerrainParameters,
    classify_surface,
    compute_smooth_height,
    find_nearest_road,
)
from lidarpan.datasets.simulated.lidar import Lidar
from lidarpan.datasets.simulated.noise import hash_to_uniforms, sample_smooth_noise
from lidarpan_ops.jit import jit

MIN_RANGE = 1.45
MAX_RANGE = 80.0
MATTE, GLOSS, CABIN, FACADE, LEAVES, MESH = range(6)
GROUND_HIT = -1
NO_HIT = -2


class Primitive(NamedTuple):
    """A convex solid in its body's frame: a box with optional shear and taper, intersected with an ellipsoid or
    cylinder.
    """

    x: float
    y: float
    z: float
    half_x: float
    half_y: float
    half_z: float
    label: float
    albedo: float
    """The intensity at close range. Values below 0 increase the ray dropout."""
    material: float = MATTE
    density: float = 0.0
    """Hits per meter for LEAVES, the fraction of rays stopped for MESH, or the window spacing for FACADE."""
    round_x: float = 0.0
    round_y: float = 0.0
    round_z: float = 0.0
    """With the box scaled to ±1, the solid is where the squared coordinates, weighted by these, sum to at most 1."""
    taper_x: float = 0.0
    taper_y: float = 0.0
    """The fraction by which the top is smaller than the bottom."""
    shear: float = 0.0
    """The x displacement per meter of height."""


@jit()
def intersect_ground(
    roads: np.ndarray,
    terrain: TerrainParameters,
    pose: np.ndarray,
    slopes: np.ndarray,
    ranges: np.ndarray,
    hits: np.ndarray,
) -> None:
    """Intersect beams of `slopes` with the ground of `roads` and `terrain`, filling (columns, beams) `ranges` and
    `hits`.

    `pose` is the sensor's x, y, z and yaw in the world frame.
    """
    column_count, beam_count = ranges.shape
    for column in range(column_count):
        azimuth = pose[3] + 2 * math.pi * column / column_count
        cos = math.cos(azimuth)
        sin = math.sin(azimuth)
        beam = 0
        near = 0.0
        near_z = 0.0
        near_curb_distance = 0.0
        far = MIN_RANGE
        while near < MAX_RANGE and beam < beam_count:
            x = pose[0] + far * cos
            y = pose[1] + far * sin
            far_curb_distance = find_nearest_road(roads, terrain.corner_radius, x, y)[0]
            far_z = compute_smooth_height(terrain, x, y, far_curb_distance) - pose[2]
            near_step = terrain.curb_height * (near_curb_distance > 0)
            far_step = terrain.curb_height * (far_curb_distance > 0)
            curb_range = (
                near
                if near_step == far_step
                else near + (far - near) * near_curb_distance / (near_curb_distance - far_curb_distance)
            )
            gradient = (far_z - near_z) / (far - near)
            while near > 0 and beam < beam_count:
                slope = slopes[beam]
                intercept = near_z - gradient * near
                if curb_range > near and slope * curb_range <= intercept + gradient * curb_range + max(
                    near_step, far_step
                ):
                    hit_range = (
                        min((intercept + near_step) / (slope - gradient), curb_range)
                        if slope < gradient
                        else curb_range
                    )
                elif slope * far <= far_z + far_step:
                    hit_range = (intercept + far_step) / (slope - gradient) if slope < gradient else near
                else:
                    break
                ranges[column, beam] = max(hit_range, near)
                hits[column, beam] = GROUND_HIT
                beam += 1
            near = far
            near_z = far_z
            near_curb_distance = far_curb_distance
            far = far + max(0.5, 0.07 * far)
        for missed_beam in range(beam, beam_count):
            ranges[column, missed_beam] = MAX_RANGE
            hits[column, missed_beam] = NO_HIT


@jit()
def _clip_interval(entry_range: float, exit_range: float, signed_distance: float, rate: float) -> tuple[float, float]:
    """Clip a ray's interval to the ranges where `signed_distance + rate * range` is negative."""
    # Adding zero turns -0.0 into 0.0, so that a ray parallel to the plane gets the right infinity.
    crossing = -signed_distance / (rate + 0.0)
    return (max(entry_range, crossing), exit_range) if rate < 0 else (entry_range, min(exit_range, crossing))


@jit()
def _compute_facade_coordinates(primitive: Primitive, x: float, y: float, z: float) -> tuple[float, float]:
    """Return the position of (x, y, z), each within ±1, on a facade in units of its window spacing and floor height."""
    return (x * primitive.half_x + y * primitive.half_y) / primitive.density, (z + 1) * primitive.half_z / 3


@jit()
def is_window(primitive: Primitive, x: float, y: float, z: float) -> bool:
    """Return whether the surface point (`x`, `y`, `z`) of `primitive`, each within ±1, is glass."""
    if primitive.material == CABIN:
        along = abs(x) / (1 - primitive.taper_x * (z + 1) / 2)
        sideways = abs(y) / (1 - primitive.taper_y * (z + 1) / 2)
        return not (z > 0.7 or along < 0.07 or min(along, sideways) > 0.8)
    if primitive.material != FACADE:
        return False
    window_coordinate, floor_coordinate = _compute_facade_coordinates(primitive, x, y, z)
    return bool(
        window_coordinate - np.floor(window_coordinate) <= 0.42
        and 0.05 < floor_coordinate - np.floor(floor_coordinate) < 0.5
        and floor_coordinate >= 1
    )


@jit()
def _sample_penetration_depth(primitive: Primitive, x: float, y: float, z: float, key: int) -> tuple[float, bool]:
    """Return how far a ray travels past its entry point (x, y, z), each within ±1, and whether it produces a return."""
    random_value, random_depth, _, _ = hash_to_uniforms(key)
    if primitive.material == LEAVES:
        density_noise = sample_smooth_noise(
            1.3 * (x * primitive.half_x + z * primitive.half_z) + 40 * primitive.albedo, 1.3 * y * primitive.half_y - z
        )
        return (
            0.8 * (1 + density_noise) - math.log(random_value) * (1 + 0.7 * density_noise)
        ) / primitive.density, True
    if primitive.material == MESH:
        return (0.0 if random_value < primitive.density or z > 0.88 else math.inf), True
    if not is_window(primitive, x, y, z):
        return 0.0, True
    if primitive.material == CABIN:
        if random_value < 0.12:
            return 0.0, True
        return (0.0, False) if random_value < 0.5 else (math.inf, True)
    window_coordinate, floor_coordinate = _compute_facade_coordinates(primitive, x, y, z)
    curtain_probability = hash_to_uniforms(
        int(np.floor(window_coordinate) + 64 * np.floor(floor_coordinate) + 1e6 * primitive.density)
    )[0]
    return (
        0.2 if random_value < curtain_probability else 0.2 + 3 * random_depth
    ), random_value < curtain_probability + 0.2


@jit()
def intersect_primitives(
    primitives: np.ndarray,
    body_indices: np.ndarray,
    body_poses: np.ndarray,
    order: np.ndarray,
    slopes: np.ndarray,
    key: int,
    ranges: np.ndarray,
    hits: np.ndarray,
) -> None:
    """Update (columns, beams) `ranges` and `hits` with the nearest intersections with `primitives`, tested in `order`.

    `body_indices` maps each primitive to a row of (B, 4) `body_poses`: x, y, z and yaw in the sensor frame. `slopes`
    are the beams' elevation tangents, and `key` seeds the noise.
    """
    column_count, beam_count = ranges.shape
    azimuth_step = 2 * math.pi / column_count
    rays = np.empty((column_count, 2))
    for column in range(column_count):
        rays[column, 0] = math.cos(column * azimuth_step)
        rays[column, 1] = math.sin(column * azimuth_step)
    for index in order:
        primitive = primitives[index]
        body_index = body_indices[index]
        cos = math.cos(body_poses[body_index, 3])
        sin = math.sin(body_poses[body_index, 3])
        # The sensor position relative to the primitive's center, in the body frame.
        sensor_x = -(body_poses[body_index, 0] * cos + body_poses[body_index, 1] * sin) - primitive.x
        sensor_y = body_poses[body_index, 0] * sin - body_poses[body_index, 1] * cos - primitive.y
        sensor_z = -body_poses[body_index, 2] - primitive.z
        bound_x = primitive.half_x + abs(primitive.shear) * primitive.half_z
        distance = math.hypot(sensor_x, sensor_y)
        radius = math.hypot(bound_x, primitive.half_y)
        center_azimuth = math.atan2(-sensor_y, -sensor_x) + body_poses[body_index, 3]
        half_angle = math.asin(radius / distance) if radius < distance else math.pi
        ox = (sensor_x - primitive.shear * sensor_z) / primitive.half_x
        oy = sensor_y / primitive.half_y
        oz = sensor_z / primitive.half_z
        tx = primitive.taper_x / 2
        ty = primitive.taper_y / 2
        constant_term = primitive.round_x * ox * ox + primitive.round_y * oy * oy + primitive.round_z * oz * oz - 1
        bottom = -sensor_z - primitive.half_z
        top = -sensor_z + primitive.half_z
        for unwrapped_column in range(
            math.ceil((center_azimuth - half_angle) / azimuth_step),
            math.ceil((center_azimuth + half_angle) / azimuth_step),
        ):
            column = unwrapped_column % column_count
            ray_x = rays[column, 0] * cos + rays[column, 1] * sin
            ray_y = rays[column, 1] * cos - rays[column, 0] * sin
            near, far = _clip_interval(MIN_RANGE, MAX_RANGE, sensor_x - bound_x, ray_x)
            near, far = _clip_interval(near, far, -sensor_x - bound_x, -ray_x)
            near, far = _clip_interval(near, far, sensor_y - primitive.half_y, ray_y)
            near, far = _clip_interval(near, far, -sensor_y - primitive.half_y, -ray_y)
            if near >= far:
                continue
            min_slope = min(bottom / near, bottom / far)
            max_slope = max(top / near, top / far)
            for beam in range(beam_count - 1, -1, -1):
                slope = slopes[beam]
                if slope < min_slope:
                    break
                if slope > max_slope or ranges[column, beam] <= near:
                    continue
                dx = (ray_x - primitive.shear * slope) / primitive.half_x
                dy = ray_y / primitive.half_y
                dz = slope / primitive.half_z
                entry_range, exit_range = _clip_interval(near, min(far, ranges[column, beam]), oz - 1, dz)
                entry_range, exit_range = _clip_interval(entry_range, exit_range, -oz - 1, -dz)
                if tx > 0 or ty > 0 or primitive.shear != 0:
                    for sign in (-1.0, 1.0):
                        entry_range, exit_range = _clip_interval(
                            entry_range, exit_range, sign * ox + tx * (oz + 1) - 1, sign * dx + tx * dz
                        )
                        entry_range, exit_range = _clip_interval(
                            entry_range, exit_range, sign * oy + ty * (oz + 1) - 1, sign * dy + ty * dz
                        )
                quadratic_term = primitive.round_x * dx * dx + primitive.round_y * dy * dy + primitive.round_z * dz * dz
                if quadratic_term > 0:
                    half_linear_term = (
                        primitive.round_x * ox * dx + primitive.round_y * oy * dy + primitive.round_z * oz * dz
                    )
                    if half_linear_term * half_linear_term <= quadratic_term * constant_term:
                        continue
                    root = math.sqrt(half_linear_term * half_linear_term - quadratic_term * constant_term)
                    entry_range = max(entry_range, (-half_linear_term - root) / quadratic_term)
                    exit_range = min(exit_range, (root - half_linear_term) / quadratic_term)
                depth = 0.0
                has_return = True
                if primitive.material > GLOSS and entry_range < exit_range:
                    ray_key = key + ((index + 1) * column_count + column) * beam_count + beam
                    depth, has_return = _sample_penetration_depth(
                        primitive, ox + entry_range * dx, oy + entry_range * dy, oz + entry_range * dz, ray_key
                    )
                if entry_range + depth < exit_range:
                    ranges[column, beam] = entry_range + depth
                    hits[column, beam] = index if has_return else NO_HIT


@jit()
def simulate_returns(
    roads: np.ndarray,
    terrain: TerrainParameters,
    land_cover: np.ndarray,
    primitives: np.ndarray,
    body_indices: np.ndarray,
    pose: np.ndarray,
    lidar: Lidar,
    key: int,
    ranges: np.ndarray,
    hits: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Convert (columns, beams) `ranges` and `hits` to the returns of `lidar` at `pose`, with noise seeded by `key`.

    `roads`, `terrain` and `land_cover` describe the ground, and `primitives` and `body_indices` the objects. Returns
    the (N, 5) points in the sensor frame, their classes, and the index of each point's body (0 for the ground).
    """
    column_count, beam_count = ranges.shape
    points = np.empty((ranges.size, 5), np.float32)
    labels = np.empty(ranges.size, np.int32)
    point_bodies = np.empty(ranges.size, np.int32)
    response = np.empty(101)
    for level in range(101):
        response[level] = min((1 + 0.7 * (lidar.gamma - 1)) * (level / 100) ** lidar.gamma, 1.0)
    slopes = lidar.slopes
    yaw_cos = math.cos(pose[3])
    yaw_sin = math.sin(pose[3])
    point_count = 0
    for column in range(column_count):
        cos = math.cos(2 * math.pi * column / column_count)
        sin = math.sin(2 * math.pi * column / column_count)
        for beam in range(beam_count):
            hit = hits[column, beam]
            hit_range = ranges[column, beam]
            if hit == NO_HIT or hit_range >= MAX_RANGE:
                continue
            noise_a, noise_b, dropout_noise, noise_c = hash_to_uniforms(key + column * beam_count + beam)
            beam_bias, beam_gain, _, _ = hash_to_uniforms(key - 1 - beam)
            if hit == GROUND_HIT:
                x = pose[0] + hit_range * (cos * yaw_cos - sin * yaw_sin)
                y = pose[1] + hit_range * (sin * yaw_cos + cos * yaw_sin)
                label, is_painted, _, _, _ = classify_surface(roads, terrain.corner_radius, land_cover, x, y)
                body_index = 0
                albedo_noise = sample_smooth_noise(x / 2, y / 2)
                noise_scale = 0.08
                attenuation = 0.013
                albedo = terrain.paving_albedo if label == SIDEWALK else terrain.asphalt_albedo
                albedo = (terrain.paint_albedo if is_painted else albedo) + 0.03 * albedo_noise
                if label == TERRAIN:
                    blade_height = (
                        terrain.grass_height * (1 + sample_smooth_noise(1.1 * x, 1.1 * y)) * (0.3 + noise_c * noise_c)
                    )
                    hit_range -= min(blade_height / (abs(slopes[beam]) + 0.05), 0.2 * hit_range)
                    albedo = terrain.grass_albedo + 0.04 * albedo_noise
                    noise_scale = 0.14
                    attenuation = 0.008
                elif label == ROAD:
                    attenuation = 0.015
            else:
                primitive = primitives[hit]
                label = int(primitive.label)
                body_index = body_indices[hit]
                albedo = primitive.albedo
                attenuation = 0.007
                noise_scale = 0.27 if primitive.material == LEAVES else 0.15
                if primitive.material == GLOSS or primitive.material == CABIN:
                    # Curved painted surfaces have specular highlights with dark areas between them.
                    noise_scale = 0.25
                    albedo += 0.3 * sample_smooth_noise(
                        2 * hit_range * (cos + sin), 7 * hit_range * slopes[beam] + hit_range * cos
                    )
            signal = albedo + noise_scale * (noise_a - noise_b) + 0.1 * (beam_gain - 0.5)
            signal -= lidar.attenuation * attenuation * max(hit_range - 17, 0.0)
            if dropout_noise < lidar.dropout + min(max(-0.08 - signal, 0.0) * 2, 0.85):
                continue
            hit_range += lidar.range_noise * (2.45 * (noise_c + noise_a - 1) + 1.7 * (beam_bias - 0.5))
            points[point_count, 0] = hit_range * cos
            points[point_count, 1] = hit_range * sin
            points[point_count, 2] = hit_range * slopes[beam]
            points[point_count, 3] = response[int(min(max(signal, 0.0), 1.0) * 100)]
            points[point_count, 4] = 0
            labels[point_count] = label
            point_bodies[point_count] = body_index
            point_count += 1
    return points[:point_count], labels[:point_count], point_bodies[:point_count]
