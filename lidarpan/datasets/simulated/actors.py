"""Builds vehicles, pedestrians and two-wheelers from primitives. Each faces +x and stands on z = 0."""

from collections.abc import Callable
from functools import partial
from random import Random

from lidarpan.datasets.simulated.ground import PEDESTRIAN, TWO_WHEELER, VEHICLE
from lidarpan.datasets.simulated.raycast import CABIN, GLOSS, MATTE, MESH, Primitive

PICKUP_PROBABILITY = 0.08


def _build_wheels(axles: tuple[float, ...], width: float, radius: float) -> list[Primitive]:
    return [
        Primitive(x, side * (width / 2 - 0.13), radius, radius, 0.12, radius, VEHICLE, 0.05, GLOSS, 0, 1, 0, 1)
        for x in axles
        for side in (-1, 1)
    ]


def _build_panel(
    rear: float, front: float, width: float, bottom: float, top: float, albedo: float, roundness: float
) -> Primitive:
    x = (rear + front) / 2
    z = (bottom + top) / 2
    return Primitive(
        x, 0, z, front - x, width / 2, top - z, VEHICLE, albedo, GLOSS, 0, 1.5 * roundness, roundness, 0.7 * roundness
    )


def _build_cabin(
    rear: float,
    front: float,
    width: float,
    bottom: float,
    top: float,
    albedo: float,
    rear_inset: float,
    front_inset: float,
) -> Primitive:
    """Build a glass cabin whose roof is shorter by `rear_inset` at the rear and by `front_inset` at the front."""
    half_length = (front - rear) / 2
    shear = (rear_inset - front_inset) / 2 / (top - bottom)
    x = rear + half_length + shear * (top - bottom) / 2
    z = (bottom + top) / 2
    taper = (rear_inset + front_inset) / 2 / half_length
    lateral_taper = min(0.25 * front_inset, 0.25)
    return Primitive(
        x, 0, z, half_length, width / 2, top - z, VEHICLE, albedo, CABIN, 0, 0.5, 0.5, 0.45, taper, lateral_taper, shear
    )


def generate_car(rng: Random) -> list[Primitive]:
    """Generate a hatchback, sedan, station wagon or SUV from `rng`."""
    uniform = rng.uniform
    length = rng.triangular(3.3, 5.0, 4.1)
    width = 1.25 + 0.115 * length + uniform(-0.08, 0.08)
    height = rng.triangular(1.36, 1.85, 1.45)
    half_length = length / 2
    beltline_height = height * uniform(0.6, 0.66)
    albedo = uniform(-0.35, 0.2)
    is_sedan = length > 4.1 and height < 1.55 and rng.random() < 0.55
    trunk_length, rear_inset = (uniform(0.4, 0.65), uniform(0.6, 0.85)) if is_sedan else (0.08, uniform(0.25, 0.6))
    hood_length = length * uniform(0.17, 0.26)
    return [
        _build_panel(-half_length, half_length - 0.6 * hood_length, width, 0.2, beltline_height, albedo, 0.4),
        _build_panel(0, half_length, width, 0.2, beltline_height - uniform(0.08, 0.2), albedo, 0.45),
        _build_cabin(
            trunk_length - half_length,
            half_length - hood_length,
            0.95 * width,
            beltline_height - 0.05,
            height,
            albedo,
            rear_inset,
            uniform(0.7, 1.0),
        ),
        Primitive(-0.15, 0, beltline_height + 0.1, 0.1, 0.33 * width, 0.2, VEHICLE, 0.15, MESH, 0.4),
        Primitive(0.02 - half_length, 0, uniform(0.45, 0.7), 0.03, 0.26, 0.06, VEHICLE, 0.9),
        Primitive(half_length - 0.02, 0, 0.42, 0.03, 0.26, 0.06, VEHICLE, 0.9),
        *_build_wheels((-0.3 * length, 0.3 * length), width, uniform(0.29, 0.35)),
    ]


def generate_van(rng: Random) -> list[Primitive]:
    """Generate a van from `rng`."""
    uniform = rng.uniform
    half_length = uniform(2.2, 3.1)
    width = uniform(1.8, 2.05)
    albedo = uniform(-0.05, 0.35)
    height = 0.8 * half_length + uniform(0, 0.25)
    primitives = [
        _build_panel(-half_length, half_length, width, 0.25, 1.15, albedo, 0.35),
        _build_cabin(-half_length, half_length - 0.6, width, 1.1, height, albedo, 0.1, 0.8),
        *_build_wheels((-0.58 * half_length, 0.66 * half_length), width, 0.35),
    ]
    if rng.random() < 0.6:
        primitives.append(_build_panel(-half_length, half_length - 2, width, 0.6, height, albedo, 0.25))
    return primitives


def generate_truck(rng: Random) -> list[Primitive]:
    """Generate a truck from `rng`."""
    uniform = rng.uniform
    half_length = uniform(2.8, 5.5)
    width = uniform(2.1, 2.55)
    albedo = uniform(0.1, 0.4)
    cab_height = uniform(2.3, 3.1)
    cargo_height = rng.choice([uniform(1.5, 2.0), uniform(2.8, 3.8), uniform(2.8, 3.8)])
    return [
        _build_panel(half_length - 1.9, half_length, width - 0.1, 0.4, 0.6 * cab_height, albedo, 0.25),
        _build_cabin(half_length - 1.9, half_length, width - 0.1, 0.58 * cab_height, cab_height, albedo, 0, 0.3),
        _build_panel(-half_length, half_length - 2.05, width, 1.05, cargo_height, uniform(0.2, 0.45), 0),
        _build_panel(0.2 - half_length, half_length - 1, 0.6 * width, 0.45, 1.05, 0.1, 0),
        *_build_wheels((-0.55 * half_length, half_length - 1.2), width, 0.48),
    ]


def generate_pickup(rng: Random) -> list[Primitive]:
    """Generate a pickup truck from `rng`."""
    uniform = rng.uniform
    half_length = uniform(2.5, 3.1)
    width = uniform(1.8, 2.05)
    height = uniform(1.7, 2.0)
    albedo = uniform(-0.25, 0.3)
    cabin_rear = uniform(1.6, 2.4) - half_length
    return [
        _build_panel(-half_length, half_length - 1, width, 0.35, 0.66 * height, albedo, 0.15),
        _build_panel(0, half_length, width, 0.35, 0.62 * height, albedo, 0.35),
        _build_cabin(
            cabin_rear, half_length - uniform(1.1, 1.4), 0.95 * width, 0.6 * height, height, albedo, 0.15, 0.7
        ),
        *_build_wheels((-0.55 * half_length, 0.67 * half_length), width, 0.4),
    ]


def generate_semi_truck(rng: Random) -> list[Primitive]:
    """Generate a tractor with a semi-trailer from `rng`."""
    uniform = rng.uniform
    half_length = uniform(6.0, 9.0)
    albedo = uniform(0.1, 0.4)
    cab_height = uniform(2.9, 3.8)
    cab_front = half_length - rng.choice([0, uniform(1.2, 1.8)])
    cab_rear = cab_front - 2.2
    trailer_height = rng.choice([uniform(1.5, 2.8), uniform(3.6, 4.1), uniform(3.6, 4.1)])
    return [
        _build_panel(cab_rear, half_length, 2.4, 0.4, 0.55 * cab_height, albedo, 0.25),
        _build_cabin(cab_rear, cab_front, 2.4, 0.53 * cab_height, cab_height, albedo, 0, 0.3),
        _build_panel(-half_length, cab_rear - uniform(0.4, 1.0), 2.55, 1.2, trailer_height, uniform(0.2, 0.45), 0),
        _build_panel(cab_rear - 3.5, cab_rear, 1.5, 0.5, 1.2, 0.1, 0),
        *_build_wheels((1.5 - half_length, 2.8 - half_length, cab_rear - 2.6, half_length - 1.3), 2.5, 0.5),
    ]


def generate_bus(rng: Random, max_length: float = 12.6) -> list[Primitive]:
    """Generate a bus of 9 to `max_length` meters from `rng`."""
    half_length = rng.uniform(4.5, max_length / 2)
    height = rng.uniform(2.9, 3.5)
    albedo = rng.uniform(0.15, 0.45)
    return [
        _build_panel(-half_length, half_length, 2.55, 0.3, 1.35, albedo, 0.15),
        _build_cabin(-half_length, half_length, 2.5, 1.3, height - 0.3, albedo, 0.05, 0.2),
        _build_panel(-half_length, half_length - 0.2, 2.5, height - 0.55, height, albedo, 0.2),
        *(
            _build_panel(fraction * half_length - 0.1, fraction * half_length + 0.1, 2.5, 1.3, 2.6, albedo, 0)
            for fraction in (-0.6, -0.3, 0.3, 0.6)
        ),
        *_build_wheels((-0.5 * half_length, 0.55 * half_length), 2.55, 0.48),
    ]


def generate_vehicle(rng: Random, heavy_probability: float, large_vehicles: bool = False) -> list[Primitive]:
    """Generate a car or van from `rng` or, with `heavy_probability`, a truck or bus.

    `large_vehicles` adds pickups, and about as many heavy vehicles again, among them semi-trucks and long buses.
    """
    if large_vehicles:
        if rng.random() < heavy_probability:
            long_bus: Callable[[Random], list[Primitive]] = partial(generate_bus, max_length=18)
            generators = [generate_truck, generate_semi_truck, long_bus]
            return rng.choice(generators)(rng)
        if rng.random() < PICKUP_PROBABILITY:
            return generate_pickup(rng)
    random_value = rng.random()
    return (
        generate_bus
        if random_value < 0.35 * heavy_probability
        else generate_truck
        if random_value < heavy_probability
        else generate_van
        if random_value < heavy_probability + 0.12
        else generate_car
    )(rng)


def _build_limb(
    label: int, albedo: float, y: float, radius: float, bottom: tuple[float, float], top: tuple[float, float]
) -> Primitive:
    """Build a rounded cylinder between the (x, z) joints `bottom` and `top`."""
    x = (bottom[0] + top[0]) / 2
    z = (bottom[1] + top[1]) / 2
    shear = (top[0] - bottom[0]) / (top[1] - bottom[1])
    half_x = radius * (1 + shear * shear) ** 0.5
    return Primitive(x, y, z, half_x, radius, top[1] - z, label, albedo, MATTE, 0, 1, 1, 0.3, 0, 0, shear)


def _generate_upper_body(
    rng: Random,
    label: int,
    hip: tuple[float, float],
    scale: float,
    shoulder_offset: float,
    hand_offsets: tuple[float, float],
) -> list[Primitive]:
    """Generate a torso, head and arms above an (x, z) `hip`. The offsets are in meters ahead of the hip."""
    albedo = rng.uniform(0.2, 0.6)
    half_width = scale * rng.uniform(0.17, 0.23)
    depth = scale * rng.uniform(0.11, 0.17)
    x = hip[0] + shoulder_offset
    z = hip[1] + scale * 0.57 - 0.3 * shoulder_offset
    center_z = (hip[1] + z) / 2 - 0.04
    half_height = (z - hip[1]) / 2 + 0.06
    return [
        Primitive(
            x - shoulder_offset / 2,
            0,
            center_z,
            depth,
            half_width,
            half_height,
            label,
            albedo,
            MATTE,
            0,
            0.9,
            0.8,
            0.45,
            0,
            0,
            shoulder_offset / 2 / half_height,
        ),
        Primitive(x + 0.02, 0, z + 0.14 * scale, 0.105, 0.09, 0.13 * scale, label, 0.25, MATTE, 0, 1, 1, 1),
        *(
            _build_limb(
                label,
                albedo,
                side * (half_width + 0.04),
                0.05,
                (hip[0] + hand_offset, hip[1] + 0.4 * shoulder_offset - 0.08),
                (x, z - 0.03),
            )
            for side, hand_offset in zip((-1, 1), hand_offsets, strict=True)
        ),
    ]


def generate_pedestrian(rng: Random, is_walking: bool) -> list[Primitive]:
    """Generate a pedestrian from `rng`, with a longer stride if `is_walking`."""
    scale = rng.triangular(0.85, 1.12, 1.0) if rng.random() < 0.93 else rng.uniform(0.6, 0.85)
    stride = scale * rng.uniform(-1, 1) * (0.38 if is_walking else 0.08)
    hip = 0.9 * scale
    albedo = rng.uniform(0.15, 0.5)
    primitives = _generate_upper_body(rng, PEDESTRIAN, (0, hip), scale, 0.03, (0.7 * stride, -0.7 * stride))
    primitives += [
        _build_limb(PEDESTRIAN, albedo, side * 0.1, 0.085 * scale, (side * stride, 0), (0, hip)) for side in (-1, 1)
    ]
    if rng.random() < 0.3:
        x, y, z = rng.choice([(-0.22, 0, 1.2 * scale), (0, 0.3, 0.6 * scale)])
        primitives.append(Primitive(x, y, z, 0.13, 0.12, 0.2, PEDESTRIAN, albedo, MATTE, 0, 0.5, 0.5, 0.5))
    return primitives


def generate_two_wheeler(rng: Random, has_rider: bool) -> list[Primitive]:
    """Generate a bicycle or a motorcycle from `rng`, with a rider if `has_rider`."""
    label = TWO_WHEELER
    is_motorcycle = rng.random() < 0.35
    albedo = rng.uniform(0.05, 0.35)
    axle, radius = (rng.uniform(0.62, 0.76), 0.3) if is_motorcycle else (rng.uniform(0.5, 0.58), 0.34)
    tire_half_width, wheel_density = (0.07, 0.9) if is_motorcycle else (0.03, 0.4)
    primitives = [
        Primitive(x, 0, radius, radius, tire_half_width, radius, label, 0.15, MESH, wheel_density, 1, 0, 1)
        for x in (-axle, axle)
    ]
    primitives += [
        _build_limb(label, albedo, 0, 0.12 if is_motorcycle else 0.03, (axle, radius), (axle - 0.2, 1.05)),
        Primitive(axle - 0.2, 0, 1.05, 0.04, 0.3, 0.03, label, albedo),
        Primitive(-0.15, 0, 0.58, axle + 0.1, 0.22, 0.3, label, albedo, GLOSS, 0, 0.7, 0.7, 0.6)
        if is_motorcycle
        else Primitive(-0.05, 0, 0.62, 0.38, 0.04, 0.3, label, albedo, MESH, 0.35),
    ]
    if has_rider:
        hip = (-0.25, 0.82 if is_motorcycle else 0.95)
        pedal = rng.uniform(-0.12, 0.12)
        primitives += _generate_upper_body(rng, label, hip, rng.uniform(0.9, 1.1), rng.uniform(0.1, 0.38), (0.55, 0.55))
        for side in (-1, 1):
            knee = (0.08, hip[1] - 0.25 + side * pedal * 0.5)
            y = side * (0.24 if is_motorcycle else 0.14)
            primitives.append(_build_limb(label, 0.3, y, 0.075, knee, (hip[0], hip[1] + 0.05)))
            primitives.append(_build_limb(label, 0.3, y, 0.06, (-0.05, 0.25 + side * pedal), knee))
    return primitives
