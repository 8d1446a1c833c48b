"""Generates the lots beside a road (houses, blocks, parking lots, vegetation) and its street furniture."""

import math
from collections.abc import Iterator

from lidarpan.datasets.simulated import actors, static_objects
from lidarpan.datasets.simulated.ground import BUILT, PARKING_LOT, PAVING, Road
from lidarpan.datasets.simulated.scene import Body, Scene

_LOT_TYPE_WEIGHTS = {"city": (1.5, 7, 1.2, 0.8), "suburb": (7, 1, 0.8, 1.5), "country": (0.6, 0, 0.2, 7)}
"""For each district, the sampling weights of houses, blocks, parking lots and vegetation."""


class Roadside:
    """One side of a road.

    Positions are meters `along` the road and an `offset` outward from the sidewalk's outer edge.
    """

    def __init__(self, scene: Scene, road: Road, side: int, district: str) -> None:
        self.scene = scene
        self.road = road
        self.side = side
        self.district = district
        self.rng = scene.rng
        self.uniform = scene.rng.uniform
        self.verge_width, self.sidewalk_width = road.get_margin_widths(side)
        self.margin = self.verge_width + self.sidewalk_width

    def create_body(self, along: float, offset: float, yaw_offset: float = 0.0) -> Body:
        """Return a body at `along` and `offset` whose +y axis points away from the road, rotated by `yaw_offset`."""
        across = self.side * (self.road.half_width + self.margin + offset)
        return Body(self.road, along, across, yaw_offset + (self.side < 0) * math.pi)

    def sample_positions(self, min_spacing: float, max_spacing: float) -> Iterator[float]:
        """Yield positions along the whole road at random intervals between `min_spacing` and `max_spacing` meters."""
        along = max(self.road.start, -self.scene.max_range) + self.uniform(0, max_spacing)
        while along < self.scene.max_range:
            yield along
            along += self.uniform(min_spacing, max_spacing)

    def build_lots(self) -> None:
        lot_builders = (self._add_house_lot, self._add_block_lot, self._add_parking_lot, self._add_vegetation_lot)
        along = max(self.road.start, -self.scene.max_range)
        while along < self.scene.max_range:
            length = self.uniform(11, 26)
            self.rng.choices(lot_builders, _LOT_TYPE_WEIGHTS[self.district])[0](along + length / 2, length)
            along += length

    def build_background(self) -> None:
        for along in self.sample_positions(9, 24):
            offset = self.uniform(20, 48)
            if self.rng.random() < (0.08 if self.district == "country" else 0.45):
                self._add_building(along, offset, self.uniform(9, 22), self.uniform(4, 14), self.uniform(-0.5, 0.5))
            else:
                self._add_plants(along, 14, offset, offset + 8, 3)

    def add_street_furniture(self) -> None:
        scene = self.scene
        rng = self.rng
        curb_offset = -self.margin
        for along in self.sample_positions(*((15, 70) if self.district == "country" else (6, 32))):
            body = self.create_body(along, rng.choice([curb_offset + 0.45, max(-0.2, curb_offset + 0.45)]))
            if scene.try_reserve_footprint(body, 0.2, 0.2, 0.2):
                scene.add_body(
                    body,
                    static_objects.generate_pole(rng) if rng.random() < 0.8 else static_objects.generate_clutter(rng),
                )
        if rng.random() < (0.75 if self.verge_width > 1 else 0.15):
            for along in self.sample_positions(7, 16):
                if scene.try_reserve_footprint(
                    body := self.create_body(along, curb_offset + max(self.verge_width / 2, 0.6)), 0.4, 0.4, 0.3
                ):
                    scene.add_body(body, static_objects.generate_tree(rng, self.uniform(2.2, 4)))
        elif self.district == "country" and rng.random() < 0.4:
            for along in self.sample_positions(4, 4):
                if scene.try_reserve_footprint(body := self.create_body(along, curb_offset + 0.6), 4, 0.1, 0.3):
                    scene.add_body(body, static_objects.build_guard_rail(4.2))

    def _add_building(self, along: float, offset: float, length: float, height: float, yaw_offset: float = 0.0) -> None:
        depth = self.uniform(7, 14)
        if self.scene.try_reserve_footprint(
            body := self.create_body(along, offset + depth / 2, yaw_offset), length, depth, min(self.margin, 2.5), BUILT
        ):
            self.scene.add_body(body, static_objects.generate_building(self.rng, length, depth, height))

    def _add_plants(self, along: float, length: float, min_offset: float, max_offset: float, count: int) -> None:
        for _ in range(count):
            radius = self.rng.triangular(0.4, 3.0, 1.0)
            body = self.create_body(
                along + self.uniform(-0.5, 0.5) * length, self.uniform(min_offset, max_offset) + 0.8 * radius
            )
            if self.scene.try_reserve_footprint(body, radius, radius, self.margin):
                is_tree = self.rng.random() < 0.4
                trunk_height = self.uniform(0.5, 2.5) if abs(body.across) > self.road.half_width + 5 else 2.8
                self.scene.add_body(
                    body,
                    static_objects.generate_tree(self.rng, trunk_height)
                    if is_tree
                    else static_objects.generate_bush(self.rng, radius),
                )

    def _add_boundary(self, along: float, length: float, depth: float) -> None:
        """Add a fence or hedge along one side of a lot and its front, in sections that follow the road."""
        section_count = math.ceil(length / 5)
        step = length / section_count
        section_length = step * (1 - self.create_body(along, 0).across / self.road.radius)
        primitives = static_objects.generate_boundary(self.rng, section_length)
        bodies = [self.create_body(along + (index + 0.5) * step - length / 2, 0.1) for index in range(section_count)]
        bodies += [
            self.create_body(along - length / 2, (index + 0.5) * section_length, math.pi / 2)
            for index in range(int(depth / step))
        ]
        for body in bodies:
            if self.scene.try_reserve_footprint(body, section_length - 0.4, 0.1, max(self.margin - 0.3, 0.3)):
                self.scene.add_body(body, primitives)

    def _add_parked_vehicle(self, along: float, offset: float) -> None:
        body = self.create_body(along, offset, self.rng.choice([-1, 1]) * math.pi / 2 + self.rng.gauss(0, 0.04))
        if self.scene.try_reserve_footprint(body, 5, 2, 0.3):
            self.scene.add_body(body, actors.generate_vehicle(self.rng, 0))

    def _add_house_lot(self, along: float, length: float) -> None:
        setback = self.uniform(2, 10)
        driveway_position = along + length / 2 - 1.8
        self._add_building(
            along - 1.5, setback, length - self.uniform(4, 7), self.uniform(3, 8), self.rng.gauss(0, 0.05)
        )
        is_paved = self.scene.try_reserve_footprint(
            self.create_body(driveway_position, 4.5 - self.verge_width), 3.2, 9 + self.margin, -1.5, PAVING
        )
        if is_paved and self.rng.random() < 0.45:
            self._add_parked_vehicle(driveway_position, self.uniform(2.8, 6))
        if self.rng.random() < 0.8:
            self._add_boundary(along - 1.8, length - 3.6, self.rng.choice([0, setback + 6]))
        self._add_plants(along - 2.5, length - 6, 0.2, setback, self.rng.randint(2, 7))

    def _add_block_lot(self, along: float, length: float) -> None:
        setback = self.rng.choice([0.1, 0.1, self.uniform(0.5, 7)])
        if setback < 2 or self.rng.random() < 0.5:
            self.scene.try_reserve_footprint(self.create_body(along, setback / 2 + 0.5), length, setback + 2, 0, PAVING)
        else:
            self._add_plants(along, length, 0, setback - 1, 3)
        self._add_building(along, setback, length - self.rng.choice([1.2, 1.2, 4]), self.uniform(6, 20))

    def _add_parking_lot(self, along: float, length: float) -> None:
        row_offsets = self.rng.choice([(3.2,), (3.2, 14.5), (3.2, 14.5, 20.0)])
        depth = row_offsets[-1] + 3
        occupancy = self.uniform(0.3, 0.95)
        if not self.scene.try_reserve_footprint(
            self.create_body(along, depth / 2), length, depth, 0.5 * self.margin, PARKING_LOT
        ):
            return
        for offset in row_offsets:
            for bay in range(int(length / 2.7)):
                if self.rng.random() < occupancy:
                    self._add_parked_vehicle(along - length / 2 + 2.7 * (bay + 0.5), offset + self.uniform(-0.3, 0.3))
        self._add_building(along, depth + 1, length, self.uniform(4, 10))

    def _add_vegetation_lot(self, along: float, length: float) -> None:
        min_offset = self.uniform(0, 6)
        self._add_plants(along, length, min_offset, min_offset + self.uniform(2, 16), self.rng.choice([1, 6, 12, 20]))
        if self.rng.random() < 0.2:
            self._add_boundary(along, length, 0)
