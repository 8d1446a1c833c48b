"""3D bounding boxes with yaw-only rotation."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

BOTTOM_TRIM = (0, 0, 0.075, 0, 0, -0.15, 0)
"""Added to a box's geometry, it removes the lowest 0.15 m, in which points may be ground."""


@dataclass(frozen=True)
class Boxes:
    geometry: np.ndarray
    """(M, 7) float32: center x, y, z, length, width, height, and yaw counter-clockwise from +x."""
    label: np.ndarray
    """(M,) int64 indices into the taxonomy's `box_classes`. In ground truth, -1 marks an ignored object."""
    score: np.ndarray | None = None
    velocity: np.ndarray | None = None
    """(M, 2) float32 ground-relative velocity in m/s, along the same x and y axes; NaN where unknown."""
    track: np.ndarray | None = None
    """(M,) int64 track ids, constant for an object throughout a scene."""
    age: np.ndarray | None = None
    """(M,) float32 seconds since a tracker first saw each object."""
    coasting: np.ndarray | None = None
    """(M,) bool: True for a box that was not detected in this scan, and that a tracker extrapolated."""

    def __post_init__(self) -> None:
        if self.geometry.shape != (len(self), 7):
            raise ValueError(f"Boxes.geometry has shape {self.geometry.shape}; expected ({len(self)}, 7).")
        for name, array in self._get_arrays().items():
            if len(array) != len(self.label):
                raise ValueError(
                    f"Boxes.{name} has length {len(array)}; expected {len(self)}, the length of Boxes.label."
                )

    def _get_arrays(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return replace(self, **{name: array[index] for name, array in self._get_arrays().items()})

    @property
    def center(self) -> np.ndarray:
        return self.geometry[:, :3]

    @property
    def size(self) -> np.ndarray:
        return self.geometry[:, 3:6]

    @property
    def yaw(self) -> np.ndarray:
        return self.geometry[:, 6]

    def format_caption(self, index: int) -> str:
        """Return the track id and score of box `index`, such as "#7 0.83", omitting whichever is absent."""
        track = "" if self.track is None or self.track[index] < 0 else f"#{self.track[index]}"
        score = "" if self.score is None else f"{self.score[index]:.2f}"
        return f"{track} {score}".strip()

    def compute_bev_corners(self) -> np.ndarray:
        """Return the (M, 4, 2) BEV corners in meters, counter-clockwise from the front left."""
        corners = self.size[:, :1] * [0.5, -0.5, -0.5, 0.5] + 1j * self.size[:, 1:2] * [0.5, 0.5, -0.5, -0.5]
        corners = corners * np.exp(1j * self.yaw[:, None])
        return np.stack([corners.real, corners.imag], axis=-1) + self.center[:, None, :2]

    def apply_transform(self, target_from_source: np.ndarray) -> Self:
        """Return the boxes under `target_from_source`, a (4, 4) rotation, reflection, uniform scale and translation.

        The result has yaw only: roll and pitch move the centers but do not tilt the boxes.
        """
        linear = target_from_source[:3, :3]
        linear_xy = target_from_source[:2, :2]
        heading = np.stack([np.cos(self.yaw), np.sin(self.yaw)], axis=1) @ linear_xy.T
        center = self.center @ linear.T + target_from_source[:3, 3]
        size = self.size * np.cbrt(abs(np.linalg.det(linear)))
        geometry = np.column_stack([center, size, np.arctan2(heading[:, 1], heading[:, 0])])
        velocity = None if self.velocity is None else (self.velocity @ linear_xy.T).astype(np.float32)
        return replace(self, geometry=geometry.astype(np.float32), velocity=velocity)
