"""A generated Waymo split, crowded enough that boxes compete for matches."""

import numpy as np

from tests.support.synthetic_waymo import generate_segment, write_v1_segment


def write_crowded_waymo(root):
    """Write two segments under `root`, and return the generated frames by context name and timestamp."""
    rng = np.random.default_rng(0)
    generated = {}
    for seed, name in enumerate(["1_2", "3_4"]):
        lasers, frames = generate_segment(seed, top=(16, 120))
        for frame in frames:
            geometry = rng.uniform([-50, -50, 0, 3, 3, 3, -3], [50, 50, 2, 9, 9, 9, 3], (30, 7)).repeat(2, axis=0)
            geometry += rng.normal(0, 0.2, geometry.shape)
            types = rng.integers(1, 5, 30).repeat(2).tolist()
            levels = rng.integers(0, 3, 60).tolist()
            rows = zip(types, levels, rng.integers(0, 12, 60).tolist(), geometry.tolist(), strict=True)
            frame["boxes"] = [(str(index), *row, None) for index, row in enumerate(rows)]
            generated[name, frame["time"]] = frame
        write_v1_segment(root / "validation", name, lasers, frames)
    return generated
