"""The points at which pre-training compares BEV features."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from lidarpan.geometry.points import transform_points


@dataclass(frozen=True)
class Keypoints:
    """Positions sampled from a scan. They follow its transforms, and remain if their points are dropped."""

    xyz: np.ndarray
    """(K, 3) float32, in meters in the frame of the sample's points."""
    region: np.ndarray
    """(K,) int64: the index, below K, of each keypoint's region, a cluster of points; -1 outside every region."""

    def apply_transform(self, new_from_old: np.ndarray) -> Self:
        """Return the keypoints transformed by the (4, 4) `new_from_old`."""
        return replace(self, xyz=transform_points(self.xyz, new_from_old))
