"""Builds static objects from primitives. x runs along the road, +y points away from it, and z = 0 is the ground.

Most objects extend below the ground, so that a slope leaves no gap under them.
"""

from random import Random

from lidarpan.datasets.simulated.ground import BUILDING, FENCE, POLE, VEGETATION
from lidarpan.datasets.simulated.raycast import FACADE, LEAVES, MATTE, MESH, Primitive
from lidarpan.structures import IGNORE


def _build_post(label: int, albedo: float, radius: float, height: float, x: float = 0, shear: float = 0) -> Primitive:
    return Primitive(
        x, 0, height / 2 - 0.2, radius, radius, height / 2 + 0.2, label, albedo, MATTE, 0, 1, 1, 0, 0, 0, shear
    )


def _generate_foliage(
    rng: Random, count: int, z: float, radius: float, half_height: float, density: float
) -> list[Primitive]:
    uniform = rng.uniform
    primitives = []
    for _ in range(count):
        scale = uniform(0.55, 0.9)
        x = uniform(-0.5, 0.5) * radius
        y = uniform(-0.5, 0.5) * radius
        z_offset = uniform(-0.35, 0.35) * half_height
        half_size = scale * radius
        primitives.append(
            Primitive(
                x,
                y,
                z + z_offset,
                half_size,
                half_size,
                scale * half_height,
                VEGETATION,
                uniform(0.27, 0.42),
                LEAVES,
                density,
                1,
                1,
                1,
            )
        )
    return primitives


def generate_tree(rng: Random, trunk_height: float) -> list[Primitive]:
    """Generate a tree from `rng` whose crown starts about `trunk_height` meters above the ground."""
    uniform = rng.uniform
    radius = uniform(1.2, 4.0)
    half_height = radius * uniform(0.9, 1.5)
    trunk = _build_post(
        VEGETATION, uniform(0.25, 0.4), radius * uniform(0.05, 0.1), trunk_height + half_height, 0, uniform(-0.06, 0.06)
    )
    return [trunk, *_generate_foliage(rng, 4, trunk_height + half_height, radius, half_height, uniform(0.6, 2.2))]


def generate_bush(rng: Random, radius: float) -> list[Primitive]:
    """Generate a bush of about `radius` meters from `rng`."""
    half_height = radius * rng.uniform(0.7, 1.4)
    return _generate_foliage(rng, 3, 0.55 * half_height, radius, half_height, rng.uniform(3, 7) / radius**0.5)


def generate_boundary(rng: Random, length: float) -> list[Primitive]:
    """Generate a section of hedge, wall, board fence or railing, `length` meters long, from `rng`."""
    uniform = rng.uniform
    half_size = length / 2
    random_value = rng.random()
    top = uniform(0.8, 2.0)
    albedo = uniform(0.22, 0.42)
    if random_value < 0.42:
        depth = uniform(0.45, 0.9)
        density = uniform(4, 12)
        return [
            Primitive(
                0,
                depth - 0.25,
                0.5 * top,
                half_size + 0.3,
                depth,
                0.8 * top,
                VEGETATION,
                albedo + 0.04,
                LEAVES,
                density,
                0,
                0.65,
                0.65,
            )
        ]
    if random_value < 0.65:
        top *= uniform(0.5, 1)
        return [Primitive(0, 0.1, top / 2 - 0.3, half_size, uniform(0.03, 0.15), top / 2 + 0.3, FENCE, albedo)]
    primitives = [Primitive(0, 0.1, top / 2, half_size, 0.02, top / 2, FENCE, albedo - 0.05, MESH, uniform(0.2, 0.75))]
    primitives += [_build_post(FENCE, albedo, 0.05, top + 0.05, x)._replace(y=0.1) for x in (-half_size, 0)]
    if random_value < 0.82:
        primitives.append(Primitive(0, 0.1, 0, half_size, 0.12, uniform(0.25, 0.6), FENCE, albedo))
    return primitives


def build_guard_rail(length: float) -> list[Primitive]:
    """Build a section of guard rail that is `length` meters long."""
    return [Primitive(0, 0, 0.6, length / 2, 0.04, 0.16, FENCE, 0.25), _build_post(FENCE, 0.25, 0.05, 0.6)]


def generate_building(rng: Random, length: float, depth: float, height: float) -> list[Primitive]:
    """Generate a building of about `length`, `depth` and `height` meters from `rng`.

    It has staggered wings with windows, and often a pitched roof, a porch or a balcony.
    """
    uniform = rng.uniform
    primitives = []
    albedo = uniform(0.26, 0.52)
    window_spacing = uniform(2.0, 4.0)
    has_pitched_roof = rng.random() < 0.6
    wing_count = rng.randint(1, 1 + int(length / 7))
    half_size = length / wing_count / 2
    for wing in range(wing_count):
        x = (2 * wing + 1) * half_size - length / 2
        recess = rng.choice([0, uniform(0.2, 0.25 * depth)])
        top = height * uniform(0.8, 1.1)
        y = recess / 2
        half_depth = (depth - recess) / 2
        primitives.append(
            Primitive(
                x,
                y,
                top / 2 - 1,
                half_size,
                half_depth,
                top / 2 + 1,
                BUILDING,
                albedo + uniform(-0.04, 0.04),
                FACADE,
                window_spacing,
            )
        )
        if has_pitched_roof:
            roof_half_height = half_depth * uniform(0.2, 0.45)
            primitives.append(
                Primitive(
                    x,
                    y,
                    top + roof_half_height,
                    half_size + 0.3,
                    half_depth + 0.4,
                    roof_half_height,
                    BUILDING,
                    0.28,
                    taper_y=1,
                )
            )
        if rng.random() < 0.3:
            z, half_height = rng.choice([(0, 0.5), (1, 1.6), (3.2, 0.55)])
            primitives.append(
                Primitive(
                    x,
                    y - half_depth,
                    z,
                    half_size * uniform(0.2, 0.6),
                    uniform(0.3, 0.8),
                    half_height,
                    BUILDING,
                    albedo,
                )
            )
    return primitives


def generate_pole(rng: Random) -> list[Primitive]:
    """Generate a street lamp, a sign, a traffic light or a bollard from `rng`."""
    uniform = rng.uniform
    random_value = rng.random()
    albedo = rng.uniform(0.05, 0.38)
    if random_value < 0.4:
        height = uniform(4, 9)
        return [
            _build_post(POLE, albedo, uniform(0.06, 0.13), height),
            Primitive(0, -0.6, height, 0.1, 0.8, 0.07, POLE, albedo),
        ]
    if random_value < 0.78:
        height = uniform(2.2, 3.2)
        half_size = uniform(0.22, 0.45)
        roundness = rng.choice([0, 1])
        plate = Primitive(
            0.05,
            0,
            height - half_size,
            0.02,
            half_size,
            half_size,
            POLE,
            rng.choice([0.3, 0.95]),
            MATTE,
            0,
            0,
            roundness,
            roundness,
        )
        return [_build_post(POLE, albedo, 0.04, height), plate]
    if random_value < 0.88:
        return [_build_post(POLE, albedo, 0.07, 3.2), Primitive(0.15, 0, 2.7, 0.13, 0.15, 0.45, POLE, 0.2)]
    return [_build_post(POLE, albedo + 0.15, uniform(0.04, 0.08), uniform(0.8, 1.2))]


def generate_clutter(rng: Random) -> list[Primitive]:
    """Generate an unlabeled bin, cabinet or bench from `rng`, as a hard negative for pedestrian detection."""
    uniform = rng.uniform
    roundness = rng.choice([0, 0.6, 1])
    half_size = uniform(0.25, 0.7)
    return [
        Primitive(
            0,
            0,
            half_size,
            uniform(0.25, 0.7),
            uniform(0.2, 0.35),
            half_size,
            IGNORE,
            uniform(0.15, 0.5),
            MATTE,
            0,
            roundness,
            roundness,
        )
    ]
