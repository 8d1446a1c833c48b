"""A custom dataset. It generates crates on a floor; yours would read its files in `__getitem__`."""

import numpy as np

from lidarpan.datasets.base import Dataset, DatasetInfo, Split
from lidarpan.datasets.source import Source
from lidarpan.structures import Boxes, Grid, Sample, Sensor, Taxonomy

FLOOR_Z = -1.8
CRATE_SIZE = np.array([2.0, 1.0, 1.0])


class Crates(Dataset):
    info = DatasetInfo(
        layout="crates",
        taxonomy=Taxonomy(things=("crate",), stuff=("floor",)),
        grid=Grid(low=(-12.8, -12.8, -3), high=(12.8, 12.8, 1), voxel=(0.2, 0.2, 0.2)),
        sensor=Sensor(height=-FLOOR_Z),
        labels=frozenset({"boxes", "semantic"}),
    )

    def __init__(self, source: Source, split: Split) -> None:
        """`source.path` is the directory that the config names, if any."""
        self.seeds = range(100) if split == "train" else range(100, 104)

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> Sample:
        rng = np.random.default_rng(self.seeds[index])
        center = np.array([rng.uniform(4, 10), rng.uniform(-10, 10), FLOOR_Z + CRATE_SIZE[2] / 2])
        crate = center + rng.uniform(-0.5, 0.5, (300, 3)) * CRATE_SIZE
        floor = np.column_stack([rng.uniform(-12, 12, (3000, 2)), np.full(3000, FLOOR_Z)])
        return Sample(
            name=f"frame{self.seeds[index]}",
            points=np.concatenate([crate, floor], dtype=np.float32),  # x, y, z in meters; intensity may follow
            semantic=np.repeat(np.int32([0, 1]), [len(crate), len(floor)]),  # things first, then stuff
            boxes=Boxes(geometry=np.float32([[*center, *CRATE_SIZE, 0]]), label=np.array([0])),
        )
