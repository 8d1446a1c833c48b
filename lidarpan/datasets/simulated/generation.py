"""Generates a random scene: the district type, roads and terrain, then the objects on them."""

import math
from random import Random

from lidarpan.datasets.simulated.ground import Road, TerrainParameters
from lidarpan.datasets.simulated.roadside import Roadside
from lidarpan.datasets.simulated.scene import Body, Scene
from lidarpan.datasets.simulated.traffic import add_parked_vehicles, add_pedestrians, add_traffic, get_lane_center

_STRAIGHT_RADIUS = 1e5
_SCENERY_RADIUS = 68.0
"""Static objects are generated within this many meters of the sensor's path."""
_MAX_DRIVE_DISTANCE = 40.0


def _generate_road(rng: Random, district: str, pose: tuple[float, float, float], is_main: bool) -> Road:
    uniform = rng.uniform
    sample_unit = rng.random
    is_rural = district == "country"
    lane_count = rng.choices([1, 2, 3], [6, 3, 1] if district == "city" else [10, 2, 0.4])[0] if is_main else 1
    is_marked = lane_count > 1 or sample_unit() < (0.85 if is_rural else 0.5)
    lane_width = uniform(2.9, 3.7) if is_marked else uniform(2.3, 3.2)
    median = uniform(0.6, 3) if is_main and sample_unit() < (0.4 if lane_count > 1 else 0.06) else 0.0
    shoulder = uniform(1.9, 2.3) if not is_rural and sample_unit() < 0.5 else uniform(0.15, 0.5)
    sidewalk_widths = [
        uniform(1.3, 4.5 if district == "city" else 2.8) * (sample_unit() < (0.25 if is_rural else 0.92)) for _ in "lr"
    ]
    verge_widths = [
        uniform(0.8, 3.5) * (is_rural or not sidewalk_width or sample_unit() < 0.3)
        for sidewalk_width in sidewalk_widths
    ]
    radius = rng.choice([-1, 1]) * (
        _STRAIGHT_RADIUS if sample_unit() < 0.5 else 1 / uniform(1 / 500, 1 / (60 if is_main else 130))
    )
    x, y, heading = pose
    start = -math.inf if is_main or sample_unit() < 0.45 else 0.0
    half_width = median + lane_count * lane_width + shoulder
    return Road(
        *(x, y, math.cos(heading), math.sin(heading), radius, start),
        *(half_width, median, lane_count, lane_width, is_marked),
        *(verge_widths[0], verge_widths[1], sidewalk_widths[0], sidewalk_widths[1], math.inf, math.inf),
    )


def _generate_roads(rng: Random, district: str) -> list[Road]:
    """Generate the main road through the origin, and up to two roads that intersect it."""
    main_road = _generate_road(rng, district, (0, 0, 0), is_main=True)
    first_junction = rng.triangular(-45, 45)
    side_roads = []
    crossings = [math.inf, math.inf]
    crossing_probability = 0.1 if district == "country" else 0.55
    junctions = (first_junction, first_junction - math.copysign(rng.uniform(35, 65), first_junction))
    for index, along in enumerate(junctions[: rng.choice([0, 1, 1, 2])]):
        x, y, heading = main_road.to_world_pose(along, 0)
        heading += rng.choice([-1, 1]) * math.pi / 2 + rng.triangular(-0.55, 0.55)
        road = _generate_road(rng, district, (x, y, heading), is_main=False)
        if rng.random() < crossing_probability:
            road = road._replace(first_crossing=main_road.half_width + rng.uniform(5, 7))
        if rng.random() < crossing_probability:
            crossings[index] = along + rng.choice([-1, 1]) * (road.half_width + rng.uniform(5, 7))
        side_roads.append(road)
    if not side_roads and rng.random() < crossing_probability:
        crossings[0] = first_junction
    return [main_road._replace(first_crossing=crossings[0], second_crossing=crossings[1]), *side_roads]


def _generate_terrain(rng: Random, district: str) -> TerrainParameters:
    uniform = rng.uniform
    is_rural = district == "country"
    asphalt_albedo = uniform(0.2, 0.31)
    return TerrainParameters(
        curb_height=uniform(0, 0.05) if is_rural else uniform(0.05, 0.17),
        corner_radius=uniform(3, 8),
        slope_x=rng.gauss(0, 0.007),
        slope_y=rng.gauss(0, 0.01),
        undulation_amplitude=uniform(0, 0.7 if is_rural else 0.4),
        bank_height=uniform(-1.2, 2.5) if is_rural else rng.triangular(-0.5, 0.8, 0),
        bank_start=uniform(1, 5) if is_rural else uniform(4, 6),
        phase=uniform(0, 100),
        grass_height=rng.triangular(0.01, 0.16 if is_rural else 0.09, 0.03),
        asphalt_albedo=asphalt_albedo,
        paving_albedo=asphalt_albedo + uniform(0, 0.11),
        grass_albedo=uniform(0.3, 0.4),
        paint_albedo=asphalt_albedo + uniform(0.15, 0.45),
    )


def generate_scene(rng: Random, duration: float, large_vehicles: bool = False) -> Scene:
    """Generate a scene from `rng` through which the ego vehicle drives for `duration` seconds.

    `large_vehicles` is as in `SimulatorSettings`.
    """
    district = rng.choices(["city", "suburb", "country"], [3, 5, 2])[0]
    speed = min(rng.choice([0, 1, 1, 1]) * rng.uniform(2, 12), _MAX_DRIVE_DISTANCE / max(duration, 1))
    scene = Scene(
        rng,
        _generate_roads(rng, district),
        _generate_terrain(rng, district),
        duration,
        _SCENERY_RADIUS + speed * duration / 2,
        large_vehicles,
    )
    roadsides = [Roadside(scene, road, side, district) for road in scene.roads for side in (-1, 1)]
    ego_roadside = rng.choices(roadsides[:2], [3, 1])[0]
    ego_lane = rng.randrange(int(scene.roads[0].lanes))
    # A yaw offset from the road heading simulates an ego vehicle that is turning or pulling out.
    yaw_offset = rng.uniform(-math.pi, math.pi) if rng.random() < 0.2 else rng.gauss(0, 0.03)
    scene.add_body(
        Body(ego_roadside.road, 0, get_lane_center(ego_roadside, ego_lane) + rng.uniform(-0.3, 0.3), yaw_offset, speed),
        [],
    )
    for roadside in roadsides:
        roadside.build_lots()
    for roadside in roadsides:
        roadside.build_background()
        roadside.add_street_furniture()
        direction = roadside.side * ego_roadside.side
        speeds = [rng.choice([0, 1, 1, 1]) * rng.uniform(2, 14) for _ in range(int(roadside.road.lanes))]
        if roadside is ego_roadside:
            speeds[ego_lane] = speed
        add_pedestrians(roadside)
        add_parked_vehicles(roadside, direction)
        add_traffic(roadside, direction, speeds)
    return scene
