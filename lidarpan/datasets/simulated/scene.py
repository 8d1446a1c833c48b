"""The scene description: roads, and the static and moving bodies on and beside them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from random import Random
from typing import NamedTuple

import numpy as np

from lidarpan.datasets.simulated.ground import (
    LAND_COVER_CELL_COUNT,
    LAWN,
    Road,
    TerrainParameters,
    try_reserve_footprint,
)
from lidarpan.datasets.simulated.raycast import Primitive


def to_record_array(rows: Sequence[Road] | Sequence[Primitive]) -> np.ndarray:
    """Convert `rows`, named tuples of numbers, to a float64 structured array for compiled code."""
    names = rows[0]._fields
    values = np.fromiter(chain.from_iterable(rows), np.float64, len(rows) * len(names))
    return values.view([(name, np.float64) for name in names])


class Body(NamedTuple):
    """An object's pose at time 0 in road coordinates, and its constant velocity."""

    road: Road
    along: float
    across: float
    yaw_offset: float = 0.0
    """In radians, relative to the road's heading."""
    speed: float = 0.0
    """The rate of change of `along`, in m/s."""
    lateral_speed: float = 0.0
    """The rate of change of `across`, in m/s."""

    def compute_state(self, time: float) -> tuple[float, float, float, float, float]:
        """Return x, y, yaw and the x and y velocity in the world frame at `time` seconds."""
        across = self.across + self.lateral_speed * time
        x, y, heading = self.road.to_world_pose(self.along + self.speed * time, across)
        forward_speed = self.speed * (1 - across / self.road.radius)
        cos = math.cos(heading)
        sin = math.sin(heading)
        return (
            x,
            y,
            heading + self.yaw_offset,
            forward_speed * cos - self.lateral_speed * sin,
            forward_speed * sin + self.lateral_speed * cos,
        )


@dataclass
class Scene:
    """Roads, terrain and bodies. Time 0 is the middle of the scene. Body 0 is the ego vehicle and has no primitives."""

    rng: Random
    roads: list[Road]
    terrain: TerrainParameters
    duration: float
    max_range: float
    """Static objects are generated within this many meters of the origin."""
    large_vehicles: bool = False
    """As in `SimulatorSettings`."""
    bodies: list[Body] = field(default_factory=list)
    shapes: list[list[Primitive]] = field(default_factory=list)
    land_cover: np.ndarray = field(
        default_factory=lambda: np.full((LAND_COVER_CELL_COUNT, LAND_COVER_CELL_COUNT), LAWN, np.uint8)
    )

    def __post_init__(self) -> None:
        self.road_records = to_record_array(self.roads)

    def add_body(self, body: Body, primitives: list[Primitive]) -> None:
        """Add `body`, whose shape is `primitives`."""
        self.bodies.append(body)
        self.shapes.append(primitives)

    def try_reserve_footprint(
        self, body: Body, length: float, width: float, clearance: float, cover_type: int = LAWN
    ) -> bool:
        """Return whether a `length` by `width` footprint at `body` is free, and if so mark it as `cover_type`.

        It is free if it is within `max_range`, is `clearance` meters from every curb and overlaps no building.
        """
        x, y, heading = body.road.to_world_pose(body.along, body.across)
        pose = (x, y, heading + body.yaw_offset)
        size = (float(length), float(width))
        return math.hypot(x, y) < self.max_range and try_reserve_footprint(
            self.road_records, self.terrain.corner_radius, self.land_cover, pose, size, float(clearance), cover_type
        )
