"""Places vehicles, riders and pedestrians on a road and its sidewalks."""

import math

from lidarpan.datasets.simulated import actors
from lidarpan.datasets.simulated.roadside import Roadside
from lidarpan.datasets.simulated.scene import Body


def get_lane_center(roadside: Roadside, lane_index: int) -> float:
    """Return the `across` coordinate of the lane of `roadside` at `lane_index`, counted from the median."""
    return roadside.side * (roadside.road.median + (lane_index + 0.5) * roadside.road.lane_width)


def add_traffic(roadside: Roadside, direction: int, speeds: list[float]) -> None:
    """Fill each lane of `roadside` at its entry of `speeds` (m/s) in `direction` (±1), and add riders at the edge."""
    scene = roadside.scene
    road = roadside.road
    rng = roadside.rng
    uniform = roadside.uniform
    yaw_offset = (direction < 0) * math.pi
    for lane_index, speed in enumerate(speeds):
        for along in roadside.sample_positions(7, rng.choice([22, 60, 120, 200]) + 3 * speed):
            across = get_lane_center(roadside, lane_index) + uniform(-0.25, 0.25)
            if along > road.start + 10 + speed * scene.duration / 2:
                primitives = (
                    actors.generate_vehicle(rng, 0.14, scene.large_vehicles)
                    if rng.random() < 0.9
                    else actors.generate_two_wheeler(rng, True)
                )
                scene.add_body(Body(road, along, across, yaw_offset, direction * speed), primitives)
    for along in roadside.sample_positions(4, rng.choice([50, 150, 400])):
        across = get_lane_center(roadside, len(speeds) - 1) + roadside.side * (road.lane_width / 2 - 0.4)
        if along > road.start + 10 + 3.5 * scene.duration:
            scene.add_body(
                Body(road, along, across, yaw_offset, direction * uniform(2, 7)), actors.generate_two_wheeler(rng, True)
            )


def add_parked_vehicles(roadside: Roadside, direction: int) -> None:
    """Add vehicles facing `direction` (±1) in the parking lane of `roadside`, or else half on the sidewalk."""
    scene = roadside.scene
    road = roadside.road
    rng = roadside.rng
    has_parking_lane = road.half_width - road.median - road.lanes * road.lane_width > 1.5
    if not has_parking_lane and (road.marked or roadside.sidewalk_width < 1.8 or rng.random() < 0.5):
        return
    occupancy = rng.uniform(0.05, 0.8)
    for along in roadside.sample_positions(5.3, 7.2):
        is_near_crossing = min(abs(along - road.first_crossing), abs(along - road.second_crossing)) < 5
        # Require a continuous curb beside the vehicle, which excludes junctions.
        if (
            rng.random() < occupancy
            and not is_near_crossing
            and scene.try_reserve_footprint(roadside.create_body(along, 0.6 - roadside.margin), 6, 0.1, 0.3)
        ):
            across = roadside.side * (road.half_width - (1.1 if has_parking_lane else 0.1) + rng.gauss(0, 0.1))
            yaw_offset = (direction < 0) * math.pi + rng.gauss(0, 0.025)
            scene.add_body(
                Body(road, along, across, yaw_offset),
                actors.generate_vehicle(rng, 0.04 * has_parking_lane, scene.large_vehicles),
            )


def add_pedestrians(roadside: Roadside) -> None:
    """Add single and grouped pedestrians to the sidewalk and crossings of `roadside`, and parked two-wheelers."""
    scene = roadside.scene
    road = roadside.road
    rng = roadside.rng
    uniform = roadside.uniform
    if not roadside.sidewalk_width:
        return
    for along in roadside.sample_positions(2, rng.choice([25, 60] if roadside.district == "city" else [50, 140])):
        random_value = rng.random()
        speed = rng.choice([-1, 1]) * uniform(0.8, 1.7)
        for member in range(rng.choice([1, 1, 1, 2, 3])):
            body = roadside.create_body(
                along + member * uniform(0.7, 1.1), -uniform(0.4, roadside.sidewalk_width - 0.3)
            )
            if not scene.try_reserve_footprint(body, 0.6, 0.6, 0):
                continue
            if random_value < 0.6:
                scene.add_body(
                    body._replace(yaw_offset=(speed < 0) * math.pi, speed=speed), actors.generate_pedestrian(rng, True)
                )
            elif random_value < 0.87:
                scene.add_body(
                    body._replace(yaw_offset=uniform(-math.pi, math.pi)), actors.generate_pedestrian(rng, False)
                )
            else:
                scene.add_body(
                    body._replace(yaw_offset=speed + uniform(-0.2, 0.2)), actors.generate_two_wheeler(rng, False)
                )
    for along in (road.first_crossing, road.second_crossing):
        for _ in range(rng.choice([0, 0, 1, 2]) if math.isfinite(along) else 0):
            lateral_speed = roadside.side * uniform(0.9, 1.6)
            across = uniform(-1, 1) * road.half_width
            body = Body(road, along + uniform(-1.4, 1.4), across, roadside.side * math.pi / 2, 0, lateral_speed)
            scene.add_body(body, actors.generate_pedestrian(rng, True))
